"""Running attempts as processes on this machine."""

import asyncio
import os
from contextlib import suppress

from apportion import home
from apportion_agent import shim
from apportion_agent.attempt import Attempt
from apportion_agent.hardware import VISIBLE_GPUS_VARIABLE, visible_gpus
from apportion_agent.workspace import Workspace
from apportion_runtime.node_messages import Launch, Report

_CREDENTIALS = (home.NATS_URL_VARIABLE, home.DATABASE_URL_VARIABLE)
_KILL_AGAIN_S = 0.05


class ProcessRunner:
    def __init__(self, node: str, workspace: Workspace) -> None:
        self._node = node
        self._workspace = workspace
        self._watched: dict[int, tuple[Attempt, int]] = {}
        self._gone: list[Attempt] = []
        self._some_gone = asyncio.Event()

    def recover(self) -> list[int]:
        """Take up the attempts of an earlier agent, whether they still run or not."""
        allocations = self._workspace.unacknowledged()
        for allocation in allocations:
            self._watch(self._attempt(allocation))
        return allocations

    def close(self) -> None:
        """Stop watching, and leave the jobs running."""
        for allocation in list(self._watched):
            self._unwatch(allocation)

    def start(self, allocation: int, launch: Launch) -> None:
        attempt = self._attempt(allocation)
        attempt.spawn(launch, self._environment(launch), self._workspace.lease)
        self._watch(attempt)

    def stop(self, allocation: int) -> None:
        if allocation in self._watched:
            self._watched[allocation][0].order(shim.STOP)

    def abandon(self) -> None:
        for attempt, _ in self._watched.values():
            attempt.order(shim.ABANDON)

    def forget(self, allocation: int) -> None:
        self._workspace.retire(allocation)

    def renew(self, until_s: float) -> None:
        shim.write_atomically(str(self._workspace.lease), str(until_s))

    async def next_ends(self) -> list[Report]:
        while True:
            self._some_gone.clear()
            ends = [(attempt, attempt.end()) for attempt in self._gone]
            self._gone = [attempt for attempt, report in ends if not report]
            if reports := [report for _, report in ends if report]:
                return reports
            with suppress(TimeoutError):
                async with asyncio.timeout(_KILL_AGAIN_S if self._gone else None):
                    await self._some_gone.wait()

    def _attempt(self, allocation: int) -> Attempt:
        return Attempt(allocation, self._workspace.folder(allocation), f"{self._workspace.agent}-{allocation}")

    def _watch(self, attempt: Attempt) -> None:
        descriptor = attempt.watch()
        if descriptor is None:
            self._note_gone(attempt)
        else:
            self._watched[attempt.allocation] = attempt, descriptor
            loop = asyncio.get_running_loop()
            loop.add_reader(descriptor, lambda: self._note_gone(self._unwatch(attempt.allocation)))

    def _unwatch(self, allocation: int) -> Attempt:
        attempt, descriptor = self._watched.pop(allocation)
        asyncio.get_running_loop().remove_reader(descriptor)
        os.close(descriptor)
        return attempt

    def _note_gone(self, attempt: Attempt) -> None:
        self._gone.append(attempt)
        self._some_gone.set()

    def _environment(self, launch: Launch) -> dict[str, str]:
        visible = dict(enumerate(visible_gpus() or ()))
        return {name: value for name, value in os.environ.items() if name not in _CREDENTIALS} | {
            VISIBLE_GPUS_VARIABLE: ",".join(visible.get(gpu) or str(gpu) for gpu in launch.gpus),
            "APPORTION_JOB": launch.job,
            "APPORTION_QUEUE": launch.queue,
            "APPORTION_REPLICA": str(launch.replica),
            "APPORTION_REPLICAS": str(launch.replicas),
            "APPORTION_NODE": self._node,
            "PYTHONUNBUFFERED": "1",
        }
