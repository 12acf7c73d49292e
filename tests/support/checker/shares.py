"""Fair shares, one resource and one family of siblings at a time."""

from collections import Counter
from fractions import Fraction
from math import inf

from tests.support.checker.world import GPU, RESOURCES, charge_of, plus


class Shares:
    """`possible` are the jobs whose minimum would fit the empty shard."""

    def __init__(self, world, possible):
        self.mode, queues = world.mode, world.queues.values()
        self.pot = plus(world.capacity, charge_of(each for each in world.running if not each.node.usable))
        runs = Counter(each.job for each in world.running)
        demands = [(each.job, each.cost.charge) for each in world.running]
        demands += [(job, [asked * (job.replicas - runs[job]) for asked in job.price]) for job in possible]
        asked = dict.fromkeys(queues, (0, 0, 0, 0))
        for job, demand in demands:
            for queue in job.queue.path:
                asked[queue] = plus(asked[queue], demand)
        self.want = {queue: tuple(map(min, asked[queue], queue.limit)) for queue in queues}
        self.deserved = {queue: [0] * len(RESOURCES) for queue in queues}
        self.fair = {queue: [0] * len(RESOURCES) for queue in queues}
        for resource, pot in enumerate(self.pot):
            self._divide(world.tops, resource, pot)
        self.entitlement = {q: tuple(map(min, q.limit, map(max, q.quota, self.fair[q]))) for q in queues}

    def is_oversold(self, siblings, r, pot):
        """In strictPriority, a higher priority's surplus also comes before what the lower ones deserve."""
        tiers = {queue.priority for queue in siblings} if self.mode == "strictPriority" else ()
        return any(
            sum((self.fair if queue.priority > tier else self.deserved)[queue][r] for queue in siblings) > pot
            for tier in (inf, *tiers)
        )

    def _divide(self, siblings, r, pot):
        if not any(self.want[queue][r] for queue in siblings) and not any(queue.children for queue in siblings):
            return
        priorities = sorted({queue.priority for queue in siblings}, reverse=True)
        mode = self.mode if len(priorities) > 1 else "disabled"

        def left():
            return pot - sum(self.fair[queue][r] for queue in siblings)

        for priority in priorities:
            tier = [queue for queue in siblings if queue.priority == priority]
            cap = inf if mode == "disabled" or priority == priorities[0] else left()
            for queue in tier:
                self.deserved[queue][r] = min(self.want[queue][r], pot if queue.quota[r] == inf else queue.quota[r])
                self.fair[queue][r] = min(self.deserved[queue][r], max(cap, queue.floor[r]))
            if mode == "strictPriority":
                floors = sum(min(q.floor[r], self.want[q][r]) for q in siblings if q.priority < priority)
                self._offer({queue: queue.weight[r] for queue in tier}, r, left() - floors)
                self._offer({queue: 1 for queue in tier if queue.weight[r] == 0}, r, left() - floors)
        for priority in priorities if mode != "strictPriority" else ():
            self._offer({queue: queue.weight[r] for queue in siblings if queue.priority == priority}, r, left())
        for queue in siblings:
            if queue.children:
                self._divide(queue.children, r, self.fair[queue][r])

    def _offer(self, weights, r, surplus):
        grain = 1000 if r == GPU else 1
        while surplus > 0:
            lack = {q: self.want[q][r] - self.fair[q][r] for q in weights if self.want[q][r] > self.fair[q][r]}
            hungry = [queue for queue in lack if weights[queue] > 0]
            if not hungry:
                return
            offers = {queue: Fraction(surplus * weights[queue], sum(weights[q] for q in hungry)) for queue in hungry}
            gifts = {queue: lack[queue] for queue in hungry if offers[queue] >= lack[queue]}
            if not gifts:
                gifts = {queue: offers[queue] // grain * grain for queue in hungry}
                for queue in sorted(hungry, key=lambda queue: (gifts[queue] - offers[queue], queue.position)):
                    gifts[queue] += min(grain, surplus - sum(gifts.values()), lack[queue] - gifts[queue])
            for queue, gift in gifts.items():
                self.fair[queue][r] += gift
                surplus -= gift
