"""Looking the machine over, again and again, for what changes its offer."""

import tempfile
import time
from contextlib import suppress

import psutil

from apportion.amounts import GPU, MILLI, ZERO
from apportion_agent.drivers.attempt import MARK_VARIABLE
from apportion_agent.drivers.host import Host
from apportion_agent.drivers.workspace import Workspace
from apportion_agent.fingerprint import pressure
from apportion_protocol.node_messages import Condition, Offer

_GPUS_EVERY_S = 10


class Watch:
    def __init__(self, host: Host, workspace: Workspace) -> None:
        self._host, self._workspace = host, workspace
        self._pressure = pressure.Pressure(host.settings.pressure)
        self._faults: dict[int, str] = {}
        self._gpus_due_s = 0.0

    def offer(self) -> Offer:
        """It may block on the GPU driver or a disk."""
        host = self._host
        if time.monotonic() >= self._gpus_due_s:
            offered = host.node.resources.get(GPU, ZERO).value // MILLI
            self._faults = {number: fault for number, fault in host.gpus.faults().items() if number < offered}
            self._gpus_due_s = time.monotonic() + _GPUS_EVERY_S
        problems = {folder: _problem_with(folder) for folder in (host.work_folder, str(self._workspace.root))}
        folders = [folder for folder, problem in problems.items() if not problem]
        sample = pressure.sample(host.cgroups, folders, self._is_confined, host.settings.pressure.load)
        condition = Condition(
            pressure=(*self._pressure.judge(sample), *filter(None, problems.values())),
            faults=tuple(f"GPU {number} failed: {fault}" for number, fault in self._faults.items()),
            enforces=host.enforces,
        )
        node = host.node.model_copy(update={"failed_gpus": list(self._faults)})
        return Offer(agent=self._workspace.agent, nodes=[node], condition=condition)

    def _is_confined(self, pid: int) -> bool:
        """A job can clear its own environment, but not that of its shim or its container's first process."""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            for each in (process, *process.parents()) if self._host.cores.are_enough else ():
                if each.environ().get(MARK_VARIABLE, "").startswith(self._workspace.agent):
                    return True
        return False


def _problem_with(folder: str) -> str | None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder!r:.150} ({error.strerror})"
    return None
