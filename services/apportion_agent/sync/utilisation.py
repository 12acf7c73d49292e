"""The GPU utilisation of an agent's attempts. One that cannot be measured gets no reading."""

from collections.abc import Callable, Sequence

from apportion_agent.fingerprint.gpus import utilisation_of
from apportion_protocol.audit_messages import Reading
from apportion_protocol.node_messages import Desired, Launch

ReadDevices = Callable[[], Sequence[float | None]]
"""Returns how busy each offered GPU is, from 0 to 1, or None for one that does not say."""


class UtilisationSampler:
    """Simulated nodes have no `read_devices`. There a job is as busy as its `gpuUsage` says."""

    def __init__(self, read_devices: ReadDevices | None = None) -> None:
        self._read_devices = read_devices
        self.launches: dict[int, Launch] = {}
        self.has_changed = False

    def track(self, desired: Desired) -> None:
        for assignments in desired.nodes.values():
            for it in assignments:
                if it.launch and it.launch.gpus and (self._read_devices or it.launch.gpu_usage is not None):
                    self.launches[it.allocation], self.has_changed = it.launch, True

    def remove(self, allocation: int) -> None:
        self.has_changed |= self.launches.pop(allocation, None) is not None

    def read(self, launches: list[Launch]) -> list[Reading]:
        """This may block on NVML."""
        devices = self._read_devices() if self._read_devices and launches else ()
        found = (
            (it, utilisation_of(it.gpus, it.share, devices) if self._read_devices else it.gpu_usage) for it in launches
        )
        return [Reading(it.queue, it.job, len(it.gpus) * it.share, usage) for it, usage in found if usage is not None]
