"""Waiting between two passes of a service's loop."""

import asyncio
from contextlib import suppress


async def wait_at_most(event: asyncio.Event, timeout_s: float | None) -> None:
    """Return once the event is set or the time has passed, without saying which."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
