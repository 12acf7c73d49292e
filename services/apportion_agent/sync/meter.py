"""The GPU utilisation of an agent's attempts. One that cannot be measured gets no reading."""

from collections.abc import Callable, Sequence
from statistics import fmean

from apportion.amounts import MILLI
from apportion_protocol.audit_messages import Reading
from apportion_protocol.node_messages import Desired, Launch

Gauge = Callable[[], Sequence[float | None]]
"""How busy each offered GPU is, from 0 to 1."""


class Meter:
    """Without a gauge, the nodes are simulated, and a job is as busy as its `gpuUsage` says."""

    def __init__(self, gauge: Gauge | None = None) -> None:
        self._gauge = gauge
        self.launches: dict[int, Launch] = {}
        self.has_changed = False

    def follow(self, desired: Desired) -> None:
        for assignments in desired.nodes.values():
            for it in assignments:
                if it.launch and it.launch.gpus and (self._gauge or it.launch.gpu_usage is not None):
                    self.launches[it.allocation], self.has_changed = it.launch, True

    def forget(self, allocation: int) -> None:
        self.has_changed |= self.launches.pop(allocation, None) is not None

    def read(self, launches: list[Launch]) -> list[Reading]:
        """It may block on the driver."""
        devices = self._gauge() if self._gauge and launches else ()
        found = ((it, _usage_on(devices, it) if self._gauge else it.gpu_usage) for it in launches)
        return [Reading(it.queue, it.job, len(it.gpus) * it.share, usage) for it, usage in found if usage is not None]


def _usage_on(devices: Sequence[float | None], launch: Launch) -> float | None:
    """A shared device cannot tell whose work it does, so each user gets the credit for all of it."""
    known = [usage for gpu in launch.gpus if gpu < len(devices) and (usage := devices[gpu]) is not None]
    return min(fmean(known) * MILLI / launch.share, 1) if len(known) == len(launch.gpus) else None
