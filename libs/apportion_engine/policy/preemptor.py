"""Who may evict or move whom. The search for victims and the ledger's recheck both ask a `Preemptor`.

A preemptor is a waiting job that wants victims, and this class holds its rights under one rule. It answers
at three levels, from coarse to fine:

1. `may_take_from(leaf)`: may this queue's jobs be victims at all?
2. `may_disturb(job)` and `may_stop(allocation)`: is this job preemptible, and past its minimum runtime?
3. `allows(scenario)`: is this whole set of evictions and moves legal?

For example, `vision` uses 2 of its quota of 8 GPUs and asks for 4 more, while `batch` uses 14 with a quota of 8 and an
entitlement of 10. Under "reclaim", it may take from `batch`, which is above its entitlement. It may evict 4 jobs of one
GPU there, since `batch` is still above 10 before each. `subtrees.py` says what "ours" and "theirs" mean.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from apportion.views import Rule
from apportion_engine.model.columns import GPU, UNBOUNDED, Charge, plus, total, within
from apportion_engine.model.ends import Patience
from apportion_engine.model.entities import Allocation, Job
from apportion_engine.model.queues import Queue
from apportion_engine.policy import subtrees
from apportion_engine.policy.class_rights import OtherClaims
from apportion_engine.policy.eligibility import may_shrink_others
from apportion_engine.policy.loss import has_saved_work, loss_of
from apportion_engine.policy.queue_order import order_key
from apportion_engine.policy.scenario import Justification, Scenario, VictimGroup
from apportion_engine.session import Session

_Usage = dict[Queue, list[int]]
_QUEUE_AND_CHARGE = attrgetter("job.queue", "charge")


class _UnsavedWork(NamedTuple):
    """All that the rule on past usage asks of a victim that has reached no checkpoint."""

    began_during_the_wait: bool
    is_a_loss: bool


class Preemptor:
    """It judges by each queue's `usage` at the moment that it is made, so tentative changes do not sway it.

    It can be asked only about the leaves that it is given, or `include`s. With `moves_anyone`, an in-quota reclaim may
    also move jobs that it could not evict. It allows no victims that together lose more than `most_loss`, or that
    its `patience` spares.

    If the session is in a GPU class, then usage, quotas and shares are those of the class.
    """

    def __init__(
        self,
        session: Session,
        job: Job,
        rule: Rule,
        leaves: Iterable[Queue] = (),
        moves_anyone: bool = False,
        most_loss: int = UNBOUNDED,
        patience: Patience | None = None,
    ) -> None:
        self.job, self.rule, self.shares, self.most_loss = job, rule, session.shares, most_loss
        self.patience = patience
        self._now_ms, self._leaves = session.now_ms, dict[Queue, None]()
        self._mode, self._max_move_loss_ms = (
            session.state.settings.in_quota_reclaim,
            session.state.settings.max_move_loss_ms,
        )
        self._evicted_for = session.state.damping.of(job.id, session.now_ms).evicted_for
        self._without_past_usage = self.shares[session.state.tree.root].without_past_usage
        self._shrinks_others = may_shrink_others(job)
        self._just_evicted_for = session.evicted_for
        self._protected_until_ms = session.state.protected_until_ms
        self.moves_anyone = moves_anyone or rule == "consolidate"
        self.reclaims = rule in ("reclaim", "inQuotaReclaim")
        self.strict_priority = self._mode == "strictPriority"
        self.estimate = session.layout.estimate(job)
        self.gpu_class, self.usage = session.gpu_class, dict[Queue, list[int]]()
        self._subtrees: dict[Queue, tuple[Queue, Queue]] = {}
        self._other_claims = OtherClaims(session, self.subtrees) if self.reclaims and session.state.classes else None
        self._note_usage(job.queue)
        self.include(leaves)

    def include(self, leaves: Iterable[Queue]) -> None:
        """The queues must use what they did when it was made."""
        for leaf in leaves:
            self._leaves[leaf] = None
            self._note_usage(leaf)

    def _note_usage(self, leaf: Queue) -> None:
        for queue in leaf.path:
            if queue not in self.usage:
                self.usage[queue] = self.terms(queue).allocated.copy()
                if self._other_claims:
                    self._other_claims.include(queue)

    def terms(self, queue: Queue) -> Queue:
        """What has the queue's quota and floor for this preemptor."""
        return queue.in_class(self.gpu_class)

    def group(self, allocations: Sequence[Allocation], is_minimum: bool) -> VictimGroup:
        counted = [it for it in allocations if it.node.gpu_class == self.gpu_class] if self.gpu_class else allocations
        charge = counted[0].footprint.charge if len(counted) == 1 else total(it.footprint.charge for it in counted)
        return VictimGroup(allocations[0].job, tuple(allocations), charge, is_minimum)

    def subtrees(self, leaf: Queue) -> tuple[Queue, Queue]:
        """Ours and theirs."""
        if leaf not in self._subtrees:
            self._subtrees[leaf] = subtrees.subtrees(self.job.queue, leaf)
        return self._subtrees[leaf]

    def victim_leaves(self) -> list[Queue]:
        return list(filter(self.may_take_from, self._leaves))

    def may_take_from(self, leaf: Queue) -> bool:
        ours, theirs = self.subtrees(leaf)
        if self.rule == "preempt":
            return ours is theirs
        if self.moves_anyone:
            return True
        if ours is not theirs and self._borrows_above(ours, theirs, self.usage[theirs], self.estimate):
            return True
        return self.outranks(leaf, self.estimate)

    def may_disturb(self, job: Job) -> bool:
        """For a job of a leaf that it may take from. A job never evicts one that it was itself evicted for."""
        if job.id in self._evicted_for or (self.job.id, job.id) in self._just_evicted_for:
            return False
        if not job.record.preemptible or job is self.job:
            return False
        if self.gpu_class and all(each.node.gpu_class != self.gpu_class for each in job.active.values()):
            return False
        return self.rule != "preempt" or job.record.priority < self.job.record.priority + self._shrinks_others

    def may_stop_whole(self, job: Job) -> bool:
        """Whether a job that it may disturb can lose its minimum too, and not only its elastic replicas."""
        return self.rule != "preempt" or job.record.priority < self.job.record.priority

    def loss(self, victim: VictimGroup) -> int:
        return loss_of(victim.allocations, self._now_ms)

    def may_stop(self, allocation: Allocation) -> bool:
        """Whether it may be evicted or moved: it has been launched, and its minimum runtime is over."""
        if allocation.phase == "nominated":
            return False
        imported = self._protected_until_ms
        until_ms = imported(allocation, self.job, self.rule) if imported else allocation.protected_until_ms
        return until_ms <= self._now_ms or until_ms == allocation.since_ms  # The ledger's clock may be ahead of ours.

    def outranks(self, leaf: Queue, charge: Charge) -> bool:
        if self.rule != "inQuotaReclaim":
            return False
        stays_in_quota = partial(self._stays_in_quota, charge=charge)
        return subtrees.outranks(self._mode, self.job.queue, *self.subtrees(leaf), stays_in_quota)

    def allows(self, scenario: Scenario) -> bool:
        """True if it breaks no gang and `allows_victims` accepts it. It must be in effect in the session."""
        evicted = scenario.evicted
        if any(victim.job.is_broken for victim in evicted):
            return False
        return self.allows_victims(scenario.charge, evicted, scenario.moved)

    def allows_victims(self, charge: Charge, evicted: Sequence[VictimGroup], moved: Collection[VictimGroup]) -> bool:
        """Whether an increment with this charge may have these victims. It does not look at the state."""
        if not evicted and not moved:  # An earlier decision's victims have freed enough.
            return True
        if not self._can_afford((*evicted, *moved)):
            return False
        return self._may_ask(charge) and self.may_move(charge, moved) and self.justify(charge, evicted) is not None

    def may_evict_alone(self, victim: VictimGroup) -> bool:
        return self._can_afford((victim,)) and self.justify(self.estimate, [victim]) is not None

    def justify(self, charge: Charge, evicted: Sequence[VictimGroup]) -> list[Justification] | None:
        """Why each of these evictions, in the order chosen, is allowed. None if one of them is not."""
        if self.rule == "preempt":
            if any(victim.is_minimum and not self.may_stop_whole(victim.job) for victim in evicted):
                return None
            return ["jobPriority" if self.may_stop_whole(victim.job) else "shrink" for victim in evicted]
        if not self.reclaims:
            return None if evicted else []
        what_counts = _QUEUE_AND_CHARGE if self._without_past_usage is None else self._queue_charge_and_unsaved_work
        runs = [list(run) for _, run in groupby(evicted, what_counts)]
        so_far: _Usage = {queue: self.usage[queue] for run in runs for queue in run[0].job.queue.path}
        in_the_end = so_far.copy()
        for run in runs:
            _subtract(in_the_end, run)
        justifications: list[Justification] = []
        for run in runs:
            # Every test only gets harder as a queue loses more. So if the first and the last of a run of equal victims
            # have the same justification, those between them do too.
            justify_nth = partial(self._justify_one, run[0], charge, so_far, in_the_end)
            first = justify_nth(0)
            alike = not run[1:] or first == justify_nth(len(run) - 1)
            found = [first] * len(run) if alike else list(map(justify_nth, range(len(run))))
            if None in found:
                return None
            justifications += filter(None, found)
            _subtract(so_far, run)
        if self._other_claims and not self._other_claims.allow(charge, evicted, justifications):
            return None
        return justifications

    def _can_afford(self, victims: Collection[VictimGroup]) -> bool:
        if self.most_loss != UNBOUNDED and sum(map(self.loss, victims)) > self.most_loss:
            return False
        patience = self.patience
        return not patience or all(patience.allows(self.loss(it), dict(it.charge).get(GPU, 1)) for it in victims)

    def _may_ask(self, charge: Charge) -> bool:
        leaf = self.job.queue
        if self.reclaims:
            return within(plus(self.usage[leaf], charge), self.shares[leaf].reclaim_ceiling)
        return self.rule == "preempt" or (self.rule == "consolidate" and self.job.record.preemptible)

    def _justify_one(
        self, victim: VictimGroup, charge: Charge, so_far: _Usage, in_the_end: _Usage, equal_before: int
    ) -> Justification | None:
        """`equal_before` victims just like this one have been evicted since `so_far`."""
        leaf = victim.job.queue
        their_usage = plus(so_far[self.subtrees(leaf)[1]], victim.charge, -equal_before)
        if bound := self._reclaimable(victim, charge, their_usage, in_the_end):
            return bound
        if self.outranks(leaf, charge) and self._keeps_floors(victim, so_far, equal_before + 1):
            return "queuePriority"
        return None

    def _reclaimable(
        self, victim: VictimGroup, charge: Charge, their_usage: list[int], in_the_end: _Usage
    ) -> Justification | None:
        """The three tests of ordinary reclaim."""
        ours, theirs = self.subtrees(victim.job.queue)
        our_usage, our_share, their_share = self.usage[ours], self.shares[ours], self.shares[theirs]

        # 1. They borrow. This is judged before the eviction, so the last gang to go may take them below their quota.
        bound = None if ours is theirs else self._borrows_above(ours, theirs, their_usage, charge)
        if not bound or self._rests_on_past_usage(victim, charge, their_usage):
            return None

        # 2. If they asked for these resources back, we would still be served first.
        strict, without_victim = self.strict_priority, plus(their_usage, victim.charge, -1)
        our_key = order_key(self.terms(ours), our_share, our_usage, plus(our_usage, charge), strict)
        if our_key > order_key(self.terms(theirs), their_share, without_victim, their_usage, strict):
            return None

        # 3. Where we end above our fair share, we end less far above it, in proportion, than they do.
        we_end_with = plus(in_the_end.get(ours, our_usage), charge)
        for column, _ in (*charge, *victim.charge):
            our_fair, their_fair = our_share.fair_share[column], their_share.fair_share[column]
            is_above = their_fair and we_end_with[column] > our_fair
            if is_above and we_end_with[column] * their_fair >= in_the_end[theirs][column] * our_fair:
                return None
        return bound

    def _rests_on_past_usage(self, victim: VictimGroup, charge: Charge, their_usage: list[int]) -> bool:
        """Whether only past usage lets it restart a victim that has saved nothing.

        Running lowers a queue's share. So two long jobs would otherwise evict each other in turns, and neither finish.
        For the same reason, a victim that started while this job waited keeps its turn, unless a quota is at stake.
        """
        (ours, theirs), leaf, plain = self.subtrees(victim.job.queue), self.job.queue, self._without_past_usage
        if plain is None or (unsaved := self._unsaved_work(victim)) is None:
            return False
        in_quota = self._stays_in_quota(ours, charge)
        if not in_quota and unsaved.began_during_the_wait:
            return True
        if not unsaved.is_a_loss:
            return False
        borrows = subtrees.borrows_above(self.terms(theirs), plain[theirs], their_usage, in_quota)
        return not (borrows and within(plus(self.usage[leaf], charge), plain[leaf].reclaim_ceiling))

    def _unsaved_work(self, victim: VictimGroup) -> _UnsavedWork | None:
        if has_saved_work(victim.allocations, self._now_ms):
            return None
        began_ms = min(each.since_ms for each in victim.allocations)
        return _UnsavedWork(began_ms >= self.job.waiting_since_ms, bool(self.loss(victim)))

    def _queue_charge_and_unsaved_work(self, victim: VictimGroup) -> object:
        return _QUEUE_AND_CHARGE(victim), self._unsaved_work(victim)

    def is_within_move_loss(self, charge: Charge, moved: Collection[VictimGroup]) -> bool:
        if not self._can_afford(moved):
            return False
        if not moved or (most_ms := self._max_move_loss_ms) is None:
            return True
        return most_ms > 0 and sum(map(self.loss, moved)) <= most_ms * dict(charge).get(GPU, 1)

    def may_move(self, charge: Charge, moved: Collection[VictimGroup]) -> bool:
        """A move restarts a job. So the work that it loses is limited, and two more limits protect other subtrees.

        Under `inQuotaReclaim`, a higher priority is not moved while it is within its quota, or with `strictPriority`
        at all. And a job that borrows may restart the work of in-quota subtrees only if nothing is lost, and at most as
        many GPUs of it as it asks for.
        """
        if not (all(victim.may_start_again for victim in moved) and self.is_within_move_loss(charge, moved)):
            return False
        restarted, strict = 0, self.strict_priority
        for victim in moved:
            ours, theirs = self.subtrees(victim.job.queue)
            if ours is theirs:
                if victim.is_minimum and not self.may_stop_whole(victim.job):
                    return False
                continue
            in_quota = self._stays_in_quota(theirs, ())
            if self._mode != "disabled" and theirs.spec.priority > ours.spec.priority and (in_quota or strict):
                return False
            is_outranked = strict and theirs.spec.priority < ours.spec.priority
            if not in_quota or is_outranked:
                continue
            if self.loss(victim) and not all(self._stays_in_quota(it, charge) for it in self.job.queue.up_to(ours)):
                return False
            restarted += 0 if self._stays_in_quota(ours, charge) else dict(victim.charge).get(GPU, 0)
        return restarted <= dict(charge).get(GPU, 0)

    def _borrows_above(self, ours: Queue, theirs: Queue, usage: list[int], charge: Charge) -> Justification | None:
        return subtrees.borrows_above(
            self.terms(theirs), self.shares[theirs], usage, self._stays_in_quota(ours, charge)
        )

    def _keeps_floors(self, victim: VictimGroup, usage: _Usage, times: int) -> bool:
        return all(
            usage[queue][column] - times * amount >= self.terms(queue).floor[column]
            for queue in victim.job.queue.up_to(self.subtrees(victim.job.queue)[1])
            for column, amount in victim.charge
        )

    def _stays_in_quota(self, queue: Queue, charge: Charge) -> bool:
        return within(plus(self.usage[queue], charge), self.terms(queue).quota)


def _subtract(usage: _Usage, equal_victims: list[VictimGroup]) -> None:
    victim = equal_victims[0]
    for queue in victim.job.queue.path:
        usage[queue] = plus(usage[queue], victim.charge, -len(equal_victims))
