"""Only a reservation's queues run on its nodes, and before it others start there only as the rule allows."""

from tests.support.checker.plan_checker import check_last_resort
from tests.support.checker.reservations import is_at_risk, is_closed, is_forbidden, is_reserved


class Reserved:
    def __init__(self, history, check, counts):
        self._history, self._check, self._counts = history, check, counts
        self._cleared_ms = {}  # By job: when a replica of it last left a node that was forbidden to it.
        self._too_late_ms = {}  # By job: when it last lost a nomination for a node that had become closed to it.

    def decided(self, job, decision):
        """Only for a decision that was made on the present state."""
        history, model = self._history, self._history.model
        job = history.modelled(job)
        if decision.rule == "allocate" and any(
            is_at_risk(model, job, model.nodes[it.node]) for it in decision.placements
        ):
            occupancy = history.occupancy([*history.attempts.values(), *history.held_places()])
            check_last_resort(model, occupancy, job, len(decision.placements))

    def starts(self, attempt):
        """It has been placed, or launched."""
        model, job, node = self._facts(attempt)
        self._check(not is_closed(model, job, node), "reservation", f"{job.name} starts on {node.name}")
        if attempt.phase == "live":
            self._counts["starts before a reservation"] += is_at_risk(model, job, node)
            self._counts["starts in a reservation"] += is_reserved(model, node)

    def leaves(self, attempt):
        """It has been told to stop, or has lost its nomination."""
        if is_forbidden(*self._facts(attempt)):
            self._cleared_ms[attempt.job] = self._history.clock()

    def is_being_cleared(self, job):
        """Whether some of it is, or just now was, on a node that is forbidden to it."""
        its = self._history.attempts_in("nominated", "live", of=job)
        return self._cleared_ms.get(job) == self._history.clock() or any(is_forbidden(*self._facts(it)) for it in its)

    def loses_nomination(self, attempt):
        self.leaves(attempt)
        if is_closed(*self._facts(attempt)):
            self._too_late_ms[attempt.job] = self._history.clock()

    def is_too_late(self, job):
        """Whether some of it is, or just now was, nominated for a node on which it may no longer start."""
        its = self._history.attempts_in("nominated", of=job)
        return self._too_late_ms.get(job) == self._history.clock() or any(is_closed(*self._facts(it)) for it in its)

    def stopped(self, attempt):
        """It has been told to stop under the rule `reservation`. On another node, that is only with its gang."""
        history, (model, job, node) = self._history, self._facts(attempt)
        others = history.attempts_in("nominated", "live", of=attempt.job)
        could_stay = 1 + sum(not is_forbidden(*self._facts(it)) for it in others)
        is_broken = self.is_being_cleared(attempt.job) and could_stay < job.minimum
        self._check(is_forbidden(model, job, node) or is_broken, "reservation", f"{job.name} is stopped in vain")

    def at_rest(self):
        for attempt in self._history.attempts_in("nominated", "live"):
            is_there = is_forbidden(*self._facts(attempt))
            self._check(not is_there, "reservation", f"{attempt.job.name} stays on {attempt.node}")

    def _facts(self, attempt):
        model = self._history.model
        return model, self._history.modelled(attempt.job), model.nodes[attempt.node]
