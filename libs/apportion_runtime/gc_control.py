"""Restraining Python's garbage collector, which takes half the time of building a large state and frees nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_seldom() -> None:
    """A batch or a file makes thousands of objects, few of them in cycles."""
    gc.set_threshold(50_000, 20, 100)


@contextmanager
def paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        # This pair moves the new objects to the oldest generation, so that the next collection does not scan them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
