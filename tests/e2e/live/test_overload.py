"""A request that would exceed a limit is refused, and takes no memory."""

import asyncio
import json

import pytest

from apportion import subjects
from apportion.callers import OWNER, Caller
from apportion.client import Client
from apportion.cluster import Cluster, Job, Queue
from apportion.errors import BadInputError, UnavailableError
from apportion.messages import Submit
from apportion.wire import transport
from apportion.wire.transport import DOWNLOAD_HEADER, PART_BYTES, UPLOAD_HEADER, Part
from apportion_ledger.api import inbox
from apportion_ledger.api.submissions import read_command
from apportion_ledger.service import serve
from apportion_runtime import large_bodies, middlewares
from apportion_runtime.bus import Bus
from tests.support.registry_rig import running
from tests.support.waiting import eventually

PART = bytes(PART_BYTES)


def jobs(*names):
    return [Job(name=name, queue="q") for name in names]


async def echo(body):
    return body


async def test_jobs_over_the_limit_are_refused_whole_and_the_inbox_keeps_them(nats_url, database_url, monkeypatch):
    monkeypatch.setattr(inbox, "_REDELIVER_AFTER_S", 0.2)
    async with running(serve, "ledger", max_jobs=2), transport.connected(nats_url) as connection:
        client = Client(connection)
        await client.apply(Cluster(queues=[Queue(name="q")], jobs=jobs("a")))
        with pytest.raises(BadInputError, match="2 more would exceed its limit of 2"):
            await client.submit(jobs("b", "c"))
        assert [it.effect for it in (await client.submit(jobs("a", "c"))).results] == ["unchanged", "created"]
        await connection.jetstream().publish(
            subjects.INBOX, json.dumps({"jobs": [{"name": "d", "queue": "q"}]}).encode()
        )

        async def is_offered_again():
            return (await connection.jetstream().consumer_info(subjects.INBOX_STREAM, "ledger")).num_redelivered

        await eventually(is_offered_again)
        assert not await client.jobs(["d"])
        await client.cancel(["a"])
        await eventually(lambda: client.jobs(["d"]))


def test_a_bad_limit_stops_the_ledger(call, monkeypatch):
    monkeypatch.setenv("APPORTION_MOST_JOBS", "many")
    assert "APPORTION_MOST_JOBS: expected a number" in call("service", "ledger", status=2).err


async def test_one_caller_s_flood_is_refused_and_others_are_served(nats_url, monkeypatch):
    monkeypatch.setattr(middlewares, "MAX_IN_FLIGHT", 3)
    go_on = asyncio.Event()

    async def answer(caller, _):
        if caller is not OWNER:
            await go_on.wait()

    async with Bus.connect() as bus, transport.connected(nats_url) as connection:
        await bus.serve_as(subjects.QUEUES.undecoded(), answer)
        await bus.flush()
        replies = await connection.subscribe("_INBOX.viewer~v.1")
        for _ in range(5):
            await connection.publish(Caller("viewer", "v").subject(subjects.QUEUES), b"", replies.subject)
        for _ in range(2):
            assert b"v already has 3 requests in flight" in (await replies.next_msg(30)).data
        assert await transport.request(connection, subjects.QUEUES, b"") == b""
        go_on.set()
        assert [(await replies.next_msg(30)).data for _ in range(3)] == [b""] * 3


async def test_unfinished_uploads_are_bounded_and_small_requests_still_pass(monkeypatch):
    monkeypatch.setattr(large_bodies, "MAX_BUFFERED_BYTES", 2 * PART_BYTES)
    transfers = large_bodies.Transfers()
    for name in "ab":
        await transfers.exchange(OWNER, {UPLOAD_HEADER: f"{name} 0 2"}, PART, echo)
    for headers in ({UPLOAD_HEADER: "c 0 2"}, {}):
        with pytest.raises(UnavailableError, match="service already has"):
            await transfers.exchange(OWNER, headers, PART, echo)
    assert await transfers.exchange(OWNER, {}, b"small", echo) == (b"small", None)
    monkeypatch.setattr(large_bodies, "_EXPIRE_AFTER_S", -1)
    assert await transfers.exchange(OWNER, {}, PART, echo) == (PART, None)


async def test_one_caller_cannot_take_the_memory_of_the_others(monkeypatch):
    monkeypatch.setattr(large_bodies, "MAX_BUFFERED_BYTES", 2 * PART_BYTES)
    transfers, greedy = large_bodies.Transfers(), Caller("viewer", "v")
    await transfers.exchange(greedy, {UPLOAD_HEADER: "a 0 2"}, PART, echo)
    with pytest.raises(UnavailableError, match="v already has"):
        await transfers.exchange(greedy, {UPLOAD_HEADER: "b 0 2"}, b"", echo)
    assert await transfers.exchange(Caller("submitter", "s"), {}, PART, echo) == (PART, None)
    assert len({large_bodies.pool_of(it) for it in (OWNER, Caller("admin", "a"), Caller("agent", "n"))}) == 3


async def test_uncollected_replies_are_bounded_and_only_their_caller_gets_them(monkeypatch):
    async def large(_):
        return PART + b"end"

    async def rest_of(headers, caller):
        wanted = str(Part.parse(headers[DOWNLOAD_HEADER])._replace(number=1))
        return (await transfers.exchange(caller, {DOWNLOAD_HEADER: wanted}, b"", large))[0]

    monkeypatch.setattr(large_bodies, "MAX_BUFFERED_BYTES", 2 * PART_BYTES)
    transfers = large_bodies.Transfers()
    [(_, first), (_, second)] = [await transfers.exchange(OWNER, {}, b"", large) for _ in range(2)]
    for headers, caller in ((first, OWNER), (second, Caller("viewer", "v"))):
        with pytest.raises(UnavailableError, match="no longer kept"):
            await rest_of(headers, caller)
    assert await rest_of(second, OWNER) == b"end"


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{}] * 1000, r"^(jobs\[0\].*\n?){2}$"),
        ([{"name": "big", "queue": "q", "command": ["x" * 100_000] * 30}], "'big'"),
    ],
    ids=["only the first bad entry is looked at", "one job is too large"],
)
def test_a_submission_over_a_limit_is_refused(entries, message):
    with pytest.raises(BadInputError, match=message):
        read_command(Submit, json.dumps({"jobs": entries}).encode())
