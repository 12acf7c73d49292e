"""Handling the signals that ask a command to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import TypeVar

T = TypeVar("T")


def on_stop(handle: Callable[[signal.Signals], object]) -> None:
    """Call `handle` in the running loop on SIGINT, SIGTERM and, unless under `nohup`, SIGHUP."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, handle, number)


def cancel_on_stop() -> None:
    """Let each of those signals cancel the current task."""
    task = asyncio.current_task()
    assert task
    on_stop(lambda _: task.cancel())


def run_interruptibly(work: Coroutine[None, None, T]) -> T:
    async def run() -> T:
        cancel_on_stop()
        return await work

    return asyncio.run(run())
