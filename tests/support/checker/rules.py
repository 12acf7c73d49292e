"""Who may evict or move whom.

A `group` is a victim group: a tuple of replicas of one job. `charge` is what the preemptor's increment is charged.
"""

from collections import Counter
from math import inf

from tests.support.checker.occupancy import Occupancy
from tests.support.checker.shard_model import GPU, charge_of, minus, plus, within
from tests.support.checker.times import loss_of


class Rules:
    """What one pending job may do under one rule, in the present state of the model."""

    def __init__(self, model, shares, job, rule):
        self.model, self.shares, self.job, self.rule = model, shares, job, rule
        self.occupancy = Occupancy(model, model.running)  # The searches change it, and restore it.
        self.usage = {queue: tuple(usage) for queue, usage in self.occupancy.usage.items()}
        self._in_class = self.occupancy.in_class.copy()
        self.strict, self.increment = model.mode == "strictPriority", model.increment_of(job)
        self.estimate = tuple(amount * self.increment for amount in job.estimate)

    def subtrees(self, job):
        """Our subtree and the job's, where the paths of the two leaves part. None for a job of our own leaf."""
        for ours, theirs in zip(self.job.queue.path[::-1], job.queue.path[::-1], strict=False):
            if ours is not theirs:
                return ours, theirs
        return None

    def may_try(self, charge):
        leaf = self.job.queue
        if self.rule in ("consolidate", "preempt"):
            return self.rule == "preempt" or self.job.preemptible
        if self.rule == "inQuotaReclaim" and self.model.mode == "disabled":
            return False
        return within(plus(self.usage[leaf], charge), map(max, self.shares.fair[leaf], self.shares.deserved[leaf]))

    def is_candidate(self, replica):
        job = replica.job
        if job is self.job or not job.preemptible or -replica.since < job.queue.min_runtime:
            return False
        if self.rule == "preempt":
            return job.queue is self.job.queue and (job.priority < self.job.priority or self._may_shrink(job))
        if self.rule == "reclaim":
            pair = self.subtrees(job)
            return pair is not None and self._borrows(*pair, self.usage[pair[1]], self.estimate)
        return True

    def objection(self, charge, evicted, moved):
        """Why the increment may not have these victims, or None. `evicted` is in the order chosen."""
        if not self.may_try(charge):
            return "the job may not try this rule"
        if not all(self.is_candidate(each) for group in (*evicted, *moved) for each in group):
            return "a victim is not a candidate"
        if self.takes_the_minimum_of_an_equal([*evicted, *moved]):
            return "a job of equal priority loses more than its spare replicas"
        if not self.may_move(charge, moved):
            return "a move is not allowed"
        if not all(self.may_evict(group, charge, evicted[:index], evicted) for index, group in enumerate(evicted)):
            return "an eviction is not allowed"
        return None

    def may_move(self, charge, moved):
        return self.may_lose(charge, moved) and self.may_restart(charge, [(group, group) for group in moved])

    def may_lose(self, charge, moved):
        most = self.model.max_move_loss
        return not moved or (most and round(loss_of(*moved), 3) <= most * (charge[GPU] or 1))

    def may_restart(self, charge, moved):
        """A borrower may restart only work of subtrees within their quota that loses nothing, and at most as many GPUs
        of it as it starts itself. Each group is given as it is charged here, and whole."""
        restarted = 0
        for group, whole in moved:
            if pair := self.subtrees(group[0].job):
                ours, theirs = pair
                in_quota = within(self.usage[theirs], theirs.quota)
                if self.model.mode != "disabled" and theirs.priority > ours.priority and (in_quota or self.strict):
                    return False
                if in_quota and not (self.strict and theirs.priority < ours.priority):
                    if loss_of(whole) and not self.stays_in_quota_up_to(ours, charge):
                        return False
                    restarted += 0 if within(plus(self.usage[ours], charge), ours.quota) else charge_of(group)[GPU]
        return restarted <= charge[GPU]

    def stays_in_quota_up_to(self, ours, charge):
        path = (queue for queue in self.job.queue.path if ours in queue.path)
        return all(within(plus(self.usage[queue], charge), queue.quota) for queue in path)

    def takes_the_minimum_of_an_equal(self, groups):
        """Under `preempt`, which takes from equals only by `shrinkForWaiting`."""
        taken = Counter(each.job for group in groups for each in group if each.job.priority >= self.job.priority)
        return self.rule == "preempt" and any(len(self.model.replicas_of(it)) - taken[it] < it.minimum for it in taken)

    def _may_shrink(self, job):
        cannot_start = len(self.model.replicas_of(self.job)) < self.job.minimum
        return self.job.queue.shrinks and job.priority == self.job.priority and cannot_start

    def may_evict(self, group, charge, earlier, evicted):
        if self.rule in ("consolidate", "preempt"):
            return self.rule == "preempt"
        if not (pair := self.subtrees(group[0].job)):
            return False
        if not self._has_borrowed_its_class(*pair, group, charge, earlier):
            return False
        return self.may_reclaim(*pair, group, charge, earlier, evicted) or (
            self.outranks(group[0].job, charge) and self.keeps_floors(pair[1], group, earlier)
        )

    def _has_borrowed_its_class(self, ours, theirs, group, charge, earlier):
        """A claim in the whole shard takes nothing that their terms for a GPU class entitle them to."""
        classes = {each.node.gpu_class for each in group if each.footprint.charge[GPU]}
        if not self.model.classes or not classes or classes - ours.classes_with_terms - theirs.classes_with_terms:
            return True
        for name in classes:
            shares, gone = self.shares.in_class(name), (each for it in earlier for each in it)
            used = self._in_class[theirs, name]
            used -= charge_of(it for it in gone if it.node.gpu_class == name and theirs in it.job.queue.path)[GPU]
            if used > shares.entitlement[shares.model.copy_of[theirs]][GPU]:
                return True
            if used > theirs.class_quota[name] and within(plus(self.usage[ours], charge), ours.quota):
                return True
        return False

    def outranks(self, job, charge):
        pair = self.subtrees(job)
        if self.rule != "inQuotaReclaim" or not pair or pair[0].priority <= pair[1].priority:
            return False
        return self.strict or self.stays_in_quota_up_to(pair[0], charge)

    def usage_without(self, queue, gone):
        return minus(
            self.usage[queue], charge_of(each for group in gone for each in group if queue in each.job.queue.path)
        )

    def _borrows(self, ours, theirs, their_usage, charge, shares=None):
        return not within(their_usage, (shares or self.shares).entitlement[theirs]) or (
            not within(their_usage, theirs.quota) and within(plus(self.usage[ours], charge), ours.quota)
        )

    def may_reclaim(self, ours, theirs, group, charge, earlier, evicted):
        """Their subtree must still borrow, sort after ours, and not end with a lower ratio of usage to share."""
        before, freed = self.usage_without(theirs, earlier), charge_of(group)
        if not self._borrows(ours, theirs, before, charge):
            return False
        if any(-inf < each.since < 0 and -each.since < each.job.checkpoint_every for each in group):
            plain, leaf = self.shares.plain, self.job.queue  # Past usage alone restarts nothing that has saved nothing.
            may_ask = within(plus(self.usage[leaf], charge), map(max, plain.fair[leaf], plain.deserved[leaf]))
            if plain is not self.shares and not (may_ask and self._borrows(ours, theirs, before, charge, plain)):
                return False
        if self._sort_key(theirs, minus(before, freed), before) < self._sort_key(
            ours, self.usage[ours], plus(self.usage[ours], charge)
        ):
            return False
        we_end, they_end = plus(self.usage_without(ours, evicted), charge), self.usage_without(theirs, evicted)
        for r, (our_share, their_share) in enumerate(
            zip(self.shares.fair[ours], self.shares.fair[theirs], strict=True)
        ):
            if (charge[r] or freed[r]) and their_share and we_end[r] > our_share:
                ratio = we_end[r] / our_share if our_share else inf
                if ratio >= they_end[r] / their_share:
                    return False
        return True

    def _sort_key(self, queue, now, then):
        """Its key among its siblings, with its usage now and after a start. The lowest is served first."""
        entitlement = self.shares.entitlement[queue]
        full = [(total if own == inf else own) or 1 for own, total in zip(entitlement, self.shares.total, strict=True)]
        loads = [max(used / whole for used, whole in zip(each, full, strict=True)) for each in (then, now)]
        borrows = not (within(now, queue.quota) and within(then, queue.quota))
        return -queue.priority * self.strict, borrows, -queue.priority, loads, entitlement[:3], queue.position

    def keeps_floors(self, theirs, group, earlier):
        freed = charge_of(group)
        return not any(
            freed[r] and left < queue.floor[r]
            for queue in group[0].job.queue.path
            if theirs in queue.path
            for r, left in enumerate(self.usage_without(queue, [*earlier, group]))
        )
