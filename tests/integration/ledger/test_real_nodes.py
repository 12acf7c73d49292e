"""Drains, failed GPUs and the rendezvous of a gang."""

from apportion_ledger.api.assignments import desired
from apportion_protocol import internal
from apportion_protocol.node_messages import Report, Sync
from tests.support.ledger_rig import AGENT

GPUS = {"resources": {"gpu": 2}}


def job(name, **fields):
    return {"name": name, "queue": "q", "resources": {"gpu": 1}, "command": ["x"], **fields}


async def place(rig, *jobs, **options):
    await rig.batch(*(rig.node(name, **GPUS, **options) for name in "ab"), rig.apply(queues=[{"name": "q"}], jobs=jobs))
    await rig.batch(rig.plan())
    return sorted(rig.states["default"].allocations.values(), key=lambda each: each.id)


def stopping(rig):
    return sorted((each.job.name, each.node.name) for its in rig.states["default"].stopping.values() for each in its)


async def launches(rig):
    reply = await desired(rig.ledger, rig.store, Sync(AGENT))
    return {
        it.launch.replica: it.launch.terms.rendezvous for there in reply.nodes.values() for it in there if it.launch
    }


async def test_a_drain_stops_a_gang_whole_and_lasts_through_a_restart(rig):
    await place(rig, job("gang", replicas=4, preemptible=False))
    await rig.batch(rig.node("a", status={"order": "drained"}, **GPUS))
    await rig.restart()
    assert stopping(rig) == [("gang", "a")] * 2 + [("gang", "b")] * 2
    assert [view.state for view in rig.ledger.fleet.views()] == ["draining", "ready"]
    assert not rig.states["default"].backoffs


async def test_a_drain_leaves_an_elastic_job_its_minimum_elsewhere(rig):
    await place(rig, job("elastic", replicas=4, minReplicas=2))
    await rig.batch(rig.node("a", status={"order": "drained"}, **GPUS))
    assert stopping(rig) == [("elastic", "a")] * 2


async def test_a_drained_job_has_waited_only_since_it_was_told_to_stop(rig):
    [running] = await place(rig, job("old"))
    rig.now_ms += 86_400_000
    await rig.batch(rig.node(running.node.name, status={"order": "drained"}, **GPUS))
    assert rig.states["default"].waits_since_ms(running.job) == rig.now_ms


async def test_a_failed_gpu_loses_its_job_and_gets_no_other(rig):
    victim, *_ = await place(rig, *(job(f"j{n}") for n in range(4)))
    await rig.batch(rig.node(victim.node.name, failedGpus=victim.gpus, **GPUS))
    assert stopping(rig) == [("j0", victim.node.name)]
    await rig.batch(rig.report(victim.id, "exited", 1))
    await rig.restart()
    assert await rig.batch(rig.plan()) == [0]
    await rig.batch(rig.node(victim.node.name, **GPUS))
    assert await rig.batch(rig.plan()) == [1]


async def test_the_others_of_a_gang_wait_for_the_rendezvous_which_outlasts_the_first_and_the_ledger(rig):
    first, *_ = await place(rig, job("gang", replicas=3), simulated=False)
    assert await launches(rig) == {0: None}
    reports = [Report(first.id, "started", rendezvous="a:29500"), Report(first.id, "exited", 0)]
    await rig.batch(lambda: rig.ledger.fleet.report(Sync(AGENT, None, reports)))
    await rig.restart()
    assert await launches(rig) == {1: "a:29500", 2: "a:29500"}


async def test_the_others_of_an_elastic_job_go_ahead_if_the_first_never_starts(rig):
    first, second = await place(rig, job("elastic", replicas=2, minReplicas=1), simulated=False)
    await rig.batch(rig.report(first.id, "lost"))
    assert rig.ledger.builder.batch.nudged == {internal.nudge(second.node.name)}
    assert await launches(rig) == {1: None}


async def test_a_gang_that_fails_while_one_of_its_nodes_is_silent_is_requeued(rig):
    allocations = await place(rig, job("gang", replicas=4))
    await rig.batch(rig.node("a", "silent", **GPUS))
    await rig.batch(rig.report(next(each.id for each in allocations if each.node.name == "b"), "exited", 1))
    assert await rig.connection.fetchval("SELECT outcome FROM jobs") is None
    assert len(stopping(rig)) == 3


async def test_a_job_that_succeeded_before_it_heard_of_a_drain_does_not_run_again(rig):
    [only] = await place(rig, job("quick"))
    await rig.batch(rig.node(only.node.name, "silent", status={"order": "drained"}, **GPUS))
    assert "drained" in [view.reason for view in rig.ledger.fleet.views()]
    await rig.batch(lambda: rig.ledger.fleet.report(Sync(AGENT, None, [Report(only.id, "exited", 0, by_itself=True)])))
    assert await rig.connection.fetchval("SELECT outcome FROM jobs") == "succeeded"
