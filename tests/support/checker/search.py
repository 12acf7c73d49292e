"""Exhaustive searches: for a victim that a plan could have spared, and for a legal plan that was missed."""

from collections import Counter
from itertools import combinations

from tests.support.checker.room import Room
from tests.support.checker.rules import Rules
from tests.support.checker.world import charge_of

MOST_UNITS = 8
MOST_MOVES = 2


def breaks_a_gang(world, lost):
    gone = Counter(each.job for unit in lost for each in unit)
    return any(0 < len(world.replicas_of(job)) - count < job.minimum for job, count in gone.items())


def _can_seat(rules, lost, moved, is_legal):
    """Whether, with these units gone, there are any seats for the step and for the moved ones."""
    world, gone = rules.world, {each for unit in (*lost, *moved) for each in unit}
    room, verdicts = Room(world, [each for each in world.running if each not in gone]), {}

    def accept(seated):
        step = charge_of(seated)
        if step not in verdicts:
            verdicts[step] = is_legal(step)
        return verdicts[step] and room.can_seat([each.job for unit in moved for each in unit])

    return room.can_seat([rules.job] * world.step_of(rules.job), accept)


def needless_victim(rules, lost, moved):
    """A unit without which the step, and the other moves, could still be seated legally."""
    for spared in (*lost, *moved):
        fewer = [[unit for unit in units if unit is not spared] for units in (lost, moved)]
        if not breaks_a_gang(rules.world, fewer[0]) and _can_seat(
            rules, *fewer, lambda step, fewer=fewer: not any(fewer) or not rules.objection(step, *fewer)
        ):
            return spared
    return None


def units_of(world, job):
    """Each replica above the minimum, and then the oldest as one."""
    replicas = sorted(world.replicas_of(job), key=lambda each: (each.since, each.serial))
    return [*((each,) for each in replicas[job.minimum :]), tuple(replicas[: job.minimum])] if replicas else []


def is_small(world):
    return sum(len(units_of(world, job)) for job in world.jobs if job.preemptible) <= MOST_UNITS


def legal_way(world, shares, job):
    """Some (rule, lost, moved) that starts the job's step: any losses in any order, with up to MOST_MOVES moves."""
    for rule in ("consolidate", "reclaim", "inQuotaReclaim", "preempt"):
        rules = Rules(world, shares, job, rule)
        if not rules.may_ask(rules.price):
            continue
        outranked = (other.preemptible and rules.outranks(other, rules.price) for other, *_ in world.running)
        if rule == "inQuotaReclaim" and not any(outranked):
            continue
        units = [unit for other in world.jobs for unit in _candidates(rules, other)]
        if units and _can_seat(rules, units, (), lambda step: True) and (found := _search(rules, units)):
            return rule, *found
    return None


def _candidates(rules, job):
    units = units_of(rules.world, job)
    allowed = [unit for unit in units if all(map(rules.is_candidate, unit))]
    return allowed if allowed == units else [unit for unit in allowed if unit != units[-1]]


def _subsets(units, most):
    return (subset for size in range(most + 1) for subset in combinations(units, size))


def _search(rules, units):
    steps = {rules.price}
    _can_seat(rules, units, (), steps.add)
    losable = [unit for unit in units if any(rules.may_lose(unit, step, [], [unit]) for step in steps)]
    for lost in _subsets(losable, len(losable)):
        orderly = {step for step in steps if _has_legal_order(rules, step, lost)}
        if not orderly or not _shrinks_first(rules.world, lost):
            continue
        for moved in _subsets([unit for unit in units if unit not in lost], MOST_MOVES):

            def is_legal(step, orderly=orderly, moved=moved):
                return step in orderly and rules.may_ask(step) and rules.may_move(step, moved)

            if (lost or moved) and _can_seat(rules, lost, moved, is_legal):
                return lost, moved
    return None


def _shrinks_first(world, lost):
    owned = [units_of(world, unit[0].job) for unit in lost]
    return all(set(units) <= set(lost) for units in owned if units[-1] in lost)


def _has_legal_order(rules, step, lost):
    """A loss only gets harder with more before it, so any unit that may be the last can be made the last."""
    left = list(lost)
    while left:
        last_of_each_job = {unit[0].job: unit for unit in left}.values()
        for unit in last_of_each_job:
            if rules.may_lose(unit, step, [other for other in left if other is not unit], lost):
                left.remove(unit)
                break
        else:
            return False
    return True
