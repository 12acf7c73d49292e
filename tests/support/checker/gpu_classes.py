"""A claim in one GPU class, judged by the ordinary rules on a model that has only the nodes of that class."""

from copy import copy

from tests.support.checker.rules import Rules
from tests.support.checker.shard_model import charge_of, minus, plus, within


class ClassRules(Rules):
    """`usage` and `occupancy` stay those of the whole shard."""

    def __init__(self, model, shares, job, rule, gpu_class):
        super().__init__(model, shares, job, rule)
        self.gpu_class = self.occupancy.only_class = gpu_class
        self._there = there = shares.in_class(gpu_class).model
        self._inner = Rules(there, shares.in_class(gpu_class), there.copy_of[job], rule)
        self._inner.estimate, self._inner.model = self.estimate, copy(there)
        self._inner.model.running = self._part(model.running)
        self._inner.usage = {
            queue: charge_of(each for each in self._inner.model.running if queue in each.job.queue.path)
            for queue in there.queues.values()
        }

    def _part(self, replicas):
        in_class = (each for each in replicas if each.node.gpu_class == self.gpu_class)
        return tuple(each._replace(job=self._there.copy_of[each.job]) for each in in_class)

    def _parts(self, groups):
        """What a gang loses is that of all its replicas, so those of other classes stay in it, charged nothing."""
        return [tuple(map(self._as_seen, group)) for group in groups]

    def _as_seen(self, replica):
        elsewhere = replica.footprint._replace(charge=minus(replica.footprint.charge, replica.footprint.charge))
        footprint = replica.footprint if replica.node.gpu_class == self.gpu_class else elsewhere
        return replica._replace(job=self._there.copy_of[replica.job], footprint=footprint)

    def may_try(self, charge):
        return self._inner.may_try(charge)

    def is_candidate(self, replica):
        if not self._part(self.model.replicas_of(replica.job)):
            return False
        return (
            super().is_candidate(replica)
            if self.rule == "preempt"
            else self._inner.is_candidate(self._as_seen(replica))
        )

    def outranks(self, job, charge):
        return self._inner.outranks(self._there.copy_of[job], charge)

    def may_move(self, charge, moved):
        inner = self._inner
        return self.may_lose(charge, moved) and inner.may_restart(
            charge, list(zip(self._parts(moved), moved, strict=True))
        )

    def may_evict(self, group, charge, earlier, evicted):
        if self.rule in ("consolidate", "preempt") or not (pair := self.subtrees(group[0].job)):
            return super().may_evict(group, charge, earlier, evicted)
        (ours, theirs), inner = pair, self._inner
        (seen,), before, all_seen = self._parts([group]), self._parts(earlier), self._parts(evicted)
        if self.gpu_class not in ours.classes_with_terms | theirs.classes_with_terms:
            return False
        if not inner.may_evict(seen, charge, before, all_seen):
            return False
        our_copy, their_copy = inner.subtrees(seen[0].job)
        if not inner.may_reclaim(our_copy, their_copy, seen, charge, before, all_seen):
            return self.keeps_floors(theirs, group, earlier)
        if within(plus(inner.usage[our_copy], charge), our_copy.quota):
            return True
        could_take_back = not within(plus(self.usage[ours], charge), ours.quota) or (
            self.model.mode != "disabled" and theirs.priority > ours.priority
        )
        return not (could_take_back and within(self.usage_without(theirs, earlier), theirs.quota))


def rules_of(model, shares, job, rule, gpu_class):
    return ClassRules(model, shares, job, rule, gpu_class) if gpu_class else Rules(model, shares, job, rule)


def has_quota_for(occupancy, job, gpu_class, gpus):
    """Whether some queue of the job's has a quota of the class, and all that have one stay within it."""
    quotas = {
        it: it.class_quota[gpu_class]
        for it in job.queue.path
        if gpu_class in it.class_terms or it.class_quota[gpu_class]
    }
    return bool(quotas) and all(occupancy.in_class[it, gpu_class] + gpus <= quota for it, quota in quotas.items())
