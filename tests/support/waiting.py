"""Waiting for a condition, instead of sleeping for a guessed time."""

import asyncio
import inspect
import time

_POLL_S = 0.05


async def eventually(probe, timeout_s=30):
    """The first true value of `probe()`, which may be async, and may fail an assertion to say "not yet"."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            value = probe()
            value = await value if inspect.isawaitable(value) else value
            assert value, f"still {value!r} after {timeout_s} s"
            return value
        except AssertionError:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(_POLL_S)


def wait_until(probe, timeout_s=30):
    """The first true value of `probe()`, for tests without an event loop."""
    deadline = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_s} s"
        time.sleep(_POLL_S)
    return value
