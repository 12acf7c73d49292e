"""The exhaustive search for a legal set of victims that loses less work than the one that was chosen.

Two kinds of victim only look cheap, and are not counted as such. One whose queue runs a candidate of a lower priority
would go on to preempt that, so it costs that loss too. And one from a subtree that is better protected than all the
chosen ones would reclaim from those.
"""

from tests.support.checker import search
from tests.support.checker.shard_model import within
from tests.support.checker.times import loss_of


def cheaper_scenario(rules, evicted, moved):
    """Some (evicted, moved) under the same rule, or None."""
    groups = search.candidates(rules)
    if evicted and rules.rule != "preempt":
        best = max(_protection(rules, group[0].job) for group in evicted)
        groups = [group for group in groups if _protection(rules, group[0].job) <= best]

    def cost(victims):
        return loss_of(*victims) + sum(_passed_on(rules, group[0].job, groups) for group in victims)

    most, most_lost = cost([*evicted, *moved]), loss_of(*evicted, *moved)
    return search.scenario_among(rules, groups, lambda victims: loss_of(*victims) < most_lost and cost(victims) < most)


def _passed_on(rules, job, groups):
    lower = (group for group in groups if group[0].job.queue is job.queue and group[0].job.priority < job.priority)
    return 0 if rules.rule == "consolidate" else min(map(loss_of, lower), default=0)


def _protection(rules, job):
    _, theirs = rules.subtrees(job) or (None, job.queue)
    usage = rules.usage[theirs]
    is_entitled = within(usage, rules.shares.entitlement[theirs])
    return theirs.priority * rules.strict, within(usage, theirs.quota), theirs.priority, is_entitled
