"""Exhaustive searches: for a victim that a decision could have spared, and for a legal scenario that was missed.

To find a scenario, every subset of the candidate victim groups is evicted, every few of the rest are moved, and every
placement is tried. That is exponential, so on a large shard the candidates are those of one node at a time, and the
backtracking over placements has a budget. Whatever is found that way is legal, but some legal scenarios are not found.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import combinations

from tests.support.checker.gpu_classes import rules_of
from tests.support.checker.occupancy import Occupancy
from tests.support.checker.shard_model import charge_of

MAX_VICTIM_GROUPS = 8
MAX_MOVES = 2
_MAX_NODES_WITHOUT_A_BUDGET = 16
_MAX_TRIES_ON_A_LARGE_SHARD = 100


def breaks_a_gang(model, evicted):
    gone = Counter(each.job for group in evicted for each in group)
    return any(0 < len(model.replicas_of(job)) - count < job.minimum for job, count in gone.items())


def needless_victim(rules, evicted, moved):
    """A victim group without which the increment, and the other moves, could still be placed legally."""
    for spared in (*evicted, *moved):
        fewer = [[group for group in groups if group is not spared] for groups in (evicted, moved)]
        if not breaks_a_gang(rules.model, fewer[0]) and _fits_without(
            rules, *fewer, lambda charge, fewer=fewer: not any(fewer) or not rules.objection(charge, *fewer)
        ):
            return spared
    return None


def victim_groups(model, job):
    """Each elastic replica by itself, and then the oldest replicas, which make up the minimum, as one."""
    replicas = sorted(model.replicas_of(job), key=lambda each: (each.since, each.serial))
    return [*((each,) for each in replicas[job.minimum :]), tuple(replicas[: job.minimum])] if replicas else []


def is_small(model):
    """Whether all its victim groups can be searched together."""
    return sum(len(victim_groups(model, job)) for job in model.jobs if job.preemptible) <= MAX_VICTIM_GROUPS


def legal_scenario(model, shares, job, node_by_node=False):
    """Some (rule, evicted, moved) that starts the job's increment, with up to MAX_MOVES moves. Or None."""
    running_jobs = dict.fromkeys(each.job for each in model.running)
    claims = [(rule, None) for rule in ("consolidate", "reclaim", "inQuotaReclaim", "preempt")]
    claims += [(rule, name) for name in model.classes if job.accepts(name) for rule in ("reclaim", "inQuotaReclaim")]
    for rule, gpu_class in claims if not _is_at_a_cap(model, job) else ():
        rules = rules_of(model, shares, job, rule, gpu_class)
        if not rules.may_try(rules.estimate):
            continue
        outranked = (other.preemptible and rules.outranks(other, rules.estimate) for other in running_jobs)
        if rule == "inQuotaReclaim" and not any(outranked):
            continue
        for groups in _by_node(model, candidates(rules)) if node_by_node else [candidates(rules)]:
            if found := scenario_among(rules, groups):
                return rule, *found
    return None


def _is_at_a_cap(model, job):
    """Nobody is evicted to make room under a user's cap."""
    occupancy, increment = Occupancy(model, model.running), model.increment_of(job)
    for what, (queue, most) in job.queue.caps.items():
        more = (
            not model.replicas_of(job)
            if what == "running"
            else increment * min(it.charge[what] for _, it in job.options)
        )
        if more and occupancy.of_user[queue, job.user, what] + more > most:
            return True
    return False


def candidates(rules):
    running_jobs = {each.job for each in rules.model.running}
    return [group for job in rules.model.jobs if job in running_jobs for group in _candidates(rules, job)]


def _candidates(rules, job):
    """A job's minimum is a candidate only if all its elastic replicas are."""
    groups = victim_groups(rules.model, job)
    allowed = [group for group in groups if all(map(rules.is_candidate, group))]
    may_lose_all = allowed == groups and not rules.takes_the_minimum_of_an_equal(groups)
    return allowed if may_lose_all else [group for group in allowed if group != groups[-1]]


def _by_node(model, groups):
    for node in model.nodes.values():
        yield [group for group in groups if any(each.node is node for each in group)][:MAX_VICTIM_GROUPS]


def scenario_among(rules, groups, is_wanted=lambda victims: True):
    """Some legal (evicted, moved) of these groups, or None."""
    if not groups or not _fits_without(rules, groups, (), lambda charge: True):
        return None
    # What the increment is charged depends on its nodes, and what it may evict depends on that charge.
    charges = {rules.estimate}
    if len({footprint.charge for _, footprint in rules.job.options}) > 1:
        _fits_without(rules, groups, (), charges.add)
    else:
        charges.add(tuple(rules.increment * amount for amount in rules.job.options[0][1].charge))
    evictable = [group for group in groups if any(rules.may_evict(group, it, [], [group]) for it in charges)]
    for evicted in _subsets(evictable, len(evictable)):
        allowed = {charge for charge in charges if _has_legal_order(rules, charge, evicted)}
        if not allowed or not _loses_elastic_replicas_first(rules.model, evicted):
            continue
        for moved in _subsets([group for group in groups if group not in evicted], MAX_MOVES):

            def is_legal(charge, allowed=allowed, moved=moved):
                return charge in allowed and rules.may_try(charge) and rules.may_move(charge, moved)

            if (evicted or moved) and is_wanted((*evicted, *moved)) and _fits_without(rules, evicted, moved, is_legal):
                return evicted, moved
    return None


def _subsets(groups, max_size):
    return (subset for size in range(max_size + 1) for subset in combinations(groups, size))


def _fits_without(rules, evicted, moved, is_legal):
    """Whether, with these groups stopped, the increment fits at a charge that `is_legal`, and so do the moved."""
    occupancy, verdicts = rules.occupancy, {}
    if len(rules.model.nodes) > _MAX_NODES_WITHOUT_A_BUDGET:
        occupancy.tries_left = _MAX_TRIES_ON_A_LARGE_SHARD
    hardest_first = sorted(moved, key=lambda group: group[0].footprint.charge, reverse=True)

    movers = [each for group in moved for each in group] if rules.model.classes else []
    occupancy.keeps_class = {
        it.job: rules.model.classes_of(each for each in movers if each.job is it.job) for it in movers
    }

    def accept(placed):
        charge = charge_of(placed)
        if charge not in verdicts:
            verdicts[charge] = is_legal(charge)
        return verdicts[charge] and occupancy.can_place([each.job for group in hardest_first for each in group])

    with _stopped(occupancy, [each for group in (*evicted, *moved) for each in group]):
        return occupancy.can_place([rules.job] * rules.increment, accept)


@contextmanager
def _stopped(occupancy, replicas):
    for replica in replicas:
        occupancy.remove(replica)
    yield
    for replica in replicas:
        occupancy.add(replica)


def _loses_elastic_replicas_first(model, evicted):
    of_each_job = [victim_groups(model, group[0].job) for group in evicted]
    return all(set(groups) <= set(evicted) for groups in of_each_job if groups[-1] in evicted)


def _has_legal_order(rules, charge, evicted):
    """An eviction only gets harder to justify with more before it, so any group that may be last can be made last."""
    left = list(evicted)
    while left:
        last_of_each_job = {group[0].job: group for group in left}.values()
        for group in last_of_each_job:
            if rules.may_evict(group, charge, [other for other in left if other is not group], evicted):
                left.remove(group)
                break
        else:
            return False
    return True
