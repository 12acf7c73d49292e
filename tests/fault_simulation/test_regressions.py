"""Bugs that the simulation has found, each as a cluster file and a scripted fault.

Each scenario also runs with its fix taken out, and must then fail. So it cannot stop testing its bug unnoticed.
"""

from pathlib import Path

import pytest
from msgspec.structs import replace

from apportion import subjects
from apportion_agent.sync import agent
from apportion_engine.applier import stops
from apportion_engine.model.damping import Damping
from apportion_engine.policy.scenario import VictimGroup
from apportion_protocol import internal, log_messages
from apportion_runtime import follower
from tests.fault_simulation.cluster import Cluster
from tests.fault_simulation.workload import Command, Workload
from tests.support.checker.plan_checker import ViolationError

LOST = []


def cluster_from(name):
    """Its seed decides only the latencies and the order in which the services start."""
    return Cluster(seed=0, workload=Workload.from_file(Path(__file__).parent / "regressions" / f"{name}.yaml"))


def run_every_job(cluster):
    assert cluster.run_scripted().tally["job succeeded"] == len(cluster.workload.jobs)


def a_victim_does_not_evict_its_preemptor():
    cluster = cluster_from("victim-that-costs-less-on-another-node")
    run_every_job(cluster)
    assert cluster.tally["attempt evicted"]


def let_a_victim_evict_its_preemptor(patch):
    record = Damping.record

    def record_without_the_pair(damping, *facts):
        record(damping, *facts)
        damping.by_job = {job: replace(known, evicted_for=()) for job, known in damping.by_job.items()}

    patch.setattr(Damping, "record", record_without_the_pair)


def a_node_recovers_from_an_old_offer_that_arrives_last():
    """The node is under pressure from 20 s to 40 s. Its offer that says so is repeated, and the copy takes 30 s."""
    cluster = cluster_from("one-job")
    [machine] = cluster.machines
    cluster.clock.after(20, machine.change_to, machine.spec, ("its memory is nearly used up",))
    cluster.clock.after(40, machine.change_to, machine.spec)

    def delays(_sender, subject, message):
        return [0.01, 30] if subject == internal.OFFER and message.condition.pressure else None

    cluster.network.scripted_delays = delays
    run_every_job(cluster)


def never_repeat_an_offer(patch):
    patch.setattr(agent, "_CHECKS_BETWEEN_OFFERS", 10**9)


def placement_soon_repeats_a_fetch_that_is_lost():
    """Its first two requests for a snapshot are lost, and the job waits until it has one."""
    cluster, to_lose = cluster_from("one-job"), [LOST, LOST]

    def delays(sender, subject, _message):
        return to_lose.pop() if to_lose and (sender, subject) == ("placement", log_messages.FETCH) else None

    cluster.network.scripted_delays = delays
    run_every_job(cluster)


def give_every_fetch_the_longest_timeout(patch):
    patch.setattr(follower, "_FETCH_TIMEOUT_S", follower._MAX_TIMEOUT_S)


def a_paused_job_is_not_moved():
    cluster = cluster_from("paused-jobs-in-the-way")
    cluster.workload.commands.append(Command(50, subjects.PAUSE, {"jobs": ["a", "b"]}))
    run_every_job(cluster)


def let_a_paused_job_move(patch):
    patch.setattr(VictimGroup, "may_start_again", True)


def a_cancel_takes_lent_room_back_at_once():
    cluster = cluster_from("cancel-beside-a-loan")
    cluster.workload.commands.append(Command(150, subjects.CANCEL, {"jobs": ["long"]}))
    tally = cluster.run_scripted().tally
    assert (tally["stopped: backfill"], tally["job succeeded"]) == (1, 2)


def overlook_that_the_cancelled_job_leaves(patch):
    helped = stops.holders_helped_by
    patch.setattr(stops, "holders_helped_by", lambda state, it: helped(state, it) if it.job.name != "long" else ())


@pytest.mark.parametrize(
    ("scenario", "take_out_the_fix", "violation"),
    [
        (a_victim_does_not_evict_its_preemptor, let_a_victim_evict_its_preemptor, "loop: .* evict each other"),
        (a_node_recovers_from_an_old_offer_that_arrives_last, never_repeat_an_offer, "node: the ledger is wrong"),
        (placement_soon_repeats_a_fetch_that_is_lost, give_every_fetch_the_longest_timeout, "starvation"),
        (a_paused_job_is_not_moved, let_a_paused_job_move, "pause"),
        (a_cancel_takes_lent_room_back_at_once, overlook_that_the_cancelled_job_leaves, "backfill: wide waits"),
    ],
    ids=[
        *("a victim evicts its preemptor", "an old offer arrives last", "a fetch is lost", "a paused job is moved"),
        "a job is cancelled beside a loan",
    ],
)
def test_it_passes_only_with_its_fix(scenario, take_out_the_fix, violation, monkeypatch):
    scenario()
    take_out_the_fix(monkeypatch)
    with pytest.raises(ViolationError, match=violation):
        scenario()
