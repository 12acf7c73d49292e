"""The ledger's recheck refuses a forged decision that breaks one rule over time, and accepts its legal twin."""

from itertools import count

import pytest

from apportion_engine import Applier, Observer, changes
from apportion_engine.applier.recheck import RefusedError
from apportion_engine.records.decisions import Decision, Placement, Victim
from tests.support.engine.runs import state_of
from tests.support.engine.states import contents

HOUR = 3600


def job(name, gpus=1, on=(), age=HOUR, **fields):
    running = [{"node": node, "gpus": list(devices), "age": age} for node, *devices in on]
    return {"name": name, "queue": "a", "resources": {"gpu": gpus}, "running": running} | fields


def queue(name, quota=8, limit="unlimited", **fields):
    return {"name": name, "resources": {"gpu": {"quota": quota, "limit": limit}}} | fields


def placements(places):
    return tuple(Placement(node, tuple(devices), False) for node, *devices in places)


class Ledger:
    """Two nodes of two GPUs each. A place is a node and its devices."""

    def __init__(self, *jobs, queues=None, reservations=(), **shard):
        nodes = [{"name": name, "resources": {"gpu": 2}} for name in ("n", "m")]
        file = {"shards": [{"name": "default", "holdAfter": 0, **shard}], "nodes": nodes, "jobs": list(jobs)}
        file |= {"queues": queues or [queue("a"), queue("b")], "reservations": list(reservations)}
        self.state, self.ids = state_of(file, ids := count(1)), {it["name"]: n for n, it in enumerate(jobs)}
        self.applier = Applier(self.state, ids, Observer())

    def victim(self, name, *replicas, to=()):
        active = self.state.jobs[self.ids[name]].active
        return Victim(self.ids[name], tuple((n, active[n].node.name) for n in replicas or active), placements(to))

    def accepts(self, rule, name, *places, victims=(), lifts=()):
        """A decision that is refused must change nothing."""
        before, lifted = contents(self.state), tuple(map(self.ids.get, lifts))
        try:
            self.applier.commit(Decision(rule, self.ids[name], placements(places), tuple(victims), lifted))
        except RefusedError:
            assert contents(self.state) == before
            return False
        return True


def with_a_hold(small, rule="timedHold", **settings):
    """All of `n` is held for `wide`, and one GPU there is idle. If the hold is timed, the other is free in an hour."""
    limit = {"timeLimit": 2 * HOUR, "gracePeriod": 0} if rule == "timedHold" else {}
    ledger = Ledger(job("old", on=[("n", 0)], **limit), job("wide", 2), small, **settings)
    assert ledger.accepts(rule, "wide", ("n", 0, 1))
    return ledger


def twins(name, legal, *forged):
    cases = [(legal, True), *((it, False) for it in forged)]
    return pytest.mark.parametrize((name, "is_legal"), cases, ids=str)


@twins("times", {"timeLimit": HOUR - 30}, {"timeLimit": HOUR - 29}, {"timeLimit": HOUR - 30, "gracePeriod": 31}, {})
def test_backfill_must_end_by_the_start_of_the_hold(times, is_legal):
    assert with_a_hold(job("small", **times)).accepts("backfill", "small", ("n", 1)) == is_legal


@twins("hold", "timedHold", "hold")
def test_backfill_needs_a_start_time(hold, is_legal):
    assert with_a_hold(job("small", timeLimit=60), hold).accepts("backfill", "small", ("n", 1)) == is_legal


@twins("priority", 75, 50)
def test_only_a_job_that_goes_before_the_holder_lifts_its_hold(priority, is_legal):
    ledger = with_a_hold(job("small", priority=priority))
    assert not ledger.accepts("allocate", "small", ("n", 1))
    assert ledger.accepts("allocate", "small", ("n", 1), lifts=["wide"]) == is_legal


@pytest.mark.parametrize("rule", ["backfill", "lend"])
class TestInHeldRoom:
    @twins("device", 1, 0)
    def test_the_gpu_must_be_idle(self, rule, device, is_legal):
        assert with_a_hold(job("small", timeLimit=60)).accepts(rule, "small", ("n", device)) == is_legal

    @twins("bounds", {"quota": 1}, {"quota": 0.5}, {"limit": 0.5})
    def test_limits_and_quotas_hold(self, rule, bounds, is_legal):
        small = job("small", queue="b", timeLimit=60, preemptible=False)
        ledger = with_a_hold(small, queues=[queue("a"), queue("b", **bounds)])
        assert ledger.accepts(rule, "small", ("n", 1)) == is_legal

    @twins("queues", ["a", "b"], ["a"])
    def test_reservations_hold(self, rule, queues, is_legal):
        reserved = {"name": "r", "nodes": ["n"], "from": 0, "until": HOUR, "queues": queues}
        ledger = with_a_hold(job("small", queue="b", timeLimit=60), reservations=[reserved])
        assert ledger.accepts(rule, "small", ("n", 1)) == is_legal


@twins("limit", 3, 2)
def test_backfill_on_another_node_leaves_the_holder_its_queues_limit(limit, is_legal):
    ledger = with_a_hold(job("small"), queues=[queue("a", limit=limit)])
    assert ledger.accepts("backfill", "small", ("m", 0)) == is_legal


@twins("change", {}, {"preemptible": False}, {"queue": "b"}, {"timeLimit": 2 * HOUR})
def test_room_is_lent_only_to_a_job_that_can_be_stopped_and_may_gain_by_it(change, is_legal):
    ledger = with_a_hold(job("small", **change), queues=[queue("a"), queue("b", minRuntime=60)])
    assert ledger.accepts("lend", "small", ("n", 1)) == is_legal


@twins("quota", 8, 1)
def test_a_queue_above_its_quota_lends_nothing_to_one_within_its_own(quota, is_legal):
    ledger = with_a_hold(job("small", queue="b"), queues=[queue("a", quota), queue("b")])
    assert ledger.accepts("lend", "small", ("n", 1)) == is_legal


@twins("limit", {"timeLimit": 2 * HOUR}, {})
def test_a_timed_hold_needs_known_ends(limit, is_legal):
    ledger = Ledger(job("old", on=[("n", 0)], **limit), job("wide", 2))
    assert ledger.accepts("timedHold", "wide", ("n", 0, 1)) == is_legal


@twins("hours", 2, 3, 4)
def test_a_timed_hold_is_replaced_only_by_one_that_starts_sooner(hours, is_legal):
    old = job("old", on=[("n", 0)], timeLimit=3 * HOUR), job("other", on=[("m", 0)], timeLimit=hours * HOUR)
    ledger = Ledger(*old, job("wide", 2))
    assert ledger.accepts("timedHold", "wide", ("n", 0, 1))
    assert ledger.accepts("timedHold", "wide", ("m", 0, 1)) == is_legal


@twins("paused", "b", "a")
def test_a_queue_whose_holds_are_paused_gets_none(paused, is_legal):
    ledger = Ledger(job("old", on=[("n", 0)]), job("wide", 2))
    ledger.applier.apply(changes.HoldsPaused(paused, 1000))
    assert ledger.accepts("hold", "wide", ("n", 0, 1)) == is_legal


def accepts_a_move(old, **settings):
    ledger = Ledger(old, job("wide", 2), **settings)
    return ledger.accepts("consolidate", "wide", ("n", 0, 1), victims=[ledger.victim("old", to=[("m", 0)])])


@pytest.mark.parametrize(
    ("most", "fields", "is_legal"),
    [
        ("1h", {"age": 2 * HOUR}, True),
        ("1h", {"age": 2 * HOUR + 1}, False),
        ("1h", {"age": 100 * HOUR, "checkpointEvery": "2h"}, True),
        ("1h", {"age": 100 * HOUR, "checkpointEvery": "121m"}, False),
        ("unlimited", {"age": 100 * HOUR}, True),
        ("0s", {"age": 0}, False),
    ],
    ids=str,
)
def test_a_move_stays_within_the_most_that_it_may_lose(most, fields, is_legal):
    assert accepts_a_move(job("old", on=[("n", 0)], **fields), maxMoveLoss=most) == is_legal


@pytest.mark.parametrize(("quota", "age", "is_legal"), [(2, 60, True), (1, 0, True), (1, 60, False)])
def test_a_queue_above_its_quota_restarts_only_work_that_loses_nothing(quota, age, is_legal):
    old = job("old", on=[("n", 0)], age=age, queue="b")
    assert accepts_a_move(old, queues=[queue("a", quota), queue("b")]) == is_legal


@twins("left_s", 91, 90)
def test_nobody_is_evicted_for_room_that_known_ends_free_as_soon(left_s, is_legal):
    """The victim's grace is 30 s, so *as soon* is a limit within 90 s."""
    ending = job("ending", 2, on=[("m", 0, 1)], timeLimit=HOUR + left_s)
    ledger = Ledger(job("old", 2, on=[("n", 0, 1)]), ending, job("high", 2, priority=75))
    assert ledger.accepts("preempt", "high", ("n", 0, 1), victims=[ledger.victim("old")]) == is_legal


@twins("streak", 2, 3)
def test_a_job_that_keeps_failing_gets_no_victims_and_no_hold(streak, is_legal):
    ledger = Ledger(job("old", 2, on=[("n", 0, 1)]), job("high", 2, priority=75))
    ledger.applier.apply(changes.Backoff(ledger.ids["high"], streak, streak, None))
    assert ledger.accepts("hold", "high", ("n", 0, 1)) == is_legal
    assert ledger.accepts("preempt", "high", ("n", 0, 1), victims=[ledger.victim("old")]) == is_legal


@twins("known", {}, {"evicted_for": (0,)}, {"is_evicted": True, "counter_evictions": 3})
def test_damping_holds(known, is_legal):
    ledger = Ledger(job("old", 2, on=[("n", 0, 1)]), job("high", 2, priority=75))
    ledger.applier.apply(changes.DampingRestored((changes.Damped(ledger.ids["high"], 1000, **known),)))
    assert ledger.accepts("preempt", "high", ("n", 0, 1), victims=[ledger.victim("old")]) == is_legal


@twins("change", {}, {"shrinks": False}, {"replicas": (1, 0)}, {"priority": 51}, {"runs": [("m", 0)]})
def test_an_equal_gives_up_only_spare_replicas_to_a_job_that_cannot_start(change, is_legal):
    it = {"shrinks": True, "replicas": (1,), "priority": 50, "runs": []} | change
    elastic = job("elastic", on=[("n", 0), ("n", 1)], replicas=2, minReplicas=1, priority=it["priority"])
    waiting = job("waiting", on=it["runs"], replicas=2, minReplicas=1)
    ledger = Ledger(elastic, waiting, queues=[queue("a", shrinkForWaiting=it["shrinks"])])
    victims = [ledger.victim("elastic", replica) for replica in it["replicas"]]
    assert ledger.accepts("preempt", "waiting", ("n", 1), victims=victims) == is_legal


@pytest.mark.parametrize(
    ("start", "queues", "fields", "is_legal"),
    [
        (0, ["top"], {}, True),
        (0, ["b"], {}, False),
        (0, [], {"timeLimit": 1}, False),
        (600, [], {}, True),
        (600, [], {"preemptible": False}, False),
        (600, [], {"preemptible": False, "timeLimit": 600}, True),
        (600, [], {"preemptible": False, "timeLimit": 601}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("rule", ["allocate", "hold", "timedHold", "consolidate"])
def test_a_reservation_keeps_others_off_its_nodes(rule, start, queues, fields, is_legal):
    """Under `consolidate`, it is the victim that would start there."""
    reserved = {"name": "r", "nodes": ["m"], "from": start, "until": HOUR, "queues": queues}
    settings = {"queues": [queue("top"), queue("a", parent="top"), queue("b")], "reservations": [reserved]}
    if rule == "consolidate":
        is_legal = is_legal and fields.get("preemptible", True)
        assert accepts_a_move(job("old", on=[("n", 0)], age=0, **fields), **settings) == is_legal
    else:
        is_legal |= rule == "timedHold" and not queues  # It is then for the end of the maintenance.
        assert Ledger(job("new", **fields), **settings).accepts(rule, "new", ("m", 0)) == is_legal
