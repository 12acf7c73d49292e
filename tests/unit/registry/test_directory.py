import pytest

from apportion.cluster import Node
from apportion.errors import BadInputError, NotFoundError, UnavailableError
from apportion_protocol.node_messages import LOST_AFTER_S, SILENT_AFTER_S, Offer
from apportion_registry.directory import NodeDirectory


class Registry:
    """A directory whose changes are all accepted."""

    def __init__(self, *agents, facts=()):
        self.directory, self.now = NodeDirectory(), 0
        self.directory.record(facts, self.now)
        for agent in agents:
            self.offer(agent, agent)

    def record(self, facts):
        self.directory.record(facts, self.now)
        return [fact.name for fact in facts]

    def offer(self, agent, *names, cpu=1, **options):
        offer = Offer(agent=agent, nodes=[Node(name=name, resources={"cpu": cpu}) for name in names], **options)
        changed = self.record(self.directory.offer(offer, 1, self.now))
        self.directory.renew(agent, self.now)
        return changed

    def delete(self, *names):
        return self.record(self.directory.delete(names, 1, self.now))

    def wait(self, seconds, beating=()):
        for _ in range(seconds):
            self.now += 1
            for agent in beating:
                self.directory.renew(agent, self.now)
            self.record(self.directory.expire(1, self.now))
        return [fact.presence for _, fact in sorted(self.directory.facts.items())]


def test_silence_makes_a_node_silent_then_lost_and_a_heartbeat_brings_it_back():
    registry = Registry("a")
    assert registry.wait(SILENT_AFTER_S - 1) == ["ready"]
    assert registry.wait(1) == ["silent"]
    assert registry.wait(LOST_AFTER_S - SILENT_AFTER_S - 1) == ["silent"]
    assert registry.wait(1) == ["lost"]
    assert registry.wait(1, beating="a") == ["ready"]


def test_only_a_change_makes_facts():
    registry = Registry()
    assert registry.offer("a", "x", "y") == ["x", "y"]
    assert registry.offer("a", "x", "y") == []
    assert not registry.directory.renew("a", 5)
    assert registry.directory.expire(2, 6) == []
    assert registry.offer("a", "x", "y", cpu=2) == ["x", "y"]


def test_a_restart_gives_fresh_leases_and_improves_nobody():
    before = Registry("a", "b")
    assert before.wait(LOST_AFTER_S, beating="a") == ["ready", "lost"]
    after = Registry(facts=before.directory.facts.values())
    assert after.wait(SILENT_AFTER_S - 1) == ["ready", "lost"]
    assert after.wait(LOST_AFTER_S - SILENT_AFTER_S) == ["silent", "lost"]
    assert after.wait(1, beating="b") == ["lost", "ready"]


def test_when_most_fall_silent_together_none_is_lost():
    registry = Registry(*"abc")
    assert registry.wait(3 * LOST_AFTER_S, beating="a") == ["ready", "silent", "silent"]
    assert registry.wait(LOST_AFTER_S - 1, beating="ab") == ["ready", "ready", "silent"]
    assert registry.wait(1, beating="ab") == ["ready", "ready", "lost"]


@pytest.mark.parametrize(("agents", "beating"), [("ab", ""), ("abcd", "cd")])
def test_two_agents_or_half_of_them_do_not_count_as_an_outage(agents, beating):
    assert Registry(*agents).wait(LOST_AFTER_S, beating)[:2] == ["lost", "lost"]


def test_agents_that_fall_silent_one_by_one_are_lost():
    registry = Registry(*"abc")
    registry.wait(60, beating="bc")
    assert registry.wait(LOST_AFTER_S, beating="c") == ["lost", "lost", "ready"]


def test_leaving_is_silent_at_once_and_does_not_count_as_an_outage():
    registry = Registry(*"abc")
    assert all(registry.directory.renew(agent, 0, leaving=True) for agent in "abc")
    assert registry.wait(1) == ["silent"] * 3
    assert registry.wait(LOST_AFTER_S) == ["lost"] * 3


@pytest.mark.parametrize(("current", "offered"), [(False, False), (False, True), (True, False)])
def test_a_live_agent_keeps_its_name_until_it_is_silent(current, offered):
    registry = Registry()
    registry.offer("a", "x", simulated=current)
    with pytest.raises(BadInputError, match="'x' is already offered"):
        registry.offer("b", "x", simulated=offered)
    registry.wait(SILENT_AFTER_S)
    assert registry.offer("b", "x", simulated=offered) == ["x"]
    assert (registry.directory.node_count("a"), registry.directory.node_count("b")) == (0, 1)


def test_simulated_nodes_go_to_the_newer_agent_and_stay_there():
    registry = Registry()
    registry.offer("old", "x", "y", simulated=True)
    assert registry.offer("new", "y", simulated=True) == ["y"]
    assert registry.offer("old", "x", "y", simulated=True, again=True) == []
    assert registry.wait(LOST_AFTER_S, beating=["new"]) == ["lost", "ready"]


def test_a_node_left_out_of_an_offer_is_lost_and_may_be_deleted():
    registry = Registry()
    registry.offer("a", "x", "y")
    assert registry.offer("a", "x") == ["y"]
    assert registry.wait(1, beating="a") == ["ready", "lost"]
    assert registry.delete("y") == ["y"]
    assert registry.wait(1) == ["ready"]


def test_refusals_change_nothing():
    registry = Registry("node-a", "node-b")
    registry.wait(SILENT_AFTER_S, beating=["node-a"])
    with pytest.raises(BadInputError, match="still running"):
        registry.delete("node-b", "node-a")
    with pytest.raises(NotFoundError, match="did you mean 'node-b'"):
        registry.delete("node-b", "nodeb")
    with pytest.raises(BadInputError, match="duplicate name"):
        registry.offer("c", "x", "x")
    assert registry.wait(1) == ["ready", "silent"]


def test_a_cordon_outlasts_offers_and_agents_and_goes_with_its_node():
    registry = Registry("a")
    registry.record(registry.directory.order(["a"], "cordoned", "a fan", 2, 0))
    registry.record(registry.directory.order(["a"], "drained", None, 3, 0))
    assert registry.offer("a", "a") == []
    registry.wait(SILENT_AFTER_S)
    registry.offer("new", "a", condition={"pressure": ["short of disk"]})
    status = registry.directory.facts["a"].status
    assert (status.order, status.reason, status.condition.pressure) == ("drained", "a fan", ("short of disk",))
    registry.wait(SILENT_AFTER_S)
    registry.delete("a")
    registry.offer("new", "a")
    assert registry.directory.facts["a"].status.order is None


def test_after_a_restart_a_new_agent_waits_to_see_whether_the_old_one_is_there():
    registry = Registry(facts=Registry("a").directory.facts.values())
    with pytest.raises(UnavailableError, match="already offered"):
        registry.offer("b", "a")
    registry.wait(1, beating="a")
    with pytest.raises(BadInputError, match="already offered"):
        registry.offer("b", "a")
