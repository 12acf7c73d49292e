"""The textbook's EASY backfill, as a yardstick. It has one pool of GPUs, and knows every run time.

Jobs start in order until one does not fit. That one is promised the earliest time at which it will. A later job may
still start, if it ends by then or takes only GPUs that the promise leaves spare.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple


class Task(NamedTuple):
    """Times are seconds."""

    arrival: float
    run: float
    gpus: int


def waits(tasks: Sequence[Task], gpus: int, rank: Callable[[Task], float]) -> list[float]:
    """The tasks are in the order of their arrival, and none has more than `gpus`."""
    found, future = [0.0] * len(tasks), deque(range(len(tasks)))
    waiting, ends = list[int](), list[tuple[float, int]]()
    while future or waiting:
        now = min(tasks[future[0]].arrival if future else inf, ends[0][0] if ends else inf)
        ends = [end for end in ends if end[0] > now]
        while future and tasks[future[0]].arrival <= now:
            insort(waiting, future.popleft(), key=lambda index: rank(tasks[index]))
        free, promised, spare = gpus - sum(size for _, size in ends), inf, 0
        for index in waiting.copy():
            task = tasks[index]
            needs_spare = task.gpus * (now + task.run > promised)
            if task.gpus <= free and needs_spare <= spare:
                free, spare, found[index] = free - task.gpus, spare - needs_spare, now - task.arrival
                insort(ends, (now + task.run, task.gpus))
                waiting.remove(index)
            elif promised == inf:
                promised, spare = _promise(task.gpus - free, ends)
    return found


def _promise(lacking: int, ends: list[tuple[float, int]]) -> tuple[float, int]:
    """When so many more GPUs are free, and how many are then spare."""
    at = inf
    for end, size in ends:
        if lacking <= 0 and end > at:
            break
        at, lacking = end, lacking - size
    return at, -lacking
