"""Arrays in the ledger. Each step of `lab` also restarts it."""

import asyncio

import pytest

from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion_engine import plan
from apportion_ledger.api.assignments import desired
from apportion_ledger.storage.retention import HISTORY
from apportion_protocol.node_messages import ArrayPlace, Sync
from apportion_runtime.retention import remove
from tests.integration.daily.lab import ANN, BOB, effects
from tests.support.ledger_rig import AGENT

SWEEP = {"name": "s", "array": "0-4%2", "command": ["train"]}


async def test_it_runs_so_many_at_once_and_one_that_fails_stops_no_other(lab):
    assert effects(await lab.submit(SWEEP)) == {"s": "created"}
    assert (lab.running, lab.requested()) == (["s.0", "s.1"], 2)
    assert (await lab.job("s.4")).reason == "its array runs 2 jobs at a time"
    await lab.end("s.1", exit_code=3)
    assert lab.running == ["s.0", "s.2"]
    array = await lab.job("s")
    assert (array.state, array.command, array.resources) == ("running", ["train"], {"gpu": 1})
    assert (array.array.pending, array.array.running, array.array.failed, array.array.size) == (2, 2, 1, 5)
    await lab.end("s.0", "s.2")
    await lab.end("s.3", "s.4")
    array = await lab.job("s")
    assert (array.state, array.exit_code, array.reason) == ("failed", 3, "1 of its 5 jobs failed: s.1")


async def test_its_name_stands_for_its_members_unless_it_is_folded(lab):
    await lab.submit({"name": "a_b"}, SWEEP, {"name": "s.9"}, {"name": "axb"})
    members = [f"s.{index}" for index in range(5)]
    assert await lab.names("s") == members
    assert await lab.names() == ["a_b", *members, "s.9", "axb"]
    assert await lab.names(fold=True) == ["a_b", "s", "s.9", "axb"]
    assert await lab.names("s*", "a_?", fold=True) == ["a_b", "s", "s.9"]
    assert await lab.names("s.?", fold=True) == [*members, "s.9"]
    assert await lab.names("?") == members
    assert [it.job for it in await lab.history("s")] == ["s.0", "s.1"]
    await lab.end("s.0", "a_b", exit_code=1)
    assert await lab.names(state="failed", fold=True) == ["a_b", "s"]
    assert await lab.names(state="failed") == ["a_b", "s.0"]
    assert await lab.names(state="succeeded", fold=True) == []
    assert await lab.names(active=True, fold=True) == ["s", "s.9", "axb"]
    assert [(it.member_of, it.command) for it in await lab.jobs("s.3")] == [("s", ["train"])]


async def test_a_member_is_told_its_index(lab):
    await lab.submit({"name": "s", "array": "3-9:3%1"})
    [assignment] = (await desired(lab.rig.ledger, lab.rig.store, Sync(AGENT))).nodes["n"]
    assert assignment.launch.array == ArrayPlace("s", lab.rig.ledger.gates.arrays["s"].id, 3, 3, 3, 9)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("jobs", [(SWEEP, {"name": "s.3"}), ({"name": "s.3"}, SWEEP), (SWEEP, SWEEP | {"name": "s.3"})])
async def test_no_job_has_the_name_of_a_member(lab, jobs, together):
    if not together:
        await lab.submit(jobs[0])
    before = await lab.names()
    with pytest.raises(BadInputError, match=r"'s\.3' is that of a job, and also of one in the array 's'"):
        await lab.submit(*jobs[not together :])
    assert await lab.names() == before


async def test_the_limits_count_each_member(lab):
    await lab.do(lab.rig.apply(queues=[{"name": "r", "parent": "lab", "perUser": {"waiting": 4}}]))
    with pytest.raises(BadInputError, match="submits 5 more"):
        await lab.submit(SWEEP | {"queue": "r"})
    lab.rig.ledger.commands.max_jobs = 4
    with pytest.raises(BadInputError, match="5 more would exceed"):
        await lab.submit(SWEEP)
    assert await lab.names() == []


async def test_it_is_cancelled_and_deleted_whole(lab):
    await lab.submit(SWEEP, caller=ANN)
    with pytest.raises(BadInputError, match="belongs to ann"):
        await lab.change("cancel", "s", caller=BOB)
    assert effects(await lab.change("cancel", "s", caller=ANN)) == {"s": "cancelled"}
    assert (lab.running, (await lab.job("s")).ended_at) == ([], None)
    await lab.end("s.0", "s.1", exit_code=143)
    assert ((await lab.job("s")).state, (await lab.job("s")).reason) == ("cancelled", "cancelled by ann")
    with pytest.raises(BadInputError, match="only deleted whole"):
        await lab.do(lab.rig.delete(["s.1"]))
    assert effects(await lab.do(lab.rig.delete(["s"]))) == {"s": "deleted"}
    assert await lab.rig.connection.fetchval("SELECT count(*) FROM jobs") == 0


async def test_one_batch_can_make_change_and_delete_it(lab):
    rig = lab.rig
    await lab.do(
        lab.submitting(SWEEP), rig.change("pause", "s.0"), rig.delete(["s"]), lab.submitting(SWEEP), rig.cancel("s.1")
    )
    assert lab.running == ["s.0", "s.2"]


async def test_a_paused_member_gives_its_turn_to_the_next(lab):
    await lab.submit(SWEEP)
    await lab.change("pause", "s.0", "s.2")
    assert lab.running == ["s.0", "s.1"]
    await lab.change("requeue", "s.0")
    await lab.end("s.0", exit_code=143)
    assert lab.running == ["s.1", "s.3"]
    await lab.change("resume", "s")
    assert lab.running == ["s.1", "s.3"]
    await lab.end("s.1")
    assert lab.running == ["s.0", "s.3"]


async def test_a_snapshot_plans_as_the_cluster_is_and_applies_as_unchanged(lab):
    await lab.submit(
        {"name": "first"}, SWEEP | {"after": "first", "priority": 70}, {"name": "last", "after": "first,s"}
    )
    await lab.end("first")
    await lab.end("s.0", exit_code=1)
    await lab.change("update", "s", priority=50)
    await lab.change("update", "s.4", queue="r")
    await lab.change("pause", "s.3", "last")
    taken = Cluster.model_validate_json(await lab.rig.snapshot(users=True))
    sweep, last = taken.jobs
    assert (sweep.after, sweep.priority, sweep.array.ended, sweep.array.failed) == ([], 50, "0", "0")
    assert (last.after, last.paused) == (["s"], True)
    live = [(it.name, it.queue, len(it.running), it.reason) for it in await lab.jobs(active=True)]
    assert [(it.name, it.queue, len(it.running), it.reason) for it in plan(taken, "cpu").jobs] == live
    assert effects(await lab.do(lab.rig.apply(jobs=taken.jobs))) == {"s": "unchanged", "last": "unchanged"}


async def test_retention_keeps_ended_members_until_the_array_is_old(lab):
    async def retain():
        for rows in HISTORY:
            await remove(lab.rig.connection, asyncio.Lock(), rows, lab.rig.now_ms + 1)
        return await lab.rig.connection.fetchval("SELECT count(*) FROM jobs")

    await lab.submit({"name": "s", "array": "0-1"})
    await lab.end("s.0", exit_code=1)
    assert await retain() == 3
    await lab.end("s.1")
    assert (await lab.job("s")).state == "failed"
    assert await retain() == 0


async def test_it_moves_with_its_queue_when_that_gets_children(lab):
    await lab.submit(SWEEP)
    await lab.do(lab.rig.apply(queues=[{"name": "q1", "parent": "q"}], moveJobsTo=["q1"]))
    assert {it.queue for it in (await lab.job("s"), *await lab.jobs("s"))} == {"q1"}


async def test_a_snapshot_applies_as_unchanged_when_most_members_have_changed(lab):
    await lab.submit({"name": "s", "array": "0-2", "paused": True})
    await lab.change("update", "s.0", "s.1", priority=70, queue="r")
    [taken] = Cluster.model_validate_json(await lab.rig.snapshot()).jobs
    assert effects(await lab.do(lab.rig.apply(jobs=[taken]))) == {"s": "unchanged"}
    with pytest.raises(BadInputError, match="already exists"):
        await lab.do(lab.rig.apply(jobs=[taken.model_copy(update={"priority": 71})]))


async def test_members_are_listed_with_their_array_s_request_and_command(lab):
    await lab.submit({"name": "s", "array": "0-1", "command": ["train"]})
    assert [(it.resources, it.command) for it in await lab.jobs("s")] == [({"gpu": 1}, ["train"])] * 2
    assert [(it.resources, it.command) for it in await lab.jobs()] == [({"gpu": 1}, None)] * 2
