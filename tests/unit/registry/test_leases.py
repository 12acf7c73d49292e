"""How long a silent agent keeps its nodes, as leases change their length."""

import pytest

from apportion.cluster import Node
from apportion_protocol.node_messages import Following, Offer, Terms
from apportion_registry.directory import NodeDirectory
from apportion_registry.leases import Lengths


class Registry:
    """With the one agent `a`, whose nodes are in the given shards."""

    def __init__(self, lost_after_s=180, shards=("default",), simulated=False):
        self.directory, self.now, self.follows = NodeDirectory(), 0, None
        self.directory.set_timers({"default": lost_after_s, "slow": 900})
        nodes = [Node(name=f"in-{shard}", shard=shard) for shard in shards]
        self.directory.record(self.directory.offer(Offer(agent="a", nodes=nodes, simulated=simulated), 1, 0), 0)

    def beat(self, times=1, *, is_answered=True, has_fixed_grace=False):
        for _ in range(times):
            self.directory.renew("a", self.now, self.follows)
            terms = self.directory.lease("a").terms
            if is_answered:
                self.follows = Following(terms=terms.id, has_fixed_grace=has_fixed_grace)
        return terms

    def restart(self):
        """Its clock starts from 0 again."""
        before, self.now = self.directory, 0
        self.directory = NodeDirectory(lengths=before.leases.unsaved)
        self.directory.record(before.facts.values(), 0)

    def seconds_until(self, presence="lost"):
        began = self.now
        while self.directory.leases.presence("a") != presence:
            self.now += 1
            self.directory.record(self.directory.expire(1, self.now), self.now)
        return self.now - began


@pytest.mark.parametrize(
    ("terms", "times"),
    [
        (Terms(), (120, 150)),
        (Terms(lost_after_s=12), (8, 10)),
        (Terms(extension_s=3600), (3720, 3750)),
    ],
)
def test_when_a_node_stops_and_kills_its_jobs(terms, times):
    assert (terms.stop_after_s, terms.kill_after_s) == times


@pytest.mark.parametrize(("lost_after_s", "silent_after_s"), [(12, 4), (30, 10), (180, 10), (3600, 10)])
def test_lost_after_sets_the_timers(lost_after_s, silent_after_s):
    registry = Registry(lost_after_s)
    assert registry.beat(3).lost_after_s == lost_after_s
    assert registry.seconds_until("silent") == silent_after_s
    assert registry.seconds_until("lost") == lost_after_s - silent_after_s


def test_the_default_needs_nothing_stored():
    registry = Registry()
    registry.beat(3)
    assert registry.directory.leases.unsaved == {}


@pytest.mark.parametrize("older", [{"is_answered": False}, {"has_fixed_grace": True}], ids=["agent", "shims"])
@pytest.mark.parametrize(("lost_after_s", "expected_s"), [(12, 180), (900, 900)])
def test_an_earlier_release_gets_at_least_three_minutes(older, lost_after_s, expected_s):
    registry = Registry(lost_after_s)
    registry.beat(5, **older)
    assert registry.seconds_until() == expected_s


@pytest.mark.parametrize(("beats", "expected_s"), [(0, 900), (1, 900), (2, 60)])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_lower_lost_after_counts_once_the_agent_has_named_it(beats, expected_s, restarts):
    registry = Registry(900)
    registry.beat(3)
    registry.directory.set_timers({"default": 60})
    for _ in range(beats):
        registry.beat()
    if restarts:
        registry.restart()
    assert registry.seconds_until() == expected_s


def test_a_higher_lost_after_counts_for_a_node_that_is_already_silent():
    registry = Registry(60)
    registry.beat(3)
    registry.seconds_until("silent")
    registry.directory.set_timers({"default": 900})
    assert registry.seconds_until() == 890


def test_without_a_ledger_a_new_registry_grants_what_the_last_did():
    registry = Registry(900)
    registry.beat(3)
    registry.restart()
    assert registry.beat().lost_after_s == 900


def test_an_agent_in_several_shards_has_the_longest():
    assert Registry(12, ("default", "slow"), simulated=True).beat(3).lost_after_s == 900


@pytest.mark.parametrize(("beats_after", "expected_s"), [(0, 3780), (1, 3780), (2, 180)])
def test_an_extension_lasts_until_the_agent_has_named_ordinary_terms(beats_after, expected_s):
    registry = Registry()
    registry.beat(2)
    registry.directory.leases.is_extending = True
    assert registry.beat().extension_s == 3600
    assert (registry.directory.leases.unsaved, list(registry.directory.unextended())) == ({"a": (180, 3780)}, ["a"])
    registry.beat()
    assert not registry.directory.unextended()
    registry.restart()
    for _ in range(beats_after):
        registry.beat()
    assert registry.seconds_until() == expected_s


def test_a_late_copy_of_an_old_heartbeat_does_not_end_an_extension():
    registry = Registry()
    registry.beat(2)
    old, registry.directory.leases.is_extending = registry.follows, True
    registry.beat(2)
    registry.restart()
    for follows in (old, old, None):
        registry.directory.renew("a", 0, follows)
    assert registry.seconds_until() == 3780


@pytest.mark.parametrize("who", ["missed it", "is older", "simulates"])
def test_a_node_that_was_sent_no_extension_is_lost_as_usual(who):
    registry = Registry(simulated=who == "simulates")
    registry.beat(2, is_answered=who != "is older")
    registry.directory.leases.is_extending = True
    if who != "missed it":
        assert registry.beat(2, is_answered=who != "is older").extension_s == 0
    assert list(registry.directory.unextended()) == ["a"] * (who != "simulates")
    registry.restart()
    assert registry.seconds_until() == 180


def test_an_extension_guards_the_node_against_another_agent_and_outlasts_its_deletion():
    directory, node = NodeDirectory(lengths={"a": Lengths(180, 3780)}), Node(name="n")
    for _ in range(2):
        directory.record(directory.offer(Offer(agent="a", nodes=[node]), 1, 0), 0)
        takeover = directory.offer(Offer(agent="b", nodes=[node]), 2, 1000)
        assert (directory.guarded(takeover, 3779), directory.guarded(takeover, 3780)) == (["n"], [])
        directory.record(directory.delete(["n"], 3, 1000), 0)


def test_the_time_for_which_the_control_plane_was_away_is_no_silence():
    registry = Registry()
    registry.beat(2)
    registry.seconds_until("silent")
    registry.now += 1000
    registry.directory.leases.overlook(1000, registry.now)
    assert registry.directory.guarded(registry.directory.delete(["in-default"], 2, registry.now), registry.now)
    assert registry.seconds_until() == 170


def test_a_silent_node_says_when_its_lease_is_longer_than_lost_after():
    def reasons_once(presence):
        registry.now += 1
        registry.seconds_until(presence)
        registry.directory.record(registry.directory.expire(1, registry.now), registry.now)
        return registry.directory.facts["in-default"].status.condition.troubles

    registry = Registry()
    registry.directory.leases.is_extending = True
    registry.beat(3)
    registry.restart()
    assert reasons_once("silent") == ("its jobs may still run, under a lease of 1h3m",)
    registry.beat(2)
    assert (reasons_once("ready"), reasons_once("silent")) == ((), ())
