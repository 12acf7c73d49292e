"""This machine's GPUs, through NVML: what they are, how busy, and whether they work."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple, Self

import pynvml

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_log = logging.getLogger(__name__)
_FATAL_ERRORS = pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_NOT_FOUND


class Gpu(NamedTuple):
    """A GPU that could not be read has no `uuid`. It stays in the list, so that the others keep their numbers."""

    uuid: str = ""
    model: str = ""
    memory: int = 0


class Gpus:
    """`visible` is the agent's own CUDA_VISIBLE_DEVICES, if that is set, and `found` are the GPUs within it."""

    def __init__(self, installed: list[Gpu]) -> None:
        self.visible = _visible()
        self._installed = installed
        self.found = installed if self.visible is None else _select(installed, self.visible)
        self._any_failed = False

    @classmethod
    @contextmanager
    def open(cls) -> Iterator[Self]:
        """NVML stays open, since opening it can take seconds."""
        try:
            pynvml.nvmlInit()
            installed = list(map(_gpu, range(pynvml.nvmlDeviceGetCount())))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                _log.warning("found no GPUs: NVML says %s", error)
            yield cls([])
            return
        try:
            yield cls(installed)
        finally:
            pynvml.nvmlShutdown()

    def names(self, numbers: list[int]) -> list[str]:
        """The entries for CUDA_VISIBLE_DEVICES. CUDA's numbers skip a failed GPU, so after a failure they are UUIDs."""
        names = dict(enumerate(self.visible or ()))
        if self._any_failed:
            names |= {number: gpu.uuid for number, gpu in enumerate(self.found)}
        return [names.get(number) or str(number) for number in numbers]

    def utilisation(self) -> list[float | None]:
        return list(map(_utilisation, self.found))

    def faults(self) -> dict[int, str]:
        """The cause for each GPU that has failed, by number. This may block on NVML."""
        faults = {gpu: fault for gpu in self._installed if (fault := _fault(gpu))}
        self._any_failed |= bool(faults)
        return {number: faults[gpu] for number, gpu in enumerate(self.found) if gpu in faults}


def _visible() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at a blank or negative entry."""
    if VISIBLE_VARIABLE not in os.environ:
        return None
    entries = map(str.strip, os.environ[VISIBLE_VARIABLE].split(","))
    return list(takewhile(lambda entry: entry and not entry.startswith("-"), entries))


def _select(installed: list[Gpu], visible: list[str]) -> list[Gpu]:
    selected = []
    for entry in visible:
        named = [gpu for index, gpu in enumerate(installed) if entry == str(index) or gpu.uuid.startswith(entry)]
        if len(named) != 1:
            break
        selected += named
    return selected


def _gpu(index: int) -> Gpu:
    try:
        device = pynvml.nvmlDeviceGetHandleByIndex(index)
        memory = pynvml.nvmlDeviceGetMemoryInfo(device).total
        return Gpu(pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device), memory)
    except pynvml.NVMLError as error:
        _log.warning("cannot read GPU %d: NVML says %s", index, error)
        return Gpu()


def _utilisation(gpu: Gpu) -> float | None:
    try:
        return int(pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).gpu) / 100
    except pynvml.NVMLError:  # A GPU that is split by MIG reports none, for example.
        return None


def _fault(gpu: Gpu) -> str | None:
    """A fault evicts the GPU's jobs, so only clear signs count. An unsupported or timed-out query is not one."""
    if not gpu.uuid:
        return "it could not be read when the agent started"
    try:
        device = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        pynvml.nvmlDeviceGetMemoryInfo(device)
        since_reset = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if pynvml.nvmlDeviceGetTotalEccErrors(device, *since_reset):
            return "it has had uncorrectable memory errors since its last reset"
    except pynvml.NVMLError as error:
        if error.value in _FATAL_ERRORS:
            return f"NVML says: {error}"
    return None
