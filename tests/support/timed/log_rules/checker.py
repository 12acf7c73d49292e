"""Passes a shard's log to the checks of the rules over time, which raise ViolationError."""

from apportion_engine import changes
from tests.support.timed.log_rules.held_room import HeldRoom
from tests.support.timed.log_rules.past_usage import PastUsage
from tests.support.timed.log_rules.reserved import Reserved
from tests.support.timed.log_rules.victims import Victims


class LogChecker:
    """Call `decided` before the entries of each decision that is committed, and `changed` for every entry.

    The log does not say under which rule a replica stops, or how it ends. So call `stopped` and `ended` after those.
    """

    def __init__(self, history, check, counts):
        self.history, self._counts, self._released = history, counts, None
        self.usage = PastUsage(history, check)
        self._held_room, self._reserved = HeldRoom(history, check, counts), Reserved(history, check, counts)
        self._victims = Victims(history, check, counts)

    def decided(self, decision, is_up_to_date):
        """One that was made on an older state need not be the best, and only has to be allowed."""
        job = self.history.jobs[decision.job]
        self._held_room.decided(job, decision)
        if is_up_to_date:
            self._reserved.decided(job, decision)
        if decision.rule in ("hold", "timedHold"):
            self._victims.check_is_not_failing(job, "gets a hold")
        if decision.victims and decision.placements:
            self._victims.decided(job, decision, is_up_to_date)

    def changed(self, change):
        history = self.history
        old_hold = history.holds.get(history.jobs[change.job]) if isinstance(change, changes.HoldSet) else None
        self._released = history.attempts[change.allocation] if isinstance(change, changes.Released) else None
        history.apply(change)
        match change:
            case changes.Placed():
                self._held_room.placed(history.attempts[change.id])
                self._reserved.starts(history.attempts[change.id])
            case changes.Launched():
                self._reserved.starts(history.attempts[change.allocation])
            case changes.Stopping():
                self._victims.stopping(history.attempts[change.allocation])
                self._reserved.leaves(history.attempts[change.allocation])
            case changes.Released():
                self.usage.ended(self._released)
                if self._released.phase == "nominated":
                    self._reserved.loses_nomination(self._released)
            case changes.HoldSet():
                self._held_room.held(history.holds[history.jobs[change.job]], old_hold)
            case changes.Backoff():
                self._victims.paused(history.jobs[change.job], change.until_ms)
            case changes.Configured():
                self._victims.forget_evictions()
            case changes.UsageSet() if history.model.half_life:
                self.usage.entered(change)
                self._counts["entries of past usage"] += 1

    def stopped(self, allocation, rule):
        if rule == "backfill":
            self._held_room.taken_back(self.history.attempts[allocation])
        elif rule == "reservation":
            self._reserved.stopped(self.history.attempts[allocation])

    def ended(self, outcome):
        self._victims.ended(self._released, outcome)

    def may_withdraw(self):
        """Whether the nomination that has just ended was in the way of a reservation, or was in lent room."""
        history, job = self.history, self._released.job
        is_in_the_way = self._reserved.is_being_cleared(job) or self._reserved.is_too_late(job)
        return is_in_the_way or any(history.has_lent(it, job) for it in history.holds.values())

    def at_rest(self):
        self._held_room.at_rest()
        self._reserved.at_rest()

    def restart(self):
        """A new ledger has taken over."""
        self._victims.forget_evictions()
        self.usage.restart()
        for attempt in self.history.attempts_in("overdue"):
            attempt.phase = "stopping"
