"""Checking the machine's health, which is the only part of a node's offer that changes while the agent runs."""

import tempfile
import time
from collections.abc import Callable

from apportion.amounts import GPU, MILLI, ZERO
from apportion_agent.fingerprint import pressure
from apportion_agent.fingerprint.machine import Machine
from apportion_protocol.node_messages import Condition, Offer

_GPU_CHECK_INTERVAL_S = 10


class HealthMonitor:
    """`enforces` and `is_pinned` come from the driver: the limits that it enforces, and which processes it pins."""

    def __init__(
        self, machine: Machine, agent_id: str, data_dir: str, enforces: dict[str, str], is_pinned: Callable[[int], bool]
    ) -> None:
        self._machine, self._agent_id = machine, agent_id
        self._folders = machine.scratch_root, data_dir
        self._enforces, self._is_pinned = enforces, is_pinned
        self._pressure = pressure.Pressure(machine.settings.pressure)
        self._gpu_faults: dict[int, str] = {}
        self._next_gpu_check_s = 0.0

    def offer(self) -> Offer:
        """The node as it is at this moment. This may block on NVML or a disk."""
        machine = self._machine
        if time.monotonic() >= self._next_gpu_check_s:
            offered = machine.node.resources.get(GPU, ZERO).value // MILLI
            self._gpu_faults = {number: fault for number, fault in machine.gpus.faults().items() if number < offered}
            self._next_gpu_check_s = time.monotonic() + _GPU_CHECK_INTERVAL_S
        write_errors = {folder: _write_error(folder) for folder in self._folders}
        writable = [folder for folder, error in write_errors.items() if not error]
        sample = pressure.sample(machine.cgroups, writable, self._is_pinned, machine.settings.pressure.load)
        condition = Condition(
            pressure=(*self._pressure.update(sample), *filter(None, write_errors.values())),
            faults=tuple(f"GPU {number} failed: {fault}" for number, fault in self._gpu_faults.items()),
            enforces=self._enforces,
        )
        node = machine.node.model_copy(update={"failed_gpus": list(self._gpu_faults)})
        return Offer(agent=self._agent_id, nodes=[node], condition=condition)


def _write_error(folder: str) -> str | None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return f"cannot write to {folder!r:.150} ({error.strerror})"
    return None
