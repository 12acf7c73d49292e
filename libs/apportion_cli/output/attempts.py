"""The attempts of a job, or of all the jobs of an array, kept up to date without reading them all again."""

import time
from collections.abc import Collection

from apportion.client import Client
from apportion.errors import BadInputError
from apportion.jobs.indices import split_name
from apportion.views import AllocationView, LiveJobView
from apportion_reports.terminal import note

_FEW, _MANY = 1000, 10_000
_PAUSE_FACTOR = 10  # Rereading more than a few takes at most a tenth of the time.


def lineage(attempt: AllocationView) -> tuple[str, int]:
    """What the attempts of one replica have in common."""
    return attempt.job, attempt.replica


class Attempts:
    """`known` has those that were launched, by id, in the order in which they were found.

    Without `all_runs` it keeps to the run that is the latest when it first looks. In an array, each job has its own.
    """

    def __init__(self, client: Client, job: str, replicas: Collection[int], all_runs: bool) -> None:
        self._client, self._job, self._replicas, self._all_runs = client, job, replicas, all_runs
        self.known: dict[int, AllocationView] = {}
        self._run = 0
        self._member_runs: dict[str, int] | None = None  # Fetched only if some job has run again.
        self._settled = self._newest = 0  # Every allocation up to the first id has ended.
        self._reread_at_s = 0.0

    async def refresh(self, *, with_members: bool) -> tuple[LiveJobView, list[AllocationView]]:
        """The job, and its new attempts. The job is read first, so once it has ended the attempts are all there."""
        job = await self._client.job(self._job)
        if (last := max(self._replicas, default=0)) >= job.replicas:
            raise BadInputError(f"job {job.name!r} has no replica {last}; its last is {job.replicas - 1}")
        self._run = self._run or job.run
        if job.array and not with_members:
            return job, []
        began_s, is_first = time.monotonic(), not self._newest
        if is_first and job.array and (started := job.array.succeeded + job.array.failed) > _MANY:
            note(f"listing the attempts of {started:,} jobs first")
        rereads = began_s >= self._reread_at_s or job.ended_at is not None
        after = self._settled if rereads else self._newest
        found = await self._client.history(job=self._job, current=True, after=after)
        if job.array and is_first and not self._all_runs and (job.run > 1 or any(it.run > 1 for it in found)):
            self._member_runs = self._member_runs or {it.name: it.run for it in await self._client.jobs(self._job)}
        self._newest = max([self._newest, *(it.id for it in found[-1:])])
        if rereads:
            self._settled = next((it.id - 1 for it in found if it.state != "ended"), self._newest)
            pause_s = _PAUSE_FACTOR * (time.monotonic() - began_s) if len(found) > _FEW else 0
            self._reread_at_s = began_s + pause_s
        wanted = [it for it in found if self._is_wanted(it, job)]
        new = [it for it in wanted if it.id not in self.known]
        self.known |= {it.id: it for it in wanted}
        if job.array:
            return job, sorted(new, key=lambda it: split_name(it.job) or ("", 0))
        return job if self._all_runs or job.run == self._run else self._as_it_ended(job), new

    def _is_wanted(self, attempt: AllocationView, job: LiveJobView) -> bool:
        if job.array:  # One that runs again meanwhile is waited for, so that is shown too.
            is_of_run = attempt.run >= (self._member_runs or {}).get(attempt.job, 1)
        else:
            is_of_run = attempt.run == self._run
        return (
            (not self._replicas or attempt.replica in self._replicas)
            and (self._all_runs or is_of_run)
            and attempt.state != "reserved"
            and attempt.outcome != "released"
        )

    def _as_it_ended(self, later: LiveJobView) -> LiveJobView:
        """The job was run again between two looks, so only its attempts still tell how the run before ended."""
        last = {it.replica: it for it in self.known.values()}.values()
        failed = next((it for it in last if it.outcome == "failed"), None)
        if failed:
            end = {"state": "failed", "exit_code": failed.exit_code, "reason": failed.reason}
        elif last and all(it.outcome == "succeeded" for it in last):
            end = {"state": "succeeded", "exit_code": 0, "reason": None}
        else:
            end = {"state": "cancelled", "exit_code": None, "reason": "it has been run again"}
        return later.model_copy(update=end | {"ended_at": later.submitted_at, "run": self._run, "running": []})
