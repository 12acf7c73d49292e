"""Asking what the scheduler would do, without committing anything. The audit and `explain` use this.

with WhatIf(state, now_ms) as what_if:
    what_if.run_shard()
    vision.allocated[GPU]  # What the queue would get.
# The state is as it was.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain
from typing import Literal, NamedTuple, Self

from apportion_engine.actions.backfill import backfill, lend
from apportion_engine.actions.evict import decide_for, reclaim_between
from apportion_engine.applier.stops import on_reserved_nodes
from apportion_engine.model.columns import UNBOUNDED, plus, within
from apportion_engine.model.entities import LONG_AGO_MS, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.admission import exceeded_at_least
from apportion_engine.policy.class_rights import claims_of, exceeded_in_every_class
from apportion_engine.policy.eligibility import keeps_failing, stays_in_fair_share
from apportion_engine.policy.forecast import ends_make_room_as_soon
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import VictimGroup
from apportion_engine.policy.subtrees import outranks
from apportion_engine.records.decisions import Decision
from apportion_engine.scheduler import Mode, Scheduler
from apportion_engine.session import Session

_MAX_CYCLES = 4

Obstacle = Literal["tooLarge", "bounds", "failing", "fairShare"]
"""It would not fit the empty shard; exceed a limit or a quota; it keeps failing; or it would exceed the fair share."""


class Postponed(NamedTuple):
    """`for_known_ends` says that time limits free the room about as soon. Otherwise the job has not waited enough."""

    decision: Decision
    for_known_ends: bool


class WhatIf:
    """Whatever it runs stays in effect in the state until the `with` block ends. The shares stay those of its start."""

    def __init__(self, state: State, now_ms: int) -> None:
        self.state = state
        self._session, self._scheduler = Session(state, now_ms), Scheduler(state, Mode.INSTANT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.roll_back(0)

    def advance_to(self, now_ms: int) -> None:
        """Let minimum runtimes pass. No job ends meanwhile."""
        self._session.now_ms = now_ms

    def run_shard(self) -> None:
        """Run placement and preemption in turns, until nothing more happens or a few cycles have passed."""
        for _, others in on_reserved_nodes(self.state):  # Only a file has any.
            self._session.stop_all(others)
        list(self._scheduler.stale_holds.lift(self._session))
        for _ in range(_MAX_CYCLES):
            self._scheduler.place(self._session, UNBOUNDED)
            if not list(self._scheduler.make_room(self._session)):
                break
            if self.state.classes:  # A victim that accepts several classes now waits in each, which changes the shares.
                self._session.divide_again()

    def reclaim_between(self, waiting: Collection[Queue], running: Collection[Queue]) -> Iterator[Decision]:
        """Reclaim only for the jobs of some leaves, and only from others, one decision at a time."""
        self._session.nominates = True
        return reclaim_between(self._session, self._scheduler.tools, waiting, running)

    def start_first(self, job: Job) -> Decision | None:
        """How the job would start its next increment, if it came before all others."""
        if not self._could_ever_fit(job):
            return None
        session, tools = self._session, self._scheduler.tools
        in_held_room = chain(backfill(session, tools), lend(session, tools))
        return decide_for(session, tools, job) or next((it for it in in_held_room if it.job == job.id), None)

    def could_start(self, job: Job) -> bool:
        """Whether `start_first` finds a way. It changes nothing."""
        savepoint = self._session.savepoint()
        starts = self.start_first(job) is not None
        self._session.roll_back(savepoint)
        return starts

    def postponed(self, job: Job) -> Postponed | None:
        """The evictions or moves that the job could make, but puts off. It changes nothing."""
        session, savepoint, since_ms = self._session, self._session.savepoint(), job.waiting_since_ms
        had_a_hold = job in self.state.holds
        try:
            if self.start_first(job):
                return None
            if had_a_hold:
                session.lift_hold(job)
            before, job.waiting_since_ms = session.savepoint(), LONG_AGO_MS  # No job puts it off for ever.
            decision = self.start_first(job)
            job.waiting_since_ms = since_ms
            if not (decision and decision.victims) or decision.lifted_holds:
                return None
            session.roll_back(before)
            victims = [VictimGroup(self.state.jobs[it.job], (), (), is_minimum=False) for it in decision.victims]
            with_room = partial(self._scheduler.tools.sieve.nodes_with_room, session, job)
            return Postponed(decision, ends_make_room_as_soon(session, job, victims, with_room, had_a_hold))
        finally:
            job.waiting_since_ms = since_ms
            session.roll_back(savepoint)

    def obstacle(self, job: Job, gpu_class: str | None = None) -> Obstacle | None:
        """What keeps the job from reclaiming, whatever other queues run: in that class, or else anywhere."""
        session = self._session
        if not self._could_ever_fit(job):
            return "tooLarge"
        if exceeded_at_least(job, session.layout.fit(job.shape), gpu_class) or exceeded_in_every_class(session, job):
            return "bounds"
        if keeps_failing(session, job):
            return "failing"
        return None if self._in_any_claim(job, gpu_class, partial(stays_in_fair_share, session, job)) else "fairShare"

    def may_reclaim_from(self, job: Job, queue: Queue, gpu_class: str | None) -> bool:
        preemptor = partial(Preemptor, self._session, job, "reclaim", queue.leaves())
        return self._in_any_claim(job, gpu_class, lambda: preemptor().victim_leaves())

    def is_outranked(self, ours: Queue, theirs: Queue) -> bool:
        """Whether their subtree comes before ours however much it uses, so that ours can take nothing from it."""
        return outranks(self.state.settings.in_quota_reclaim, theirs, theirs, ours, stays_in_quota=lambda _: False)

    def fits_in_total_without(self, job: Job, queue: Queue, gpu_class: str | None) -> bool:
        """Whether all nodes of the shard, or of the class, together would have enough if that queue ran nothing."""
        layout, classes = self._session.layout, self.state.classes
        tree = classes.trees[gpu_class] if gpu_class else self.state.tree
        others = [tree.allocated(column) - own for column, own in enumerate(queue.in_class(gpu_class).allocated)]
        return within(plus(others, layout.estimate(job)), classes.capacity[gpu_class] if gpu_class else layout.capacity)

    def _in_any_claim(self, job: Job, gpu_class: str | None, test: Callable[[], object]) -> bool:
        return any(self._session.in_each((gpu_class,) if gpu_class else claims_of(self._session, job), test))

    def _could_ever_fit(self, job: Job) -> bool:
        return self._session.layout.fit(job.shape).could_ever_fit(job.increment)
