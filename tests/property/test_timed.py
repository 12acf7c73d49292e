"""The timed invariants on generated replays. A failure names its seeds."""

from collections import Counter

import pytest

from apportion_engine import scheduler
from apportion_engine.applier import backoff
from apportion_engine.model.entities import Node
from tests.support.checker.judge import ViolationError
from tests.support.sweep import UNTIMED_IF_CHOSEN, seeds, sweep
from tests.support.timed import properties
from tests.support.timed.properties import PROPERTIES, Case

SEEDS = seeds(default=100)
pytestmark = UNTIMED_IF_CHOSEN


@pytest.fixture(scope="module")
def swept():
    return sweep(Case, PROPERTIES, SEEDS)


@pytest.mark.parametrize("check", PROPERTIES)
def test_it_holds_for_every_seed(swept, check):
    _, failures = swept
    assert failures[check] == {}


@pytest.mark.skipif(len(SEEDS) < 100, reason="too few seeds to see everything")
def test_the_replays_reach_every_rule_and_outcome(swept):
    tally, _ = swept
    rules = ["consolidate", "reclaim", "inQuotaReclaim", "preempt", "brokenGang"]
    outcomes = ["succeeded", "failed", "lost", "evicted", "moved", "cancelled", "released"]
    waits = ["holds", "lapsed holds", "moments with overdue victims", "starts after a wait for victims"]
    assert [what for what in (*rules, *outcomes, *waits) if not tally[what]] == []


class TestPlantedFaults:
    def caught(self, check=properties.every_moment_is_sound_and_evictions_end):
        with pytest.raises(ViolationError) as raised:
            list(map(check, (Case(seed, Counter()) for seed in range(100))))
        return raised.value.invariant

    def test_starting_before_the_room_is_clear(self, monkeypatch):
        monkeypatch.setattr(Node, "can_launch", lambda *_: True)
        assert self.caught() == "capacity"

    def test_retrying_at_once(self, monkeypatch):
        monkeypatch.setattr(backoff, "FIRST_BACKOFF_MS", 0)
        assert self.caught() == "poison job"

    def test_never_holding_room(self, monkeypatch):
        monkeypatch.setattr(scheduler, "new_holds", lambda *_, **__: iter(()))
        assert self.caught(properties.a_stream_of_small_jobs_starves_no_entitled_job) == "starvation"


@pytest.mark.parametrize(
    "seed",
    [395, 577, 745, 827],
    ids=["failing as a backoff ends", "always overdue", "two overdue", "reserved before a failure"],
)
def test_a_rare_case(seed):
    assert Case(seed, Counter()).played.referee.trace
