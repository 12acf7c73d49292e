"""Running a service: signals, logging, and restarting after a failure."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

import nats
import psutil
import uvloop

from apportion.errors import ApportionError, UnavailableError
from apportion_runtime import database, gc_control
from apportion_runtime.bus import Bus
from apportion_runtime.telemetry import logs, metrics
from apportion_runtime.telemetry.export import exporting
from apportion_runtime.telemetry.metrics import Point

_log = logging.getLogger(__name__)
_RESTART_DELAY_S = 1


def run(service: str, main: Callable[[Bus], Awaitable[None]]) -> None:
    """Run `main` until SIGINT or SIGTERM, which cancel it.

    A service keeps nothing that it cannot reload, so its answer to a lost server or a broken invariant is to start
    again with empty memory. An `ApportionError` other than `UnavailableError` would only recur, and ends the process.
    """
    logs.configure(service)
    gc_control.collect_seldom()
    with exporting(service):
        uvloop.run(_until_signalled(service, main))


async def _until_signalled(service: str, main: Callable[[Bus], Awaitable[None]]) -> None:
    def process_gauges() -> list[Point]:
        levels = {"apportion_up": 1, "apportion_memory": psutil.Process().memory_info().rss}
        return [Point(name, value, {"service": service}) for name, value in levels.items()]

    def stop() -> None:
        was_signalled.set()
        task.cancel()

    was_signalled = asyncio.Event()
    task = asyncio.create_task(keep_running(service, main, was_signalled))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError), metrics.reporting(process_gauges):
        await task


async def keep_running(service: str, main: Callable[[Bus], Awaitable[None]], was_signalled: asyncio.Event) -> None:
    """As `run`, inside a process that has other work. Set `was_signalled` before cancelling it."""
    connected_before = False
    while True:
        try:
            async with Bus.connect(service) as bus:
                connected_before = True
                async with asyncio.TaskGroup() as tasks:
                    watch = tasks.create_task(bus.fail_once_closed())
                    await main(bus)
                    watch.cancel()
                return
        except Exception as caught:
            if was_signalled.is_set():  # An error during the cleanup takes the place of the cancellation.
                _log.warning("could not stop cleanly (%r)", caught)
                return
            error: BaseException = caught
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, UnavailableError) and connected_before:
                _log.warning("%s; starting again", error)
            elif isinstance(error, nats.errors.TimeoutError | nats.errors.ConnectionClosedError):
                _log.warning("lost the connection to NATS (%s); starting again", error)
            elif database.is_lost(error):
                _log.warning("lost the connection to Postgres (%s); starting again", error)
            elif isinstance(error, ApportionError):
                raise error from None
            else:
                _log.exception("starting again after a failure")
            del error
        gc.collect()  # Free the old state before the new one is loaded.
        await asyncio.sleep(_RESTART_DELAY_S)
