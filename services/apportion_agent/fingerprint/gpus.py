"""This machine's GPUs: which of them are on offer, under which numbers, and whether they work.

The ledger knows a whole GPU by its number on the node, so a number must mean one GPU for as long as jobs run. A GPU
that fails or disappears keeps its number. One that MIG has split gets none, and its instances are offered instead.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Self

import pynvml

from apportion.amounts import MILLI
from apportion_agent.fingerprint import nvml
from apportion_agent.fingerprint.nvml import Gpu, Instance
from apportion_agent.fingerprint.problems import Problem

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
Numbering = list[tuple[int | None, str]]
"""The index in NVML and the UUID of each whole GPU, by number."""

_KERNEL_GPUS = Path("/proc/driver/nvidia/gpus")
_MISSING = Problem("NVML does not list it, or CUDA_VISIBLE_DEVICES leaves it out", "compare with `nvidia-smi -L`")
_SPLIT = Problem("MIG has split it", "restart the agent while no job has a whole GPU, so that it numbers them anew")
_DRIVER_ADVICE = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "load the driver, and then restart the agent",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver was upgraded while it was loaded, so restart the machine",
    pynvml.NVML_ERROR_NO_PERMISSION: "let the agent's user open /dev/nvidia*",
}


class Gpus:
    """`visible` is the agent's own CUDA_VISIBLE_DEVICES, if that is set.

    Within it, `found` are the whole GPUs by number, and `split` are those under MIG. `installed` are all of them.
    If the admin has `wanted` more GPUs than `visible` names, the MIG instances that it names count as GPUs too.
    """

    def __init__(self, installed: list[Gpu], driver_problem: Problem | None = None, wanted: int = 0) -> None:
        self.visible = _visible()
        self.installed, self._driver_problem = installed, driver_problem
        self.found: list[Gpu] = []
        self.split: list[Gpu] = []
        self.unknown_because: str | None = None  # NVML is out of order, and `found` is as it was before.
        self._instances_are_gpus = wanted > sum(not entry.startswith("MIG-") for entry in self.visible or ())
        self._needs_uuids = False
        self._number()

    @classmethod
    @contextmanager
    def open(cls, wanted: int = 0) -> Iterator[Self]:
        """This changes nothing on the machine. NVML stays open, since opening it can take seconds."""
        try:
            pynvml.nvmlInit()
            installed = [Gpu(nvml_index=index) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            advice = _DRIVER_ADVICE.get(error.value, "get `nvidia-smi` to work, and then restart the agent")
            problem = Problem(f"NVML cannot start: {error}", advice)
            has_no_driver = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and not _KERNEL_GPUS.exists()
            yield cls([], None if has_no_driver else problem)
            return
        try:
            installed, unreadable = nvml.read(installed)
            gpus = cls(installed, unreadable, wanted)
            gpus.unknown_because = str(unreadable) if unreadable else None
            yield gpus
        finally:
            pynvml.nvmlShutdown()

    @property
    def numbering(self) -> Numbering:
        return [(gpu.nvml_index, gpu.uuid) for gpu in self.found]

    def keep_numbers(self, earlier: Numbering | None) -> None:
        """Take over an earlier agent's numbers. None stands for a release that numbered the split GPUs too."""
        known = [Gpu(uuid, nvml_index=index) for index, uuid in earlier or ()]
        if self.installed:
            self.found = self._select()[0] if earlier is None else known
            self._number()
        elif self._driver_problem and (known := self._listed_by_kernel() if earlier is None else known):
            # A driver that was upgraded under running jobs shuts out new processes, but those jobs go on working.
            self.found, self.unknown_because = known, str(self._driver_problem)

    def faults(self) -> dict[int, str]:
        """Read all GPUs again, and return the cause for each whole one that has failed. This may block on NVML."""
        if self.installed:
            self.installed, self._driver_problem = nvml.read(self.installed)
            self.unknown_because = str(self._driver_problem) if self._driver_problem else None
            self._number()
        failed = {number: gpu.fault for number, gpu in enumerate(self.found) if gpu.fault}
        # A GPU that is known only by its UUID is not missing just because no UUID can be read.
        return {it: fault.cause for it, fault in failed.items() if not (self.unknown_because and fault is _MISSING)}

    def instances(self) -> list[Instance]:
        """The MIG instances that can take a job."""
        return [instance for gpu in self.split if not gpu.fault for instance in gpu.instances]

    def instance_counts(self) -> Counter[str]:
        """How many instances each MIG resource has, including those of failed GPUs."""
        return Counter(instance.resource for gpu in self.split for instance in gpu.instances)

    def has_failed(self, instance: str) -> bool:
        """Whether a MIG instance is gone, or is on a failed GPU. Without NVML it is taken to work."""
        if not self.installed or self.unknown_because:
            return False
        return not any(each.uuid == instance for gpu in self.installed if not gpu.fault for each in gpu.instances)

    def names(self, numbers: list[int]) -> list[str]:
        """The entries for CUDA_VISIBLE_DEVICES. CUDA's numbers skip a failed or split GPU, so then they are UUIDs."""
        names = dict(enumerate(self.visible or ()))
        for number, gpu in enumerate(self.found):
            names[number] = gpu.uuid if self._needs_uuids and gpu.uuid else str(gpu.nvml_index)
        return [names.get(number) or str(number) for number in numbers]

    def utilisation(self) -> list[float | None]:
        return list(map(nvml.utilisation, self.found))

    def problems(self, *, offers_gpu_memory: bool = False) -> list[Problem]:
        """All that keeps a GPU, or a part of one, from being offered. A machine without a driver has no problem."""
        found = [self._driver_problem] if self._driver_problem else []
        for number, gpu in enumerate(self.found):
            if gpu.fault:
                found.append(Problem(f"GPU {number} failed: {gpu.fault.cause}", gpu.fault.advice))
            elif gpu.model and not gpu.memory and not offers_gpu_memory:
                cause = f"GPU {number} has no memory of its own"
                found.append(Problem(cause, "for jobs that ask for gpuMemory, offer some with --gpu-memory"))
        found += self.split_problems()
        if self.installed and (unknown := self._select()[1]):
            cause = f"{VISIBLE_VARIABLE} names {unknown[0][:60]!r}, which is no device of this machine"
            found.append(Problem(cause, "compare with `nvidia-smi -L`"))
        return found

    def split_problems(self) -> list[Problem]:
        found = []
        for gpu in self.split:
            name = f"the MIG GPU {gpu.uuid or gpu.nvml_index}"
            if gpu.fault:
                found.append(Problem(f"{name} failed: {gpu.fault.cause}", gpu.fault.advice))
            elif not gpu.instances:
                advice = "create some with `nvidia-smi mig -cgi PROFILE -C`, or switch MIG off"
                found.append(Problem(f"{name} has no instance that the agent can use", advice))
        return found

    def _listed_by_kernel(self) -> list[Gpu]:
        if self.visible is None:
            return [Gpu(nvml_index=index) for index, _ in enumerate(_KERNEL_GPUS.glob("*"))]
        return [Gpu(nvml_index=int(entry)) if entry.isdecimal() else Gpu(entry) for entry in self.visible]

    def _number(self) -> None:
        """Other threads read the lists meanwhile, so each is replaced whole."""
        rest, found = self._select()[0], []
        self.split = [gpu for gpu in rest if gpu.is_split]
        for known in self.found:
            same = next((gpu for gpu in rest if _is_same(gpu, known)), None)
            rest = [gpu for gpu in rest if gpu is not same]
            if same is None:
                found.append(known._replace(fault=_MISSING, handle=None))
            else:
                found.append(same._replace(uuid=same.uuid or known.uuid, fault=_SPLIT if same.is_split else same.fault))
        found += [gpu for gpu in rest if not gpu.is_split]
        while found and found[-1].is_split:
            found.pop()
        is_disturbed = any(gpu.fault or gpu.is_split for gpu in (*self.installed, *found))
        self._needs_uuids |= is_disturbed or not all(entry.isdecimal() for entry in self.visible or ())
        self.found = found

    def _select(self) -> tuple[list[Gpu], list[str]]:
        """The GPUs that `visible` names, each with only the named instances, and the entries that name nothing.

        As in CUDA, the list ends at an entry that makes no sense. It goes on after an unknown UUID, since that may be
        a GPU that is lost.
        """
        if self.visible is None or not self.installed:
            return self.installed, []
        selected: dict[object, Gpu] = {}
        unknown = []
        for entry in self.visible:
            named = [part for gpu in self.installed if (part := _named_part(gpu, entry))]
            if len(named) == 1 and self._instances_are_gpus and entry.startswith("MIG-"):
                selected[entry] = Gpu(named[0].instances[0].uuid, minor=named[0].minor, fault=named[0].fault)
            elif len(named) == 1:
                before = selected.get(named[0].nvml_index, Gpu()).instances
                instances = tuple(dict.fromkeys(before + named[0].instances))
                selected[named[0].nvml_index] = named[0]._replace(instances=instances)
            elif not named and entry.startswith(("GPU-", "MIG-") if self._instances_are_gpus else "GPU-"):
                selected[entry] = Gpu(entry, fault=_MISSING)
            else:
                unknown.append(entry)
                if not entry.startswith("MIG-"):
                    break
        return list(selected.values()), unknown


def utilisation_of(gpus: Sequence[int], share: int, devices: Sequence[float | None]) -> float | None:
    """How busy a job's share is. A shared GPU cannot tell whose work it does, so each job is credited with it all."""
    known = [usage for gpu in gpus if gpu < len(devices) and (usage := devices[gpu]) is not None]
    return min(fmean(known) * MILLI / share, 1) if len(known) == len(gpus) else None


def _visible() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES. As in CUDA, the list ends at a blank or negative entry."""
    if VISIBLE_VARIABLE not in os.environ:
        return None
    entries = map(str.strip, os.environ[VISIBLE_VARIABLE].split(","))
    return list(takewhile(lambda entry: entry and not entry.startswith("-"), entries))


def _named_part(gpu: Gpu, entry: str) -> Gpu | None:
    """An entry is an index, the start of a UUID, or the older name of an instance, MIG-GPU-UUID/GI/CI."""
    if entry == str(gpu.nvml_index) or gpu.uuid.startswith(entry):
        return gpu
    named = tuple(_named_instances(gpu, entry))
    return gpu._replace(instances=named) if len(named) == 1 else None


def _named_instances(gpu: Gpu, entry: str) -> Iterable[Instance]:
    parent, *ids = entry.removeprefix("MIG-").split("/")
    for instance in gpu.instances:
        if instance.uuid.startswith(entry) or (gpu.uuid.startswith(parent) and ids == list(map(str, instance.ids))):
            yield instance


def _is_same(gpu: Gpu, known: Gpu) -> bool:
    """A GPU that could not be read is known by its index, or by the start of a UUID with which the admin named it."""
    if gpu.uuid and known.uuid:
        return gpu.uuid.startswith(known.uuid) or known.uuid.startswith(gpu.uuid)
    return gpu.nvml_index == known.nvml_index
