"""Reads beside commits, in the real service. Each test stops a read at a known point, and commits meanwhile."""

import asyncio
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil
import pytest

from apportion import subjects
from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue
from apportion.errors import NotFoundError, UnavailableError
from apportion.wire import transport
from apportion_engine import State
from apportion_ledger import service
from apportion_ledger.api import job_views, queries
from apportion_ledger.core import Options
from apportion_ledger.reads import fork, memory, tables
from apportion_ledger.reads.fork import ForkedCopy
from apportion_ledger.reads.tables import MAX_CONNECTIONS
from apportion_ledger.storage.postgres import PostgresStore
from apportion_protocol import log_messages
from apportion_protocol.log_messages import Fetch, decode_changes
from apportion_runtime import database
from apportion_runtime.bus import Bus
from tests.support.registry_rig import running
from tests.support.waiting import eventually

WAITING_FOR_A_LOCK = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'allocations'::regclass"


class Copies(list):
    """Every forked copy. While `are_stopped`, each new one is stopped before it can answer."""

    are_stopped = False

    def fork(self, value):
        self.append(copy := ForkedCopy(value))
        if self.are_stopped:
            os.kill(copy.pid, signal.SIGSTOP)
        return copy

    def resume(self):
        self.are_stopped = False
        for copy in self:
            if not copy.is_closed:
                os.kill(copy.pid, signal.SIGCONT)


@pytest.fixture
def copies(monkeypatch):
    """The ledger forks for every read of its state, and takes no samples, so the only reads are the test's."""
    copies = Copies()
    monkeypatch.setattr(memory, "ForkedCopy", copies.fork)
    monkeypatch.setattr(memory, "_CLOSE_IDLE_COPY_AFTER_S", 600)
    monkeypatch.setattr(fork, "_HUNG_AFTER_S", 600)
    monkeypatch.setattr(service, "Options", partial(Options, max_quick_read_us=-1))
    monkeypatch.setattr(service.QueueHistory, "run", lambda *_: asyncio.sleep(0))
    return copies


@pytest.fixture
async def bus(nats_url, database_url, copies):
    async with running(service.serve, "ledger"), Bus.connect() as bus:
        await submit("first")
        yield bus


async def submit(*names):
    async with Client.connect() as client:
        await client.apply(Cluster(queues=[Queue(name="q")], jobs=[Job(name=name, queue="q") for name in names]))


async def ask(bus, subject, **body):
    return json.loads(await transport.request(bus.connection, subject, json.dumps(body).encode(), timeout_s=60))


async def listed(bus):
    return [job["name"] for job in (await ask(bus, subjects.JOBS))["items"]]


async def in_snapshot(bus):
    return [job["name"] for job in (await ask(bus, subjects.SNAPSHOT))["jobs"]]


async def fetched(bus):
    state = State()
    for page in (await bus.ask(log_messages.FETCH, Fetch("default", None), timeout_s=60)).entries:
        for change in decode_changes(page):
            state.apply(change)
    return [job.name for job in state.jobs.values()]


async def start_and_stop(read, copies):
    copies.are_stopped, before = True, len(copies)
    task = asyncio.create_task(read)
    await eventually(lambda: len(copies) > before)
    copies.are_stopped = False
    return task


@pytest.mark.parametrize("read", [listed, in_snapshot, fetched])
async def test_commits_go_on_during_a_long_read_which_shows_the_moment_of_its_start(bus, copies, read):
    reading = await start_and_stop(read(bus), copies)
    await submit("second")
    await ask(bus, subjects.DELETE, jobs=["first"])
    assert not reading.done()
    copies.resume()
    assert await reading == ["first"]
    assert await read(bus) == ["second"]


@pytest.mark.parametrize("subject", [subjects.QUEUES, subjects.NODES])
async def test_commits_go_on_during_a_long_list(bus, copies, subject):
    reading = await start_and_stop(ask(bus, subject), copies)
    await submit("second")
    assert not reading.done()
    copies.resume()
    assert (await reading)["next"] is None


async def test_queries_go_on_during_a_long_snapshot(bus, copies):
    reading = await start_and_stop(in_snapshot(bus), copies)
    assert await listed(bus) == ["first"]
    assert not reading.done()
    copies.resume()
    await reading


async def test_commits_go_on_while_every_reading_connection_is_blocked(bus):
    async def all_are_blocked():
        return await blocker.fetchval(WAITING_FOR_A_LOCK) == MAX_CONNECTIONS

    async with database.connect("ledger") as blocker, blocker.transaction():
        await blocker.execute("LOCK TABLE allocations")  # A submission does not write to it.
        reads = asyncio.gather(*(ask(bus, it) for it in [subjects.JOBS, subjects.HISTORY] * MAX_CONNECTIONS))
        await eventually(all_are_blocked)
        await submit("second")
        assert not reads.done()
    await reads


async def test_no_read_shows_a_batch_before_it_is_committed(bus, monkeypatch):
    commit, has_begun, may_commit = PostgresStore.commit, asyncio.Event(), asyncio.Event()

    async def failing_commit(*_):
        has_begun.set()
        await may_commit.wait()
        raise UnavailableError("the commit has failed")

    monkeypatch.setattr(PostgresStore, "commit", failing_commit)
    writing = asyncio.create_task(ask(bus, subjects.SUBMIT, jobs=[{"name": "second", "queue": "q"}]))
    await has_begun.wait()
    reads = asyncio.gather(listed(bus), in_snapshot(bus), fetched(bus), return_exceptions=True)
    assert (await ask(bus, subjects.JOBS, names=["second"]))["items"] == []  # The others have arrived before it.
    monkeypatch.setattr(PostgresStore, "commit", commit)
    may_commit.set()
    for outcome in [*await reads, *await asyncio.gather(writing, return_exceptions=True)]:
        assert isinstance(outcome, UnavailableError)


@pytest.mark.parametrize(
    "subject", [subjects.JOBS, subjects.HISTORY, subjects.ACTIONS, subjects.QUEUES, subjects.NODES, subjects.SNAPSHOT]
)
async def test_a_deposed_ledger_does_not_answer_even_from_a_copy_that_it_has(bus, subject):
    await ask(bus, subject)
    async with database.connect("ledger") as connection:
        await PostgresStore(connection).take_over(0)
    with pytest.raises(UnavailableError):
        await ask(bus, subject)


async def test_reads_share_a_copy_until_the_state_changes(bus, copies):
    await asyncio.gather(*(listed(bus) for _ in range(5)), ask(bus, subjects.QUEUES))
    await ask(bus, subjects.NODES)
    assert len(copies) == 1
    await submit("second")
    assert await listed(bus) == ["first", "second"]
    assert len(copies) == 2
    await eventually(lambda: not psutil.pid_exists(copies[0].pid))


async def test_a_copy_has_none_of_the_ledgers_connections_and_goes_when_it_is_idle(bus, copies, monkeypatch):
    await listed(bus)
    assert psutil.Process(copies[0].pid).num_fds() == 4  # The three standard streams, and its socket.
    monkeypatch.setattr(memory, "_CLOSE_IDLE_COPY_AFTER_S", 0)
    await listed(bus)
    await eventually(lambda: not psutil.pid_exists(copies[0].pid))


async def test_a_copy_that_is_killed_fails_only_its_read(bus, copies):
    reading = await start_and_stop(in_snapshot(bus), copies)
    os.kill(copies[-1].pid, signal.SIGKILL)
    with pytest.raises(UnavailableError, match="large reads has ended"):
        await reading
    assert await in_snapshot(bus) == ["first"]


async def test_a_copy_that_hangs_is_killed_and_the_reads_behind_it_go_on(bus, copies, monkeypatch):
    monkeypatch.setattr(fork, "_HUNG_AFTER_S", 0.5)
    hanging = await start_and_stop(in_snapshot(bus), copies)
    assert await fetched(bus) == ["first"]
    with pytest.raises(UnavailableError, match="large reads has ended"):
        await hanging
    await eventually(lambda: not psutil.pid_exists(copies[0].pid))


def compute_for(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        pass
    return "done"


async def test_a_read_that_is_only_long_is_not_killed(monkeypatch):
    monkeypatch.setattr(fork, "_HUNG_AFTER_S", 0.5)
    with closing(ForkedCopy(1.6)) as copy:
        assert await copy.call(compute_for) == "done"


async def test_a_copy_answers_while_the_default_thread_pool_is_full():
    asyncio.get_running_loop().set_default_executor(pool := ThreadPoolExecutor(1))
    pool.submit((release := threading.Event()).wait)
    try:
        with closing(ForkedCopy("abc")) as copy:
            assert await asyncio.wait_for(copy.call(len), 30) == 3
    finally:
        release.set()


async def test_a_page_of_jobs_ends_where_its_reasons_take_too_long(bus, monkeypatch):
    monkeypatch.setattr(job_views, "_MAX_REASONS_S", 0)
    await submit("cancelled", "second", "last")
    await ask(bus, subjects.CANCEL, jobs=["cancelled", "last"])
    page = await ask(bus, subjects.JOBS)
    assert [job["name"] for job in page["items"]] == ["first"]
    rest = await ask(bus, subjects.JOBS, after=page["next"])
    assert ([job["name"] for job in rest["items"]], rest["next"]) == (["cancelled", "second", "last"], None)
    assert page["items"][0]["reason"] == rest["items"][1]["reason"] == "its shard has no nodes"


@pytest.mark.parametrize(
    ("max_reread_rows", "shown"),
    [(1, ("cancelled", "cancelled by owner")), (0, ("pending", "its wait is about to end"))],
)
async def test_only_a_small_page_is_read_again_if_a_wait_ends_meanwhile(bus, monkeypatch, max_reread_rows, shown):
    async def after_cancelling(*arguments):
        await ask(bus, subjects.CANCEL, jobs=["first"])
        return await read_reasons(*arguments)

    read_reasons = job_views.read_pending_reasons
    monkeypatch.setattr(job_views, "read_pending_reasons", after_cancelling)
    monkeypatch.setattr(queries, "_MAX_REREAD_ROWS", max_reread_rows)
    [job] = (await ask(bus, subjects.JOBS))["items"]
    assert (job["state"], job["reason"]) == shown


async def test_a_statement_that_takes_too_long_is_stopped_in_postgres_too(bus, monkeypatch):
    async def none_is_blocked():
        return not await blocker.fetchval(WAITING_FOR_A_LOCK)

    with monkeypatch.context() as patch:
        patch.setattr(tables, "_TIMEOUT_S", 1)
        async with database.connect("ledger") as blocker, blocker.transaction():
            await blocker.execute("LOCK TABLE allocations")
            with pytest.raises(UnavailableError, match="has not answered a read"):
                await listed(bus)
            await eventually(none_is_blocked)
    assert await listed(bus) == ["first"]


async def test_reading_connections_that_have_gone_silent_are_replaced(bus, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tables, "_TIMEOUT_S", 0.2)
        patch.setattr(tables, "require_epoch", lambda *_: asyncio.Event().wait())
        outcomes = await asyncio.gather(*(listed(bus) for _ in range(MAX_CONNECTIONS + 1)), return_exceptions=True)
    assert all(isinstance(it, UnavailableError) for it in outcomes)
    assert await listed(bus) == ["first"]


async def test_a_refusal_in_a_copy_reaches_the_caller(bus):
    with pytest.raises(NotFoundError, match="unknown shard"):
        await bus.ask(log_messages.FETCH, Fetch("nowhere", None))


async def test_a_ledger_that_cannot_fork_still_answers(bus, monkeypatch):
    def refuse():
        raise OSError("out of memory")

    monkeypatch.setattr(os, "fork", refuse)
    assert await fetched(bus) == await in_snapshot(bus) == await listed(bus) == ["first"]


async def test_a_reading_connection_that_was_closed_is_replaced(bus):
    await listed(bus)
    async with database.connect("ledger") as connection:
        readers = "FROM pg_stat_activity WHERE datname = current_database() AND query = 'SELECT epoch FROM leader'"
        others = "AND pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')"
        assert await connection.fetch(f"SELECT pg_terminate_backend(pid, 30000) {readers} {others}")
    await submit("second")
    assert await listed(bus) == ["first", "second"]
