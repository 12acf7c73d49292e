"""Who may stop or move whose work. The search for victims and the ledger's recheck both ask here.

Two leaves are compared by their branches: the two siblings at which their paths from the top of the tree part.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from apportion.views import Rule
from apportion_engine.model.columns import GPU, Charge, plus, total
from apportion_engine.model.jobs import Allocation, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.queue_order import standing, within

Ground = Literal["entitlement", "quota", "queuePriority", "jobPriority"]
"""Why a unit may be lost: what its branch is above, or what outranks it."""

_Held = dict[Queue, list[int]]
_KIND = attrgetter("job.queue", "charge")


class Unit(NamedTuple):
    """What a job gives up at once: one elastic extra, or its `core`, which is all that is left at its minimum."""

    job: Job
    allocations: tuple[Allocation, ...]
    charge: Charge
    core: bool


def unit_of(allocations: Sequence[Allocation], core: bool) -> Unit:
    first = allocations[0]
    charge = total(each.footprint.charge for each in allocations) if allocations[1:] else first.footprint.charge
    return Unit(first.job, tuple(allocations), charge, core)


class Outcome(NamedTuple):
    """`disturbed` is in the order taken. It gives a moved unit's new allocations, and a lost one none."""

    started: list[Allocation]
    disturbed: dict[Unit, list[Allocation]]

    @property
    def step(self) -> Charge:
        return total(allocation.footprint.charge for allocation in self.started)

    @property
    def lost(self) -> list[Unit]:
        return [unit for unit, new in self.disturbed.items() if not new]

    @property
    def moved(self) -> list[Unit]:
        return [unit for unit, new in self.disturbed.items() if new]


def step_price(state: State, job: Job) -> Charge:
    return tuple((column, amount * job.step) for column, amount in state.layout.fit(job.shape).price)


def fair_bound(leaf: Queue) -> list[int]:
    """What a leaf may reclaim up to."""
    return list(map(max, leaf.fair_share, leaf.deserved))


def may_reclaim(state: State, job: Job) -> bool:
    return within(plus(job.queue.allocated, step_price(state, job)), fair_bound(job.queue))


class Claim:
    """One step's right to disturb others under one rule, judged by what each queue holds when the claim is made.

    The shares must be current. It can be asked only about the leaves that it is made `among`. With `moves_anyone`, an
    in-quota reclaim may move work that it could not take.
    """

    def __init__(
        self, state: State, job: Job, rule: Rule, now_ms: int, among: Iterable[Queue], moves_anyone: bool = False
    ) -> None:
        self.job, self.rule, self._now_ms, self._among = job, rule, now_ms, list(among)
        self.reclaims = rule in ("reclaim", "inQuotaReclaim")
        self._moves_anyone = moves_anyone or rule == "consolidate"
        self._mode, self._made_way = state.settings.in_quota_reclaim, state.made_way
        self.strict = self._mode == "strictPriority"
        self.price = step_price(state, job)
        self.held = {queue: queue.allocated.copy() for leaf in (job.queue, *self._among) for queue in leaf.path}
        self._branches: dict[Queue, tuple[Queue, Queue]] = {}

    def branches(self, leaf: Queue) -> tuple[Queue, Queue]:
        """Ours and theirs. For the job's own leaf, both are that leaf."""
        if leaf not in self._branches:
            pairs = zip(reversed(self.job.queue.path), reversed(leaf.path), strict=False)
            self._branches[leaf] = next(((ours, theirs) for ours, theirs in pairs if ours is not theirs), (leaf, leaf))
        return self._branches[leaf]

    def allows(self, outcome: Outcome) -> bool:
        """Call it with the outcome's moves in a trial."""
        lost = outcome.lost
        return not any(unit.job.is_broken for unit in lost) and self.permits(outcome.step, lost, outcome.moved)

    def permits(self, step: Charge, lost: Sequence[Unit], moved: Collection[Unit]) -> bool:
        """All that `allows` asks but that no gang is broken. It does not look at the state."""
        if not lost and not moved:  # An earlier step's victims have left room enough.
            return True
        return self._may_ask(step) and self._may_move(step, moved) and self.grounds(step, lost) is not None

    def _may_ask(self, step: Charge) -> bool:
        if self.reclaims:
            return within(plus(self.held[self.job.queue], step), fair_bound(self.job.queue))
        return self.rule == "preempt" or (self.rule == "consolidate" and self.job.preemptible)

    def reached(self) -> list[Queue]:
        return list(filter(self.reaches, self._among))

    def reaches(self, leaf: Queue) -> bool:
        """Whether the leaf's jobs are candidates."""
        ours, theirs = self.branches(leaf)
        if self.rule == "preempt":
            return ours is theirs
        if self._moves_anyone:
            return True
        liable = ours is not theirs and self._liable(ours, theirs, self.held[theirs], self.price) is not None
        return liable or self.outranks(leaf, self.price)

    def may_disturb(self, job: Job) -> bool:
        """For a job of a leaf that the claim reaches. No victim answers the job that it has just made way for."""
        if self._made_way and (self.job.id, job.id) in self._made_way:
            return False
        return job.preemptible and job is not self.job and (self.rule != "preempt" or job.priority < self.job.priority)

    def has_run_enough(self, allocation: Allocation) -> bool:
        least_ms = allocation.job.queue.min_runtime_ms
        return not allocation.reserved and (not least_ms or self._now_ms - allocation.since_ms >= least_ms)

    def outranks(self, leaf: Queue, step: Charge) -> bool:
        ours, theirs = self.branches(leaf)
        if self.rule != "inQuotaReclaim" or self._mode == "disabled" or ours.spec.priority <= theirs.spec.priority:
            return False
        return self.strict or all(self._within_quota(queue, step) for queue in self.job.queue.up_to(ours))

    def grounds(self, step: Charge, lost: Sequence[Unit]) -> list[Ground] | None:
        """Why each of these losses, in the order taken, is allowed. None if one is not."""
        if self.rule == "preempt":
            return ["jobPriority"] * len(lost)
        if not self.reclaims:
            return None if lost else []
        runs = [list(run) for _, run in groupby(lost, _KIND)]
        before: _Held = {queue: self.held[queue] for run in runs for queue in run[0].job.queue.path}
        after = before.copy()
        for run in runs:
            _lose(after, run)
        grounds: list[Ground] = []
        for run in runs:
            # Every test only gets harder as a queue loses, so equal units share the ground of their first and last.
            ground_of = partial(self._ground, run[0], step, before, after)
            first = ground_of(0)
            alike = not run[1:] or first == ground_of(len(run) - 1)
            found = [first] * len(run) if alike else list(map(ground_of, range(len(run))))
            if None in found:
                return None
            grounds += filter(None, found)
            _lose(before, run)
        return grounds

    def _ground(self, unit: Unit, step: Charge, before: _Held, after: _Held, lost_earlier: int) -> Ground | None:
        """`lost_earlier` units just like this one have gone since `before`."""
        leaf = unit.job.queue
        theirs = self.branches(leaf)[1]
        if ground := self._owed(unit, step, plus(before[theirs], unit.charge, -lost_earlier), after):
            return ground
        if self.outranks(leaf, step) and self._keeps_floors(unit, before, lost_earlier + 1):
            return "queuePriority"
        return None

    def _may_move(self, step: Charge, moved: Iterable[Unit]) -> bool:
        """A move is a restart, so one that serves a borrower is bounded, and priority shields against it."""
        restarted = 0
        for unit in moved:
            ours, theirs = self.branches(unit.job.queue)
            if ours is theirs:
                continue
            in_quota = self._within_quota(theirs, ())
            if self._mode != "disabled" and theirs.spec.priority > ours.spec.priority and (in_quota or self.strict):
                return False
            unshielded = self.strict and theirs.spec.priority < ours.spec.priority
            if in_quota and not unshielded and not self._within_quota(ours, step):
                restarted += dict(unit.charge).get(GPU, 0)
        return restarted <= dict(step).get(GPU, 0)

    def _owed(self, unit: Unit, step: Charge, they_hold: list[int], after: _Held) -> Ground | None:
        """Their branch must still be liable, have the worse claim to the room, and end more saturated."""
        ours, theirs = self.branches(unit.job.queue)
        ground = None if ours is theirs else self._liable(ours, theirs, they_hold, step)
        if not ground:
            return None
        we_ask = standing(ours, self.held[ours], plus(self.held[ours], step), self.strict)
        if we_ask > standing(theirs, plus(they_hold, unit.charge, -1), they_hold, self.strict):
            return None
        we_hold = plus(after.get(ours, self.held[ours]), step)
        for column, _ in (*step, *unit.charge):
            our_share, their_share = ours.fair_share[column], theirs.fair_share[column]
            saturated = their_share and we_hold[column] > our_share
            if saturated and we_hold[column] * their_share >= after[theirs][column] * our_share:
                return None
        return ground

    def _liable(self, ours: Queue, theirs: Queue, they_hold: list[int], step: Charge) -> Ground | None:
        if not within(they_hold, theirs.entitlement):
            return "entitlement"
        return "quota" if not within(they_hold, theirs.quota) and self._within_quota(ours, step) else None

    def _keeps_floors(self, unit: Unit, held: _Held, times: int) -> bool:
        return all(
            held[queue][column] - times * amount >= queue.floor[column]
            for queue in unit.job.queue.up_to(self.branches(unit.job.queue)[1])
            for column, amount in unit.charge
        )

    def _within_quota(self, queue: Queue, step: Charge) -> bool:
        return within(plus(self.held[queue], step), queue.quota)


def _lose(held: _Held, equal_units: list[Unit]) -> None:
    unit = equal_units[0]
    for queue in unit.job.queue.path:
        held[queue] = plus(held[queue], unit.charge, -len(equal_units))
