"""Waiting for a condition, in place of sleeping for a guessed time."""

import asyncio
import inspect
import time

_POLL_S = 0.05


async def eventually(probe, timeout_s=30):
    """The first true value of `probe()`, which may be async, and may fail an assertion to say "not yet"."""
    give_up = time.monotonic() + timeout_s
    while True:
        try:
            value = probe()
            value = await value if inspect.isawaitable(value) else value
            assert value, f"still {value!r} after {timeout_s} s"
            return value
        except AssertionError:
            if time.monotonic() > give_up:
                raise
        await asyncio.sleep(_POLL_S)


def wait_until(probe, timeout_s=30):
    """The first true value of `probe()`, for tests without an event loop."""
    give_up = time.monotonic() + timeout_s
    while not (value := probe()):
        assert time.monotonic() < give_up, f"still {value!r} after {timeout_s} s"
        time.sleep(_POLL_S)
    return value
