"""A hold's start time is true, nothing that starts beside it delays its job, and lent room is given back."""

from tests.support.checker.reservations import is_closed
from tests.support.checker.shard_model import charge_of, plus, within


class HeldRoom:
    def __init__(self, history, check, counts):
        self._history, self._check, self._counts = history, check, counts
        self._claimant = None  # The job of the present decision, if it starts in its own held places.

    def decided(self, job, decision):
        hold = self._history.holds.get(job)
        places = [(it.node, it.gpus) for it in hold.places] if hold else None
        self._claimant = job if places == [(it.node, it.gpus) for it in decision.placements] else None

    def held(self, hold, before):
        """`before` is the hold that it replaces."""
        history, name = self._history, hold.job.name
        if hold.start_ms is None or (before and before.start_ms == hold.start_ms):
            return
        self._counts["timed holds"] += 1
        is_free = self._has_room(hold, self._there_at_the_start(hold))
        self._check(is_free, "backfill", f"the places of {name} may not be free at its start time")
        job, start = history.modelled(hold.job), hold.start_ms / 1000
        for it in history.model.reservations:
            is_closed = it.would_stop(job, start) and (it.is_active(start) or not job.preemptible)
            is_there = any(it.covers(history.model.nodes[place.node]) for place in hold.places)
            self._check(not (is_closed and is_there), "reservation", f"{name} is promised a node of {it.name}")
        if before and before.start_ms is not None:
            self._check(hold.start_ms < before.start_ms, "backfill", f"the start time of {name} is put off")
            self._counts["timed holds brought forward"] += 1

    def placed(self, attempt):
        for hold in self._history.holds.values():
            if attempt.id in hold.lent_to:
                self._check_loan(attempt)
            elif hold.start_ms is not None:
                self._check_timed(hold, attempt)
            elif attempt.job is not self._claimant:
                self._check_untimed(hold, attempt)

    def taken_back(self, attempt):
        """It has been told to stop under the rule `backfill`."""
        history, check, name = self._history, self._check, attempt.job.name
        hold = history.holds.get(history.jobs.get(attempt.stop.for_job))
        check(hold is not None, "backfill", f"{name} is stopped for a job that has no hold")
        # A gang stops whole, and a borrower that was only nominated has gone already.
        job, left = history.modelled(attempt.job), history.attempts_in("nominated", "live", of=attempt.job)
        with_it = [it for it in history.attempts.values() if _stops_with(it, attempt)]
        is_broken = sum(it.id not in hold.lent_to for it in (*left, *with_it) if it.job is attempt.job) < job.minimum
        was_lent = attempt.id in hold.lent_to or (is_broken and history.has_lent(hold, attempt.job))
        check(was_lent, "backfill", f"{name} was not lent its room")
        is_due = hold.start_ms is not None and history.clock() >= hold.start_ms - history.grace_ms(attempt.job)
        could_start = self._has_room(hold, self._but_for_borrowers(hold))
        check(is_due or could_start, "futile eviction", f"{name} is stopped, but {hold.job.name} cannot start yet")
        if attempt.since_ms < history.clock():
            is_allowed = self._may_take_back(hold, attempt, [*history.attempts_in("nominated", "live"), *with_it])
            check(is_allowed, "entitlement", f"{name} is within its quota, and {hold.job.name} is not")

    def at_rest(self):
        history = self._history
        for hold in history.holds.values():
            running = history.attempts_in("nominated", "live")
            if borrowers := [it for it in running if it.id in hold.lent_to]:
                others = [*history.attempts_in("overdue"), *history.held_places(but_for=[hold.job])]
                is_owed = all(self._may_take_back(hold, it, running) for it in borrowers)
                is_owed = is_owed and self._has_room(hold, [*self._but_for_borrowers(hold), *others])
                is_open = not any(is_closed(history.model, it.job, it.node) for it in map(history.replica, hold.places))
                is_late = is_owed and is_open and not self._has_room(hold, running)
                self._check(not is_late, "backfill", f"{hold.job.name} waits only for the jobs that it lent room to")

    def _check_loan(self, attempt):
        job = self._history.modelled(attempt.job)
        self._check(job.preemptible and not job.queue.min_runtime, "backfill", f"{job.name} cannot give room back")
        self._counts["loans"] += 1

    def _check_timed(self, hold, attempt):
        """It begins only when what is stopping on its node has had its grace."""
        history = self._history
        stopping = (it for it in history.attempts_in("stopping") if it.node == attempt.node)
        begin_ms = max([history.clock(), *(it.stop.at_ms + history.grace_ms(it.job) for it in stopping)])
        if history.end_ms(attempt, begin_ms) <= hold.start_ms:
            self._counts["starts that end before a hold"] += any(it.node == attempt.node for it in hold.places)
            return
        there = [it for it in self._there_at_the_start(hold) if it is not attempt]
        for other in history.holds.values():
            starts_first = other is not hold and other.start_ms is not None and other.start_ms <= hold.start_ms
            there += other.places if starts_first and attempt.id not in other.lent_to else ()
        delays = self._has_room(hold, there) and not self._has_room(hold, [*there, attempt])
        self._check(not delays, "backfill", f"{attempt.job.name} delays {hold.job.name}")

    def _check_untimed(self, hold, attempt):
        history = self._history
        others = [it for it in self._but_for_borrowers(hold) if it is not attempt]
        occupancy, replica = history.occupancy([*others, *hold.places]), history.replica(attempt)
        is_beside = occupancy.fits(replica) and occupancy.admits(replica.job, replica.node, replica.footprint)
        self._check(is_beside, "backfill", f"{attempt.job.name} takes what is held for {hold.job.name}")

    def _there_at_the_start(self, hold):
        return [it for it in self._but_for_borrowers(hold) if self._history.end_ms(it) > hold.start_ms]

    def _but_for_borrowers(self, hold):
        return [it for it in self._history.attempts_in("nominated", "live") if it.id not in hold.lent_to]

    def _has_room(self, hold, attempts):
        """Whether its job fits in its places, and is admitted, beside these."""
        occupancy = self._history.occupancy(attempts)
        for replica in map(self._history.replica, hold.places):
            if not (occupancy.fits(replica) and occupancy.admits(replica.job, replica.node, replica.footprint)):
                return False
            occupancy.add(replica)
        return True

    def _may_take_back(self, hold, borrower, running):
        """A queue that would be above its quota does not restart the work of a subtree within its own."""
        history = self._history
        our_path, their_path = (history.modelled(it).queue.path for it in (hold.job, borrower.job))
        usage, charge = history.occupancy(running).usage, charge_of(map(history.replica, hold.places))
        theirs = [queue for queue in their_path if queue not in our_path]
        if not theirs or not within(usage[theirs[-1]], theirs[-1].quota):
            return True
        return all(within(plus(usage[it], charge), it.quota) for it in our_path if it not in their_path)


def _stops_with(attempt, other):
    return attempt.stop and (attempt.stop.at_ms, attempt.stop.for_job) == (other.stop.at_ms, other.stop.for_job)
