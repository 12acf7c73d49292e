"""Whether the reason given for a pending job is true, figures included."""

import re
from math import isclose

from tests.support.checker.judge import require
from tests.support.checker.room import Room
from tests.support.checker.world import RESOURCES, SCALES, plus, within

_FIGURE = r"([\d.]+(?: ?[KMGT]iB?)?)"


def check_reason(judge, job, reason):
    """Returns the kind of reason that it is."""
    for kind, pattern, is_true in _KINDS:
        if found := re.search(pattern, reason):
            require(is_true(judge, job, *found.groups()), "explanation", f"{job.name}: {reason}")
            is_busy = not reason.startswith("all GPUs") or _all_gpus_are_busy(judge, job)
            require(is_busy, "explanation", f"{job.name}: {reason}")
            return kind
    return require(False, "explanation", f"{job.name} has a reason that cannot be true in a plan: {reason}")


def _shows(text, resource, amount):
    number, prefix = re.match(r"([\d.]+) ?([KMGT]?)", text).groups()
    return isclose(float(number) * SCALES[resource] * 1024 ** " KMGT".index(prefix or " "), amount, rel_tol=0.01)


def _all_gpus_are_busy(judge, job):
    nodes = {node for node in judge.world.nodes.values() if node.usable and job.matches(node)}
    used = sum(each.cost.charge[0] for each in judge.world.running if each.node in nodes)
    return used >= sum(node.size[0] for node in nodes)


def _has_no_nodes(judge, job):
    return not any(node.usable for node in judge.world.nodes.values())


def _matches_nothing(judge, job):
    return not any(node.usable and job.matches(node) for node in judge.world.nodes.values())


def _is_too_large(judge, job, room="0"):
    return Room(judge.world, ()).count(job, job.minimum) == int(room) < job.minimum


def _is_barred(judge, job, more, name, queue, held, most, protected=False):
    room, r, queue = Room(judge.world, judge.world.running), RESOURCES.index(name), judge.world.queues[queue]
    holds, bound = (room.protected[queue][r], queue.quota[r]) if protected else (room.held[queue][r], queue.limit[r])
    needs = [cost.charge[r] * job.minimum for _, cost in job.options]
    return (
        queue in job.queue.path
        and not (protected and job.preemptible)
        and _shows(held, r, holds)
        and _shows(most, r, bound)
        and any(_shows(more, r, need) and holds + need > bound for need in needs)
    )


def _is_barred_by_quota(*facts):
    return _is_barred(*facts, protected=True)


def _lacks_room(judge, job, count, rest):
    room, shares, count = Room(judge.world, judge.world.running), judge.shares(), int(count or 0)
    if job not in judge.possible or count >= job.minimum:
        return False
    if room.count(job, count + 1) != count and (room.can_seat([job] * (count + 1)) or room.count(job, count) < count):
        return False
    then = plus(room.held[job.queue], [asked * job.minimum for asked in job.price])
    bound = list(map(max, shares.fair[job.queue], shares.deserved[job.queue]))
    if found := re.search(rf"would use {_FIGURE} (\w+), above its fair share of {_FIGURE}", rest):
        r = RESOURCES.index(found[2])
        return then[r] > bound[r] and _shows(found[1], r, then[r]) and _shows(found[3], r, bound[r])
    claimed = "fair share" if within(then, shares.fair[job.queue]) else "quota or fair share"
    return f"is within its {claimed}" in rest and within(then, bound) and _counts_debts(judge, job, room, shares, rest)


def _counts_debts(judge, job, room, shares, text):
    def owes(leaf):
        paths = zip(reversed(job.queue.path), reversed(leaf.path), strict=False)
        ours, theirs = next((pair for pair in paths if pair[0] is not pair[1]), (None, None))
        if not ours:
            return False
        in_quota = within(plus(room.held[ours], [asked * job.minimum for asked in job.price]), ours.quota)
        held = room.held[theirs]
        return not within(held, shares.entitlement[theirs]) or (in_quota and not within(held, theirs.quota))

    owed = [each for each in judge.world.running if owes(each.job.queue)]
    fixed = sum(not each.job.preemptible for each in owed)
    young = sum(each.job.preemptible and -each.since < each.job.queue.min_runtime for each in owed)
    found = (re.search(rf"(\d+) {what}", text) for what in ("replica(?!s of)", "not preemptible", "inside minRuntime"))
    return [int(each[1]) if each else 0 for each in found] == [len(owed), fixed, young]


_NEEDS = rf"It needs {_FIGURE} (\w+), and "
_KINDS = [
    ("no nodes", r"^(?:its shard has no nodes|every node of its shard is cordoned)", _has_no_nodes),
    ("labels", r"^no usable node has the labels", _matches_nothing),
    ("gang too large", r"the empty shard fits only (\d+)$", _is_too_large),
    ("replica too large", r"^no (?:node has any|(?:node|GPU) has enough (?!free)|node is large enough)", _is_too_large),
    ("limit", rf"{_NEEDS}queue (\S+) already uses {_FIGURE} of its limit of {_FIGURE}", _is_barred),
    ("quota", rf"{_NEEDS}non-preemptible .* queue (\S+), .* use {_FIGURE} of {_FIGURE}", _is_barred_by_quota),
    ("no room", r"(?:It could use \d+ nodes?: |there is room for (\d+))(.*)", _lacks_room),
]
