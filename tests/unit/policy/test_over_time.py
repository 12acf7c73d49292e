"""Scenarios for the rules over time that the manual's examples leave out. Times are in seconds."""

import pytest

from apportion.cluster import Cluster
from apportion.model import build
from apportion_simulator.comparison import Comparison
from apportion_simulator.variants import variants

HOUR = 3600


def job(name, gpus, arrival=0, queue="q", **more):
    return {"name": name, "queue": queue, "resources": {"gpu": gpus}, "arrival": arrival, "gracePeriod": 0, **more}


def exact(name, gpus, seconds, arrival=0, **more):
    return job(name, gpus, arrival, duration=seconds, timeLimit=f"{seconds}s", **more)


def queue(name, quota=0, weight=1):
    return {"name": name, "resources": {"gpu": {"quota": quota, "weight": weight}}}


def node(name, gpus):
    return {"name": name, "resources": {"gpu": gpus}, "labels": {"name": name}}


def on(name):
    return {"require": {"name": [name]}}


def simulate(jobs, nodes, queues=({"name": "q"},), until=None, reservations=(), **shard):
    file = {"queues": list(queues), "nodes": nodes, "jobs": jobs, "reservations": list(reservations)}
    cluster = build(Cluster, shards=[{"name": "default", **shard}], **file)
    return Comparison(variants(cluster, ["none"], {}), until and until * 1000, None).run().runs[0]


def starts(run):
    return {it.name: it.started_at for it in run.jobs}


class TestBackfill:
    NODES, LARGE = [node("n", 4)], job("large", 4, 10, duration=60)

    @pytest.mark.parametrize(("grace", "start"), [(100, 100), (101, HOUR + 60)])
    def test_the_grace_must_end_in_time_too(self, grace, start):
        small = exact("small", 2, HOUR - 200, 100) | {"gracePeriod": grace}
        assert starts(simulate([exact("a", 2, HOUR), self.LARGE, small], self.NODES))["small"] == start

    def test_the_shortest_goes_first(self):
        waiting = [exact("longer", 2, 2000, 100), exact("shorter", 2, 1000, 100)]
        found = starts(simulate([exact("a", 2, HOUR), self.LARGE, *waiting], self.NODES))
        assert (found["shorter"], found["longer"]) == (100, 1100)

    def test_what_the_hold_does_not_need_goes_to_a_job_of_any_length(self):
        fixed = {"preemptible": False}
        jobs = [
            exact("a", 2, HOUR, **fixed),
            exact("three", 3, 60, 10, **fixed),
            exact("long", 1, 9 * HOUR, 100, **fixed),
        ]
        found = starts(simulate(jobs, self.NODES, [queue("q", 4)]))
        assert (found["long"], found["three"]) == (100, HOUR)

    def test_a_hold_moves_to_the_node_that_comes_free_early(self):
        on_b = [job("b1", 2, duration=600, timeLimit="9h", **on("b")), exact("b2", 2, 1800, **on("b"))]
        jobs = [exact("a", 4, 2 * HOUR, **on("a")), *on_b, self.LARGE, exact("late", 2, HOUR, 700)]
        assert starts(simulate(jobs, [node("a", 4), node("b", 4)]))["large"] == 1800

    def test_a_gang_is_held_for_the_end_of_maintenance(self):
        jobs = [exact("gang", 4, 3 * HOUR, replicas=2, preemptible=False), exact("later", 4, 10 * HOUR, 600)]
        maintenance = {"name": "m", "nodes": ["a"], "from": "1h", "until": "2h"}
        run = simulate(jobs, [node("a", 4), node("b", 4)], reservations=[maintenance])
        assert starts(run)["gang"] == 2 * HOUR

    def test_under_smallest_first_a_large_job_is_passed_only_for_as_long_as_its_size(self):
        stream = [exact(f"s{n}", 1, 1200, 600 * n) for n in range(60)]
        run = simulate([*stream, exact("large", 2, HOUR, 1)], [node("n", 2)], order="smallestFirst")
        assert HOUR < starts(run)["large"] < 3 * HOUR


class TestPatience:
    """`old` fills node `a` from the start, and short jobs keep ending on another."""

    def start_of(self, waiting, quota=0, churn_on="a", **shard):
        churn = [job(f"c{n}", 1, 60 * n, duration=60, priority=99, **on(churn_on)) for n in range(120)]
        queues = queue("q"), queue("other", quota)
        nodes = [node("a", 5 if churn_on == "a" else 4), node("b", 1)]
        jobs = [job("old", 4, **on("a")), *churn, job("waiting", 2, HOUR, **on("a")) | waiting]
        return starts(simulate(jobs, nodes, queues, until=3 * HOUR, **shard))["waiting"] - HOUR

    def test_preempting_waits_for_half_an_hour_at_most(self):
        assert self.start_of({"priority": 90, "resources": {"gpu": 4}}) == 1800

    def test_but_for_longer_before_it_stops_a_larger_job(self):
        assert self.start_of({"priority": 90}, maxPatience="50m") == 3000

    def test_reclaiming_the_surplus_waits_for_max_patience_at_most(self):
        assert self.start_of({"queue": "other"}, maxPatience="45m") == 2700

    def test_a_small_loss_is_worth_only_a_short_wait(self):
        churn = [job(f"c{n}", 1, 60 * n, duration=60, priority=99) for n in range(120)]
        jobs = [job("old", 4, checkpointEvery="10m"), *churn, job("waiting", 4, HOUR, priority=90)]
        assert starts(simulate(jobs, [node("a", 5)], until=3 * HOUR))["waiting"] == HOUR + 600

    def test_reclaiming_a_quota_never_waits(self):
        assert self.start_of({"queue": "other"}, quota=2) == 0

    def test_ends_on_nodes_that_it_cannot_use_are_no_reason_to_wait(self):
        assert self.start_of({"priority": 90}, churn_on="b") == 0

    def test_it_can_be_switched_off(self):
        assert self.start_of({"priority": 90}, maxPatience="0s") == 0


class TestPastUsage:
    def parts(self, sizes, gpus, weights, entry=job, half_life="6h"):
        """Each queue's percentage of 48 hours, and the evictions."""
        queues = [queue(name, weight=weight) for name, weight in zip("ab", weights, strict=True)]
        counts = {name: 48 * gpus // size for name, size in zip("ab", sizes, strict=True)}
        jobs = [
            exact(f"{name}{n}", size, HOUR, queue=name)
            if entry is exact
            else job(f"{name}{n}", size, 0, name, duration=HOUR)
            for name, size in zip("ab", sizes, strict=True)
            for n in range(counts[name])
        ]
        run = simulate(jobs, [node("n", gpus)], queues, until=48 * HOUR, usageHalfLife=half_life)
        (shard,) = run.shards
        return [100 * it.gpu_hours / shard.gpu_hours for it in shard.queues], run.evictions

    @pytest.mark.parametrize("entry", [job, exact])
    @pytest.mark.parametrize(("size", "gpus"), [(8, 8), (1, 1), (1, 4)])
    def test_weights_of_1_and_3_get_a_quarter_and_three_quarters(self, size, gpus, entry):
        assert self.parts((size, size), gpus, (1, 3), entry) == (pytest.approx([25, 75], abs=3), [])

    def test_jobs_of_the_whole_cluster_get_their_turn_beside_small_ones(self):
        assert self.parts((8, 2), 8, (1, 1), exact, "1d") == (pytest.approx([50, 50], abs=5), [])

    @pytest.mark.parametrize(("saves", "start"), [({}, 900), ({"checkpointEvery": "1s"}, 603)])
    def test_each_of_two_like_victims_must_have_saved_its_work(self, saves, start):
        jobs = [
            job("past", 3, queue="a", duration=600),
            job("saved", 1, queue="a", duration=900, priority=25, checkpointEvery="30s"),
            job("other", 1, 601, "a", duration=299, **saves),
            job("first", 2, 602, "b", duration=900),
            job("second", 2, 603, "b", duration=900),
        ]
        run = simulate(jobs, [node("n", 4)], [queue("a"), queue("b", 1, weight=3)], usageHalfLife="5m")
        assert starts(run)["second"] == start

    def test_a_job_keeps_the_turn_that_it_was_given(self):
        (first, _), evictions = self.parts((6, 6), 8, (1, 3))
        assert (first > 15, evictions) == (True, [])
