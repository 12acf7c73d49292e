"""The audit and the explanations on generated clusters, against what the scheduler then does."""

from collections import Counter
from functools import cached_property
from random import Random

import pytest

from apportion.callers import Caller
from apportion.cluster import Cluster
from apportion.model import build
from apportion_audit.audit import audit
from apportion_audit.explain.job import explain_job
from apportion_audit.explain.queue import explain_queue
from apportion_audit.findings import dry_run
from apportion_audit.findings.pairing import pair
from apportion_audit.tree import shard_trees
from apportion_engine import plan
from tests.support.audit.clusters import surveyed
from tests.support.engine.clusters import cluster_of
from tests.support.engine.people import cluster_with_people
from tests.support.engine.states import contents
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
EPSILON = 1e-9


class Case:
    def __init__(self, seed, tally):
        self.cluster, self.tally = cluster_of(seed // 2) if seed % 2 else cluster_with_people(Random(seed)), tally
        self.survey = surveyed(self.cluster)

    @cached_property
    def report(self):
        return audit(self.survey)

    @cached_property
    def planned(self):
        return plan(build(Cluster, **self.cluster), "cpu")


def lineage(rows, name):
    return [name, *lineage(rows, rows[name].parent)] if name else []


def it_changes_nothing_and_repeats_itself(case):
    state = case.survey.states["default"]
    before = contents(state)
    assert case.report == audit(surveyed(case.cluster))
    classes = [tree for name, it in case.survey.classes.items() for tree in shard_trees(it.queues, name)]
    dry_run.dry_run(state, pair(*shard_trees(case.survey.queues), classes, state)[0], [], 0, whole=False)
    assert contents(state) == before


def each_gpu_is_counted_once_and_accounted_for(case):
    lines, owed, taken = {it.name: it for it in case.report.queues}, Counter(), Counter()
    for it in case.report.pairs:
        owed[it.starved, it.gpu_class] += it.gpus
        taken[it.borrower, it.gpu_class] += it.gpus
        assert it.reclaimable + sum(blocker.gpus for blocker in it.blockers) == pytest.approx(it.gpus)
        assert sum(victim.gpus for victim in it.victims) == pytest.approx(it.reclaimable)
        case.tally.update(
            ["class pairs" if it.gpu_class else "pairs", *(f"blocker: {blocker.kind}" for blocker in it.blockers)]
        )
    for it in case.report.unpaired:
        owed[it.queue, it.gpu_class] += it.gpus
        case.tally[f"cause: {it.kind}"] += 1
    parents = {it.parent for it in lines.values()}
    for name, it in lines.items():
        by_class = {None: it, **it.gpu_classes}
        in_all = sum(owed[name, each] for each in by_class)
        above = sum(owed[each, gpu_class] for each in lineage(lines, it.parent) for gpu_class in it.gpu_classes)
        assert in_all <= it.requested - it.allocated + EPSILON
        for gpu_class, row in by_class.items():
            assert taken[name, gpu_class] <= row.borrowed + EPSILON
            assert owed[name, gpu_class] <= row.starved + EPSILON
            assert name in parents or in_all + above >= row.starved - EPSILON
        assert not owed[name, None] or in_all <= it.starved + EPSILON


def what_the_dry_run_promises_returns(case):
    """What a queue gives up in one class does not take away from what it is promised elsewhere."""
    after, promised = {it.name: it for it in case.planned.queues}, Counter()
    lines, given_up = {it.name: it for it in case.report.queues}, Counter()
    for it in case.report.pairs:
        promised.update({(it.starved, each): it.reclaimable for each in (None, it.gpu_class)})
        given_up.update(dict.fromkeys(lineage(lines, it.gpu_class and it.borrower), it.reclaimable))
    for it in case.report.unpaired:
        promised[it.queue, None] += it.obtainable * (not it.gpu_class)
    for it in case.report.queues:
        gains = {
            name: after[it.name].gpu_classes[name].allocated - row.allocated for name, row in it.gpu_classes.items()
        }
        for name, gain in gains.items():
            assert not promised[it.name, name] or gain >= promised[it.name, name] - EPSILON
        if whole := promised[it.name, None] - sum(promised[it.name, name] for name in gains):
            assert after[it.name].allocated["gpu"] - it.allocated + given_up[it.name] >= whole - EPSILON
            case.tally["promises"] += 1


def a_starved_user_waits_behind_teammates_who_hold_more(case):
    for it in case.report.starved_users:
        (leaf,) = (row for row in case.report.queues if row.name == it.queue)
        (job,) = (each for each in case.cluster["jobs"] if each["name"] == it.job)
        held = {user.name: user.allocated["gpu"] for user in leaf.users}
        assert (job["user"], job["queue"]) == (it.user, it.queue)
        assert len(job.get("running", ())) < job.get("replicas", 1)
        assert it.holders
        assert all(held[each.user] == each.gpus > it.equal_part >= held[it.user] for each in it.holders)
        case.tally["starved users"] += 1


def a_user_gets_no_advice_for_admins_and_none_to_outrank_a_teammate(case):
    for job in case.cluster["jobs"][-1:]:
        survey, user = surveyed(case.cluster), job.get("user", "owner")
        survey.reader = Caller("submitter", user, (job["queue"],), account=user)
        advice = " ".join(explain_job(survey, job["name"]).remedies)
        teammates = {it.get("user", "owner") for it in case.cluster["jobs"] if it["queue"] == job["queue"]} - {user}
        assert not any(words in advice for words in ("Raise ", "Set ", "dd nodes", "maxMoveLoss"))
        assert not (teammates and "priority" in advice)


def the_steps_of_a_fair_share_add_up_to_the_engines(case):
    for view in case.planned.queues:
        survey = case.survey
        explained, info = (
            explain_queue(survey, view.name),
            next(it for it in survey.queues if it.name == view.name),
        )
        (own,) = (it for it in explained.divisions[-1].siblings if it.name == view.name)
        assert (
            round(1000 * (own.from_quota + own.from_surplus)) == round(1000 * explained.fair_share) == info.fair_share
        )


def every_job_is_explained(case):
    for job in case.cluster["jobs"][-2:]:
        explained = explain_job(surveyed(case.cluster), job["name"])
        assert explained.remedies or explained.status.startswith("It is running")
        case.tally.update(f"remedy: {it.split()[0]}" for it in explained.remedies)


PROPERTIES = [
    it_changes_nothing_and_repeats_itself,
    each_gpu_is_counted_once_and_accounted_for,
    what_the_dry_run_promises_returns,
    the_steps_of_a_fair_share_add_up_to_the_engines,
    every_job_is_explained,
    a_starved_user_waits_behind_teammates_who_hold_more,
    a_user_gets_no_advice_for_admins_and_none_to_outrank_a_teammate,
]


@pytest.fixture(scope="module")
def swept():
    return sweep(Case, PROPERTIES, seeds(default=500))


@pytest.mark.parametrize("check", PROPERTIES)
def test_it_is_true_for_every_seed(swept, check):
    tally, failures = swept
    assert failures[check] == {}
    assert min(tally["promises"], tally["class pairs"], tally["starved users"]) > 5
