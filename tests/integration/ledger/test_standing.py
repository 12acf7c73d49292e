"""Holds, backoffs and past usage: what users see of them, and that the next leader has them too."""

import json

import pytest

from apportion.cluster import Cluster
from apportion.messages import HistoryQuery, JobsQuery, Query
from apportion.views import AllocationView, LiveJobView, QueueView, moment
from apportion_engine import changes, plan, snapshot
from apportion_ledger.accounting.gauges import Gauges

HOUR_MS = 3_600_000


def job(name, gpu, **fields):
    return {"name": name, "queue": "q", "resources": {"gpu": gpu}, **fields}


def entries(rig, *kinds):
    return [it for it in snapshot(rig.states["default"]) if isinstance(it, kinds)]


def attempt(rig, name):
    [found] = [row.id for row in rig.ledger.allocations.rows.values() if row.job == name]
    return found


def said(rig, kind):
    return [it.data for it in rig.ledger.builder.batch.traced_events if it.kind == kind]


async def jobs(rig):
    return {it.name: it for it in await rig.query("jobs", LiveJobView, JobsQuery())}


async def stored(rig):
    return [key.split()[0] for (key,) in await rig.connection.fetch("SELECT key FROM standing_entries ORDER BY key")]


async def hold_for_large(rig, waits_ms=HOUR_MS, **limit):
    """`large` waits for the whole node. `small` has overtaken it while `first` ran."""
    submitted = [job("first", 4), job("large", 8), job("small", 1, **limit)]
    await rig.batch(rig.node("n", resources={"gpu": 8}), rig.apply(queues=[{"name": "q"}], jobs=submitted[:1]))
    await rig.batch(rig.plan(), rig.apply(jobs=submitted[1:]))
    rig.now_ms += 1000
    await rig.batch(rig.plan())
    await rig.batch(rig.report(attempt(rig, "first"), "exited", 0))
    rig.now_ms += waits_ms
    await rig.batch(rig.plan(evicting=True))


async def test_a_hold_and_its_start_outlast_a_restart_and_end_with_the_job(rig):
    latest_end = moment(rig.now_ms + HOUR_MS + 31_000)
    await hold_for_large(rig, 61_000, timeLimit="1h")
    assert "expected to start by 1970-01-01T01:17:11Z" in said(rig, "held")[0].message
    before = entries(rig, changes.HoldSet)
    await rig.restart()
    await rig.batch(rig.apply(jobs=[job("next", 8)]))
    assert entries(rig, changes.HoldSet) == before
    _, large, small, behind = (await jobs(rig)).values()
    assert (large.expected_start, large.jobs_ahead, behind.jobs_ahead) == (latest_end, 0, 1)
    assert (small.expected_start, small.jobs_ahead) == (None, None)
    await rig.batch(rig.cancel("large"))
    assert await stored(rig) == []


async def test_a_job_in_lent_room_is_told_so_and_is_stopped_for_the_holder_after_a_restart(rig):
    await hold_for_large(rig)
    await rig.batch(rig.apply(jobs=[job("guest", 2)]))
    await rig.batch(rig.plan(evicting=True))
    assert [(it.job, it.for_job) for it in said(rig, "lent")] == [("guest", "large")]
    await rig.restart()
    assert "held for job large" in (await jobs(rig))["guest"].reason
    await rig.batch(rig.report(attempt(rig, "small"), "exited", 0))
    [guest] = await rig.query("history", AllocationView, HistoryQuery(job="guest"))
    assert (guest.state, guest.rule, guest.for_job) == ("stopping", "backfill", "large")


async def test_room_is_no_longer_lent_once_its_holder_has_gone(rig):
    await hold_for_large(rig)
    await rig.batch(rig.apply(jobs=[job("guest", 2)]))
    await rig.batch(rig.plan(evicting=True))
    await rig.restart()
    assert "held for job large" in (await jobs(rig))["guest"].reason
    await rig.batch(rig.cancel("large"))
    assert (await jobs(rig))["guest"].reason is None


async def test_a_streak_and_its_pause_outlast_a_restart(rig):
    submit = rig.apply(queues=[{"name": "q"}], jobs=[job("flaky", 1, retries=9)])
    await rig.batch(rig.node("n", resources={"gpu": 1}), submit)
    for _ in range(3):
        rig.now_ms += 10_000
        await rig.batch()
        await rig.batch(rig.plan())
        await rig.batch(rig.report(attempt(rig, "flaky"), "exited", 1))
        await rig.restart()
    [backoff] = entries(rig, changes.Backoff)
    assert (backoff.failures, backoff.streak, backoff.until_ms) == (3, 3, rig.now_ms + 4000)
    await rig.batch()
    assert rig.ledger.next_due_ms == backoff.until_ms
    await rig.batch(rig.cancel("flaky"))
    assert await stored(rig) == []


async def test_a_pause_of_a_queue_s_holds_outlasts_a_restart_but_not_the_queue(rig):
    pause = changes.HoldsPaused("q", rig.now_ms + HOUR_MS)
    await rig.batch(rig.apply(queues=[{"name": "q"}]), lambda: rig.ledger.shard("default").apply(pause))
    await rig.restart()
    assert entries(rig, changes.HoldsPaused) == [pause]
    await rig.batch(rig.delete(queues=["q"]))
    assert await stored(rig) == []


async def test_past_usage_is_measured_kept_and_shown_but_cannot_be_applied(rig):
    queues = [{"name": "lab"}, {"name": "q", "parent": "lab", "usedGpuHours": 500}, {"name": "far", "shard": "east"}]
    shards = [{"name": "default", "usageHalfLife": "1000d"}, {"name": "east"}]
    await rig.batch(rig.node("n", resources={"gpu": 8}), rig.apply(shards=shards, queues=queues, jobs=[job("j", 4)]))
    await rig.batch(rig.plan())
    rig.now_ms += 2 * HOUR_MS
    await rig.batch(rig.report(attempt(rig, "j"), "exited", 0))
    await rig.restart()
    used = {it.name: it.used_gpu_hours for it in await rig.query("queues", QueueView, Query())}
    assert used == {"lab": pytest.approx(8, rel=0.01), "q": pytest.approx(8, rel=0.01), "far": None}
    points = [it for it in Gauges(rig, rig.clock).points() if it.name == "queue_used_gpu_hours"]
    assert {it.attributes["queue"]: it.value for it in points} == pytest.approx({"lab": 8, "q": 8}, rel=0.01)

    taken = json.loads(await rig.snapshot())
    assert {it.name: it.used_gpu_hours for it in plan(Cluster.model_validate(taken)).queues} == used
    [results] = await rig.batch(rig.apply(queues=taken["queues"]))
    assert {it.effect for it in results} == {"unchanged"}


async def test_an_edit_of_the_settings_for_time_says_what_changed(rig):
    await rig.batch(rig.apply(queues=[{"name": "q"}]))
    shard, queue = {"name": "default", "maxMoveLoss": "unlimited"}, {"name": "q", "shrinkForWaiting": True}
    [results] = await rig.batch(rig.apply(shards=[shard], queues=[queue]))
    assert [it.model_dump_json() for result in results for it in result.values] == [
        '{"field":"maxMoveLoss","old":"1h","new":"unlimited"}',
        '{"field":"shrinkForWaiting","old":null,"new":true}',
    ]
