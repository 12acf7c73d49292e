"""What a queue asks of the jobs that are submitted to it. The ledger, `plan` and `simulate` all judge jobs here.

Each term is that of the nearest queue up the tree that sets it. With

    - {name: lab, maxPriority: 10, defaultTimeLimit: 8h}
    - {name: debug, parent: lab, maxTimeLimit: 30m}

a job in `debug` that gives neither gets the priority 10 and 30 minutes, and one that asks for an hour is refused.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import NamedTuple

from apportion.callers import OWNER
from apportion.cluster import Cluster, Job, Queue
from apportion.durations import optional_milliseconds, write_duration
from apportion.errors import BadInputError
from apportion.jobs.indices import Indices
from apportion.queues import tree, webhooks
from apportion.words import counted

DEFAULT_PRIORITY: int = Job.model_fields["priority"].default


class Term(NamedTuple):
    """A value, and the queue that sets it. A length of time is in milliseconds."""

    value: int
    queue: str


class Terms(NamedTuple):
    max_priority: Term | None = None
    max_time_limit: Term | None = None
    default_time_limit: Term | None = None
    waiting: Term | None = None  # For one user, in the whole subtree of its queue.

    def refusal(self, priority: int | None, time_limit_ms: int | None) -> str | None:
        """Why a job that asks for these is refused, if it is. None is for what the job leaves out."""
        if priority is not None and (most := self.max_priority) and priority > most.value:
            return f"its priority {priority} is above {most.value}, the maxPriority of queue {most.queue!r}"
        if time_limit_ms and (most := self.max_time_limit) and time_limit_ms > most.value:
            asked, allowed = _length(time_limit_ms), _length(most.value)
            return f"its timeLimit {asked} is above {allowed}, the maxTimeLimit of queue {most.queue!r}"
        return None

    def settle(self, job: str, priority: int | None, time_limit_ms: int | None) -> tuple[int, int | None]:
        """The priority and the time limit that the job gets. Raises BadInputError."""
        if cause := self.refusal(priority, time_limit_ms):
            raise BadInputError(f"job {job!r}: {cause}; lower it, or leave it out")
        if priority is None:
            priority = min(DEFAULT_PRIORITY, self.max_priority.value) if self.max_priority else DEFAULT_PRIORITY
        limits_ms = (it.value for it in (self.default_time_limit, self.max_time_limit) if it)
        return priority, time_limit_ms or min(limits_ms, default=None)


NO_TERMS = Terms()


def of_queues(queues: Mapping[str, Queue]) -> dict[str, Terms]:
    """Raises BadInputError unless the queues form a forest, in which every job can meet the terms."""
    found: dict[str, Terms] = {}
    for queue in tree.top_down(queues):
        above = found[queue.parent] if queue.parent else NO_TERMS
        limits_ms = map(optional_milliseconds, (queue.max_time_limit, queue.default_time_limit))
        own = queue.max_priority, *limits_ms, queue.per_user.waiting if queue.per_user else None
        merged = (inherited if it is None else Term(it, queue.name) for it, inherited in zip(own, above, strict=True))
        found[queue.name] = Terms(*merged)
        _require_sound(queue, found[queue.name])
        webhooks.require_known_events(queue)
    return found


def given_priority(job: Job) -> int | None:
    return job.priority if "priority" in job.model_fields_set else None


def is_exempt(job: Job) -> bool:
    """In a file, a job that some cluster has accepted already."""
    has_begun = job.array and (job.array.ended or any(it.running or it.succeeded for it in job.array.members))
    return bool(job.accepted or job.running or job.succeeded or has_begun)


def applied_to(cluster: Cluster) -> Cluster:
    """Each job with the priority and the time limit that its queue gives it. Raises BadInputError."""
    by_queue = of_queues({queue.name: queue for queue in cluster.queues})
    if all(terms == NO_TERMS for terms in by_queue.values()):
        return cluster
    return cluster.model_copy(update={"jobs": [_settled(it, by_queue.get(it.queue, NO_TERMS)) for it in cluster.jobs]})


def past_waiting(jobs: Iterable[Job], queues: Mapping[str, Queue]) -> Iterator[tuple[Job, Term]]:
    """The jobs and whole arrays that `perUser.waiting` would refuse, if these came in turn and none started."""
    by_queue, waiting = of_queues(queues), Counter[tuple[str, str]]()
    for job in jobs if any(terms.waiting for terms in by_queue.values()) else ():
        user, most, more = user_of(job), by_queue.get(job.queue, NO_TERMS).waiting, _waiting_jobs(job)
        if most and not is_exempt(job) and waiting[most.queue, user] + more > most.value:
            yield job, most
        elif job.queue in queues:
            waiting.update({(name, user): more for name in tree.lineage(queues, job.queue)})


def _waiting_jobs(job: Job) -> int:
    if not (array := job.array):
        return int(not job.running and job.succeeded < job.replicas)
    started = sum(bool(it.running or it.succeeded == job.replicas) for it in array.members)
    return len(Indices(array.indices)) - len(Indices(array.ended) if array.ended else ()) - started


def too_many_waiting(user: str, most: Term) -> str:
    return f"{user} may have {counted(most.value, 'job')} waiting in queue {most.queue!r} (its perUser.waiting)"


def user_of(job: Job) -> str:
    return job.user or OWNER.name


def _settled(job: Job, terms: Terms) -> Job:
    if is_exempt(job):
        return job
    priority, limit_ms = terms.settle(job.name, given_priority(job), optional_milliseconds(job.time_limit))
    limit = job.time_limit or (limit_ms and timedelta(milliseconds=limit_ms))
    is_same = (priority, limit) == (job.priority, job.time_limit)
    return job if is_same else job.model_copy(update={"priority": priority, "time_limit": limit})


def _require_sound(queue: Queue, terms: Terms) -> None:
    """A default from further up is only cut to the maximum, so that a queue for short jobs need not repeat it."""
    for field, length in (("maxTimeLimit", queue.max_time_limit), ("defaultTimeLimit", queue.default_time_limit)):
        if length == timedelta(0):
            raise BadInputError(f"queue {queue.name!r}: a {field} of 0 would stop every job at once; leave it out")
    default, most = terms.default_time_limit, terms.max_time_limit
    if default and most and default.queue == queue.name and default.value > most.value:
        raise BadInputError(
            f"queue {queue.name!r}: its defaultTimeLimit {_length(default.value)} is above {_length(most.value)}, "
            f"the maxTimeLimit of queue {most.queue!r}"
        )


def _length(length_ms: int) -> str:
    return write_duration(timedelta(milliseconds=length_ms))
