"""One scenario for each rule of `policy/holds.py`. Times are in seconds, and `holdAfter` is 60.

Most start from OVERTAKEN, on one node with 2 GPUs: `large` needs both, and `small`, which came later, takes one. Once
`old` has ended at 60, only `small` is in the way.
"""

import pytest

from tests.support.engine.runs import Run
from tests.support.timed.replays import CheckedReplay
from tests.support.timed.timelines import Timeline


def job(name, gpus, arrival=0, **more):
    return {"name": name, "queue": "q", "resources": {"gpu": gpus}, "arrival": arrival, **more}


def on(node):
    return {"require": {"name": [node]}}


def queue(name, quota, **more):
    return {"name": name, "resources": {"gpu": {"quota": quota}}, **more}


def cluster(jobs, nodes="a", queues=({"name": "q"},), **shard):
    nodes = [{"name": name, "resources": {"gpu": 2}, "labels": {"name": name}} for name in nodes]
    return {"shards": [{"name": "default", **shard}], "queues": list(queues), "nodes": nodes, "jobs": jobs}


def replayed(*arguments, **settings):
    return CheckedReplay(Timeline(cluster(*arguments, **settings), {}, [])).play()


OLD, LARGE, SMALL = job("old", 1, duration=60), job("large", 2, 10), job("small", 1, 20, duration=130)
OVERTAKEN = [OLD, LARGE, SMALL]


class TestWhoGetsAHold:
    def test_a_job_that_was_overtaken_and_has_waited_for_hold_after(self):
        assert replayed(OVERTAKEN).holds == [(70, "set", "large"), (150, "lifted", "large")]

    def test_not_a_job_that_waits_only_for_older_ones(self):
        assert replayed([OLD, job("older", 1, duration=200), LARGE]).holds == []

    def test_not_a_job_that_waits_for_one_ahead_of_it_in_its_own_queue(self):
        assert replayed([OLD, LARGE, SMALL | {"priority": 75}]).holds == []

    def test_but_the_elastic_replicas_of_a_job_ahead_do_overtake(self):
        elastic = job("elastic", 0.5, 20, priority=75, replicas=2, minReplicas=1, duration=130)
        assert replayed([OLD, LARGE, elastic]).holds[0][1:] == ("set", "large")

    def test_not_a_job_that_is_larger_than_its_fair_share(self):
        jobs = [OLD | {"queue": "owner"}, LARGE, SMALL | {"queue": "owner"}]
        assert replayed(jobs, queues=[queue("q", 0), queue("owner", 2)]).holds == []

    def test_not_a_job_whose_queue_has_used_its_fair_share_on_older_jobs(self):
        queues, guest = [queue("q", 2), queue("owner", 2)], {"queue": "owner"}
        jobs = [job("own", 1, **on("b")), job("other", 1, **guest, **on("a")), LARGE, job("small", 1, 20, **guest)]
        assert replayed(jobs, "ab", queues).holds == []

    def test_not_a_job_that_already_runs_its_minimum(self):
        elastic = job("elastic", 2, 10, replicas=2, minReplicas=1)
        assert replayed([OLD | on("a"), elastic, SMALL], "ab").holds == []

    def test_nobody_in_a_plan_since_no_job_ends_there(self):
        small = job("small", 1, running=[{"node": "a", "gpus": [0], "age": 0}])
        assert Run(cluster([job("large", 2), small], holdAfter=0)).as_plan().plans == []


class TestWhatAHoldDoes:
    def test_nothing_is_stopped_and_nothing_new_starts_until_the_job_has(self):
        replay = replayed([*OVERTAKEN, job("late", 1, 90)])
        assert replay.seconds("launched", "large") == [150]
        assert replay.seconds("stopping", "small") == replay.seconds("launched", "late") == []

    def test_a_higher_priority_in_the_same_queue_may_use_it(self):
        assert replayed([*OVERTAKEN, job("late", 1, 110, priority=75)]).seconds("launched", "late") == [110]

    @pytest.mark.parametrize(("mode", "starts"), [("withinQuota", [110]), ("disabled", [])])
    def test_a_queue_of_a_higher_priority_may_use_it_if_it_could_reclaim_in_quota(self, mode, starts):
        queues = [queue("q", 2), queue("urgent", 1, priority=200)]
        jobs = [*OVERTAKEN, job("late", 1, 110, queue="urgent")]
        assert replayed(jobs, queues=queues, inQuotaReclaim=mode).seconds("launched", "late")[:1] == starts

    def test_it_is_lifted_when_the_job_no_longer_fits_its_fair_share(self):
        jobs = [*OVERTAKEN, job("owed", 1, 110, queue="owner")]
        replay = replayed(jobs, queues=[queue("q", 0), queue("owner", 1)])
        assert replay.holds == [(70, "set", "large"), (110, "lifted", "large")]


class TestSeveralJobs:
    """`second` is overtaken on node `b` at 40, and is due a hold at 90."""

    ON_B = (job("old-b", 1, duration=50, **on("b")), job("second", 2, 30, **on("b")), job("small-b", 1, 40, **on("b")))
    ON_A = tuple(each | on("a") for each in OVERTAKEN)

    def test_a_leaf_has_one_hold_at_a_time(self):
        assert replayed([*self.ON_A, *self.ON_B], "ab").holds[:2] == [(70, "set", "large"), (150, "lifted", "large")]

    def test_each_leaf_has_its_own(self):
        jobs = [*self.ON_A, *(each | {"queue": "other"} for each in self.ON_B)]
        holds = replayed(jobs, "ab", [{"name": "q"}, {"name": "other"}]).holds
        assert holds[:2] == [(70, "set", "large"), (90, "set", "second")]

    @pytest.mark.parametrize(
        ("priority", "at_100"), [(50, [(100, "lifted", "second"), (100, "set", "large")]), (75, [])]
    )
    def test_a_hold_gives_way_to_a_job_that_has_waited_longer_unless_it_is_first_by_priority(self, priority, at_100):
        fixed = {"preemptible": False}
        on_a = [job("old", 1, duration=100, **on("a")), LARGE | on("a"), job("small", 1, 95, **on("a"))]
        on_b = [self.ON_B[0], self.ON_B[1] | {"priority": priority}, self.ON_B[2]]
        holds = replayed([each | fixed for each in (*on_a, *on_b)], "ab").holds
        assert holds[0] == (90, "set", "second")
        assert [each for each in holds if each[0] == 100] == at_100


class TestExpiry:
    ENDLESS = (OLD, LARGE, job("endless", 1, 20))

    def test_it_lasts_twice_as_long_as_the_job_had_waited_and_is_not_made_again_for_the_same_overtaker(self):
        replay = replayed([*self.ENDLESS, job("late", 1, 110, duration=1000)])
        assert replay.holds == [(70, "set", "large"), (190, "expired", "large")]
        assert replay.seconds("launched", "late") == [190]

    def test_the_next_one_is_for_work_that_started_later_and_lasts_longer(self):
        jobs = [OLD, LARGE, job("long", 1, 20, duration=200), job("next", 1, 210)]
        assert replayed(jobs).holds[2:] == [(220, "set", "large"), (640, "expired", "large")]

    def test_it_lasts_at_least_a_second(self):
        jobs = [job("old", 1, duration="10050ms"), LARGE, job("endless", 1, "10010ms")]
        assert replayed(jobs, holdAfter=0).holds == [(10.05, "set", "large"), (11.05, "expired", "large")]
