import asyncio

import pytest

from apportion_protocol.audit_messages import Lookback, Reading, Readings
from apportion_registry import postgres
from apportion_registry.utilisation import UtilisationRecorder
from apportion_runtime import database
from apportion_runtime.settings import KEEP_SAMPLES
from tests.support.clocks import ManualClock
from tests.support.waiting import eventually

HOUR, DAY = 3_600_000, 86_400_000


async def test_utilisation_is_weighted_by_gpu_time_and_ends_when_the_agent_falls_silent(database_url):
    async with postgres.lead(lambda: True) as stores:
        recorder = UtilisationRecorder(stores.utilisation, clock := ManualClock(100 * DAY))
        for number in range(360):
            reading = Reading("q", "j", 1000, 1) if number < 180 else Reading("q", "j", 4000, 0)
            recorder.record(Readings("agent", [reading]))
            clock.ms += 10_000
        fresh = await recorder.look_back(Lookback(DAY))
        clock.ms += HOUR
        stale = await recorder.look_back(Lookback(DAY))
    assert (fresh.hours, len(fresh.now)) == ({"q": (2.5, 0.5)}, 1)
    assert (stale.hours, stale.now) == ({"q": (pytest.approx(2.5 + 4 * 20 / 3600), 0.5)}, [])


async def test_an_hour_is_deleted_once_all_of_it_is_too_old(database_url, monkeypatch):
    async def hours():
        return [start_ms for (start_ms,) in await tables.fetch("SELECT start_ms FROM usage ORDER BY 1")]

    async def some_are_deleted():
        return len(await hours()) < 4

    monkeypatch.setenv(KEEP_SAMPLES, "1d")
    async with postgres.lead(lambda: True) as stores, database.connect("registry") as tables:
        for start_ms in (0, 99 * DAY - HOUR, 99 * DAY, 100 * DAY):
            await tables.execute(f"INSERT INTO usage VALUES ({HOUR}, {start_ms}, 'q', 1, 1)")
        task = asyncio.create_task(UtilisationRecorder(stores.utilisation, ManualClock(100 * DAY + HOUR // 2)).run(60))
        await eventually(some_are_deleted)
        task.cancel()
        await asyncio.wait([task])
        assert await hours() == [99 * DAY, 100 * DAY]
