"""Users take turns in a leaf, and `perUser` caps them. Times are in seconds."""

import pytest

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import PendingReasons, changes, plan, translate, views
from apportion_simulator.comparison import Comparison
from apportion_simulator.variants import variants
from tests.support.engine.runs import state_of
from tests.support.engine.states import contents, rebuilt

HOUR = 3600


def jobs(user, count, gpus=1, **more):
    return [
        {"name": f"{user}-{n}", "user": user, "queue": "q", "resources": {"gpu": gpus}, "gracePeriod": 0, **more}
        for n in range(count)
    ]


def file(jobs, gpus, queues=({"name": "q"},), **shard):
    nodes = [{"name": "n", "resources": {"gpu": gpus, "cpu": 8}}]
    return {"shards": [{"name": "default", **shard}], "queues": list(queues), "nodes": nodes, "jobs": jobs}


def starts(cluster, until=None):
    run = Comparison(variants(build(Cluster, **cluster), ["none"], {}), until and until * 1000, None).run().runs[0]
    return {it.name: it.started_at for it in run.jobs if it.started_at is not None}


def planned(cluster):
    return {job.name: job for job in plan(build(Cluster, **cluster)).jobs}


def running(cluster):
    return sorted(name for name, job in planned(cluster).items() if job.running)


@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize("limit", [{}, {"timeLimit": "600s"}], ids=["", "with limits"])
@pytest.mark.parametrize("arrival", [100, 599])
def test_behind_ten_thousand_jobs_a_teammates_is_next(gpus, limit, arrival):
    backlog, late = jobs("ann", 10_000, duration=600, **limit), jobs("bob", 1, arrival=arrival, duration=600, **limit)
    assert starts(file(backlog + late, gpus), until=700)["bob-0"] == 600


@pytest.mark.parametrize("limit", [{}, {"timeLimit": "1h"}], ids=["", "with limits"])
def test_a_teammates_large_job_is_not_starved_by_older_small_ones(limit):
    small = [job | {"duration": 600 + 150 * (n % 4)} for n, job in enumerate(jobs("ann", 200, **limit))]
    assert starts(file(small + jobs("bob", 1, 4, arrival=10, duration=60), 4), until=4 * HOUR)["bob-0"] < 2 * HOUR


@pytest.mark.parametrize("limit", [{}, {"timeLimit": "1h"}], ids=["", "with limits"])
def test_nor_is_it_if_its_user_has_a_notebook_and_so_holds_more_once_the_room_is_free(limit):
    small = [job | {"duration": 600 + 150 * (n % 4)} for n, job in enumerate(jobs("ann", 200, **limit))]
    notebook = jobs("bob", 1, running=[{"node": "small"}], name="notebook")
    cluster = file(notebook + small + jobs("bob", 1, 4, arrival=10, duration=60), 4)
    cluster["nodes"].append({"name": "small", "resources": {"gpu": 1}})
    assert starts(cluster, until=4 * HOUR)["bob-0"] < 2 * HOUR


def test_a_user_who_submits_one_job_at_a_time_keeps_their_last_start():
    singles = [jobs(("ann", "cy")[n % 2], 1, arrival=30 + 60 * n, duration=60, name=f"one-{n}")[0] for n in range(20)]
    assert starts(file(jobs("bob", 2, duration=60) + singles, 1))["bob-1"] == 180


def test_free_gpus_go_to_whoever_holds_least():
    holds = jobs("ann", 2, running=[{"node": "n"}])
    waiting = [job | {"name": f"more-{n}"} for n, job in enumerate(jobs("ann", 9))] + jobs("bob", 9)
    assert running(file(holds + waiting, 6)) == ["ann-0", "ann-1", "bob-0", "bob-1", "bob-2", "more-0"]


def test_jobs_without_gpus_take_turns_by_cpus():
    both = [job | {"resources": {"cpu": 2}} for user in ("ann", "bob") for job in jobs(user, 9)]
    assert running(file(both, 1)) == ["ann-0", "ann-1", "bob-0", "bob-1"]


def test_a_notebook_without_a_gpu_does_not_cost_its_user_every_turn():
    notebook = {"name": "notebook", "user": "bob", "queue": "q", "resources": {"cpu": 1}}
    assert starts(file([notebook, *jobs("ann", 9, duration=60), *jobs("bob", 1, arrival=1)], 1), 100)["bob-0"] == 60


def test_priority_comes_before_turns():
    assert running(file(jobs("ann", 2, priority=60) + jobs("bob", 1), 2)) == ["ann-0", "ann-1"]


@pytest.mark.parametrize(("half_life", "first"), [({}, "again"), ({"usageHalfLife": "7d"}, "bob-1")])
def test_with_a_half_life_whoever_has_used_least_goes_first(half_life, first):
    """When the GPU comes free, both hold nothing, and bob has had the last start. But ann has used far more."""
    again = jobs("ann", 1, duration=60)[0] | {"name": "again"}
    started = starts(file([*jobs("ann", 1, duration=10 * HOUR), again, *jobs("bob", 2, duration=60)], 1, **half_life))
    assert started[first] == 10 * HOUR + 60


def test_the_jobs_ahead_of_one_are_counted_by_turns():
    found = planned(file(jobs("ann", 1, running=[{"node": "n"}]) + jobs("cy", 300) + jobs("bob", 3), 1))
    assert [found[name].jobs_ahead for name in ("cy-0", "bob-0", "bob-2", "cy-299")] == [0, 1, 5, 302]


class TestCaps:
    def test_a_capped_user_leaves_gpus_to_others_and_is_told_why(self):
        found = planned(file(jobs("ann", 3) + jobs("bob", 1), 8, [{"name": "q", "perUser": {"resources": {"gpu": 2}}}]))
        assert [name for name, job in found.items() if not job.running] == ["ann-2"]
        assert found["ann-2"].reason.endswith("It needs 1 gpu. Queue q allows each user 2, and ann has 2")

    def test_a_parents_cap_covers_its_leaves_together_unless_one_sets_its_own(self):
        queues = [{"name": "lab", "perUser": {"running": 2}}, *({"name": it, "parent": "lab"} for it in "qr")]
        both = jobs("ann", 2) + [job | {"name": f"r-{n}", "queue": "r"} for n, job in enumerate(jobs("ann", 3))]
        assert running(file(both, 8, queues)) == ["ann-0", "r-0"]
        queues[2]["perUser"] = {"running": 3}
        assert len([name for name in running(file(both, 8, queues)) if name.startswith("r-")]) == 3

    def test_nobody_is_evicted_for_a_user_at_a_cap(self):
        low, high = jobs("bob", 1, priority=1, running=[{"node": "n"}]), jobs("ann", 2)
        high[0]["running"] = [{"node": "n"}]
        assert running(file(low + high, 2, [{"name": "q", "perUser": {"running": 1}}])) == ["ann-0", "bob-0"]

    def test_what_waits_beyond_a_cap_is_no_demand(self):
        queues = [{"name": it, "resources": {"gpu": {"quota": 0}}} for it in "qr"]
        queues[0]["perUser"] = {"resources": {"gpu": 1}}
        state = state_of(file(jobs("ann", 8) + jobs("bob", 8, queue="r"), 8, queues))
        assert [(it.requested, it.fair_share) for it in views.queue_gpus(state)] == [(1000, 1000), (8000, 7000)]


def test_a_renamed_leaf_keeps_its_jobs_and_users_under_a_new_parent():
    state = state_of(file(jobs("ann", 1, running=[{"node": "n"}]) + jobs("bob", 2), 1))
    after = build(Cluster, **file([], 1, [{"name": "q", "perUser": {"running": 0}}, {"name": "old", "parent": "q"}]))
    state.apply(changes.LeafRenamed("q", "old"))
    state.apply(translate.configured(after.shards[0], after.queues))
    assert {job.queue.name for job in state.jobs.values()} == {"old"}
    assert (state.tree.by_name["q"].allocated[0], state.waiting_jobs("q", "bob")) == (1000, 2)
    assert "Queue q allows each user 0 running jobs" in PendingReasons(state).of(state.jobs[1])
    assert contents(rebuilt(state)) == contents(state)


@pytest.mark.parametrize("step", [1, -1])
def test_an_elastic_job_grows_although_a_like_one_waits_for_its_user_s_cap(step):
    elastic = jobs("ann", 1, name="grows", replicas=2, minReplicas=1, running=[{"node": "n"}])
    found = planned(file((jobs("ann", 1) + elastic)[::step], 4, [{"name": "q", "perUser": {"running": 1}}]))
    assert {name: len(it.running) for name, it in found.items()} == {"ann-0": 0, "grows": 2}
