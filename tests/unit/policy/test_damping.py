"""One scenario for each rule of `model/damping.py`.

A real circle of evictions takes quotas on several resources. So most tests here give a plain shard the history that a
circle would leave, and see whether `high` may still evict `low`.
"""

from itertools import count

import pytest
from msgspec.structs import replace

from apportion_engine import Applier, Mode, Observer, Scheduler, as_added, changes
from apportion_engine.records.changes import Damped, DampingRestored
from tests.support.engine.runs import state_of
from tests.support.engine.states import rebuilt

LOW, HIGH, THIRD = range(3)
HOUR = 3_600_000
NO_HISTORY = DampingRestored(())


def history(job, until_ms=HOUR, **fields):
    return DampingRestored((Damped(job, until_ms, **fields),))


def job(name, priority, *running, **more):
    placements = [{"node": node} for node in running]
    return {"name": name, "queue": "q", "priority": priority, "resources": {"gpu": 1}, "running": placements, **more}


def shard(*jobs, nodes="a"):
    nodes = [{"name": name, "resources": {"gpu": 1}, "labels": {"name": name}} for name in nodes]
    return state_of({"queues": [{"name": "q"}], "nodes": [*nodes, {"name": "empty", "resources": {}}], "jobs": jobs})


def with_history(history, *more_jobs, **settings):
    state = shard(job("low", 25, "a"), job("high", 75), *more_jobs, **settings)
    state.apply(history)
    return state


def decide(state, now_ms=0):
    return Scheduler(state, Mode.LIVE).preemption_round(now_ms)


def evictions(state, now_ms=0):
    return [(decision.job, victim.job) for decision in decide(state, now_ms) for victim in decision.victims]


def evict_and_launch(state, ids):
    applier = Applier(state, ids, Observer())
    assert applier.commit_plan(decide(state))
    for victim in [each for stopping in state.stopping.values() for each in stopping]:
        applier.exited(victim, None)
    applier.advance()


class TestWhatIsRecorded:
    def test_an_eviction_and_whom_it_was_for(self):
        state = with_history(NO_HISTORY)
        evict_and_launch(state, count(100))
        assert state.damping.as_change() == history(LOW, HOUR + 30_000, is_evicted=True, evicted_for=(HIGH,))

    def test_a_victim_that_then_evicts_another(self):
        only_a = {"require": {"name": ["a"]}}
        fixed_on_b = job("lowest", 10, "b", require={"name": ["b"]})
        state, ids = shard(job("low", 25, "a"), job("high", 75, **only_a), fixed_on_b, nodes="ab"), count(100)
        evict_and_launch(state, ids)
        evict_and_launch(state, ids)
        low, third = state.damping.as_change().jobs
        assert (low.is_evicted, low.evicted_for, low.counter_evictions) == (False, (HIGH,), 1)
        assert (third.is_evicted, third.evicted_for, third.counter_evictions) == (True, (LOW,), 0)

    def test_not_a_move(self):
        state = shard(job("low", 25, "a"), job("high", 75, require={"name": ["a"]}), nodes="ab")
        evict_and_launch(state, count(100))
        assert state.jobs[LOW].active[0].node.name == "b"
        assert state.damping.as_change() == NO_HISTORY


class TestEvictingInReturn:
    HISTORY = history(HIGH, is_evicted=True, evicted_for=(LOW,))

    def test_a_job_may_not_evict_the_one_that_it_was_evicted_for(self):
        assert evictions(with_history(self.HISTORY)) == []

    def test_it_may_evict_another(self):
        assert evictions(with_history(self.HISTORY, job("third", 50, "b"), nodes="ab")) == [(HIGH, THIRD)]

    def test_the_applier_refuses_it_too(self):
        plan = decide(with_history(NO_HISTORY))
        assert Applier(with_history(self.HISTORY), count(100), Observer()).commit_plan(plan) == 0


class TestLongerCircles:
    STOPPED = history(HIGH, is_evicted=True, counter_evictions=3)

    def test_a_job_may_follow_its_own_eviction_with_victims_three_times(self):
        assert evictions(with_history(history(HIGH, is_evicted=True, counter_evictions=2))) == [(HIGH, LOW)]

    def test_it_may_then_go_on_until_it_is_evicted_again(self):
        assert evictions(with_history(history(HIGH, counter_evictions=3))) == [(HIGH, LOW)]

    def test_after_that_it_may_not_evict(self):
        assert evictions(with_history(self.STOPPED)) == []

    def test_it_may_still_start_where_it_fits(self):
        (decision,) = Scheduler(with_history(self.STOPPED, nodes="ab"), Mode.LIVE).placement_round(0)
        assert decision.job == HIGH

    def test_it_does_not_block_an_equal_job_behind_it(self):
        assert evictions(with_history(self.STOPPED, job("third", 75))) == [(THIRD, LOW)]

    def test_a_snapshot_keeps_the_history(self):
        assert evictions(rebuilt(with_history(self.STOPPED))) == []

    @pytest.mark.parametrize(
        "change",
        [
            lambda state: replace(as_added(state.jobs[THIRD]), id=3, name="fourth"),
            lambda state: changes.JobRemoved(THIRD),
            lambda state: replace(state.nodes["empty"].spec, state="cordoned"),
            lambda state: changes.NodeRemoved("empty"),
        ],
        ids=["job added", "job removed", "node changed", "node removed"],
    )
    def test_what_happens_to_other_jobs_and_to_nodes_clears_nothing(self, change):
        state = with_history(self.STOPPED, job("third", 10))
        state.apply(change(state))
        assert evictions(state) == []

    def test_a_change_of_settings_clears_the_history(self):
        state = with_history(self.STOPPED)
        state.apply(replace(state.settings, hold_after_ms=1000))
        assert evictions(state) == [(HIGH, LOW)]

    def test_the_history_expires(self):
        assert evictions(with_history(self.STOPPED), HOUR - 1) == []
        assert evictions(with_history(self.STOPPED), HOUR) == [(HIGH, LOW)]

    def test_a_job_that_has_struck_back_often_is_remembered_for_longer(self):
        state = with_history(history(LOW, until_ms=0, counter_evictions_ever=6))
        evict_and_launch(state, count(100))
        assert state.damping.by_job[LOW].until_ms == 4 * HOUR + 30_000
