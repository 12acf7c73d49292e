"""Who may take or move whose work. A unit is a tuple of replicas of one job."""

from math import inf

from tests.support.checker.room import Room
from tests.support.checker.world import GPU, charge_of, minus, plus, within


class Rules:
    """The rights of one job under one rule, in the world as it is now."""

    def __init__(self, world, shares, job, rule):
        self.world, self.shares, self.job, self.rule = world, shares, job, rule
        self.held, self.strict = Room(world, world.running).held, world.mode == "strictPriority"
        self.price = tuple(asked * world.step_of(job) for asked in job.price)

    def branches(self, job):
        """Ours and theirs, or None for a job of our own leaf."""
        for ours, theirs in zip(self.job.queue.path[::-1], job.queue.path[::-1], strict=False):
            if ours is not theirs:
                return ours, theirs
        return None

    def may_ask(self, step):
        leaf = self.job.queue
        if self.rule in ("consolidate", "preempt"):
            return self.rule == "preempt" or self.job.preemptible
        if self.rule == "inQuotaReclaim" and self.world.mode == "disabled":
            return False
        return within(plus(self.held[leaf], step), map(max, self.shares.fair[leaf], self.shares.deserved[leaf]))

    def is_candidate(self, replica):
        job = replica.job
        if job is self.job or not job.preemptible or -replica.since < job.queue.min_runtime:
            return False
        if self.rule == "preempt":
            return job.queue is self.job.queue and job.priority < self.job.priority
        if self.rule == "reclaim":
            pair = self.branches(job)
            return pair is not None and self._is_liable(*pair, self.held[pair[1]], self.price)
        return True

    def objection(self, step, lost, moved):
        """Why the step may not have these victims, or None. `lost` is in the order taken."""
        if not self.may_ask(step):
            return "the job may not ask"
        if not all(self.is_candidate(each) for unit in (*lost, *moved) for each in unit):
            return "a victim is not a candidate"
        if not self.may_move(step, moved):
            return "a move is not allowed"
        if not all(self.may_lose(unit, step, lost[:index], lost) for index, unit in enumerate(lost)):
            return "a loss is not allowed"
        return None

    def may_move(self, step, moved):
        restarted = 0
        for unit in moved:
            if pair := self.branches(unit[0].job):
                ours, theirs = pair
                in_quota = within(self.held[theirs], theirs.quota)
                if self.world.mode != "disabled" and theirs.priority > ours.priority and (in_quota or self.strict):
                    return False
                borrows = not within(plus(self.held[ours], step), ours.quota)
                if borrows and in_quota and not (self.strict and theirs.priority < ours.priority):
                    restarted += charge_of(unit)[GPU]
        return restarted <= step[GPU]

    def may_lose(self, unit, step, earlier, lost):
        if self.rule in ("consolidate", "preempt"):
            return self.rule == "preempt"
        if not (pair := self.branches(unit[0].job)):
            return False
        return self._is_owed(*pair, unit, step, earlier, lost) or (
            self.outranks(unit[0].job, step) and self._keeps_floors(pair[1], unit, earlier)
        )

    def outranks(self, job, step):
        pair = self.branches(job)
        if self.rule != "inQuotaReclaim" or not pair or pair[0].priority <= pair[1].priority:
            return False
        ours = [queue for queue in self.job.queue.path if pair[0] in queue.path]
        return self.strict or all(within(plus(self.held[queue], step), queue.quota) for queue in ours)

    def _left(self, queue, gone):
        return minus(
            self.held[queue], charge_of(each for unit in gone for each in unit if queue in each.job.queue.path)
        )

    def _is_liable(self, ours, theirs, they_hold, step):
        return not within(they_hold, self.shares.entitlement[theirs]) or (
            not within(they_hold, theirs.quota) and within(plus(self.held[ours], step), ours.quota)
        )

    def _is_owed(self, ours, theirs, unit, step, earlier, lost):
        before, charge = self._left(theirs, earlier), charge_of(unit)
        if not self._is_liable(ours, theirs, before, step):
            return False
        if self._place(theirs, minus(before, charge), before) < self._place(
            ours, self.held[ours], plus(self.held[ours], step)
        ):
            return False
        we_end, they_end = plus(self._left(ours, lost), step), self._left(theirs, lost)
        for r, (our_share, their_share) in enumerate(
            zip(self.shares.fair[ours], self.shares.fair[theirs], strict=True)
        ):
            if (step[r] or charge[r]) and their_share and we_end[r] > our_share:
                saturation = we_end[r] / our_share if our_share else inf
                if saturation >= they_end[r] / their_share:
                    return False
        return True

    def _place(self, queue, now, then):
        """Its place among its siblings. The lowest is served first."""
        entitlement = self.shares.entitlement[queue]
        full = [(pot if own == inf else own) or 1 for own, pot in zip(entitlement, self.shares.pot, strict=True)]
        loads = [max(held / most for held, most in zip(each, full, strict=True)) for each in (then, now)]
        borrows = not (within(now, queue.quota) and within(then, queue.quota))
        return -queue.priority * self.strict, borrows, -queue.priority, loads, entitlement[:3], queue.position

    def _keeps_floors(self, theirs, unit, earlier):
        charge = charge_of(unit)
        return not any(
            charge[r] and left < queue.floor[r]
            for queue in unit[0].job.queue.path
            if theirs in queue.path
            for r, left in enumerate(self._left(queue, [*earlier, unit]))
        )
