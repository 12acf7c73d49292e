"""The short cuts for a deep backlog change no decision, and a bounded round loses no job its turn."""

from itertools import count

import pytest
from msgspec.structs import replace

from apportion.cluster import Cluster
from apportion_engine.actions import allocate, evict
from apportion_engine.actions import search_budget as sweep
from apportion_engine.actions.victim_search import find_room
from apportion_engine.applier.applier import Lifecycle, Observer
from apportion_engine.model import backlog
from apportion_engine.model.changes import JobRemoved
from apportion_engine.offline.loading import load
from apportion_engine.offline.planning import plan, settle
from apportion_engine.policy.fairshare import demand_of
from apportion_engine.scheduler import placement_round, preemption_round
from apportion_engine.scoring.scorer import Scorer
from tests.support.engine.clusters import cluster_of
from tests.support.engine.states import contents, rebuilt

SEEDS = range(150)


def test_reading_a_group_one_rank_at_a_time_starts_the_same_jobs(monkeypatch):
    nodes = [{"name": "n", "resources": {"gpu": 150}}]
    jobs = [{"name": f"j{n}", "queue": "ab"[n % 2], "priority": n % 3, "resources": {"gpu": 1}} for n in range(300)]
    cluster = Cluster.model_validate({"queues": [{"name": "a"}, {"name": "b"}], "nodes": nodes, "jobs": jobs})
    expected = plan(cluster, "cpu")
    monkeypatch.setattr(backlog, "_FRONT", 1)
    assert plan(cluster, "cpu") == expected


def test_demand_that_was_kept_up_equals_demand_worked_out_afresh():
    for seed in SEEDS:
        ids = count(1)
        for state in load(Cluster.model_validate(cluster_of(seed)), ids).values():
            settle(state, Scorer(state, "cpu"), ids)
            state.backlog.sync()
            kept = {leaf: demand_of(state, leaf) for leaf in state.tree.top_down}
            state.backlog.forget_prices()
            assert kept == {leaf: demand_of(state, leaf) for leaf in state.tree.top_down}, seed


def test_sifting_for_bounds_and_for_hope_leaves_out_nothing_that_could_start(monkeypatch):
    def first_steps(state):
        placing, evicting = Scorer(state, "cpu"), Scorer(state, "cpu", wait_for_room=True)
        return bool(placement_round(state, placing, 0)), bool(preemption_round(state, evicting, 0))

    found = set()
    for seed in SEEDS:
        for state in load(Cluster.model_validate(cluster_of(seed)), count(1)).values():
            with monkeypatch.context() as patch:
                patch.setattr(evict, "_FEW_GROUPS", 0)
                sifted = first_steps(state)
            with monkeypatch.context() as patch:
                patch.setattr(allocate, "admitted_groups", lambda it, leaf: it.backlog.by_leaf[leaf].values())
                assert first_steps(state) == sifted, seed
            found.add(sifted)
    assert len(found) == 4


@pytest.fixture
def behind_hopeless_jobs(monkeypatch):
    """Each of those is tried and refused. Returns the round in which `last` starts, by what rule, and its victim."""
    monkeypatch.setattr(sweep, "_VISITS_PER_ROUND", 0)
    monkeypatch.setattr(evict, "is_small", lambda _: False)

    def fails_after_a_try(trial, scorer, claim):
        if claim.job.name == "last":
            return find_room(trial, scorer, claim)
        mark = trial.mark()
        trial.charge(claim.job, trial.state.layout.fit(claim.job.shape).uniform)
        return trial.roll_back(mark)

    monkeypatch.setattr(evict, "find_room", fails_after_a_try)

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
        state, turns = load(Cluster.model_validate(file), count(1))["default"], sweep.Sweep()
        scorer = Scorer(state, "cpu", wait_for_room=True)
        for number in range(10):
            for decision in preemption_round(state, scorer, 0, sweep=turns):
                return number, decision.rule, state.jobs[decision.victims[0].job].name
            assert turns.is_unfinished
        return None

    return rounds


@pytest.mark.parametrize("hopeless", [3, 9])
def test_a_job_behind_hopeless_ones_has_its_turn_within_one_sweep(behind_hopeless_jobs, hopeless):
    assert behind_hopeless_jobs(hopeless, 50) == (hopeless // 4, "reclaim", "guest")


def test_a_job_that_reclaim_has_not_reached_does_not_preempt_its_own_queue(behind_hopeless_jobs, monkeypatch):
    claims = evict._claims

    def only_the_last_preempts(trial, job, rule, givers):
        return claims(trial, job, rule, givers) if rule != "preempt" or job.name == "last" else iter(())

    monkeypatch.setattr(evict, "_claims", only_the_last_preempts)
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
        assert Lifecycle(state, count(1), Observer()).commit_plan(placement_round(state, Scorer(state, "cpu"), 0))
        state.apply(replace(state.settings, queues=state.settings.queues[1:]))
        state.apply(JobRemoved(399))
    assert {queue.name for queue in copy.jobs.queues_in_use(list(copy.jobs.made))} == {"a", "b"}
    assert len(copy.jobs.made) < 100
    assert (len(copy.jobs), 399 in copy.jobs, 1 << 70 in copy.jobs) == (399, False, False)
    assert contents(rebuilt(copy)) == contents(plain) == contents(copy)
