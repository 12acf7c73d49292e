import asyncio

from apportion_runtime import health
from apportion_runtime.bus import Bus
from apportion_runtime.settings import HEALTH_FILE
from tests.support.waiting import eventually


async def wait_for_ever(_bus):
    await asyncio.Event().wait()


async def test_a_service_shows_life_only_while_it_has_nats(nats_server, nats_url, tmp_path, monkeypatch):
    file = tmp_path / "alive"
    monkeypatch.setenv(HEALTH_FILE, str(file))
    monkeypatch.setattr(health, "_EVERY_S", 0.01)
    async with Bus.connect() as bus:
        service = asyncio.create_task(health.showing(wait_for_ever, bus))
        await eventually(file.exists)
        nats_server.stop()
        await eventually(lambda: not bus.is_connected())
        file.unlink()
        await asyncio.sleep(0.1)
        assert not file.exists()
        nats_server.start()
        await eventually(file.exists)
        service.cancel()
