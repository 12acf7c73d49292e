"""GPU hours over a window, on a clock that the test sets."""

from importlib.resources import files

import pytest

from apportion_ledger.accounting import queue_history as chronicle
from apportion_ledger.events.replication_log import Feed
from apportion_protocol.audit_messages import Lookback, Reading, Readings, Totals
from apportion_registry import usage
from apportion_runtime import database

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


@pytest.fixture(autouse=True)
def clock(rig, monkeypatch):
    rig.now_ms = 1000 * DAY
    for module in (chronicle, usage):
        monkeypatch.setattr(module, "now_ms", lambda: rig.now_ms)


def job(queue, gpus):
    return {"name": queue, "queue": queue, "resources": {"gpu": gpus}}


async def test_levels_add_up_over_changes_of_quota_and_restarts_but_not_over_gaps(rig):
    async def watch(minutes):
        book = chronicle.Chronicle(rig.ledger, Feed(rig.ledger), rig.connection)
        for _ in range(minutes):
            book.look(rig.now_ms)
            rig.now_ms += MINUTE
        return book, await book.window(Lookback(7 * DAY))

    def queues(**quotas):
        return [{"name": name, "parent": "top", "resources": {"gpu": {"quota": it}}} for name, it in quotas.items()]

    await rig.batch(
        rig.apply(queues=[{"name": "top"}, *queues(a=6, b=2)], jobs=[job("b", 8)]), rig.node("n", resources={"gpu": 8})
    )
    await rig.batch(rig.plan(), rig.apply(jobs=[job("a", 4)]))
    await watch(120)
    rig.now_ms += 3 * HOUR
    await rig.restart()
    await rig.batch(rig.apply(queues=queues(a=1, b=7)))
    book, week = await watch(60)
    assert week.totals == {
        "top": Totals(3, 24, 0, 0, 12_000),
        "a": Totals(3, 0, 9, 0, 4000),
        "b": Totals(3, 24, 0, 13, 8000),
    }
    assert [(it.number, it.allocated, it.quota) for it in week.steps if it.queue == "b"] == [
        (0, 8, 2),
        (1, 8, 2),
        (5, 8, 7),
    ]
    assert (await book.window(Lookback(30 * MINUTE))).totals["a"] == Totals(0.5, 0, 0.5, 0, 4000)
    rig.now_ms += DAY  # As if it had been frozen.
    assert (await book.window(Lookback(7 * DAY))).totals == week.totals


async def test_usage_is_weighted_by_gpu_time_and_ends_when_the_agent_falls_silent(rig):
    async with database.lead("registry", files("apportion_registry") / "migrations") as connection:
        book = usage.UsageBook(connection)
        for number in range(360):
            await book.hear(
                Readings("agent", [Reading("q", "j", 1000, 1)] if number < 180 else [Reading("q", "j", 4000, 0)])
            )
            rig.now_ms += 10_000
        fresh = await book.usage(Lookback(DAY))
        rig.now_ms += HOUR
        stale = await book.usage(Lookback(DAY))
    assert (fresh.hours, len(fresh.now)) == ({"q": (2.5, 0.5)}, 1)
    assert (stale.hours, stale.now) == ({"q": (pytest.approx(2.5 + 4 * 20 / 3600), 0.5)}, [])
