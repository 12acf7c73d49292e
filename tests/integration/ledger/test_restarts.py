"""What a leader stores, what the next one loads, and what it spares itself."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from apportion.events import JobEvent
from apportion_engine import as_added
from apportion_ledger.accounting import queue_history
from apportion_ledger.api.assignments import desired
from apportion_ledger.storage import loading
from apportion_protocol.node_messages import Sync
from apportion_runtime import database
from apportion_runtime.follower import Follower
from tests.support.ledger_rig import AGENT, Rig


async def fill(rig):
    """Three kinds of job take turns, in two queues. Four of the 20 run."""
    jobs = [
        {"name": f"j{'x' * it}", "queue": "ab"[it % 2], "priority": it % 3, "resources": {"gpu": 1}} for it in range(20)
    ]
    await rig.batch(rig.node("n", resources={"gpu": 4}), rig.apply(queues=[{"name": "a"}, {"name": "b"}], jobs=jobs))
    await rig.batch(rig.plan())
    return rig.states["default"]


def indexes(state):
    waiting = {(it.key.queue.name, it.first_rank): (list(it.ranks), it.replicas) for it in state.backlog.groups()}
    return waiting, {queue.name: list(ranks) for queue, ranks in state.backlog.running.items()}


@pytest.mark.parametrize("jobs_per_page", [1, 7, 20, 100])
async def test_jobs_are_loaded_and_indexed_as_they_were(rig, monkeypatch, jobs_per_page):
    monkeypatch.setattr(loading, "_JOBS_PER_PAGE", jobs_per_page)
    before = await fill(rig)
    await rig.restart()
    after = rig.states["default"]
    assert set(after.jobs.objects) == {it.job.id for it in before.allocations.values()}
    assert indexes(after) == indexes(before)
    assert list(map(as_added, after.jobs.values())) == list(map(as_added, before.jobs.values()))


async def test_a_follower_loads_the_same_jobs_and_indexes(rig):
    before = await fill(rig)
    await rig.restart()

    async def ask(*_, **__):
        return rig.log.snapshot("default")

    follower = Follower(SimpleNamespace(ask=ask), "default", "placement")
    await follower.catch_up()
    assert set(follower.state.jobs.objects) == {it.job.id for it in before.allocations.values()}
    assert indexes(follower.state) == indexes(before)
    assert list(map(as_added, follower.state.jobs.values())) == list(map(as_added, before.jobs.values()))


async def test_an_agent_is_told_again_how_its_attempts_were_launched_only_if_it_asks(rig):
    async def sync(since):
        reply = await desired(rig.ledger, rig.store, Sync(AGENT, since))
        assert reply.full
        return reply.stamp, [(it.state, bool(it.launch)) for it in reply.nodes["n"]]

    await rig.batch(rig.report(min((await fill(rig)).allocations), "started"))
    stamp, _ = await sync(None)
    await rig.restart()
    assert (await sync(stamp))[1] == [("running", False), *[("starting", True)] * 3]
    assert (await sync(None))[1] == [("running", True), *[("starting", True)] * 3]


@pytest.mark.parametrize(("is_slow", "first_step"), [(False, "sample"), (True, "sleep")])
async def test_only_a_slow_first_sample_of_the_queues_is_put_off(database_url, monkeypatch, is_slow, first_step):
    def step(name):
        async def stop(*_):
            raise LookupError(name)

        return stop

    monkeypatch.setattr(queue_history, "asyncio", SimpleNamespace(sleep=step("sleep"), TaskGroup=asyncio.TaskGroup))
    monkeypatch.setattr(queue_history.QueueHistory, "sample", step("sample"))
    async with Rig.open(forks=is_slow) as rig:
        with pytest.RaisesGroup(pytest.RaisesExc(LookupError, match=first_step)):
            await queue_history.QueueHistory(rig, rig.connection, rig.clock).run(None)


async def test_a_start_is_stored_alone_and_together_with_other_changes_of_its_row(rig):
    alone, stopped_before, stopped_after, _ = (await fill(rig)).allocations.values()
    starts = [rig.report(it.id, "started") for it in (alone, stopped_before, stopped_after)]
    await rig.batch(rig.cancel(stopped_before.job.name), *starts, rig.cancel(stopped_after.job.name))
    assert rig.ledger.builder.batch.only_progress == {alone.id}
    await rig.restart()
    times = [(row.started_ms, row.stopping_ms) for row in rig.ledger.allocations.rows.values()]
    assert times == [(rig.now_ms, None), (rig.now_ms, rig.now_ms), (rig.now_ms, rig.now_ms), (None, None)]


async def test_events_are_compressed_with_lz4_and_read_by_any_session(rig):
    if not await rig.connection.fetchval("SELECT 1 FROM pg_settings WHERE 'lz4' = ANY(enumvals)"):
        pytest.skip("this Postgres has no LZ4")
    await fill(rig)
    async with database.connect("ledger") as other:
        method, events = await other.fetchrow("SELECT pg_column_compression(events), events FROM outbox ORDER BY id")
    assert method == "lz4"
    assert [JobEvent.model_validate(body).subject for _, _, body in json.loads(events)][:2] == ["j", "jx"]
