"""What the benchmarks of a running cluster share: submitting, and seeing when placements are committed."""

import asyncio
import itertools
import random
import statistics
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import msgspec
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from apportion import home, subjects
from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError
from apportion.model import Output
from apportion.wire import transport
from apportion_engine import changes
from apportion_ops.supervisor import Component, Supervisor
from apportion_protocol import log_messages
from apportion_protocol.log_messages import Entry, decode_changes

_JOBS_PER_SUBMISSION = 2000
_WARM_UPS = 5
_BETWEEN_PROBES_S = 0.1
_TIMEOUT_S = 120


class Latency(Output):
    """From sending a job to hearing its `placed` event."""

    probes: int
    p50_ms: float
    p90_ms: float
    p99_ms: float

    def __str__(self) -> str:
        return f"p50 {self.p50_ms:.1f} ms, p90 {self.p90_ms:.1f} ms, p99 {self.p99_ms:.1f} ms ({self.probes} probes)"


class LiveCluster:
    def __init__(self, connection: Connection, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.connection, self.client = connection, Client(connection)
        self._entries: list[tuple[float, bytes]] = []

    @classmethod
    @asynccontextmanager
    async def running(cls, components: Sequence[Component]) -> AsyncIterator[Self]:
        async with (
            Supervisor.running(components, any_port=True) as supervisor,
            transport.connected(home.nats_url()) as connection,
        ):
            yield cls(connection, supervisor)

    async def restart(self, components: Sequence[str]) -> None:
        await self._supervisor.restart(components)

    def pids(self) -> dict[str, int]:
        return self._supervisor.pids()

    def peak_memory(self) -> dict[str, int]:
        """The most bytes that each service, and the simulating agent, has had in memory."""
        found = {name: Path(f"/proc/{pid}/status").read_text() for name, pid in self.pids().items()}
        return {name: int(status.partition("VmHWM:")[2].split()[0]) << 10 for name, status in found.items()}

    async def watch_log(self) -> None:
        """Record when each log entry arrives, which is after its commit. Decoding waits until the clock has stopped."""

        async def record(message: Msg) -> None:
            self._entries.append((perf_counter(), message.data))

        await self.connection.subscribe(log_messages.log("*"), cb=record)
        await self.connection.flush()

    async def until_quiet(self, quiet_s: float) -> None:
        since_s = perf_counter()
        while (left_s := max([since_s, *(at_s for at_s, _ in self._entries[-1:])]) + quiet_s - perf_counter()) > 0:
            await asyncio.sleep(left_s)

    def last_placement_s(self) -> float:
        """When the last entry with a placement arrived. An entry too large to be sent is assumed to have one."""
        for at_s, data in reversed(self._entries):
            encoded = msgspec.msgpack.decode(data, type=Entry).changes
            if encoded is None or any(isinstance(change, changes.Placed) for change in decode_changes(encoded)):
                return at_s
        return perf_counter()

    async def submit_encoded(self, submissions: Iterable[bytes]) -> None:
        for body in submissions:
            await transport.request(self.connection, subjects.SUBMIT, body, timeout_s=_TIMEOUT_S)

    async def probe(self, job: Job) -> float:
        """The seconds from submitting a job to its `placed` event. It is then cancelled."""
        seconds = await self.placing(job)
        await self.client.cancel([job.name])
        return seconds

    async def placing(self, job: Job) -> float:
        """The seconds from submitting a job to its `placed` event."""
        events = await self.connection.subscribe(subjects.events(job.queue, job.name))
        await self.connection.flush()
        started_s = perf_counter()
        await self.client.submit([job])
        try:
            while b'.job.placed"' not in (await events.next_msg(_TIMEOUT_S)).data:
                pass
        except TimeoutError:
            reason = (await self.client.job(job.name)).reason or "its `placed` event has not arrived"
            raise ApportionError(f"the probe was not placed in {_TIMEOUT_S} s: {reason}") from None
        seconds = perf_counter() - started_s
        await events.unsubscribe()
        return seconds

    async def latency(self, job: Job, probes: int) -> Latency:
        times_ms = []
        for number in range(_WARM_UPS + probes):
            times_ms.append(1000 * await self.probe(job.model_copy(update={"name": f"probe-{number}"})))
            await asyncio.sleep(_BETWEEN_PROBES_S)
        cuts = statistics.quantiles(times_ms[_WARM_UPS:], n=100, method="inclusive")
        return Latency(probes=probes, p50_ms=cuts[49], p90_ms=cuts[89], p99_ms=cuts[98])


def submissions(kinds: Sequence[Job], queues: Sequence[str], jobs: int, seed: int) -> Iterator[bytes]:
    """Encoded requests that submit `jobs` jobs, each a copy of one of `kinds` in one of `queues`."""
    rng, names = random.Random(seed), (f"job-{number}" for number in range(jobs))
    specs = [kind.model_dump(mode="json", exclude_defaults=True) for kind in kinds]
    return encoded(rng.choice(specs) | {"name": it, "queue": rng.choice(queues)} for it in names)


def encoded(jobs: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """Requests that submit these entries of a cluster file, a batch in each."""
    left = iter(jobs)
    while some := list(itertools.islice(left, _JOBS_PER_SUBMISSION)):
        yield msgspec.json.encode({"jobs": some})
