"""A signal ends a service, whatever happens while it cleans up."""

import asyncio
import signal

from apportion.errors import UnavailableError
from apportion_runtime import service


async def test_a_server_that_goes_away_during_the_stop_does_not_make_the_service_start_again(nats_url):
    starts = []

    async def main(bus):
        starts.append(bus)
        if len(starts) == 1:
            try:
                signal.raise_signal(signal.SIGTERM)
                await asyncio.Event().wait()
            finally:
                raise UnavailableError("NATS has gone")

    try:
        await service._until_signalled("ledger", main)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().remove_signal_handler(number)
    assert len(starts) == 1
