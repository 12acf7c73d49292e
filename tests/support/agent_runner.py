"""A real agent's runner, without the bus."""

import os
import time
from contextlib import closing

import psutil
import pytest

from apportion.messages import LogsQuery
from apportion_agent.drivers.host import Host
from apportion_agent.drivers.processes import ProcessRunner
from apportion_agent.drivers.workspace import Workspace
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.settings import Settings
from tests.support.registry_rig import launch, until


def settings(**given):
    """Jobs run as the user of the tests, and no load on this machine keeps them away."""
    quiet = {"name": "node", "user": os.geteuid(), "container_engine": "none", "pressure": {"load": 0, "disk": 0}}
    return Settings.model_validate(quiet | given)


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Machine:
    def __init__(self, stack, given):
        self.settings = settings(**given)
        self.workspace = stack.enter_context(Workspace.claim("node", self.settings.kept_logs.value))
        self._stack, self.runner, self._ends = stack, None, {}
        self.restart()
        self.runner.renew(time.clock_gettime(time.CLOCK_BOOTTIME) + 600)

    def restart(self):
        """As a new agent would. Returns the attempts that it takes up."""
        if self.runner:
            self.runner.close()
        self.host = Host(self.settings, Gpus([]))
        self.runner = self._stack.enter_context(closing(ProcessRunner(self.host, self.workspace)))
        return self.runner.recover()

    def needs(self, *enforced):
        for what in enforced:
            if not self.host.enforces.get(what, "").startswith("cgroup"):
                pytest.skip(f"this host gives this user no cgroup controller for {what}")

    def log(self, stream="stdout", offset=0, number=1):
        return self.workspace.read_log(LogsQuery(allocation=number, stream=stream, offset=offset))

    async def shell(self, script, lines=1, number=1, **options):
        """Start a script, and return the words of the first lines that it prints."""
        self.runner.start(number, launch("sh", "-c", script, **options))
        await until(lambda: self.log(number=number).data.count(b"\n") >= lines)
        return self.log(number=number).data.decode().split()

    async def run(self, *command, number=1, **options):
        self.runner.start(number, launch(*command, **options))
        return await self.end(number)

    async def end(self, number=1):
        while number not in self._ends:
            self._ends |= {report.allocation: report for report in await self.runner.next_ends()}
        return self._ends[number]

    async def empty(self):
        numbers = self.restart()
        self._ends.clear()
        self.runner.abandon()
        for number in numbers:
            await self.end(number)
