"""Pausing Python's garbage collector, which takes half the time of building a large state and frees nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
