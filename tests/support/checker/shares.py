"""Fair shares, worked out for one resource and one set of sibling queues at a time."""

from collections import Counter
from fractions import Fraction
from math import inf

from tests.support.checker.reservations import is_reserved
from tests.support.checker.shard_model import GPU, NOTHING, RESOURCES, charge_of, plus


class Shares:
    """`possible` are the jobs whose minimum would fit the empty shard. `plain` are the shares without past usage."""

    def __init__(self, model, possible, with_past_usage=True, waiting=None):
        self.model, self._in_class = model, {}
        waiting = waiting or _waiting(model, possible)
        self.plain = Shares(model, possible, False, waiting) if with_past_usage and model.half_life else self
        self.mode, queues = model.mode, model.queues.values()
        shared = {node for node in model.nodes.values() if node.usable and not is_reserved(model, node)}
        capacity = map(sum, zip(NOTHING, *(node.size for node in shared), strict=True))
        self.total = plus(capacity, charge_of(each for each in model.running if each.node not in shared))
        self._factor = _factors(model) if with_past_usage else dict.fromkeys(queues, 1)
        demands = [*((each.job.queue, each.footprint.charge) for each in model.running), *waiting.items()]
        requested = dict.fromkeys(queues, (0, 0, 0, 0))
        for leaf, demand in demands:
            for queue in leaf.path:
                requested[queue] = plus(requested[queue], demand)
        self.demand = {queue: tuple(map(min, requested[queue], queue.limit)) for queue in queues}
        self.deserved = {queue: [0] * len(RESOURCES) for queue in queues}
        self.fair = {queue: [0] * len(RESOURCES) for queue in queues}
        for resource, total in enumerate(self.total):
            self._divide(model.roots, resource, total)
        self.entitlement = {q: tuple(map(min, q.limit, map(max, q.quota, self.fair[q]))) for q in queues}
        for name in model.classes if with_past_usage else ():
            there, accepting = model.in_class(name), _waiting(model, [it for it in possible if it.accepts(name)], False)
            of_class = {there.copy_of[leaf]: tuple(map(min, accepting[leaf], waiting[leaf])) for leaf in waiting}
            self._in_class[name] = Shares(there, (), waiting=of_class)

    def in_class(self, name):
        """Their keys are the queues of their own `model`."""
        return self._in_class[name]

    def is_oversold(self, siblings, r, total):
        """In strictPriority, a higher priority's surplus also comes before what the lower ones deserve."""
        tiers = {queue.priority for queue in siblings} if self.mode == "strictPriority" else ()
        return any(
            sum((self.fair if queue.priority > tier else self.deserved)[queue][r] for queue in siblings) > total
            for tier in (inf, *tiers)
        )

    def _divide(self, siblings, r, total):
        """Give each what it deserves, from the highest priority down, and then offer the surplus."""
        if not any(self.demand[queue][r] for queue in siblings) and not any(queue.children for queue in siblings):
            return
        priorities = sorted({queue.priority for queue in siblings}, reverse=True)
        mode = self.mode if len(priorities) > 1 else "disabled"

        def left():
            return total - sum(self.fair[queue][r] for queue in siblings)

        for priority in priorities:
            tier = [queue for queue in siblings if queue.priority == priority]
            cap = inf if mode == "disabled" or priority == priorities[0] else left()
            for queue in tier:
                self.deserved[queue][r] = min(self.demand[queue][r], total if queue.quota[r] == inf else queue.quota[r])
                self.fair[queue][r] = min(self.deserved[queue][r], max(cap, queue.floor[r]))
            if mode == "strictPriority":
                floors = sum(min(q.floor[r], self.demand[q][r]) for q in siblings if q.priority < priority)
                self._offer(self._weights(tier, r), r, left() - floors)
                self._offer({queue: 1 for queue in tier if queue.weight[r] == 0}, r, left() - floors)
        for priority in priorities if mode != "strictPriority" else ():
            self._offer(self._weights([queue for queue in siblings if queue.priority == priority], r), r, left())
        for queue in siblings:
            if queue.children:
                self._divide(queue.children, r, self.fair[queue][r])

    def _weights(self, queues, r):
        """In billionths. Past usage never takes one down to 0."""
        return {it: it.weight[r] and max(int(round(it.weight[r] * 10**9) * self._factor[it]), 1) for it in queues}

    def _offer(self, weights, r, surplus):
        """Divide by weight, in whole GPUs where possible. What a queue has no demand for is offered to the rest."""
        grain = 1000 if r == GPU else 1
        while surplus > 0:
            unmet = {q: self.demand[q][r] - self.fair[q][r] for q in weights if self.demand[q][r] > self.fair[q][r]}
            unsatisfied = [queue for queue in unmet if weights[queue] > 0]
            if not unsatisfied:
                return
            offers = {
                queue: Fraction(surplus * weights[queue], sum(weights[q] for q in unsatisfied)) for queue in unsatisfied
            }
            grants = {queue: unmet[queue] for queue in unsatisfied if offers[queue] >= unmet[queue]}
            if not grants:
                grants = {queue: offers[queue] // grain * grain for queue in unsatisfied}
                for queue in sorted(unsatisfied, key=lambda queue: (grants[queue] - offers[queue], queue.position)):
                    grants[queue] += min(grain, surplus - sum(grants.values()), unmet[queue] - grants[queue])
            for queue, grant in grants.items():
                self.fair[queue][r] += grant
                surplus -= grant


def _waiting(model, jobs, within_caps=True):
    """What waits in each queue. Of a user's, only as much counts as the caps leave beside what they run in the leaf."""
    runs, by_user = Counter(each.job for each in model.running), {}
    for job in jobs:
        demand = [requested * (job.replicas - runs[job]) for requested in job.estimate]
        by_user[job.queue, job.user] = plus(by_user.get((job.queue, job.user), NOTHING), demand)
    waiting = dict.fromkeys(model.queues.values(), NOTHING)
    for (leaf, user), demand in by_user.items():
        caps = {what: most for what, (_, most) in leaf.caps.items()} if within_caps else {}
        own = [each for each in model.running if each.job.queue is leaf and each.job.user == user] if caps else []
        if len({each.job for each in own}) < caps.get("running", inf):
            left = (max(caps.get(r, inf) - used, 0) for r, used in enumerate(charge_of(own)))
            waiting[leaf] = plus(waiting[leaf], map(min, demand, left))
    for leaf in waiting if within_caps and model.classes else ():
        waiting[leaf] = min(waiting[leaf][GPU], _within_class_limits(model, leaf, jobs, runs)), *waiting[leaf][1:]
    return waiting


def _within_class_limits(model, leaf, jobs, runs):
    """The GPUs that wait in the leaf. Jobs that accept the same classes count up to what their limits leave."""
    by_classes, left = Counter(), {}
    anywhere = {model.class_of(node) for node in model.nodes.values() if node.usable and node.size[GPU]}
    for job in (it for it in jobs if it.queue is leaf):
        by_classes[frozenset(job.require.get("class", ()))] += job.estimate[GPU] * (job.replicas - runs[job])
    for name in model.classes:
        there = charge_of(it for it in model.running if it.job.queue is leaf and it.node.gpu_class == name)
        left[name] = max(min(it.class_limit[name] for it in leaf.path) - there[GPU], 0)
    return sum(
        min(gpus, sum(left.get(name, inf) for name in classes or {*anywhere, *model.classes}))
        for classes, gpus in by_classes.items()
    )


def _factors(model):
    """What past usage multiplies each queue's weights by, in whole millionths.

    It is 2 / (1 + r * r) for a queue that has used r times its part, by weight, of what it and its siblings have used.
    """
    queues = model.queues.values()
    factors = dict.fromkeys(queues, 1)
    for siblings in (model.roots, *(queue.children for queue in queues)) if model.half_life else ():
        used = {queue: sum(it.used for it in queues if queue in it.path) for queue in siblings}
        weights = sum(Fraction(queue.weight[GPU]) for queue in siblings)
        for queue in siblings:
            if queue.weight[GPU] and any(used.values()):
                r = used[queue] / (sum(used.values()) * Fraction(queue.weight[GPU]) / weights)
                factors[queue] = Fraction(int(2 * 10**6 / (1 + r * r)), 10**6)
    return factors
