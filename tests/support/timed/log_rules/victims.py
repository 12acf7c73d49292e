"""What a decision's victims may cost, and which jobs may have none: those that keep failing, or would strike back."""

from collections import Counter
from math import inf

from tests.support.checker.known_ends import must_wait_for_ends, soon_after
from tests.support.checker.rules import Rules
from tests.support.checker.shard_model import charge_of
from tests.support.checker.times import loss_of

HEALTHY_RUN_MS = 600_000
_FAILURES_IN_A_ROW = 3
_DAMPED_FOR_MS = 3_600_000


class Victims:
    def __init__(self, history, check, counts):
        self._history, self._check, self._counts = history, check, counts
        self._evicted_ms = {}  # By (victim, preemptor).
        self._failures, self._pauses, self._counted_pauses = Counter(), {}, {}

    def forget_evictions(self):
        """The settings have changed, or the ledger has restarted. Nothing else ends damping early."""
        self._evicted_ms.clear()

    def paused(self, job, until_ms):
        self._pauses[job] = until_ms

    def ended(self, attempt, outcome):
        """Replicas that fail during one pause count once."""
        history, job = self._history, attempt.job
        if attempt.phase != "nominated" and history.clock() - attempt.since_ms >= HEALTHY_RUN_MS:
            self._failures[job] = 0
        if outcome == "failed" and self._counted_pauses.get(job) != self._pauses.get(job):
            self._failures[job] += 1
            self._counted_pauses[job] = self._pauses[job]
            self._counts["three failures in a row"] += self._failures[job] == _FAILURES_IN_A_ROW

    def stopping(self, attempt):
        if preemptor := self._history.jobs.get(attempt.stop.for_job):
            self.check_is_not_failing(preemptor, f"stops {attempt.job.name}")
            if attempt.stop.cause == "evicted":
                self._evicted_ms[attempt.job, preemptor] = attempt.stop.at_ms

    def check_is_not_failing(self, job, what):
        history = self._history
        is_healthy = self._failures[job] < _FAILURES_IN_A_ROW or any(
            history.clock() - it.since_ms >= HEALTHY_RUN_MS for it in history.attempts_in("live", of=job)
        )
        self._check(is_healthy, "poison job", f"{job.name} keeps failing, and {what}")

    def decided(self, logged, decision, is_up_to_date):
        history, check = self._history, self._check
        world, job, evicted, moved = history.world(), history.modelled(logged), [], []
        for victim in decision.victims:
            other = history.jobs[victim.job]
            own = world.replicas_of(history.modelled(other))
            group = tuple(it for it in own if (it.number, it.node.name) in victim.replicas)
            (moved if victim.moves_to else evicted).append(group)
            strikes_back = history.clock() < self._evicted_ms.get((logged, other), -inf) + _DAMPED_FOR_MS
            check(not strikes_back, "loop", f"{job.name} and {other.name} evict each other")
        places = (history.place(logged, it.node, it.gpus, it.pooled) for it in decision.placements)
        rules, charge = Rules(world, None, job, decision.rule), charge_of(map(history.replica, places))
        # In a class, whose work may restart goes by its terms. The plans' checker has that.
        check(
            (rules.may_lose if decision.gpu_class else rules.may_move)(charge, moved),
            "lost work",
            f"{job.name} may not move those jobs",
        )
        self._counts["moves that lose work"] += bool(loss_of(*moved))
        victims = [each for group in (*evicted, *moved) for each in group]
        if decision.rule == "preempt":
            is_allowed = all(map(rules.is_candidate, victims)) and not rules.takes_the_minimum_of_an_equal([victims])
            check(is_allowed, "entitlement", f"{job.name} takes too much from its own queue")
            self._counts["shrinks"] += any(each.job.priority == job.priority for each in victims)
        if is_up_to_date and not 0 < len(world.replicas_of(job)) < job.minimum:
            self._check_known_ends(logged, decision, world, victims)

    def _check_known_ends(self, logged, decision, world, victims):
        """Others may take the room when it comes, so a job that has waited so long already needs a hold to wait on."""
        history = self._history
        soon_ms = 1000 * soon_after(max(each.job.grace for each in victims))
        if logged in history.holds or history.clock() - logged.waiting_since_ms < soon_ms:
            lifted = [logged, *map(history.jobs.get, decision.lifted_holds)]
            taken = list(map(history.replica, [*history.held_places(but_for=lifted), *history.attempts_in("overdue")]))
            must_wait = must_wait_for_ends(world, history.modelled(logged), victims, taken)
            self._check(not must_wait, "lost work", f"{logged.name} has victims, though known ends make room as soon")
