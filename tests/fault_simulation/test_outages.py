"""The control plane goes away, and leases change their length.

Each rule has a scripted scenario, which also runs with the rule broken, and must then fail.
"""

from pathlib import Path

import pytest

from apportion import subjects
from apportion_agent.sync.agent import Agent
from apportion_agent.sync.reconciler import Reconciler
from apportion_ledger.api import assignments
from apportion_protocol import internal
from apportion_registry import leases
from apportion_registry.endpoints import NodeEndpoints
from apportion_registry.leases import Leases
from tests.fault_simulation import machines
from tests.fault_simulation.cluster import Cluster
from tests.fault_simulation.registry_store import RegistryTables
from tests.fault_simulation.test_planted_faults import around
from tests.fault_simulation.workload import Command, Workload
from tests.support.checker.plan_checker import ViolationError
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN


@pytest.mark.parametrize(
    ("outage", "shard"),
    [
        ("stop_head", {"onDisconnect": "stop"}),
        *((it, {"onDisconnect": "keepRunning"}) for it in ("kill_head", "freeze_head", "stop_nats")),
    ],
)
def test_an_outage_that_is_longer_than_the_lease_interrupts_no_job(outage, shard):
    outlasted = 0
    for seed in seeds(default=6):
        cluster = Cluster(seed, workload=Workload.random(seed, shard))
        outlasted += cluster.run_through(outage, at_s=100 + seed % 100, length_s=500).tally["outlasted a lease"]
    assert outlasted


def test_jobs_that_keep_running_on_lost_nodes_are_stopped_when_those_return():
    given_up = 0
    for seed in seeds(default=8):
        cluster = Cluster(seed, workload=Workload.random(seed, {"onDisconnect": "keepRunning", "lostAfter": 60}))
        given_up += cluster.run(["isolate_node", "isolate_node", "crash"]).tally["ran on after it was given up"]
    assert given_up


def one_long_job(**shard):
    """Its processes ignore SIGTERM. The job `long` runs from about 20 s to 920 s."""
    workload = Workload.from_file(Path(__file__).parent / "regressions" / "one-long-job.yaml")
    workload.first_file["shards"][0] |= shard
    workload.behaviours["long"] = workload.behaviours["long"]._replace(stops_after_s=1000)
    return Cluster(seed=0, workload=workload)


def cut_off_the_node(cluster, at_s, length_s=400):
    cluster.faults.end_s = at_s + length_s
    cluster.clock.after(at_s, lambda: cluster.faults.partition(cluster.hosts["n0"], length_s))


def set_lost_after(cluster, at_s, length_s):
    body = {"shards": [cluster.workload.first_file["shards"][0] | {"lostAfter": length_s}]}
    cluster.workload.commands.append(Command(at_s, subjects.APPLY, body))


def lose_replies(cluster, from_s, until_s):
    """The agent's requests to the registry arrive, but nothing comes back."""

    def is_lost(subject):
        return subject in (internal.HEARTBEAT, internal.OFFER) and from_s <= cluster.clock.now < until_s

    cluster.network.loses_reply = is_lost


def attempts_lost(cluster):
    tally = cluster.run_scripted().tally
    assert tally["job succeeded"] == 2
    return tally["attempt lost"]


def an_orderly_stop_interrupts_nothing():
    assert one_long_job().run_through("stop_head", at_s=50, length_s=1500).tally["job succeeded"] == 2


def no_extension(patch):
    patch.setattr(leases, "EXTENSION_S", 0)


def a_node_stays_cut_off_after_the_restart():
    cluster = one_long_job()
    cluster.clock.after(50, cluster.faults.stop_head, 100)
    cut_off_the_node(cluster, 100)
    assert attempts_lost(cluster) == 0


def extending_in_memory_only(patch):
    patch.setattr(RegistryTables, "save_lease_lengths", lambda *_: None)


def the_reply_that_ends_the_extension_is_lost():
    cluster = one_long_job()
    cluster.clock.after(50, cluster.faults.stop_head, 100)
    lose_replies(cluster, 100, 220)
    cut_off_the_node(cluster, 220)
    assert attempts_lost(cluster) == 0


def the_reply_that_lowers_lost_after_is_lost():
    cluster = one_long_job(lostAfter=600)
    set_lost_after(cluster, 100, 60)
    lose_replies(cluster, 100, 150)
    cut_off_the_node(cluster, 150, 200)
    assert attempts_lost(cluster) == 0


def shortening_a_lease_at_once(patch):
    @around(patch, Leases, "renew")
    def _(renew, self, agent, *arguments, **options):
        self._leases[agent].jobs_end_by_s = 0
        renew(self, agent, *arguments, **options)


def the_extension_ends_once_the_node_is_back():
    cluster = one_long_job()
    cluster.clock.after(50, cluster.faults.stop_head, 100)
    cut_off_the_node(cluster, 220)
    cluster.clock.after(430, lambda: expect_state(cluster, "lost"))
    assert attempts_lost(cluster) == 1


def expect_state(cluster, state):
    cluster.checker.check(cluster.checker.model.nodes["n0"]["state"] == state, "node", f"it should be {state}")


def never_naming_the_terms(patch):
    @around(patch, Agent, "_following")
    def _(following, self):
        return (real := following(self)) and real.model_copy(update={"terms": "other"})


def a_raised_lost_after_outlasts_a_crash_of_the_registry():
    cluster = one_long_job(lostAfter=60)
    set_lost_after(cluster, 50, 900)
    cut_off_the_node(cluster, 100, 450)
    set_lost_after(cluster, 110, 60)
    cluster.clock.after(120, lambda: cluster.hosts["registry"].kill(5))
    assert attempts_lost(cluster) == 0


def an_older_agent_is_cut_off_under_a_short_lost_after():
    cluster = one_long_job(lostAfter=60)
    cluster.machines[0].has_older_agent = True
    cut_off_the_node(cluster, 100)
    assert attempts_lost(cluster) == 1


def taking_every_agent_for_a_new_one(patch):
    patch.setattr(leases, "LOST_AFTER_S", 0)

    @around(patch, Leases, "grant")
    def _(grant, self, agent, presence, now_s):
        grant(self, agent, presence, now_s - 180)


def an_older_shim_is_cut_off_under_a_short_lost_after():
    cluster = one_long_job(lostAfter=60)
    cluster.machines[0].has_older_agent = True
    cluster.clock.after(50, lambda: cluster.faults.upgrade_agent(cluster.hosts["n0"], 5))
    cut_off_the_node(cluster, 100)
    assert attempts_lost(cluster) == 1


def overlooking_older_shims(patch):
    patch.setattr(machines.Driver, "has_fixed_grace", False)


def a_deposed_registry_still_gets_heartbeats():
    """It has lost its connection without noticing, and the node reaches only it."""
    cluster = one_long_job(lostAfter=60)

    def depose():
        cluster.postgres.leaders["registry"].close(unnoticed_s=200)
        cluster.network.cannot_reach.add(("n0", "registry 2"))
        cluster.add_standby("registry")

    cluster.clock.after(100, depose)
    cluster.clock.after(300, cluster.network.cannot_reach.clear)
    assert attempts_lost(cluster) == 1


def answering_from_memory(patch):
    @around(patch, NodeEndpoints, "_stored_lease")
    async def _(stored_lease, self, agent):
        return await stored_lease(self, agent) if self._directory.leases.unsaved else self._directory.lease(agent)


def a_job_that_keeps_running_outlasts_a_kill():
    cluster = one_long_job(onDisconnect="keepRunning")
    assert cluster.run_through("kill_head", at_s=50, length_s=500).tally["job succeeded"] == 2


def not_telling_the_node_to_keep_running(patch):
    real = assignments.ProcessSpec
    patch.setattr(assignments, "ProcessSpec", lambda **fields: real(**fields | {"keeps_running": False}))


def a_job_that_keeps_running_outlasts_nats():
    cluster = one_long_job(onDisconnect="keepRunning")
    assert cluster.run_through("stop_nats", at_s=50, length_s=500).tally["job succeeded"] == 2


def blaming_the_nodes_for_an_outage(patch):
    patch.setattr(Leases, "overlook", lambda *_: None)


def a_lost_node_returns_with_a_job_that_kept_running():
    cluster = one_long_job(onDisconnect="keepRunning")
    cut_off_the_node(cluster, 50)
    assert attempts_lost(cluster) == 1
    assert cluster.tally["ran on after it was given up"] == 1


def starting_beside_an_attempt_that_was_given_up(patch):
    @around(patch, Reconciler, "_stops")
    def _(stops, self, *arguments):
        for stop in stops(self, *arguments):
            self._attempts[stop.allocation].state = "stopping"
            yield stop


@pytest.mark.parametrize(
    ("scenario", "plant", "violation"),
    [
        (an_orderly_stop_interrupts_nothing, no_extension, "outage"),
        (a_node_stays_cut_off_after_the_restart, extending_in_memory_only, "duplicate run"),
        (the_reply_that_ends_the_extension_is_lost, shortening_a_lease_at_once, "duplicate run"),
        (the_reply_that_lowers_lost_after_is_lost, shortening_a_lease_at_once, "duplicate run"),
        (the_extension_ends_once_the_node_is_back, never_naming_the_terms, "node: it should be lost"),
        (a_raised_lost_after_outlasts_a_crash_of_the_registry, extending_in_memory_only, "duplicate run"),
        (an_older_agent_is_cut_off_under_a_short_lost_after, taking_every_agent_for_a_new_one, "duplicate run"),
        (an_older_shim_is_cut_off_under_a_short_lost_after, overlooking_older_shims, "duplicate run"),
        (a_deposed_registry_still_gets_heartbeats, answering_from_memory, "duplicate run"),
        (a_job_that_keeps_running_outlasts_a_kill, not_telling_the_node_to_keep_running, "outage"),
        (a_job_that_keeps_running_outlasts_nats, blaming_the_nodes_for_an_outage, "outage"),
        (a_lost_node_returns_with_a_job_that_kept_running, starting_beside_an_attempt_that_was_given_up, "capacity"),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_it_passes_only_with_its_rule(scenario, plant, violation, monkeypatch):
    scenario()
    plant(monkeypatch)
    with pytest.raises(ViolationError, match=violation):
        scenario()
