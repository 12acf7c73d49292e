"""A real node's driver, without the bus."""

import os
import time
from contextlib import closing

import psutil
import pytest

from apportion.messages import LogsQuery
from apportion_agent.drivers.data_dir import DataDir
from apportion_agent.drivers.processes import ProcessDriver
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.fingerprint.machine import Machine
from apportion_agent.settings import Settings
from tests.support.registry_rig import launch, until


def settings(**given):
    """Jobs run as the user of the tests, and the node is never pressured by this machine's load or disk."""
    quiet = {"name": "node", "user": os.geteuid(), "container_engine": "none", "pressure": {"load": 0, "disk": 0}}
    return Settings.model_validate(quiet | given)


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class NodeRig:
    def __init__(self, stack, given, gpus=None):
        self.settings, self._gpus = settings(**given), gpus
        self.data_dir = stack.enter_context(DataDir.lock("node", self.settings.kept_logs.value))
        self._stack, self.driver, self._ends = stack, None, {}
        self.restart()
        self.driver.renew(time.clock_gettime(time.CLOCK_BOOTTIME) + 600)

    def restart(self):
        """Replace the driver, as a restart of the agent would. Returns the attempts that the new one adopts."""
        if self.driver:
            self.driver.close()
        self.machine = Machine(self.settings, self._gpus or Gpus([]))
        self.driver = self._stack.enter_context(closing(ProcessDriver(self.machine, self.data_dir)))
        return self.driver.recover()

    def needs(self, *enforced):
        for what in enforced:
            if not self.driver.enforces.get(what, "").startswith("cgroup"):
                pytest.skip(f"this host gives this user no cgroup controller for {what}")

    def log(self, stream="stdout", offset=0, number=1):
        return self.data_dir.read_log(LogsQuery(allocation=number, stream=stream, offset=offset))

    def output(self, number=1):
        return self.log(number=number).data.decode()

    async def shell(self, script, lines=1, number=1, **options):
        """Start a script, and return the words of the first lines that it prints."""
        self.driver.start(number, launch("sh", "-c", script, **options))
        await until(lambda: self.log(number=number).data.count(b"\n") >= lines)
        return self.log(number=number).data.decode().split()

    async def run(self, *command, number=1, **options):
        self.driver.start(number, launch(*command, **options))
        return await self.end(number)

    async def end(self, number=1):
        while number not in self._ends:
            self._ends |= {report.allocation: report for report in await self.driver.next_ends()}
        return self._ends[number]

    async def stop_all(self):
        numbers = self.restart()
        self._ends.clear()
        self.driver.abandon()
        for number in numbers:
            await self.end(number)
