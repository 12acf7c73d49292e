"""Long work on the event loop, cut into slices between which commits go on."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
SLICE_S = 0.001
_PAUSE_S = 0.002


class Slicer:
    """All reads take turns through one slicer. However many there are, a commit waits for one slice at a time."""

    def __init__(self, is_commit_waiting: Callable[[], bool]) -> None:
        self._is_commit_waiting = is_commit_waiting
        self._turn = asyncio.Lock()

    async def map(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        results: list[R] = []
        while len(results) < len(items):
            async with self._turn:
                until_s = time.perf_counter() + SLICE_S
                for index in range(len(results), len(items)):
                    results.append(function(items[index]))
                    if time.perf_counter() >= until_s:
                        # A commit takes many turns of the event loop, and must not wait for a slice in each of them.
                        await asyncio.sleep(_PAUSE_S if self._is_commit_waiting() else 0)
                        break
        return results
