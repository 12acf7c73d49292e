"""`defrag` against its description in docs/scoring.md, worked out afresh for every node and device."""

from collections import Counter
from functools import cache
from random import Random
from typing import NamedTuple

import pytest

from tests.scoring.clusters import CLASSES, GIB, Shard

JOBS = 32  # A power of two, so that the scorer's weights are exact.


class Need(NamedTuple):
    gpu: int
    cpu: int
    gib: int
    classes: tuple


class Room(NamedTuple):
    devices: tuple
    cpu: int
    gib: int
    node_class: str

    def suits(self, need):
        return need.cpu <= self.cpu and need.gib <= self.gib and self.node_class in need.classes

    def options(self, need):
        """Each (devices, room afterwards). Whole GPUs take the lowest indices, and fuller devices come first."""
        share, count = min(need.gpu, 1000), -(-need.gpu // 1000)
        roomy = sorted((at for at, left in enumerate(self.devices) if left >= share), key=self.devices.__getitem__)
        if self.suits(need) and len(roomy) >= count:
            for taken in [(at,) for at in roomy] if 0 < share < 1000 else [tuple(roomy[:count])]:
                devices = tuple(left - share * (at in taken) for at, left in enumerate(self.devices))
                yield taken, Room(devices, self.cpu - need.cpu, self.gib - need.gib, self.node_class)


def stranding(mix):
    total = mix.total()

    @cache
    def never_filled(left):
        fitting = [(need.gpu, weight) for need, weight in mix.items() if need.gpu <= left]
        if not fitting:
            return left * total
        return sum(weight * never_filled(left - gpu) for gpu, weight in fitting) // sum(each for _, each in fitting)

    def usable(room, need):
        roomy = [left for left in room.devices if left >= min(need.gpu, 1000)]
        shares = sum(left // need.gpu for left in roomy) if need.gpu < 1000 else sum(roomy) // need.gpu
        if not shares or not room.suits(need):
            return 0
        carried = min(shares, room.cpu // need.cpu, room.gib // need.gib)
        return sum(roomy) * (shares + carried) // (2 * shares)

    @cache
    def stranded(room):
        unusable = sum(weight * (sum(room.devices) - usable(room, need)) for need, weight in mix.items())
        return unusable + sum(never_filled(left) for left in room.devices if left < 1000)

    return stranded


@pytest.mark.parametrize(("seed", "nodes"), [(0, 3), (1, 12), (2, 40)])
def test_a_replica_goes_where_it_strands_the_least(seed, nodes):
    random = Random(seed)
    pick = random.choice
    rooms = [
        Room((1000,) * pick([0, 2, 4, 8]), pick([16, 48, 96]), pick([64, 512]), pick(CLASSES)) for _ in range(nodes)
    ]
    gpus, classes = [100, 250, 300, 450, 700, 1000, 2000, 4000], [tuple(CLASSES)] * 3 + [("a", "b")]
    needs = [Need(pick(gpus), pick([1, 4, 10]), pick([4, 30]), pick(classes)) for _ in range(JOBS)]
    stranded = stranding(Counter({need: jobs * 4096 // JOBS for need, jobs in Counter(needs).items()}))
    needs += [Need(0, 2, 8, tuple(CLASSES)), Need(0, 12, 1, tuple(CLASSES))]
    shard = shard_of(rooms, needs)

    outcomes = set()
    for job in random.choices(range(len(needs)), k=15 * nodes):
        options = [
            ((stranded(after) - stranded(room), bool(room.devices), free_of(room)), node, taken, after)
            for node, room in enumerate(rooms)
            for taken, after in room.options(needs[job])
        ]
        expected = []
        if options:
            _, node, taken, after = min(options, key=lambda option: option[0])
            rooms[node], expected = after, [(f"n{node}", taken, False)]
        assert shard.place([(job, 1)]) == expected
        outcomes.add(bool(options))
    assert outcomes == {True, False}


def free_of(room):
    return sum(room.devices) if room.devices else room.cpu


def shard_of(rooms, needs):
    def resources(gpu, each):
        return {"gpu": gpu, "cpu": each.cpu, "memory": each.gib * GIB}

    nodes = [
        {"name": f"n{at}", "class": room.node_class, "resources": resources(len(room.devices), room)}
        for at, room in enumerate(rooms)
    ]
    jobs = [
        {"name": f"j{at}", "resources": resources(need.gpu / 1000, need), "require": {"class": list(need.classes)}}
        for at, need in enumerate(needs)
    ]
    return Shard({"queues": [{"name": "all"}], "nodes": nodes, "jobs": [job | {"queue": "all"} for job in jobs]})
