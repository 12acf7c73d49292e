"""How long a service's work stops when the process that leads it is killed or frozen, and a standby takes over."""

import asyncio
import itertools
import os
import random
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from statistics import median
from time import perf_counter
from typing import Literal, TypeVar

from apportion import home
from apportion.cluster import Cluster, Job, Node
from apportion.errors import ApportionError, UnavailableError
from apportion.model import Output, build
from apportion.views import LiveJobView
from apportion_bench.live_cluster import LiveCluster
from apportion_ops.temporary_cluster import temporary_components
from apportion_reports.terminal import progress, table

T = TypeVar("T")
Fault = Literal["kill", "freeze"]
METHOD = (
    "Each time runs from the signal to the leader until a user, who asks again every half second, sees the work done. "
    "A frozen leader is then woken, and the cluster must still work."
)
_TARGETS_S: dict[Fault, int] = {"kill": 5, "freeze": 5}
_WORK = {
    "ledger": "a job is accepted, placed and started",
    "registry": "a cordon is answered",
    "placement": "a job is placed",
    "preemption": "a victim is evicted for a waiting job",
}
_NODES = {"free": {"fpga": 1}, "full": {"gpu": 1}, "spare": {"cpu": 1}}
_QUEUES = [{"name": name, "resources": {"gpu": {"quota": quota}}} for name, quota in (("owner", 1), ("guest", 0))]
_LEADING, _STANDING_BY = "leading", "standing by"
_ASK_AGAIN_S = 0.5
_POLL_S = 0.02
_TIMEOUT_S = 120


class Takeover(Output):
    service: str
    fault: Fault
    until: str
    seconds: list[float]
    median_seconds: float
    worst_seconds: float
    target_seconds: int


class Failover(Output):
    takeovers: list[Takeover]


async def measure(services: Sequence[str], faults: Sequence[Fault], runs: int) -> Failover:
    takeovers = []
    nodes = [build(Node, name=name, resources=resources) for name, resources in _NODES.items()]
    with temporary_components(nodes, scoring="cpu") as components:
        standbys = [
            component._replace(name=_process_names(component.name)[1])
            for component in components
            if component.name in services
        ]
        async with LiveCluster.running([*components, *standbys]) as live:
            await live.client.apply(build(Cluster, queues=_QUEUES))
            trials = _Trials(live)
            for service, fault in itertools.product(services, faults):
                with progress(f"{service}: timing a takeover after a {fault}"):
                    seconds = [await trials.time(service, fault) for _ in range(runs)]
                found = {"seconds": seconds, "median_seconds": median(seconds), "worst_seconds": max(seconds)}
                case = {"service": service, "fault": fault, "until": _WORK[service]}
                takeovers.append(Takeover.model_validate({**case, **found, "target_seconds": _TARGETS_S[fault]}))
    return Failover(takeovers=takeovers)


def lines(result: Failover) -> list[str]:
    cells = (
        [
            it.service,
            it.fault,
            f"{it.median_seconds:.1f} s",
            f"{it.worst_seconds:.1f} s",
            f"{it.target_seconds} s, {'met' if it.worst_seconds <= it.target_seconds else 'MISSED'}",
            it.until,
        ]
        for it in result.takeovers
    )
    return list(table(["SERVICE", "FAULT", "MEDIAN", "WORST", "TARGET", "UNTIL"], cells))


class _Trials:
    def __init__(self, live: LiveCluster) -> None:
        self._live, self._client = live, live.client
        self._numbers = itertools.count()
        self._jobs: list[str] = []
        self._log_starts: dict[str, int] = {}

    async def time(self, service: str, fault: Fault) -> float:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await self._time(service, fault)
        except TimeoutError:
            raise ApportionError(f"the cluster did not recover from a {fault} of {service} in {_TIMEOUT_S} s") from None

    async def _time(self, service: str, fault: Fault) -> float:
        await self._reset()
        await self._leader(service)
        await asyncio.sleep(random.uniform(0.5, 1.5))  # So that the signal comes at any point between two heartbeats.
        leader = await self._leader(service)
        pid, started_s = self._live.pids()[leader], perf_counter()
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        try:
            await self._work_of(service)
            seconds = perf_counter() - started_s
        finally:
            os.kill(pid, signal.SIGCONT)
        if fault == "kill":
            self._log_starts[leader] = len(_log(leader))
            await self._live.restart([leader])
        await self._leader(service)
        for each in _WORK:
            await self._reset()
            await self._work_of(each)
        return seconds

    async def _leader(self, service: str) -> str:
        """The leader's name, once one process has logged that it leads and the other that it stands by."""
        while True:
            said = {self._last_logged_state(name): name for name in _process_names(service)}
            if said.keys() == {_LEADING, _STANDING_BY}:
                return said[_LEADING]
            await asyncio.sleep(_POLL_S)

    def _last_logged_state(self, name: str) -> str | None:
        log = _log(name)[self._log_starts.get(name, 0) :]
        return max((word for word in (_LEADING, _STANDING_BY) if word in log), key=log.rfind, default=None)

    async def _work_of(self, service: str) -> None:
        if service == "registry":
            await _retry(partial(self._client.cordon, ["spare"]))
        elif service == "preemption":
            victim = self._jobs[0]
            await self._submit("owner", "gpu")
            await self._until(victim, lambda job: job.state != "running")
        else:
            awaited = ("running",) if service == "ledger" else ("starting", "running")
            await self._until(await self._submit("owner", "fpga"), lambda job: job.state in awaited)

    async def _reset(self) -> None:
        """Return to the starting state: nothing is cordoned, and only a guest's job runs, on the one GPU."""
        await _retry(partial(self._client.uncordon, ["spare"]))
        while self._jobs:
            await _retry(partial(self._client.cancel, self._jobs))
            await self._until(self._jobs.pop(), lambda job: job.state == "cancelled")
        await self._until(await self._submit("guest", "gpu"), lambda job: job.state == "running")

    async def _submit(self, queue: str, resource: str) -> str:
        job = build(Job, name=f"job-{next(self._numbers)}", queue=queue, resources={resource: 1})
        await _retry(partial(self._client.submit, [job]))
        self._jobs.append(job.name)
        return job.name

    async def _until(self, name: str, is_done: Callable[[LiveJobView], bool]) -> None:
        while not is_done(await _retry(partial(self._client.job, name))):
            await asyncio.sleep(_POLL_S)


async def _retry(ask: Callable[[], Awaitable[T]]) -> T:
    """Ask until there is an answer, since a request that went to a frozen leader never gets one."""
    while True:
        with suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(_ASK_AGAIN_S):
                return await ask()


def _process_names(service: str) -> tuple[str, str]:
    return service, f"{service}-2"


def _log(name: str) -> str:
    return (home.home() / "logs" / f"{name}.log").read_text(errors="replace")
