"""The short cuts for a deep backlog change no decision, and a bounded round loses no job its turn."""

from itertools import count

import pytest
from msgspec.structs import replace

from apportion.cluster import Cluster
from apportion_engine import Applier, Mode, Observer, Scheduler, load, plan, settle
from apportion_engine.actions import allocate, evict
from apportion_engine.actions.search_limits import SearchLimits
from apportion_engine.actions.victim_search import find_victims
from apportion_engine.model import backlog
from apportion_engine.model.changes import JobRemoved
from tests.support.engine.clusters import cluster_of
from tests.support.engine.states import contents, rebuilt

SEEDS = range(150)


def test_reading_a_group_one_rank_at_a_time_starts_the_same_jobs(monkeypatch):
    nodes = [{"name": "n", "resources": {"gpu": 150}}]
    jobs = [{"name": f"j{n}", "queue": "ab"[n % 2], "priority": n % 3, "resources": {"gpu": 1}} for n in range(300)]
    cluster = Cluster.model_validate({"queues": [{"name": "a"}, {"name": "b"}], "nodes": nodes, "jobs": jobs})
    expected = plan(cluster, "cpu")
    monkeypatch.setattr(backlog, "_RANKS_PER_READ", 1)
    assert plan(cluster, "cpu") == expected


def test_demand_that_was_kept_up_equals_demand_worked_out_afresh():
    for seed in SEEDS:
        ids = count(1)
        for state in load(Cluster.model_validate(cluster_of(seed)), ids).values():
            settle(Scheduler(state, Mode.INSTANT), ids)
            kept = {leaf: state.backlog.demand(leaf, state.layout) for leaf in state.tree.top_down}
            state.backlog.clear_estimates()
            assert kept == {leaf: state.backlog.demand(leaf, state.layout) for leaf in state.tree.top_down}, seed


def test_sifting_for_bounds_and_for_hope_leaves_out_nothing_that_could_start(monkeypatch):
    def first_steps(state, **limits):
        scheduler = Scheduler(state, Mode.LIVE, limits=SearchLimits(**limits))
        return bool(scheduler.placement_round(0)), bool(scheduler.preemption_round(0))

    found = set()
    for seed in SEEDS:
        for state in load(Cluster.model_validate(cluster_of(seed)), count(1)).values():
            sifted = first_steps(state, unfiltered_groups=0)
            with monkeypatch.context() as patch:
                patch.setattr(allocate, "admissible_groups", lambda it, leaf: it.backlog.by_leaf[leaf].values())
                assert first_steps(state) == sifted, seed
            found.add(sifted)
    assert len(found) == 4


@pytest.fixture
def behind_hopeless_jobs(monkeypatch):
    """Each of those is tried and refused. Returns the round in which `last` starts, by what rule, and its victim."""

    def fails_after_a_try(session, scorer, limits, preemptor):
        if preemptor.job.name == "last":
            return find_victims(session, scorer, limits, preemptor)
        mark = session.savepoint()
        session.charge(preemptor.job, session.state.layout.fit(preemptor.job.shape).uniform)
        return session.roll_back(mark)

    monkeypatch.setattr(evict, "find_victims", fails_after_a_try)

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
        scheduler = Scheduler(state, Mode.LIVE, limits=SearchLimits(exhaustive_nodes=0, visits_per_round=0))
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
    may_try = evict.may_try

    def only_the_last_preempts(session, job, rule):
        return may_try(session, job, rule) and (rule != "preempt" or job.name == "last")

    monkeypatch.setattr(evict, "may_try", only_the_last_preempts)
    assert behind_hopeless_jobs(9, 1) == (0, "reclaim", "guest")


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
