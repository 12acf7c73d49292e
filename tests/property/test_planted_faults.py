"""The properties are only worth something if they fail on a wrong engine, so each test here breaks one rule."""

from collections import Counter
from itertools import chain, islice
from random import Random

import pytest
import yaml
from hypothesis import given

from apportion_engine import fairshare, scheduler, snapshot
from apportion_engine.actions import allocate, exhaustive_search
from apportion_engine.actions.fit_check import FitCheck
from apportion_engine.actions.victim_search import _VictimSearch
from apportion_engine.applier import backoff
from apportion_engine.model.columns import Columns
from apportion_engine.model.entities import Node
from apportion_engine.model.layout import Fit
from apportion_engine.policy import admission
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.session import Session
from apportion_engine.sieve import Sieve
from tests.support import strategies
from tests.support.checker.plan_checker import ViolationError
from tests.support.engine import properties, states
from tests.support.engine.cluster_files import check_drawn
from tests.support.engine.clusters import large_cluster, small_cluster, without_ages
from tests.support.engine.regimes import AS_SHIPPED
from tests.support.timed import properties as timed

SEEDS = range(700)


def caught(check=properties.every_decision_of_a_plan_is_sound):
    """The first violation, on seeds that the sound engine passes."""
    with pytest.raises(ViolationError) as raised:
        _run(check, Counter(), SEEDS)
    return raised.value


def caught_in_a_replay(check=timed.every_moment_is_sound_and_evictions_end):
    with pytest.raises(ViolationError) as raised:
        list(map(check, map(timed.Case.of_seed, range(100))))
    return raised.value


def _run(check, tally, seeds):
    for seed in seeds:
        check(properties.Case.of_seed(seed, tally))


def test_reclaiming_from_a_subtree_that_does_not_borrow(monkeypatch):
    monkeypatch.setattr(Preemptor, "_borrows_above", lambda *_: "quota")
    assert caught().invariant == "entitlement"


def test_ignoring_floors(monkeypatch):
    monkeypatch.setattr(Preemptor, "_keeps_floors", lambda *_: True)
    assert "inQuotaReclaim" in str(caught())


def test_ignoring_the_minimum_runtime(monkeypatch):
    monkeypatch.setattr(Preemptor, "may_stop", lambda *_: True)
    assert "a victim is not a candidate" in str(caught())


def test_moving_without_bound(monkeypatch):
    monkeypatch.setattr(Preemptor, "may_move", lambda *_: True)
    assert "a move is not allowed" in str(caught())


def test_admitting_above_limits_and_quotas(monkeypatch):
    monkeypatch.setattr(Sieve, "fitting", lambda sieve, *_: sieve.everything())
    for module in (allocate, admission):
        monkeypatch.setattr(module, "exceeded_bound", lambda *_: None)
    assert caught().invariant == "quota"


def test_never_sparing_a_victim(monkeypatch):
    monkeypatch.setattr(FitCheck, "put_back_if_spare", lambda *_: False)
    assert caught().invariant == "over-eviction"


def test_sharing_the_surplus_without_weights(monkeypatch):
    share_out = fairshare._Divider._share_surplus
    monkeypatch.setattr(
        fairshare._Divider, "_share_surplus", lambda it, left, by: share_out(it, left, dict.fromkeys(by, 1))
    )
    assert caught().invariant in ("shares", "entitlement")


def test_counting_the_demand_of_a_job_that_can_never_fit(monkeypatch):
    monkeypatch.setattr(Fit, "could_ever_fit", lambda *_: True)
    assert caught().invariant in ("shares", "entitlement")


def with_only_the_first_candidate(search, lists):
    return search._pass(islice(chain.from_iterable(lists), 1))


def test_giving_up_after_the_first_set_of_victims(monkeypatch):
    monkeypatch.setattr(_VictimSearch, "run", with_only_the_first_candidate)
    monkeypatch.setattr(exhaustive_search.ExhaustiveSearch, "search", lambda *_: None)
    tally = Counter()
    _run(properties.count_missed_jobs, tally, SEEDS[:100])
    assert tally["missed"] > 0.1 * (tally["missed"] + tally["served"])


def test_giving_up_after_the_first_set_of_victims_on_a_large_cluster(monkeypatch):
    monkeypatch.setattr(_VictimSearch, "run", with_only_the_first_candidate)
    case = properties.Case(without_ages(large_cluster(Random(0), nodes=24, pending=10)), AS_SHIPPED)
    properties.count_missed_jobs_node_by_node(case)
    assert case.tally["missed"] > 0.3 * (case.tally["missed"] + case.tally["served"])


def test_a_round_that_is_not_rolled_back(monkeypatch):
    monkeypatch.setattr(Session, "__exit__", lambda session, *_: session.roll_back(1))
    assert "did not leave the state" in str(
        caught(properties.the_services_decide_soundly_and_a_rebuilt_state_decides_alike)
    )


def test_a_snapshot_that_leaves_out_its_last_change(monkeypatch):
    monkeypatch.setattr(states, "snapshot", lambda state: list(snapshot(state))[:-1])
    assert "snapshot" in str(caught(properties.the_services_decide_soundly_and_a_rebuilt_state_decides_alike))


def test_a_reason_with_a_wrong_figure(monkeypatch):
    show = Columns.show
    monkeypatch.setattr(Columns, "show", lambda columns, column, amount: show(columns, column, 2 * amount))
    assert caught(properties.every_pending_job_has_a_true_reason).invariant == "explanation"


def test_launching_before_the_victims_have_exited(monkeypatch):
    monkeypatch.setattr(Node, "can_launch", lambda *_: True)
    assert caught_in_a_replay().invariant == "capacity"


def test_retrying_at_once(monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_BACKOFF_MS", 0)
    assert caught_in_a_replay().invariant == "poison job"


def test_never_making_a_hold(monkeypatch):
    monkeypatch.setattr(scheduler, "new_holds", lambda *_, **__: iter(()))
    assert caught_in_a_replay(timed.a_stream_of_small_jobs_starves_no_entitled_job).invariant == "starvation"


def test_a_failure_that_hypothesis_finds_is_printed_as_a_small_cluster_file(monkeypatch):
    monkeypatch.setattr(FitCheck, "put_back_if_spare", lambda *_: False)
    monkeypatch.setattr(strategies.engine, "MAX_SHRINKING_SECONDS", 0)
    is_sound = properties.every_decision_of_a_plan_is_sound

    @strategies.examples(500)
    @given(strategies.generated(small_cluster))
    def check(cluster):
        check_drawn([is_sound], [cluster], lambda documents: properties.Case(documents[0]))

    with pytest.raises(ViolationError, match="over-eviction") as raised:
        check()
    printed = yaml.safe_load(next(it for it in raised.value.__notes__ if it.startswith("shards:")))
    assert len(printed["jobs"]) <= 7
    with pytest.raises(ViolationError, match="over-eviction"):
        is_sound(properties.Case(printed))
