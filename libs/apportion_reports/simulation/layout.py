"""The rows, columns and wording that the table and the page share."""

import heapq
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

from apportion.durations import write_duration
from apportion.words import counted
from apportion_simulator.report import Figures, JobResult, QueueResult, Run, ShardResult, Simulation, UserResult


def span(seconds: float) -> str:
    """To the second, the minute or the hour, whichever leaves two parts at most."""
    unit = 1 if seconds < 3600 else 60 if seconds < 86_400 else 3600
    return write_duration(timedelta(seconds=round(seconds / unit) * unit))


def number(value: float) -> str:
    return f"{value:,.3f}".rstrip("0").rstrip(".")


def hours(value: float) -> str:
    return "0" if not value else "<0.1" if value < 0.05 else f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


class Column(NamedTuple):
    field: str
    heading: str
    write: Callable[[float], str]
    meaning: str
    less_is_better: bool = True

    def text(self, figures: Figures) -> str:
        value = getattr(figures, self.field)
        return "-" if value is None else self.write(value)

    def real_text(self, figures: Figures) -> str:
        """What a trace says, which is only the waits."""
        value = getattr(figures, f"real_{self.field}", None)
        return "" if value is None else self.write(value)


COLUMNS = (
    Column("jobs", "Jobs", number, "Jobs that arrived.", False),
    Column("succeeded", "Done", number, "Jobs that succeeded.", False),
    Column("failed", "Failed", number, "Jobs that failed with no retry left.", False),
    Column("cancelled", "Cancelled", number, "Jobs that could never start, given how another job ended.", False),
    Column("waiting", "Pending", number, "Jobs that are still pending at the end."),
    Column("refused", "Refused", number, "Jobs that arrived while their user had all that perUser.waiting allows."),
    Column("mean_wait_seconds", "Mean wait", span, "The time in which a job was free to start, and none of it ran."),
    Column("p95_wait_seconds", "P95 wait", span, "95% of the jobs waited this long or less."),
    Column("max_wait_seconds", "Max wait", span, "The longest that one job waited."),
    Column("gpu_hours", "GPU h", hours, "GPU hours used, including those lost to evictions.", False),
    Column("utilisation", "Of shard", "{:.0%}".format, "GPU hours used, as a part of all that the shard had.", False),
    Column(
        "short_of_quota_gpu_hours", "Starved h", hours, "GPU hours within its quota that it asked for and did not get."
    ),
    Column("evictions", "Evicted", number, "How often a job was evicted, or lost an elastic replica."),
    Column("moves", "Moved", number, "How often a job was restarted on another node to make room."),
    Column("lost_gpu_hours", "Lost h", hours, "GPU hours of the replay that evictions and moves threw away."),
)
_ONLY_IF_ANY = ("failed", "cancelled", "waiting", "refused", "moves")


class Group(NamedTuple):
    """A shard or a queue, with its figures in each run. `bound` is the shard's GPUs, or the queue's quota."""

    name: str
    shard: str
    depth: int
    bound: float | None
    priority: int | None
    results: list[ShardResult] | list[QueueResult]

    @property
    def is_shard(self) -> bool:
        return self.priority is None


def groups(simulation: Simulation) -> Iterator[Group]:
    """Each shard, and then its queues as a tree. Those that got no job are left out."""
    for shards in zip(*(run.shards for run in simulation.runs), strict=True):
        shard, depths = shards[0], dict[str | None, int]({None: 0})
        if shard.jobs:
            yield Group(shard.name, shard.name, 0, shard.gpus, None, list(shards))
        for queues in zip(*(each.queues for each in shards), strict=True):
            queue = queues[0]
            depths[queue.name] = depths[queue.parent] + 1
            if queue.jobs:
                yield Group(queue.name, shard.name, depths[queue.name], queue.quota, queue.priority, list(queues))


def busiest_users(simulation: Simulation, count: int) -> list[tuple[str, tuple[UserResult, ...]]]:
    """Each with its shard, and its result in every run. A shard's only user would repeat it, and is left out."""
    users = [
        (shards[0].name, results)
        for shards in zip(*(run.shards for run in simulation.runs), strict=True)
        if shards[0].users[1:]
        for results in zip(*(each.users for each in shards), strict=True)
    ]
    return heapq.nlargest(count, users, key=lambda user: user[1][0].gpu_hours)


def columns(simulation: Simulation) -> list[Column]:
    shards = [shard for run in simulation.runs for shard in run.shards]
    return [it for it in COLUMNS if it.field not in _ONLY_IF_ANY or any(getattr(each, it.field) for each in shards)]


def user_columns(simulation: Simulation) -> list[Column]:
    """A user has no quota to be short of."""
    return [it for it in columns(simulation) if it.field != "short_of_quota_gpu_hours"]


def has_real_waits(figures: Figures) -> bool:
    return figures.real_mean_wait_seconds is not None


def labels(simulation: Simulation) -> list[str]:
    """A lone run stands beside the real waits, and not beside other settings."""
    return ["simulated"] if simulation.trace and not simulation.runs[1:] else [run.label for run in simulation.runs]


def largest_changes(simulation: Simulation, count: int) -> list[tuple[JobResult, ...]]:
    """The jobs whose simulated wait is furthest from their real one, each with its result in every run."""

    def change(results: tuple[JobResult, ...]) -> float:
        return max(abs(it.wait_seconds - (it.real_wait_seconds or 0)) for it in results)

    jobs = zip(*(run.jobs for run in simulation.runs), strict=True)
    return heapq.nlargest(count, (it for it in jobs if it[0].real_wait_seconds is not None), key=change)


def wait(job: JobResult) -> str:
    if job.state == "refused":
        return "refused"
    return span(job.wait_seconds) + (", still pending" if job.state == "pending" else "")


def remarks(simulation: Simulation) -> Iterator[str]:
    """What a reader must know to trust the figures."""
    runs = simulation.runs
    if not runs[0].jobs:
        yield "No job arrived in that time."
    skipped = simulation.trace.skipped if simulation.trace else {}
    if left_out := sum(skipped.get(it, 0) for it in ("tooLarge", "aboveQuota", "aboveTimeLimit")):
        yield f"The replay lacks {counted(left_out, 'job')} that could never start, so it has less load than the trace."
    if cut := [run.label for run in runs if run.cut_short]:
        where = "" if len(cut) == len(runs) else f" under {'; '.join(cut)}"
        yield f"The replay was cut off at {span(simulation.seconds)}{where}. Use --until to run it for longer."
    elif endless := max(sum(job.state == "running" for job in run.jobs) for run in runs):
        yield f"{counted(endless, 'job')} without a duration would run for ever. Use --until to choose when to end."
    pending = [job for run in runs for job in run.jobs if job.state == "pending"]
    if any(job.has_wait for job in pending):
        yield "Some jobs are still pending at the end. Their waits are counted up to that time."
    if gated := next((job for job in pending if not job.has_wait), None):
        why = (gated.reason or "").partition(". ")[0]
        yield f"Some jobs were never free to start, and have no wait. The first is {gated.name}: {why}."
    if doomed := next((job for run in runs for job in run.jobs if job.state == "cancelled"), None):
        yield f"Some jobs were cancelled. The first is {doomed.name}, since {doomed.reason}."
    if refused := next((job for run in runs for job in run.jobs if job.state == "refused"), None):
        yield f"Some jobs were refused, and have no wait. The first is {refused.name}, since {refused.reason}."
    if runs[1:] and runs[0].jobs and all(_outcome(run) == _outcome(runs[0]) for run in runs):
        yield "These settings make no difference to when any job runs."


def _outcome(run: Run) -> object:
    return [(job.started_at, job.ended_at, job.wait_seconds) for job in run.jobs], len(run.evictions)
