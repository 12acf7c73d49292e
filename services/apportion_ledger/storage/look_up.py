"""Fetching the stored jobs and receipts that the commands of a batch need, before the batch begins."""

from collections.abc import Collection, Sequence

from apportion_ledger.machine.jobs.known import Needs, ties_of
from apportion_ledger.machine.rows import KeyRow, StoredJob
from apportion_ledger.storage.store import Store


async def look_up(
    store: Store, names: Collection[str], keys: Collection[str], needs: Sequence[Needs]
) -> tuple[dict[str, StoredJob], dict[str, KeyRow]]:
    """Most batches have no `needs`, and take one round trip."""
    jobs, receipts = await store.look_up(names, keys)

    async def add(more: set[str]) -> None:
        jobs.update((await store.look_up(more - jobs.keys(), ()))[0])

    if reruns := {jobs[name].array_name or name for it in needs for name in it.reruns if name in jobs}:
        await add(reruns)
        await add({other for name in reruns & jobs.keys() for _, other in ties_of(jobs[name].spec).dependencies})
    whole = {name for it in needs for name in it.members} | reruns
    arrays = {name for name in whole & jobs.keys() if jobs[name].array_size is not None}
    for array in sorted(arrays.union(*(it.arrays for it in needs))):
        jobs |= await store.jobs_under(array)
    return jobs, receipts
