"""Whether the reason given for a pending job is true, figures included."""

import re
from functools import partial
from math import isclose

from tests.support.checker.occupancy import Occupancy, exact_amounts
from tests.support.checker.plan_checker import require
from tests.support.checker.reservations import is_closed
from tests.support.checker.shard_model import GPU, RESOURCES, SCALES, plus, within
from tests.support.checker.times import latest_end, seconds

_FIGURE = r"(\d+(?:\.\d+)?(?: ?[KMGT]iB?)?)"


def check_reason(checker, job, reason):
    """Raises ViolationError if the reason is false. Returns its kind."""
    for kind, pattern, is_true in _KINDS:
        if found := re.search(pattern, reason):
            require(is_true(checker, job, *found.groups()), "explanation", f"{job.name}: {reason}")
            is_busy = not reason.startswith("all GPUs") or _all_gpus_are_busy(checker, job)
            require(is_busy, "explanation", f"{job.name}: {reason}")
            require(_is_true_of_time(checker.model, job, reason), "explanation", f"{job.name}: {reason}")
            return kind
    return require(False, "explanation", f"{job.name} has a reason that cannot be true in a plan: {reason}")


def _shows(text, resource, amount):
    """Whether the text, such as "1.5Gi", is this amount, give or take its rounding."""
    number, prefix = re.match(r"([\d.]+) ?([KMGT]?)", text).groups()
    return isclose(float(number) * SCALES[resource] * 1024 ** " KMGT".index(prefix or " "), amount, rel_tol=0.01)


def _all_gpus_are_busy(checker, job):
    """Less than a thousandth of each is left, which is the smallest share."""
    devices = Occupancy(checker.model, checker.model.running).devices
    return all(left < 1 for node in devices if node.usable and job.matches(node) for left in devices[node])


def _is_true_of_time(model, job, reason):
    """Each reservation that it names closes a node to the job, and the job has room by when it says."""
    for name in re.findall(r"Reservation (\S+) keeps", reason):
        (reservation,) = (it for it in model.reservations if it.name == name)
        nodes = (node for node in model.nodes.values() if reservation.covers(node) and job.matches(node))
        if not (reservation.would_stop(job, model.now) and any(is_closed(model, job, node) for node in nodes)):
            return False
    if not (found := re.search(r"it has room in ([\dhmsd ]+)", reason)):
        return True
    shown = seconds(found[1])
    unshown = 3600 if "d" in found[1] else 60 if "h" in found[1] else 0  # Only two units are shown.
    stays = [each for each in model.running if latest_end(each) > shown + unshown]
    return Occupancy(model, stays, ignores_reservations=True).count(job, job.minimum) == job.minimum


def _has_no_nodes(checker, job):
    return not any(node.usable for node in checker.model.nodes.values())


def _matches_nothing(checker, job):
    return not any(node.usable and job.matches(node) for node in checker.model.nodes.values())


def _is_too_large(checker, job, fitting="0"):
    return Occupancy(checker.model, (), ignores_reservations=True).count(job, job.minimum) == int(fitting) < job.minimum


def _exceeds_bound(checker, job, more, name, queue, shown_usage, shown_bound, by_quota=False):
    occupancy, r, queue = (
        Occupancy(checker.model, checker.model.running),
        RESOURCES.index(name),
        checker.model.queues[queue],
    )
    usage, bound = occupancy.exact_usage(queue, r, by_quota), (queue.quota if by_quota else queue.limit)[r]
    needs = [exact_amounts(footprint)[r] * job.minimum for _, footprint in job.options]
    return (
        queue in job.queue.path
        and not (by_quota and job.preemptible)
        and _shows(shown_usage, r, usage)
        and _shows(shown_bound, r, bound)
        and any(_shows(more, r, need) and usage + need > bound for need in needs)
    )


def _exceeds_bound_of_a_class(checker, job, more, name, queue, shown_usage, shown_bound, by_quota=False):
    occupancy, queue = Occupancy(checker.model, checker.model.running), checker.model.queues[queue]
    usage = occupancy.exact_in_class[queue, name, by_quota]
    bound = (queue.class_non_preemptible if by_quota else queue.class_limit)[name]
    is_shown = _shows(shown_usage, GPU, usage) and _shows(shown_bound, GPU, bound)
    is_its_own = queue in job.queue.path and not (by_quota and job.preemptible)
    return (
        is_shown
        and is_its_own
        and usage + 1000 * float(more) > 0.999 * bound
        and not occupancy.can_place([job] * job.minimum)
    )


def _exceeds_a_cap(checker, job, name, queue, shown_cap, user, shown_usage):
    occupancy, what = Occupancy(checker.model, checker.model.running), RESOURCES.index(name) if name else "running"
    (owner, most), r = job.queue.caps[what], what if name else RESOURCES.index("fpga")  # That is a plain count too.
    usage = occupancy.of_user[owner, job.user, what]
    is_shown = (owner.name, job.user) == (queue, user) and _shows(shown_cap, r, most) and _shows(shown_usage, r, usage)
    return is_shown and not occupancy.can_place([job] * job.minimum)


def _exceeds_quota(*facts):
    return _exceeds_bound(*facts, by_quota=True)


def _lacks_room(checker, job, count, rest):
    occupancy, count = Occupancy(checker.model, checker.model.running), int(count or 0)
    if job not in checker.possible or count >= job.minimum:
        return False
    if occupancy.count(job, count + 1) != count and (
        occupancy.can_place([job] * (count + 1)) or occupancy.count(job, count) < count
    ):
        return False
    return _says_whether_it_can_reclaim(checker, job, occupancy, rest)


def _is_kept_off_reserved_nodes(checker, job, rest):
    model = checker.model
    occupancy, unreserved = (Occupancy(model, model.running, ignores_reservations=it) for it in (False, True))
    has_room_there = unreserved.count(job, 10**6) > occupancy.count(job, 10**6)
    is_so = has_room_there and "Reservation " in rest and not occupancy.can_place([job] * job.minimum)
    return is_so and _says_whether_it_can_reclaim(checker, job, occupancy, rest)


def _says_whether_it_can_reclaim(checker, job, occupancy, rest):
    """It has a sentence for each class that the job accepts, and may have one for the whole shard."""
    shares, accepted = checker.shares(), [name for name in checker.model.classes if job.accepts(name)]
    sentences = re.findall(r"(?:It cannot reclaim|Queue \S+ is within its).*?(?=\. [A-Z]|$)", rest)
    by_class = {re.match(r"It cannot reclaim ?(\w*)|.*?share(?: of (\w+))?,", it): it for it in sentences}
    by_class = {found[1] or found[2]: it for found, it in by_class.items()}
    if not by_class or not {*accepted} <= by_class.keys() <= {*accepted, None}:
        return False
    for name, text in by_class.items():
        its = shares.in_class(name) if name else shares
        there = Occupancy(its.model, its.model.running) if name else occupancy
        if not _is_true_of_its_claim(its.model.copy_of[job] if name else job, there, its, text):
            return False
    return True


def _is_true_of_its_claim(job, occupancy, shares, rest):
    then = plus(occupancy.usage[job.queue], [amount * job.minimum for amount in job.estimate])
    bound = list(map(max, shares.fair[job.queue], shares.deserved[job.queue]))
    if found := re.search(rf"would use {_FIGURE} (?:\w+ )?(\w+), above its fair share of {_FIGURE}", rest):
        r = RESOURCES.index(found[2])
        return then[r] > bound[r] and _shows(found[1], r, then[r]) and _shows(found[3], r, bound[r])
    claimed = "fair share" if within(then, shares.fair[job.queue]) else "quota or fair share"
    return (
        f"is within its {claimed}" in rest and within(then, bound) and _counts_borrowers(job, occupancy, shares, rest)
    )


def _counts_borrowers(job, occupancy, shares, text):
    """Whether the text counts the replicas of borrowers correctly, and those of them that cannot be evicted."""

    def borrows(leaf):
        paths = zip(reversed(job.queue.path), reversed(leaf.path), strict=False)
        ours, theirs = next((pair for pair in paths if pair[0] is not pair[1]), (None, None))
        if not ours:
            return False
        in_quota = within(plus(occupancy.usage[ours], [amount * job.minimum for amount in job.estimate]), ours.quota)
        usage = occupancy.usage[theirs]
        return not within(usage, shares.entitlement[theirs]) or (in_quota and not within(usage, theirs.quota))

    borrowed = [each for each in shares.model.running if borrows(each.job.queue)]
    non_preemptible = sum(not each.job.preemptible for each in borrowed)
    within_min_runtime = sum(each.job.preemptible and -each.since < each.job.queue.min_runtime for each in borrowed)
    found = (re.search(rf"(\d+) {what}", text) for what in ("replica(?!s of)", "not preemptible", "inside minRuntime"))
    return [int(each[1]) if each else 0 for each in found] == [len(borrowed), non_preemptible, within_min_runtime]


_NEEDS = rf"It needs {_FIGURE} (\w+), and "
_NEEDS_CLASS = rf"It needs {_FIGURE} (\w+) gpu, and "
_LIMIT = rf"queue (\S+) already uses {_FIGURE} of its limit of {_FIGURE}"
_QUOTA = rf"non-preemptible .*? queue (\S+), .*? use {_FIGURE} of {_FIGURE}"
_KINDS = [
    ("no nodes", r"^(?:its shard has no nodes|every node of its shard is cordoned)", _has_no_nodes),
    ("labels", r"^no usable node has the labels", _matches_nothing),
    ("gang too large", r"the empty shard fits only (\d+)$", _is_too_large),
    ("replica too large", r"^no (?:node has any|(?:node|GPU) has enough (?!free)|node is large enough)", _is_too_large),
    (
        "cap",
        rf"perUser (?:(\w+) )?limit .* Queue (\S+) allows each user {_FIGURE}.*, and (\S+) has {_FIGURE}",
        _exceeds_a_cap,
    ),
    ("class limit", rf"{_NEEDS_CLASS}{_LIMIT}", _exceeds_bound_of_a_class),
    ("class quota", rf"{_NEEDS_CLASS}{_QUOTA}", partial(_exceeds_bound_of_a_class, by_quota=True)),
    ("limit", rf"{_NEEDS}{_LIMIT}", _exceeds_bound),
    ("quota", rf"{_NEEDS}{_QUOTA}", _exceeds_quota),
    ("reserved", r"^nodes with room for it are reserved(.*)", _is_kept_off_reserved_nodes),
    ("no room", r"(?:It could use \d+ nodes?: |there is room for (\d+))(.*)", _lacks_room),
]
