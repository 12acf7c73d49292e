"""The short cuts for a deep backlog lose no decision, and under the search budget every job still has its turn."""

from itertools import count

import pytest
from msgspec.structs import replace

from apportion.cluster import Cluster
from apportion_engine import Applier, Mode, Observer, Scheduler, load, plan, settle
from apportion_engine.actions import attempt, evict
from apportion_engine.actions.search_limits import SearchLimits
from apportion_engine.actions.victim_search import find_victims
from apportion_engine.model import backlog
from apportion_engine.records.changes import JobRemoved
from tests.support.engine.clusters import cluster_of
from tests.support.engine.regimes import GREEDY, SIEVED
from tests.support.engine.runs import state_of
from tests.support.engine.states import contents, rebuilt
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN


def test_reading_a_group_one_rank_at_a_time_starts_the_same_jobs(monkeypatch):
    nodes = [{"name": "n", "resources": {"gpu": 150}}]
    jobs = [{"name": f"j{n}", "queue": "ab"[n % 2], "priority": n % 3, "resources": {"gpu": 1}} for n in range(300)]
    cluster = Cluster.model_validate({"queues": [{"name": "a"}, {"name": "b"}], "nodes": nodes, "jobs": jobs})
    expected = plan(cluster, "cpu")
    monkeypatch.setattr(backlog, "_RANKS_PER_READ", 1)
    assert plan(cluster, "cpu") == expected


def test_the_cached_demand_equals_the_demand_worked_out_afresh():
    for seed in range(150):
        ids = count(1)
        for state in load(Cluster.model_validate(cluster_of(seed)), ids).values():
            settle(Scheduler(state, Mode.INSTANT), ids)
            kept = {leaf: state.backlog.demand(leaf, state.layout) for leaf in state.tree.top_down}
            state.backlog.clear_estimates()
            assert kept == {leaf: state.backlog.demand(leaf, state.layout) for leaf in state.tree.top_down}, seed


def test_a_job_that_becomes_eligible_in_mid_round_waits_for_the_next():
    """Once `owner` has reclaimed the gang, its queue is below its fair share, and `next` may reclaim in turn."""
    nodes = [{"name": name, "resources": {"gpu": 2}, "labels": {"name": name}} for name in "ab"]
    queues = [{"name": name, "resources": {"gpu": {"quota": n}}} for name, n in [("owner", 2), ("b", 1), ("c", 1)]]
    jobs = [
        {"name": "gang", "queue": "b", "resources": {"gpu": 2}, "running": [{"node": "a"}]},
        *({"name": f"c{n}", "queue": "c", "resources": {"gpu": 1}, "running": [{"node": "b"}]} for n in range(2)),
        {"name": "first", "queue": "owner", "resources": {"gpu": 2}, "require": {"name": ["a"]}},
        {"name": "next", "queue": "b", "resources": {"gpu": 1}},
    ]
    file = {"queues": queues, "nodes": nodes, "jobs": jobs}

    def rounds(regime):
        plans, ids = [], count(1)
        settle(regime.scheduler(state_of(file, ids), Mode.INSTANT), ids, plans.append)
        return [[jobs[decision.job]["name"] for decision in plan] for plan in plans]

    assert rounds(GREEDY) == [["first", "next"]]
    assert rounds(SIEVED) == [["first"], ["next"]]


@pytest.fixture
def behind_hopeless_jobs(monkeypatch):
    """Every search fails but that for `last`. Gives the round in which that starts, its rule and its victim."""

    def fails_after_a_try(session, tools, preemptor, leaves):
        if preemptor.job.name == "last":
            return find_victims(session, tools, preemptor, leaves)
        session.work += SearchLimits().work_per_rule // 4
        return None

    monkeypatch.setattr(attempt, "find_victims", fails_after_a_try)

    def rounds(hopeless, own_priority):
        one = {"resources": {"gpu": 1}, "running": [{"node": "n"}]}
        jobs = [
            {"name": "own", "queue": "owner", "priority": own_priority, **one},
            {"name": "guest", "queue": "guest", **one},
            *({"name": f"j{n}", "queue": "owner", "resources": {"gpu": (n + 1) / 100}} for n in range(hopeless)),
            {"name": "last", "queue": "owner", "resources": {"gpu": 1}},
        ]
        queues = [{"name": "owner"}, {"name": "guest", "resources": {"gpu": {"quota": 0}}}]
        file = {"queues": queues, "nodes": [{"name": "n", "resources": {"gpu": 2}}], "jobs": jobs}
        state = load(Cluster.model_validate(file), count(1))["default"]
        scheduler = Scheduler(state, Mode.LIVE, limits=SearchLimits(exhaustive_nodes=0))
        for number in range(10):
            for decision in scheduler.preemption_round(0):
                return number, decision.rule, state.jobs[decision.victims[0].job].name
            assert scheduler.has_unsearched_jobs
        return None

    return rounds


@pytest.mark.parametrize("hopeless", [3, 9])
def test_a_job_behind_hopeless_ones_has_its_turn_within_one_sweep(behind_hopeless_jobs, hopeless):
    assert behind_hopeless_jobs(hopeless, 50) == (hopeless // 4, "reclaim", "guest")


def test_a_job_that_reclaim_has_not_reached_does_not_preempt_its_own_queue(behind_hopeless_jobs, monkeypatch):
    may_try = attempt.may_try

    def only_the_last_preempts(session, job, rule):
        return may_try(session, job, rule) and (rule != "preempt" or job.name == "last")

    monkeypatch.setattr(evict, "may_try_somewhere", only_the_last_preempts)
    monkeypatch.setattr(attempt, "may_try", only_the_last_preempts)
    assert behind_hopeless_jobs(9, 1) == (0, "reclaim", "guest")


@pytest.mark.parametrize(("preemptible", "outcome"), [(True, "reclaim"), (False, "brokenGang")])
def test_a_broken_gang_is_repaired_if_it_can_be_even_when_the_budget_is_spent(preemptible, outcome):
    """The hopeless jobs are ahead of the gang, and each costs a failed search for a node that cannot be freed."""
    nodes = [{"name": name, "resources": {"gpu": n}, "labels": {"name": name}} for name, n in [("a", 2), ("b", 1)]]
    queues = [{"name": "owner"}, {"name": "guest", "resources": {"gpu": {"quota": 0}}}]
    one, only_b = {"resources": {"gpu": 1}}, {"require": {"name": ["b"]}}
    jobs = [
        {"name": "gang", "queue": "owner", "priority": 25, "replicas": 2, "running": [{"node": "a"}], **one},
        {"name": "guest", "queue": "guest", "preemptible": preemptible, "running": [{"node": "a"}], **one},
        {"name": "fixed", "queue": "guest", "preemptible": False, "running": [{"node": "b"}], **one},
        *({"name": f"j{n}", "queue": "owner", "resources": {"gpu": (n + 1) / 100}, **only_b} for n in range(9)),
    ]
    state = state_of({"queues": queues, "nodes": nodes, "jobs": jobs})
    scheduler = Scheduler(state, Mode.LIVE, limits=SearchLimits(exhaustive_nodes=0, work_per_rule=1))
    assert [(it.rule, it.job) for it in scheduler.preemption_round(0)] == [(outcome, 0)]
    assert scheduler.has_unsearched_jobs


def test_jobs_that_are_still_rows_are_placed_and_passed_on_like_any_other():
    queues = [{"name": name} for name in ("idle", "a", "b")]
    jobs = [
        {
            "name": "j" * (1 + n % 7) + str(n),
            "queue": "ab"[n % 2],
            "priority": -(n % 3),
            "resources": {"gpu": 1 + n % 5},
        }
        for n in range(400)
    ]
    file = Cluster.model_validate({"queues": queues, "nodes": [{"name": "n", "resources": {"gpu": 20}}], "jobs": jobs})
    plain = load(file, count(1))["default"]
    copy = rebuilt(plain)
    for state in (plain, copy):
        assert Applier(state, count(1), Observer()).commit_plan(Scheduler(state, Mode.LIVE).placement_round(0))
        state.apply(replace(state.settings, queues=state.settings.queues[1:]))
        state.apply(JobRemoved(399))
    assert {queue.name for queue in copy.jobs.queues_in_use(list(copy.jobs.objects))} == {"a", "b"}
    assert len(copy.jobs.objects) < 100
    assert (len(copy.jobs), 399 in copy.jobs, 1 << 70 in copy.jobs) == (399, False, False)
    assert contents(rebuilt(copy)) == contents(plain) == contents(copy)
