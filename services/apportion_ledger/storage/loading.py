"""Building the ledger's memory from its store, when it becomes the leader.

Jobs are loaded as the arrays of a `JobBatch`, since making a million objects would take most of a restart. Most jobs
have the same record as many others, so each different record is decoded once. While Postgres reads the jobs,
threads work on what it has sent so far.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import msgspec
import numpy as np
from msgspec.structs import replace

from apportion_engine import JOB_RECORD_VERSION, JobBatch, JobRecord, changes
from apportion_ledger.machine.hooks import NO_HOOKS, Hooks
from apportion_ledger.machine.jobs.gate_rows import StoredGates, restore_gates
from apportion_ledger.machine.jobs.intake import rebuilt_record
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.storage.store import JobColumns, Store

_JOBS_PER_PAGE = 20_000  # Postgres groups so many within its default `work_mem`.
_REBUILT_PER_PAGE = 5000
_decode_record = msgspec.json.Decoder(JobRecord).decode


async def load_ledger(store: Store, now_ms: int, hooks: Hooks = NO_HOOKS) -> Ledger:
    """Starts a new epoch, so that no earlier leader can commit any more."""
    ledger = Ledger(*await store.take_over(now_ms), hooks)
    ledger.catalog.restore(await store.shards(), await store.queues())
    queues = [name for applier in ledger.catalog.appliers.values() for name in applier.state.tree.by_name]
    restore_nodes = asyncio.to_thread(ledger.fleet.restore, await store.nodes())
    jobs, _ = await asyncio.gather(_read_live_jobs(store, queues), restore_nodes)
    if await _rebuild_old_records(store, jobs):
        jobs = await _read_live_jobs(store, queues)
    allocations, gates = await store.live_allocations(), await store.gates()
    ledger.expect_changes(allocations, gates)
    await _restore_jobs(store, ledger, jobs, queues, gates)
    ledger.restore_allocations(allocations)
    ledger.restore_standing_entries(await store.standing_entries())
    restore_gates(ledger.gates, ledger.catalog, await store.units(), gates)
    ledger.reservations.restore(await store.reservations())
    return ledger


async def _restore_jobs(
    store: Store, ledger: Ledger, jobs: JobBatch, queues: Sequence[str], gates: Sequence[StoredGates]
) -> None:
    appliers, failed = ledger.catalog.appliers, []
    for past in await store.past_attempts():
        row = jobs.rows[:, jobs.rows[JobBatch.ID].searchsorted(past.job)]
        row[JobBatch.SINCE_MS] = past.last_ended_ms
        if past.succeeded:
            jobs.templates.append(replace(jobs.templates[row[JobBatch.TEMPLATE]], succeeded=tuple(past.succeeded)))
            row[JobBatch.TEMPLATE] = len(jobs.templates) - 1
        if past.failures:
            failed.append((past.job, queues[row[JobBatch.QUEUE]], past.failures))
    for it in gates:
        if it.ready_ms is not None:
            since_ms, at = jobs.rows[JobBatch.SINCE_MS], jobs.rows[JobBatch.ID].searchsorted(it.jobs)
            since_ms[at] = since_ms[at].clip(min=it.ready_ms)

    # So far the queues are numbered across all shards. Each shard numbers its own from 0.
    by_shard, first, queue_of = {}, 0, jobs.rows[JobBatch.QUEUE]
    for shard, applier in appliers.items():
        end = first + len(applier.state.tree.by_name)
        rows = jobs.rows if len(appliers) == 1 else jobs.rows.compress((queue_of >= first) & (queue_of < end), axis=1)
        rows[JobBatch.QUEUE] -= first
        by_shard[shard], first = jobs.with_rows(rows).pack(), end
    ledger.restore_jobs(by_shard, failed, await store.closed_jobs())


async def _read_live_jobs(store: Store, queues: Sequence[str]) -> JobBatch:
    queue_numbers = {name: number for number, name in enumerate(queues)}
    record_numbers: defaultdict[str, int] = defaultdict(count().__next__)

    def as_batch(page: JobColumns) -> JobBatch:
        record_of = np.repeat([record_numbers[it] for it in page.records], page.counts)
        queue_of = np.fromiter(map(queue_numbers.__getitem__, page.queues), np.int64)
        return JobBatch.of_words(page.names, [page.ids, record_of, queue_of, page.submitted_ms]).sorted()

    pages, page = [], await store.live_jobs(0, _JOBS_PER_PAGE)
    while page:
        next_page = store.live_jobs(int(page.ids.max()), _JOBS_PER_PAGE)
        page, batch = await asyncio.gather(next_page, asyncio.to_thread(as_batch, page))
        pages.append(batch)
    return JobBatch.joined([changes.JobTemplate(_decode_record(text)) for text in record_numbers], pages)


async def _rebuild_old_records(store: Store, jobs: JobBatch) -> bool:
    """Store a new record for each job whose record has an older version. True if there were any."""
    is_old = np.array([it.record.version < JOB_RECORD_VERSION for it in jobs.templates], np.bool_)
    old_jobs = np.flatnonzero(is_old[jobs.rows[JobBatch.TEMPLATE]])
    for start in range(0, len(old_jobs), _REBUILT_PER_PAGE):
        rows = jobs.rows[:, old_jobs[start : start + _REBUILT_PER_PAGE]]
        ids, templates = rows[JobBatch.ID].tolist(), rows[JobBatch.TEMPLATE].tolist()
        specs, olds = await store.specs(ids), (jobs.templates[template].record for template in templates)
        await store.replace_records(
            {id: rebuilt_record(specs[id].text, old) for id, old in zip(ids, olds, strict=True)}
        )
    return len(old_jobs) > 0
