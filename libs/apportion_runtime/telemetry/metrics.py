"""Every metric. docs/telemetry.md says what each means.

Gauges and counters are read from a service's own state when they are exported, so the busy paths pay nothing for them.
"""

import asyncio
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from opentelemetry.metrics import CallbackOptions, Meter, Observation

GAUGES = {
    "queue_deserved_gpus": "The queue's quota",
    "queue_allocated_gpus": "GPUs that the queue uses",
    "queue_requested_gpus": "GPUs that the queue uses or waits for",
    "queue_fair_share_gpu": "The queue's fair share",
    "queue_used_gpu_hours": "The queue's past use, faded by its shard's half-life",
    "queue_starved_gpus": "GPUs within its quota that the queue asks for and lacks",
    "queue_borrowed_gpus": "GPUs that the queue uses above its quota",
    "queue_longest_wait": "The longest wait among the jobs that are next in the queue",
    "queue_gpu_usage": "Utilisation of the queue's measured GPUs, from 0 to 1",
    "queue_measured_gpus": "The queue's GPUs whose utilisation is known",
    "queue_idle_gpus": "The unused part of the queue's measured GPUs",
    "queue_class_deserved_gpus": "The queue's quota of a GPU class",
    "queue_class_allocated_gpus": "GPUs of a class that the queue uses",
    "queue_class_requested_gpus": "GPUs of a class that the queue uses or would accept",
    "queue_class_fair_share_gpu": "The queue's fair share of a class",
    "queue_class_starved_gpus": "GPUs within its quota of a class that the queue asks for and lacks",
    "queue_class_borrowed_gpus": "GPUs that the queue uses above its quota of a class",
    "user_allocated_gpus": "GPUs that the user's jobs hold",
    "user_running_jobs": "The user's jobs that have a replica",
    "user_waiting_jobs": "The user's jobs that have none",
    "shard_gpus": "GPUs on ready nodes",
    "shard_class_gpus": "GPUs of a class on ready nodes",
    "shard_class_allocated_gpus": "GPUs of a class that are allocated to jobs",
    "shard_users": "Users who have jobs that have not ended",
    "shard_allocated_gpus": "GPUs that are allocated to jobs",
    "shard_held_gpus": "GPUs that are kept empty for a waiting job",
    "shard_free_gpus": "Free GPUs on ready nodes",
    "shard_fragmented_gpus": "Free GPUs on ready nodes whose other GPUs are in use",
    "shard_jobs": "Jobs that have not ended",
    "shard_nodes": "Nodes in each state",
    "webhook_waiting_events": "Events that the queue's webhook has not accepted yet",
    "webhook_delay": "How long the oldest of them has waited",
    "apportion_up": "1 from each process",
    "apportion_leader": "1 while the process leads",
    "apportion_memory": "The process's resident memory",
}
COUNTERS = {
    "queue_evictions": "Replicas that the queue has lost",
    "shard_submissions": "Jobs submitted",
    "shard_placements": "Replicas placed",
    "shard_evictions": "Replicas evicted or moved, by rule",
    "webhook_deliveries": "Events that the queue's webhook has accepted",
    "webhook_failures": "Requests to it that have failed",
    "apportion_requests": "Requests answered",
}
_UNITS = {"queue_longest_wait": "s", "webhook_delay": "s", "apportion_memory": "By"}
_WAITS_S = 0.01, 0.1, 1, 10, 30, 60, 120, 300, 900, 1800, 3600, 4 * 3600, 24 * 3600
_DURATIONS_S = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30
_Labels = tuple[tuple[str, str], ...]
_ANSWER_WITHIN_S = 5
_MAX_UNANSWERED = 3
_PAUSE_PER_READ_SECOND = 50  # So a huge cluster is read less often, and metrics take at most 2% of the loop.


class Histogram:
    """A histogram of seconds. The SDK's own takes 10 µs for each value, a twentieth of the time to place a job."""

    def __init__(self, name: str, description: str, bounds: Sequence[float]) -> None:
        self.name, self.description, self.bounds = name, description, bounds
        self.counts: dict[_Labels, list[int]] = {}
        self.sums: dict[_Labels, float] = defaultdict(float)

    def record(self, seconds: float, **labels: str) -> None:
        if (key := tuple(labels.items())) not in self.counts:
            self.counts[key] = [0] * (len(self.bounds) + 1)
        self.counts[key][bisect_left(self.bounds, seconds)] += 1
        self.sums[key] += max(seconds, 0)


WAIT, COMMIT, ROUND = HISTOGRAMS = (
    Histogram("shard_wait", "How long a job waited until it was placed", _WAITS_S),
    Histogram("apportion_commit_duration", "The ledger's transactions", _DURATIONS_S),
    Histogram("apportion_round_duration", "A proposer's rounds", _DURATIONS_S),
)


class Point(NamedTuple):
    name: str
    value: float
    attributes: Mapping[str, str]


class _Source:
    def __init__(self, read: Callable[[], Iterable[Point]]) -> None:
        self._read, self._loop = read, asyncio.get_running_loop()
        self._points: list[Point] = []
        self._next_read_s, self._unanswered = 0.0, 0

    def points(self) -> list[Point]:
        """Called from the exporter's thread.

        While the event loop is busy, its last figures are repeated. If it hangs, they are dropped, so that the process
        does not appear to be the leader.
        """

        async def read() -> None:
            started_s = time.thread_time()
            self._points, self._unanswered = list(self._read()), 0
            self._next_read_s = time.monotonic() + _PAUSE_PER_READ_SECOND * (time.thread_time() - started_s)

        if time.monotonic() >= self._next_read_s:
            self._unanswered += 1
            with suppress(TimeoutError, CancelledError):
                asyncio.run_coroutine_threadsafe(read(), self._loop).result(_ANSWER_WITHIN_S)
        return self._points if self._unanswered <= _MAX_UNANSWERED else []


_sources: list[_Source] = []


@contextmanager
def reporting(read: Callable[[], Iterable[Point]]) -> Iterator[None]:
    """Within this block, `read` is called on the current event loop for each export."""
    _sources.append(source := _Source(read))
    try:
        yield
    finally:
        _sources.remove(source)


def leading(service: str, is_connected: bool) -> Point:
    return Point("apportion_leader", int(is_connected), {"service": service})


class Observations:
    """The gauges and counters of one export, which all come from one read of each source."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[Observation]] = {}

    def declare(self, meter: Meter) -> None:
        for create, described in ((meter.create_observable_gauge, GAUGES), (meter.create_observable_counter, COUNTERS)):
            for name, description in described.items():
                create(name, [partial(self._observe, name)], _UNITS.get(name, ""), description)

    def take(self) -> None:
        by_name = defaultdict(list)
        for source in list(_sources):
            for name, value, attributes in source.points():
                by_name[name].append(Observation(float(value), attributes))
        self._by_name = by_name

    def _observe(self, name: str, _: CallbackOptions) -> list[Observation]:
        return self._by_name.get(name, [])
