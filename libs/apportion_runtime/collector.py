"""Python's cycle collector, which takes half the time of building a large state, and finds nothing in it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        # Files what was built under the oldest generation unread, or the next collection would walk all of it.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
