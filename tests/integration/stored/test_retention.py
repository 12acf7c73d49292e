"""What is removed, what must stay, and the settings that say so."""

import asyncio
from functools import partial
from math import inf

import pytest

from apportion import subjects
from apportion.messages import JobsQuery
from apportion.views import LiveJobView
from apportion.wire import transport
from apportion_engine import snapshot
from apportion_ledger.accounting.queue_history import QueueHistory
from apportion_ledger.events.streams import ensure_streams
from apportion_ledger.storage.retention import keep_deleting_history
from apportion_ops import child_process
from apportion_runtime import database, retention
from apportion_runtime.retention import ExpiringRows
from apportion_runtime.settings import KEEP_EVENT_COUNT, KEEP_EVENTS, KEEP_HISTORY
from tests.support.ledger_rig import Rig
from tests.support.waiting import eventually, wait_until

HOUR, DAY = 3_600_000, 86_400_000
JOBS = ExpiringRows("jobs", "ended_ms")


@pytest.fixture
async def rig(database_url):
    async with Rig.open() as rig:
        await rig.batch(rig.apply(queues=[{"name": "q"}]), rig.node("n", resources={"gpu": 4}))
        yield rig


@pytest.fixture
async def second(rig):
    async with database.connect("ledger") as connection:
        yield connection


def job(name, **fields):
    return {"name": name, "queue": "q", "resources": {"gpu": 1}} | fields


async def column(connection, query):
    return [value for (value,) in await connection.fetch(query)]


async def exit_replica(rig, name, replica, status):
    [row] = [it for it in rig.ledger.allocations.rows.values() if (it.job, it.replica) == (name, replica)]
    await rig.batch(rig.report(row.id, "exited", status))


async def one_sweep(run, monkeypatch, *tables):
    """Run a service's loop until it has been through these tables."""
    done, remove = set(), retention.remove

    async def noting(connection, lock, past, before_ms):
        await remove(connection, lock, past, before_ms)
        done.add(past.table)

    with monkeypatch.context() as patch:
        patch.setattr(retention, "remove", noting)
        task = asyncio.create_task(run())
        await eventually(lambda: done == set(tables) or (task.done() and task.result()))
        task.cancel()
        await asyncio.wait([task])


async def test_old_history_goes_but_not_what_a_live_or_a_kept_job_needs(rig, second, monkeypatch):
    async def what_it_knows():
        await rig.restart()
        page = await rig.query("jobs", LiveJobView, JobsQuery(names=["live", "recent"]))
        return list(snapshot(rig.states["default"])), page

    await rig.batch(rig.apply(jobs=[job("live", replicas=2, retries=3), job("recent")]))
    await rig.batch(rig.plan())
    await exit_replica(rig, "live", 0, 0)
    await exit_replica(rig, "live", 1, 1)
    await rig.batch(rig.node("n", status={"order": "drained"}, resources={"gpu": 4}))
    await exit_replica(rig, "recent", 0, 143)
    await rig.batch(rig.node("n", resources={"gpu": 2}), rig.apply(jobs=[job(it, priority=99) for it in ("old", "x")]))
    await rig.batch(rig.plan())
    for name in ("old", "x"):
        await exit_replica(rig, name, 0, 0)
    await rig.batch(rig.delete(["x"]))
    rig.now_ms += 10 * DAY
    await rig.batch(rig.cancel("recent"))
    await second.execute("TRUNCATE actions")
    for number, at_ms in enumerate([rig.now_ms - 7 * DAY - 1, rig.now_ms - 7 * DAY]):
        await second.execute("INSERT INTO actions VALUES ($1, $2, 'ada', 'job', 'created', '{}')", number, at_ms)
    before = await what_it_knows()
    assert [(it.name, it.evicted) for it in before[1]] == [("live", 0), ("recent", 1)]

    run = partial(keep_deleting_history, 7 * 86_400, rig.clock)
    await one_sweep(run, monkeypatch, "jobs", "allocations", "actions")
    assert await column(second, "SELECT name FROM jobs ORDER BY 1") == ["live", "recent"]
    assert await column(second, "SELECT job FROM allocations ORDER BY 1") == ["live", "live", "recent"]
    assert await column(second, "SELECT id FROM actions") == [1]
    assert await what_it_knows() == before


@pytest.mark.parametrize("kept", [None, inf])
async def test_nothing_goes_without_a_limit(rig, second, kept):
    await rig.batch(rig.apply(jobs=[job("old")]), rig.cancel("old"))
    rig.now_ms += 30_000 * DAY
    await keep_deleting_history(kept, rig.clock)
    assert await column(second, "SELECT name FROM jobs") == ["old"]


async def test_many_rows_of_one_moment_go_and_those_that_a_commit_holds_are_not_waited_for(rig, second):
    names = [f"j{number}" for number in range(1201)]
    await rig.batch(rig.apply(jobs=list(map(job, names))), rig.cancel(*names))
    async with rig.connection.transaction():
        await rig.connection.execute("SELECT FROM jobs WHERE name = 'j7' FOR UPDATE")
        await retention.remove(second, asyncio.Lock(), JOBS, rig.now_ms + 1)
    assert await column(second, "SELECT name FROM jobs") == ["j7"]


async def test_a_batch_commits_though_the_jobs_that_it_looked_up_are_removed_meanwhile(rig, second, monkeypatch):
    await rig.batch(rig.apply(jobs=[job("a"), job("b"), job("c")]), rig.cancel("a", "b", "c"))
    look_up = rig.store.look_up

    async def overtaken(*arguments):
        found = await look_up(*arguments)
        await retention.remove(second, asyncio.Lock(), JOBS, rig.now_ms + 1)
        return found

    monkeypatch.setattr(rig.store, "look_up", overtaken)
    acts = rig.apply(jobs=[job("a")]), rig.cancel("b"), rig.delete(["c"]), rig.apply(jobs=[job("c", priority=1)])
    assert [it.effect for [it] in await rig.batch(*acts)] == ["unchanged", "unchanged", "deleted", "created"]
    await rig.restart()
    assert [it.name for it in rig.states["default"].jobs.values()] == await column(second, "SELECT name FROM jobs")
    assert [it.effect for [it] in await rig.batch(rig.apply(jobs=[job("a", priority=1)]))] == ["created"]


async def test_an_hour_of_samples_goes_once_all_of_it_is_too_old(rig, second, monkeypatch):
    rig.now_ms = 100 * DAY + HOUR // 2
    for start_ms in (0, 99 * DAY - HOUR, 99 * DAY, 100 * DAY):
        await second.execute(f"INSERT INTO levels VALUES ({HOUR}, {start_ms}, 'q', 1, 1, 1, 1, 1, 1, 1)")
    await one_sweep(partial(QueueHistory(rig, second, rig.clock).run, 86_400), monkeypatch, "levels")
    assert await column(second, "SELECT start_ms FROM levels ORDER BY 1") == [99 * DAY, 100 * DAY]


async def test_a_stream_keeps_the_admins_settings_but_for_those_that_a_variable_names(nats_url, monkeypatch):
    async def after(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            await ensure_streams(jetstream)
        info = await jetstream.stream_info(subjects.EVENTS_STREAM)
        return info.config.max_age, info.config.max_msgs, info.config.max_bytes, info.state.messages

    async with transport.connected(nats_url) as connection:
        jetstream = connection.jetstream()
        assert await after() == (30 * 86_400, 5_000_000, -1, 0)
        config = (await jetstream.stream_info(subjects.EVENTS_STREAM)).config
        await jetstream.update_stream(config.evolve(max_age=1000, max_msgs=99, max_bytes=1 << 20))
        for subject in [subjects.events("q", "j"), subjects.INBOX] * 5:
            await jetstream.publish(subject, b"{}")
        assert await after() == (1000, 99, 1 << 20, 5)
        assert await after(**{KEEP_EVENTS: "60s"}) == (60, 99, 1 << 20, 5)
        assert await after(**{KEEP_EVENT_COUNT: "2"}) == (60, 2, 1 << 20, 2)
        assert await after(**{KEEP_EVENTS: "unlimited", KEEP_EVENT_COUNT: "unlimited"}) == (0, -1, 1 << 20, 2)
        assert (await jetstream.stream_info(subjects.INBOX_STREAM)).state.messages == 5
        await jetstream.delete_stream(subjects.EVENTS_STREAM)
        assert await after(**{KEEP_EVENTS: "90s"}) == (90, 5_000_000, -1, 0)


@pytest.mark.parametrize("service", ["ledger", "registry"])
def test_a_service_refuses_a_bad_setting_before_it_connects(service, call, monkeypatch):
    monkeypatch.setenv(KEEP_HISTORY, "90")
    assert KEEP_HISTORY in call("service", service, status=2).err


def test_a_long_log_is_cut_while_its_process_writes_on(home, monkeypatch):
    monkeypatch.setattr(child_process, "MAX_LOG_BYTES", 100)
    child = child_process.Child(home, "talker")
    child.start(["sh", "-c", 'seq 1000; until [ -e "$0" ]; do sleep 0.02; done; echo later', home / "go"])
    try:
        wait_until(lambda: child.output().endswith("1000\n"))
        whole = child.output()
        child.rotate_log()
    finally:
        (home / "go").touch()
        child.finish(30)
    child.rotate_log()
    assert (child.output(), (home / "logs" / "talker.log.1").read_text()) == ("later\n", whole[-100:])
