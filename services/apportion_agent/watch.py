"""Looking the machine over, again and again, for what changes its offer."""

import time

import psutil

from apportion.amounts import GPU, MILLI, ZERO
from apportion_agent import pressure
from apportion_agent.attempt import MARK_VARIABLE
from apportion_agent.host import Host
from apportion_agent.workspace import Workspace
from apportion_runtime.node_messages import Condition, Offer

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
        folders = host.work_folder, str(self._workspace.root)
        sample = pressure.sample(host.cgroups, folders, self._is_confined, host.settings.pressure.load)
        condition = Condition(
            pressure=self._pressure.judge(sample),
            faults=tuple(f"GPU {number} failed: {fault}" for number, fault in self._faults.items()),
            enforces=host.enforces,
        )
        node = host.node.model_copy(update={"failed_gpus": list(self._faults)})
        return Offer(agent=self._workspace.agent, nodes=[node], condition=condition)

    def _is_confined(self, pid: int) -> bool:
        try:
            mark = psutil.Process(pid).environ().get(MARK_VARIABLE, "")
        except psutil.Error:
            return False
        return self._host.cores.are_enough and mark.startswith(self._workspace.agent)
