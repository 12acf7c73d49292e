"""A file for a container's health check. A standby keeps creating it too, for as long as it is connected to NATS.

The check deletes the file, and fails if it was not there.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from apportion.errors import BadInputError
from apportion_runtime.bus import Bus
from apportion_runtime.settings import HEALTH_FILE, HealthSettings

_EVERY_S = 2


async def showing(main: Callable[[Bus], Awaitable[None]], bus: Bus) -> None:
    """Run `main`, and meanwhile keep creating the health file, if one is configured."""
    if not (file := HealthSettings.read().file):
        return await main(bus)
    async with asyncio.TaskGroup() as tasks:
        creating = tasks.create_task(_keep_creating(file, bus))
        await main(bus)
        creating.cancel()
    return None


async def _keep_creating(file: Path, bus: Bus) -> NoReturn:
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        raise BadInputError(f"{HEALTH_FILE}: expected a file in a folder that can be written to, not {str(file)!r}")
    while True:
        await asyncio.sleep(_EVERY_S)  # Sleep first, so that a service in a restart loop fails the check.
        if bus.is_connected():
            file.touch()
