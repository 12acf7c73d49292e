"""The audit and the explanations on generated clusters, against what the scheduler then does."""

from collections import Counter
from functools import cached_property

import pytest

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
from tests.support.engine.states import contents
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds, sweep

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
EPSILON = 1e-9


class Case:
    def __init__(self, seed, tally):
        self.cluster, self.tally = cluster_of(seed), tally
        self.survey = surveyed(self.cluster)

    @cached_property
    def report(self):
        return audit(self.survey)

    @cached_property
    def planned(self):
        return plan(build(Cluster, **self.cluster), "cpu")


def it_changes_nothing_and_repeats_itself(case):
    state = case.survey.states["default"]
    before = contents(state)
    assert case.report == audit(surveyed(case.cluster))
    dry_run.dry_run(state, pair(*shard_trees(case.survey.queues))[0], {}, 0, whole=False)
    assert contents(state) == before


def each_gpu_is_counted_once_and_accounted_for(case):
    lines, owed, taken = {it.name: it for it in case.report.queues}, Counter(), Counter()
    for it in case.report.pairs:
        owed[it.starved] += it.gpus
        taken[it.borrower] += it.gpus
        assert it.reclaimable + sum(blocker.gpus for blocker in it.blockers) == pytest.approx(it.gpus)
        assert sum(victim.gpus for victim in it.victims) == pytest.approx(it.reclaimable)
        case.tally.update(["pairs", *(f"blocker: {blocker.kind}" for blocker in it.blockers)])
    for it in case.report.unpaired:
        owed[it.queue] += it.gpus
        case.tally[f"cause: {it.kind}"] += 1
    parents = {it.parent for it in lines.values()}
    for name, it in lines.items():
        assert taken[name] <= it.borrowed + EPSILON
        assert owed[name] <= min(it.starved, it.requested - it.allocated) + EPSILON
        assert name in parents or owed[name] == pytest.approx(it.starved)


def what_the_dry_run_promises_returns(case):
    after, promised = {it.name: it.allocated["gpu"] for it in case.planned.queues}, Counter()
    for it in case.report.pairs:
        promised[it.starved] += it.reclaimable
    for it in case.report.unpaired:
        promised[it.queue] += it.obtainable
    for it in case.report.queues:
        if promised[it.name]:
            assert after[it.name] - it.allocated >= promised[it.name] - EPSILON
            case.tally["promises"] += 1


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
]


@pytest.fixture(scope="module")
def swept():
    return sweep(Case, PROPERTIES, seeds(default=400))


@pytest.mark.parametrize("check", PROPERTIES)
def test_it_is_true_for_every_seed(swept, check):
    tally, failures = swept
    assert failures[check] == {}
    assert tally["promises"] > 5
