"""Running attempts as processes on this machine."""

import asyncio
import os

from apportion_agent.drivers import rendezvous
from apportion_agent.drivers.attempt import Attempt
from apportion_agent.drivers.host import Host, own_environment
from apportion_agent.drivers.workspace import Workspace
from apportion_agent.shim.spec import ABANDON, STOP
from apportion_protocol.node_messages import Launch, Report
from apportion_runtime.waiting import wait_at_most

_KILL_AGAIN_S = 0.05


class ProcessRunner:
    def __init__(self, host: Host, workspace: Workspace) -> None:
        self._host = host
        self._workspace = workspace
        self._watched: dict[int, tuple[Attempt, int]] = {}
        self._gone: list[Attempt] = []
        self._some_gone = asyncio.Event()

    def recover(self) -> dict[int, str | None]:
        """Take up the attempts of an earlier agent, whether they still run or not. Returns the rendezvous of each."""
        attempts = self._workspace.unacknowledged()
        for attempt in attempts:
            if attempt.spec:
                self._host.cores.keep(attempt.allocation, attempt.spec.own_threads, attempt.spec.floats)
            self._watch(attempt)
        self._host.cores.divide()
        self._repin()
        return {attempt.allocation: attempt.rendezvous for attempt in attempts}

    def close(self) -> None:
        """Stop watching, and leave the jobs running."""
        for allocation in list(self._watched):
            self._unwatch(allocation)

    def start(self, allocation: int, launch: Launch) -> str | None:
        attempt, host = self._workspace.attempt(allocation), self._host
        try:
            attempt.folder.mkdir()
            meeting = launch.terms.rendezvous if launch.terms else None
            if launch.replicas > 1 and not meeting:
                meeting = rendezvous.open_one(host.address, {each.rendezvous for each, _ in self._watched.values()})
            spec = host.spec(allocation, attempt.mark, attempt.folder, launch, meeting)
            self._repin()
            attempt.spawn(spec, host.threads_of(allocation), own_environment(), self._workspace.lease)
        except OSError as error:
            attempt.lost_because = f"its node could not start it ({error.strerror})"
        self._watch(attempt)
        return attempt.rendezvous

    def stop(self, allocation: int) -> None:
        if allocation in self._watched:
            self._watched[allocation][0].order(STOP)

    def abandon(self) -> None:
        for attempt, _ in self._watched.values():
            attempt.order(ABANDON)

    def forget(self, allocation: int) -> None:
        self._workspace.retire(allocation)

    def renew(self, until_s: float) -> None:
        self._workspace.renew(until_s)

    async def next_ends(self) -> list[Report]:
        while True:
            self._some_gone.clear()
            ends = {it: it.recorded_end() or await asyncio.to_thread(it.clear_away) for it in list(self._gone)}
            if reports := [report for report in ends.values() if report]:
                self._gone = [attempt for attempt in self._gone if not ends.get(attempt)]
                for report in reports:
                    self._host.cores.release(report.allocation)
                self._repin()
                return reports
            await wait_at_most(self._some_gone, _KILL_AGAIN_S if self._gone else None)

    def _repin(self) -> None:
        for attempt, _ in self._watched.values():
            if attempt.spec:
                attempt.pin(self._host.threads_of(attempt.allocation))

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
