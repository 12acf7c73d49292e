"""The attempts of a job, or of all the jobs of an array, kept up to date without reading them all again."""

import time
from collections.abc import Collection

from apportion.client import Client
from apportion.errors import BadInputError
from apportion.views import AllocationView, LiveJobView

_FEW = 1000
_PAUSE_FACTOR = 10  # Rereading more than a few takes at most a tenth of the time.


def lineage(attempt: AllocationView) -> tuple[str, int]:
    """What the attempts of one replica have in common."""
    return attempt.job, attempt.replica


class Attempts:
    """`known` has those that were launched, by id, in the order in which they were found."""

    def __init__(self, client: Client, job: str, replicas: Collection[int], all_runs: bool) -> None:
        self._client, self._job, self._replicas, self._all_runs = client, job, replicas, all_runs
        self.known: dict[int, AllocationView] = {}
        self._settled = self._newest = 0  # Every allocation up to the first id has ended.
        self._reread_at_s = 0.0

    async def refresh(self) -> tuple[LiveJobView, list[AllocationView]]:
        """The job, and its new attempts. The job is read first, so once it has ended the attempts are all there."""
        job = await self._client.job(self._job)
        if (last := max(self._replicas, default=0)) >= job.replicas:
            raise BadInputError(f"job {job.name!r} has no replica {last}; its last is {job.replicas - 1}")
        began_s = time.monotonic()
        rereads = began_s >= self._reread_at_s or (job.ended_at is not None and self._settled < self._newest)
        found = await self._client.history(
            job=self._job, current=True, after=self._settled if rereads else self._newest
        )
        self._newest = max([self._newest, *(it.id for it in found[-1:])])
        if rereads:
            self._settled = next((it.id - 1 for it in found if it.state != "ended"), self._newest)
            pause_s = _PAUSE_FACTOR * (time.monotonic() - began_s) if len(found) > _FEW else 0
            self._reread_at_s = began_s + pause_s
        wanted = [it for it in found if self._is_wanted(it, job)]
        new = [it for it in wanted if it.id not in self.known]
        self.known |= {it.id: it for it in wanted}
        return job, sorted(new, key=_index) if getattr(job, "array", None) else new

    def _is_wanted(self, attempt: AllocationView, job: LiveJobView) -> bool:
        return (
            (not self._replicas or attempt.replica in self._replicas)
            and (self._all_runs or getattr(attempt, "run", 1) >= getattr(job, "run", 1))
            and attempt.state != "reserved"
            and attempt.outcome != "released"
        )


def _index(member: AllocationView) -> int:
    index = member.job.rpartition(".")[2]
    return int(index) if index.isdecimal() else -1  # An earlier run of that name may have been no array.
