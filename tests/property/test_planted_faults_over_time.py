"""Each test breaks one of the rules over time, and a check must notice."""

from collections import Counter

import pytest

from apportion_engine import State, changes, snapshot
from apportion_engine.actions import attempt, hold, timed_holds, victim_search
from apportion_engine.actions import backfill as backfilling
from apportion_engine.applier import recheck, stops
from apportion_engine.applier.usage_meter import UsageMeter
from apportion_engine.model import entities
from apportion_engine.model.layout import OPEN
from apportion_engine.model.layout.reserved import ReservedNodes
from apportion_engine.model.queues import FACTOR_ONE, Queue, Tree
from apportion_engine.policy import backfill, eligibility, holds
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.session import Session
from apportion_engine.sieve import Sieve
from tests.support.checker.plan_checker import ViolationError
from tests.support.engine import properties as untimed
from tests.support.engine import states
from tests.support.engine.runs import Run
from tests.support.timed import properties as timed
from tests.support.timed.replays import CheckedReplay
from tests.support.timed.timelines import Timeline

HOUR = 3600


def caught(message, check, case_of, seeds=range(300)):
    with pytest.raises(ViolationError, match=message):
        [check(case_of(seed)) for seed in seeds]


def caught_in_a_plan(message, check=untimed.every_decision_of_a_plan_is_sound):
    caught(message, check, untimed.Case.of_aged_seed, range(700))


def caught_in_a_batch(message, check=timed.every_moment_is_sound_and_evictions_end):
    caught(message, check, timed.Case.of_seed_with_times, range(1, 300, 2))


def job(name, gpus, **fields):
    return {"name": name, "queue": "a", "resources": {"gpu": gpus}} | fields


def catches(message, plant, jobs, a=None, b=None, nodes=1, **more):
    """A replay on nodes of 4 GPUs, which must pass until the fault is planted. `a` and `b` are for the two queues."""
    cluster = {"shards": [{"name": "default", **more.pop("shard", {})}], "jobs": jobs, **more}
    cluster["queues"] = [{"name": "a", **(a or {})}, {"name": "b", **(b or {})}]
    cluster["nodes"] = [{"name": f"n{n}", "resources": {"gpu": 4}} for n in range(nodes)]
    CheckedReplay(Timeline.from_documents(cluster)).play()
    with pytest.MonkeyPatch.context() as patch:
        for owner, name, value in plant:
            patch.setattr(owner, name, value)
        with pytest.raises(ViolationError, match=message):
            CheckedReplay(Timeline.from_documents(cluster)).play()


def returning(value):
    return lambda *_, **__: value


def beside_a_hold(**small):
    """The node is held for `wide` until `old` ends, and then `small` arrives."""
    old = job("old", 1, duration=HOUR, timeLimit=HOUR, preemptible=False)
    return [old, job("wide", 4, duration=60, arrival=1), job("small", 1, arrival=100, duration=2 * HOUR, **small)]


def gpus(**bounds):
    return {"resources": {"gpu": bounds}}


def test_backfilling_a_job_that_ends_too_late(monkeypatch):
    monkeypatch.setattr(backfill.HeldRoom, "_passes", returning(True))
    caught_in_a_batch("backfill: .* (delays|takes what is held)")


def test_a_start_time_that_is_too_early(monkeypatch):
    monkeypatch.setattr(holds, "slack_ms", returning(-1))
    caught_in_a_batch("may not be free at its start time")


def test_backfilling_above_a_limit():
    plant = (backfill, "are_admitted", returning(True)), (Sieve, "fitting_but_for_holds", _every_group)
    catches("quota: small", plant, beside_a_hold(queue="b", timeLimit=60), b=gpus(limit=0.5))


def _every_group(sieve, *_, **__):
    return sieve.everything()


def test_lending_to_a_job_with_a_minimum_runtime():
    plant = [(module, "may_borrow", returning(True)) for module in (backfilling, recheck)]
    catches("cannot give room back", plant, beside_a_hold(), a={"minRuntime": 60})


def test_never_taking_a_loan_back():
    catches(
        "waits only for the jobs that it lent room to",
        [(stops, "borrowers_in_the_way", returning([]))],
        beside_a_hold(),
    )


def test_taking_a_loan_back_too_early():
    def at_once(state, holder, _):
        return stops.borrowers_of(state, holder)

    catches("cannot start yet", [(stops, "borrowers_in_the_way", at_once)], beside_a_hold())


def test_stopping_work_that_was_not_lent_its_room():
    def everything(state, *_):
        return [it for it in state.allocations.values() if not it.stop]

    catches("old was not lent its room", [(stops, "borrowers_in_the_way", everything)], beside_a_hold())


def test_taking_a_loan_back_from_within_a_quota_for_a_queue_above_its_own():
    plant = [(module, "may_take_back", returning(True)) for module in (backfill, stops)]
    stays_held = hold.StaleHolds, "lift", returning(())
    catches("small is within its quota", [*plant, stays_held], beside_a_hold(queue="b"), a=gpus(quota=1))


def test_a_recheck_that_lets_anyone_into_held_room(monkeypatch):
    monkeypatch.setattr(recheck, "lenders_if_allowed", returning([]))
    caught_in_a_batch("backfill|capacity|quota", timed.the_recheck_accepts_no_forged_decision_that_breaks_a_rule)


def test_a_timed_hold_that_gives_way_to_an_earlier_job(monkeypatch):
    monkeypatch.setattr(timed_holds, "hold_gives_way", returning(True))
    check = timed.a_held_job_starts_by_every_time_that_it_was_shown
    caught("has not started by", check, timed.Case.of_seed_with_exact_limits)


def scattered(age):
    running = [job(f"old{n}", 2, queue="b", running=[{"node": f"n{n}", "gpus": [0, 1], "age": age}]) for n in (0, 1)]
    return [*running, job("wide", 4, duration=60)]


def test_moves_that_lose_too_much():
    catches("may not move", [(Preemptor, "is_within_move_loss", returning(True))], scattered(3 * HOUR), nodes=2)


def test_moves_that_lose_too_much_in_a_plan(monkeypatch):
    monkeypatch.setattr(Preemptor, "is_within_move_loss", returning(True))
    caught_in_a_plan("a move is not allowed")


def test_a_guest_that_restarts_work_within_a_quota():
    catches("may not move", [(Preemptor, "loss", returning(0))], scattered(60), a=gpus(quota=0), nodes=2)


def test_shrinking_a_job_below_its_minimum():
    jobs = [job("elastic", 2, replicas=2, minReplicas=1), job("wide", 4, arrival=10)]
    plant = [(Preemptor, "may_stop_whole", returning(True))]
    catches("takes too much from its own queue", plant, jobs, a={"shrinkForWaiting": True})


def test_evicting_for_room_that_comes_as_soon(monkeypatch):
    plant = [(module, "ends_make_room_as_soon", returning(False)) for module in (attempt, recheck)]
    jobs = [job("old", 4, duration=100, timeLimit=100, gracePeriod=0), job("high", 4, arrival=50, priority=75)]
    catches("known ends make room", plant, jobs)
    for it in plant:
        monkeypatch.setattr(*it)
    caught_in_a_plan("known ends make room")


def test_taking_victims_in_victim_order_whatever_they_lose(monkeypatch):
    monkeypatch.setattr(victim_search, "cheaper_sets", returning([]))
    tally = Counter()
    for seed in range(50):
        untimed.count_cheaper_victims(untimed.Case.of_crowded_seed(seed, tally))
    assert tally["cheaper victims"] > 0.15 * tally["decisions that lose work"]


def test_a_job_that_keeps_failing_and_evicting():
    jobs = [job("healthy", 4), job("broken", 4, arrival=10, priority=75, duration=1, exitCode=1, retries=6)]
    catches("broken keeps failing", [(eligibility, "FAILURES_IN_A_ROW", 4)], jobs)


def test_an_arrival_that_ends_the_damping(monkeypatch):
    apply = State.apply

    def apply_and_forget(state, change):
        apply(state, change)
        if isinstance(change, changes.JobAdded):
            state.damping.clear()

    monkeypatch.setattr(State, "apply", apply_and_forget)
    caught_in_a_batch("an arrival changes", timed.copies_of_the_state_agree_and_nothing_is_left_at_the_end)


def test_starting_on_a_reserved_node(monkeypatch):
    monkeypatch.setattr(Session, "access", returning(OPEN))
    monkeypatch.setattr(Session, "closed_to", returning(frozenset()))
    caught_in_a_plan("reservation: .* is closed to")
    caught_in_a_batch("reservation: .* (starts on|is promised)")


def test_starting_before_a_reservation_though_another_node_fits(monkeypatch):
    ranks = ReservedNodes.ranks
    monkeypatch.setattr(ReservedNodes, "ranks", lambda it, by, access: ranks(it, by, access._replace(last_resort=())))
    caught_in_a_plan("though it fits elsewhere")
    monkeypatch.undo()
    reserved = {"name": "r", "nodes": ["n0"], "from": 60, "until": 120}
    plant = [(ReservedNodes, "ranks", lambda _, by_labels, __: by_labels)]
    catches("though it fits elsewhere", plant, [job("new", 4, duration=100)], nodes=2, reservations=[reserved])


@pytest.mark.parametrize(("is_for", "message"), [(True, "stays on"), (False, "is stopped in vain")])
def test_stopping_the_wrong_work_when_a_reservation_begins(is_for, message):
    reserved = {"name": "r", "nodes": ["n0"], "from": 60, "until": 120, "queues": ["a"]}
    jobs = [job("own", 1), job("other", 1, queue="b")]
    catches(message, [(stops, "is_for", returning(is_for))], jobs, reservations=[reserved])


def test_forgetting_the_usage_of_a_replica_that_has_ended(monkeypatch):
    monkeypatch.setattr(UsageMeter, "note_end", returning(None))
    caught_in_a_batch("past usage")


def test_restarting_unsaved_work_for_past_usage_alone(monkeypatch):
    old = job("old", 4, running=[{"node": "n0", "gpus": [0, 1, 2, 3], "age": HOUR}])
    queues = [{"name": "a", "usedGpuHours": 100, **gpus(quota=0, weight=9)}, {"name": "b", **gpus(quota=0)}]
    cluster = {"shards": [{"name": "default", "usageHalfLife": HOUR}], "queues": queues}
    cluster |= {"nodes": [{"name": "n0", "resources": {"gpu": 4}}], "jobs": [old, job("new", 1, queue="b")]}
    Run(cluster).as_plan()
    monkeypatch.setattr(Preemptor, "_rests_on_past_usage", returning(False))
    with pytest.raises(ViolationError, match="an eviction is not allowed"):
        Run(cluster).as_plan()


def test_shares_without_past_usage(monkeypatch):
    monkeypatch.setattr(Queue, "surplus_weight", lambda queue, column: queue.weight[column])
    caught_in_a_plan("shares|entitlement")


def test_past_usage_that_lowers_a_quota(monkeypatch):
    resolve = Tree.resolve

    def resolve_and_lower(tree, capacity):
        resolve(tree, capacity)
        for queue in tree.top_down:
            queue.quota = [min(it, it * queue.weight_factor // FACTOR_ONE) for it in queue.quota]

    monkeypatch.setattr(Tree, "resolve", resolve_and_lower)
    caught_in_a_plan("gets less of its quota", untimed.past_usage_touches_no_quota)


@pytest.mark.parametrize("entry", [changes.UsageSet, changes.ReservationsSet])
def test_a_snapshot_that_leaves_out_an_entry(monkeypatch, entry):
    monkeypatch.setattr(states, "snapshot", lambda state: [it for it in snapshot(state) if not isinstance(it, entry)])
    caught_in_a_plan("snapshot", untimed.the_services_decide_soundly_and_a_rebuilt_state_decides_alike)


def test_smallest_first_without_ageing(monkeypatch):
    delay_ms = entities.delay_for_size_ms
    monkeypatch.setattr(entities, "delay_for_size_ms", lambda record: 1000 * delay_ms(record))
    caught(
        "starvation", timed.nor_does_a_stream_with_time_limits_under_either_order, timed.Case.of_seed, range(1, 40, 2)
    )
