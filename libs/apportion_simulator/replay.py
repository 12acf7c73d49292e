"""One shard on a virtual clock, with the same scheduler and applier as the services.

This is a discrete-event simulation. A heap has the future events: arrivals, exits, and the times at which a minimum
runtime ends or a job becomes due a hold. The clock jumps from one such *moment* to the next. At each, the events come
first. Then placement and preemption take turns, in no time, until neither has a plan that the applier commits.

With one node, a grace period of a minute, and `high` allowed to evict `low`:

    0:00  low arrives and starts. Its exit is scheduled for 4:00.
    1:00  high arrives. Preemption evicts low, whose exit is scheduled for 1:01.
    1:01  low exits, and high starts. Its exit is scheduled for 3:01.
    3:01  high exits, and low starts again from the beginning.

The exit at 4:00 is still in the heap, but its allocation has gone. Events are not removed when that happens: each has
a test of whether it is still relevant, and the clock skips those that are not.
"""

import heapq
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from itertools import count, islice
from typing import NamedTuple

from apportion.cluster import Cluster
from apportion.cluster import Job as JobSpec
from apportion.durations import milliseconds
from apportion.errors import ApportionError, BadInputError
from apportion.pipelines.arrays import as_written, expanded
from apportion.queues import terms, tree
from apportion_engine import (
    LONG_AGO_MS,
    NEVER,
    Allocation,
    Applier,
    FileGates,
    Job,
    Mode,
    Observer,
    Scheduler,
    State,
    changes,
    load_without_gates,
    require_few_replicas,
    translate,
)

StopDelay = Callable[[Allocation], int] | None
"""How many milliseconds a replica takes to exit once it is told to. None is its whole grace period."""

_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
_MAX_TURNS_IN_A_MOMENT = 10_000
_HALF_LIVES_TO_SETTLE = 5
_LEAST_RECHECK_MS = 60_000


class _Event(NamedTuple):
    time_ms: int
    serial: int
    is_relevant: Callable[[], bool]
    action: Callable[[], None]


def replays(cluster: Cluster, stop_delay: StopDelay = None, unix_ms: int = 0) -> dict[str, "Replay"]:
    """One for each shard. Raises BadInputError if the cluster is inconsistent."""
    cluster = expanded(cluster)
    require_few_replicas(cluster)
    jobs = sorted(terms.applied_to(cluster).jobs, key=lambda job: job.arrival)
    start = cluster.model_copy(update={"jobs": [job for job in jobs if not job.arrival]})
    ids = count(1)
    gates, states = FileGates(cluster.model_copy(update={"jobs": jobs})), load_without_gates(start, ids, unix_ms)
    by_shard = {shard: Replay(state, jobs, ids, stop_delay, gates) for shard, state in states.items()}
    by_queue = {queue: replay for replay in by_shard.values() for queue in replay.state.tree.by_name}
    parents = tree.a_child_of_each_parent(cluster.queues)
    queues = {queue.name: queue for queue in cluster.queues}
    terms_of, ids_of = terms.of_queues(queues), defaultdict[str, list[int]](list)  # By job or array.
    for job_id, job in enumerate(jobs):
        ids_of[as_written(job).name].append(job_id)
    written = [as_written(jobs[job_ids[0]]) for job_ids in ids_of.values()]
    for job, most in terms.past_waiting((it for it in written if not it.arrival), queues):
        for job_id in ids_of[job.name]:
            replay = by_queue[jobs[job_id].queue]
            replay.at(0, partial(replay.refuse, job_id, most))
    for job in (it for it in written if it.arrival):
        tree.require_leaf(job.name, job.queue, by_queue, parents)
        _require_new(job)
        most_waiting = None if terms.is_exempt(job) else terms_of[job.queue].waiting
        replay = by_queue[job.queue]
        replay.at(milliseconds(job.arrival), partial(replay.submit, ids_of[job.name], most_waiting))
    return by_shard


def _require_new(job: JobSpec) -> None:
    members = job.array.members if job.array else []
    if job.running or any(it.running for it in members):
        raise BadInputError(f"job {job.name!r}: is running before its arrival; remove 'running' or 'arrival'")
    if any(it.queue not in (None, job.queue) for it in members):
        raise BadInputError(f"job {job.name!r}: a member is moved before it arrives; remove its 'queue', or 'arrival'")


def moments_of_all(observers: Mapping["Replay", Observer], until_ms: int) -> Iterator["Replay"]:
    """Run the shards, and yield each after each of its moments. They share one clock if their gates join them."""
    running = {replay: replay.moments(observer, until_ms) for replay, observer in observers.items()}
    for replay, moments in running.items():
        yield from (replay for _ in islice(moments, 1 if replay.gates.joins_shards else None))
    while (replay := min(running, key=Replay.next_moment_ms)).next_moment_ms() <= min(until_ms, NEVER - 1):
        next(running[replay])
        yield replay


class Replay(Applier):
    """An applier that also stands in for the agents, the clock and the two proposers."""

    def __init__(
        self, state: State, specs: list[JobSpec], ids: Iterator[int], stop_delay: StopDelay, gates: FileGates
    ) -> None:
        super().__init__(state, ids, Observer())
        self.gates = gates
        gates.watch(self)
        self._specs, self._stop_delay = specs, stop_delay or (lambda allocation: state.grace_ms(allocation.job))
        self.scheduler = Scheduler(state, Mode.SIMULATED)
        self.refusals: dict[int, str] = {}  # Why each job was refused at its arrival.
        self._events: list[_Event] = []
        self._serials = count()
        self._saved_ms: dict[Job, dict[int, int]] = {}  # By replica: how much of its duration a checkpoint has kept.
        self._last_moment_ms = 0
        self._last_news_ms = 0  # When anything but past usage last changed.
        for allocation in state.allocations.values():
            self._schedule_end(allocation)
        for job in state.jobs.values():
            gates.arrive(self, job)
            self._schedule_hold_check(job)

    def at(
        self, time_ms: int, action: Callable[[], None] = lambda: None, is_relevant: Callable[[], bool] = lambda: True
    ) -> None:
        """Schedule an event. Events of one time run in the order in which they were scheduled."""
        heapq.heappush(self._events, _Event(max(time_ms, self.now_ms), next(self._serials), is_relevant, action))

    def moments(self, observer: Observer, until_ms: int) -> Iterator[int]:
        """Run the replay, and yield the time of each moment once it is complete."""
        self._observer = observer  # At once, since another shard's first moment may cancel a job of this one.
        return self._moments(until_ms)

    def _moments(self, until_ms: int) -> Iterator[int]:
        self.reserve(self.state.reservations.reservations)
        for job in list(self.state.jobs.values()):
            self.finish_if_done(job)
        while True:
            if all(self._take_turn() for _ in range(_MAX_TURNS_IN_A_MOMENT)):
                raise ApportionError(f"the scheduler keeps making decisions at {self.now_ms} ms; this is a bug")
            self._schedule_patience_check()
            yield self.now_ms
            if (next_ms := self.next_moment_ms()) > min(until_ms, NEVER - 1):
                return
            self.now_ms = next_ms

    def next_moment_ms(self) -> int:
        """NEVER if nothing more can happen."""
        while self._events and not self._events[0].is_relevant():
            heapq.heappop(self._events)
        return min(self.next_due_ms, self._events[0].time_ms if self._events else NEVER)

    def submit(self, job_ids: Sequence[int], most_waiting: terms.Term | None = None) -> None:
        """One job, or those of an array, which is accepted or refused whole."""
        for job_id in job_ids:
            self.apply(translate.job_added(self._specs[job_id], job_id, self.now_ms))
            self.gates.arrive(self, self.state.jobs[job_id])
        jobs = [self.state.jobs[job_id] for job_id in job_ids]
        if most_waiting and self.state.waiting_jobs(most_waiting.queue, jobs[0].record.user) > most_waiting.value:
            for job_id in job_ids:
                self.refuse(job_id, most_waiting)
        for job in jobs:
            self._schedule_hold_check(job)
            self.finish_if_done(job)

    def refuse(self, job_id: int, most_waiting: terms.Term) -> None:
        """The job has been added, so that the report has it. It leaves before the scheduler has seen it."""
        if job := self.state.jobs.get(job_id):
            self.refusals[job_id] = terms.too_many_waiting(job.record.user, most_waiting)
            self.cancel(job)

    def apply(self, change: changes.Change) -> None:
        allocations = self.state.allocations
        released = allocations[change.allocation] if isinstance(change, changes.Released) else None
        super().apply(change)
        self._last_news_ms = self._last_news_ms if isinstance(change, changes.UsageSet) else self.now_ms
        match change:
            case changes.HoldsPaused(until_ms=until_ms):
                self.at(until_ms, is_relevant=lambda: self.state.may_have_pending_jobs)
            case changes.Gated(jobs=jobs, reason=None):
                self.at(self.now_ms)
                for job in jobs:
                    self._schedule_hold_check(self.state.jobs[job])
            case changes.Placed(id=launched, nominated=False) | changes.Launched(allocation=launched):
                self._schedule_end(allocations[launched])
            case changes.Stopping(allocation=victim):
                self._save(allocations[victim])
                self._schedule_exit(
                    self.now_ms + self._stop_delay(allocations[victim]), allocations[victim], _SIGTERM_EXIT_CODE
                )
        if released:
            self._schedule_hold_check(released.job)

    def _schedule_end(self, allocation: Allocation) -> None:
        spec, since_ms = self._specs[allocation.job.id], allocation.since_ms
        saved = timedelta(milliseconds=self._saved_ms.get(allocation.job, {}).get(allocation.replica, 0))
        left = None if spec.duration is None else max(spec.duration - saved, timedelta(0))
        duration_ms, exit_code = translate.simulated_end(left, spec.exit_code, spec.time_limit)
        if duration_ms is not None:
            end_ms = (0 if since_ms == LONG_AGO_MS else since_ms) + duration_ms
            if spec.checkpoint_every and (left is None or duration_ms < milliseconds(left)):  # It will time out.
                self.at(
                    end_ms,
                    partial(self._save, allocation),
                    lambda: allocation.job.active.get(allocation.replica) is allocation,
                )
            self._schedule_exit(end_ms, allocation, exit_code)
        if (evictable_ms := allocation.protected_until_ms) > self.now_ms:
            self.at(evictable_ms, is_relevant=lambda: allocation.id in self.state.allocations)

    def unsaved_ms(self, allocation: Allocation) -> int:
        """How long it has run since its last checkpoint, or else since its start."""
        ran_ms, every_ms = self._ran_ms(allocation), allocation.job.record.checkpoint_ms
        return ran_ms % every_ms if every_ms else ran_ms

    def _ran_ms(self, allocation: Allocation) -> int:
        return self.now_ms - (0 if allocation.since_ms == LONG_AGO_MS else allocation.since_ms)

    def _save(self, allocation: Allocation) -> None:
        if saved_ms := self._ran_ms(allocation) - self.unsaved_ms(allocation):
            saved = self._saved_ms.setdefault(allocation.job, {})
            saved[allocation.replica] = saved.get(allocation.replica, 0) + saved_ms

    def _wakes_for_usage(self) -> bool:
        """Only while it can change who runs, and until it has settled. Otherwise no replay would ever end."""
        settled_ms = self._last_news_ms + _HALF_LIVES_TO_SETTLE * (self.state.settings.usage_half_life_ms or 0)
        return bool(self.state.backlog.by_shape and self.state.allocations) and self.now_ms < settled_ms

    def _schedule_exit(self, time_ms: int, allocation: Allocation, exit_code: int) -> None:
        self.at(time_ms, partial(self.exited, allocation, exit_code), lambda: allocation.id in self.state.allocations)

    def _schedule_hold_check(self, job: Job) -> None:
        """Stop the clock when the job is due a hold. The real preemption service notices that on a timer."""
        if (due_ms := job.waiting_since_ms + self.state.settings.hold_after_ms) > self.now_ms:
            self.at(due_ms, is_relevant=lambda: job.remaining > 0 and not (job.active or job.gate))

    def _schedule_patience_check(self) -> None:
        """A job may stop more work the longer it has waited. So look again, ever more rarely, while nothing happens."""
        now_ms = self._last_moment_ms = self.now_ms
        backlog, quiet_ms = self.state.backlog, self.state.ends.quiet_ms(self.now_ms)
        if backlog.by_shape and backlog.running and quiet_ms < self.state.settings.max_patience_ms:
            self.at(now_ms + max(quiet_ms // 4, _LEAST_RECHECK_MS), is_relevant=lambda: self._last_moment_ms == now_ms)

    def _take_turn(self) -> bool:
        """Run the due events, placement and preemption. Returns whether this moment needs another turn."""
        while self._events and self._events[0].time_ms <= self.now_ms:
            if (event := heapq.heappop(self._events)).is_relevant():
                event.action()
        self.gates.advance(self.now_ms)
        self.advance()
        while self._has_work() and self.commit_plan(self.scheduler.placement_round(self.now_ms)):
            self.advance()
        while self._has_work():
            if self.commit_plan(decisions := self.scheduler.preemption_round(self.now_ms)):
                return True
            if decisions or not self.scheduler.has_unsearched_jobs:  # A plan that was refused would only come again.
                break
        return self.next_moment_ms() <= self.now_ms

    def _has_work(self) -> bool:
        backlog = self.state.backlog
        return bool(backlog.by_shape or backlog.broken or self.state.holds or self.state.nominated)
