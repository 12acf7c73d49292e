"""`defrag` against its description in docs/scoring.md, worked out afresh for every node and device.

What remainders are worth is taken from the engine, and has its own tests.
"""

from collections import Counter
from fractions import Fraction
from functools import cache
from random import Random
from typing import NamedTuple

import pytest

from apportion_engine.scoring.prices import remainder_worths
from tests.unit.scoring.clusters import CLASSES, GIB, Shard

JOBS = 32  # A power of two, so that the scorer's weights are exact.
UNIT = 1 << 17  # Of worth, for a thousandth of a GPU.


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


def valuation(needs, empty_rooms):
    shares = Counter(need.gpu for need in needs if need.gpu < 1000)
    remainders = remainder_worths(tuple(sorted(shares.items(), key=lambda each: (-each[1], each[0]))), 1000 * UNIT)

    def weight(need, jobs):
        suitable = sum(len(room.devices) for room in empty_rooms if room.node_class in need.classes)
        everywhere, share = sum(len(room.devices) for room in empty_rooms), jobs * 4096 // JOBS
        return min(share * everywhere // suitable, 4 * share)

    def carried(need, free, asked):
        return free * int(Fraction(3 * need.gpu, 2 * asked) * 2**20) // 2**20

    def usable(room, need):
        if not any(room.options(need)):
            return 0
        reach = sum(left for left in room.devices if left >= min(need.gpu, 1000))
        by_cpu, by_memory = (
            carried(need, room.cpu * 1000, need.cpu * 1000),
            carried(need, room.gib << 10, need.gib << 10),
        )
        return reach + min(reach, by_cpu, by_memory)

    weights = {need: weight(need, jobs) for need, jobs in Counter(needs).items()}

    @cache
    def worth(room):
        by_shape = sum(weight * usable(room, need) for need, weight in weights.items())
        return by_shape + sum(remainders[left] for left in room.devices)

    return worth


@pytest.mark.parametrize(("seed", "nodes"), [(0, 3), (1, 12), (2, 40), (3, 20), (4, 20)])
def test_a_replica_goes_where_its_node_loses_the_least_worth(seed, nodes):
    random = Random(seed)
    pick = random.choice
    rooms = [
        Room((1000,) * pick([0, 2, 4, 8]), pick([16, 48, 96]), pick([64, 512]), pick(CLASSES)) for _ in range(nodes)
    ]
    gpus, classes = [100, 250, 300, 450, 700, 1000, 2000, 4000], [tuple(CLASSES)] * 3 + [("a", "b"), ("a",)]
    needs = [Need(pick(gpus), pick([1, 4, 10]), pick([4, 30]), pick(classes)) for _ in range(JOBS)]
    needs = [
        need if any(any(room.options(need)) for room in rooms) else Need(500, 1, 4, tuple(CLASSES)) for need in needs
    ]
    worth = valuation(needs, rooms)
    needs += [Need(0, 2, 8, tuple(CLASSES)), Need(0, 12, 1, tuple(CLASSES))]
    shard = shard_of(rooms, needs)

    outcomes = set()
    for job in random.choices(range(len(needs)), k=15 * nodes):
        options = [
            (((worth(room) - worth(after) + UNIT // 2) // UNIT, bool(room.devices), free_of(room)), node, taken, after)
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
