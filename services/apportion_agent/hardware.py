"""What this machine has to offer."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import psutil
import pynvml
from pydantic import ValidationError

from apportion.amounts import CPU, DISK, GPU, MEMORY
from apportion.cluster import Node
from apportion.errors import BadInputError
from apportion.model import describe
from apportion_agent.meter import Gauge

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
GPU_MODEL_LABEL = "gpu-model"
_log = logging.getLogger(__name__)


class Gpu(NamedTuple):
    uuid: str
    model: str
    memory: int


def visible_gpus() -> list[str] | None:
    """The devices that the agent itself is confined to, if it is. As for CUDA, a blank or negative entry ends them."""
    if VISIBLE_GPUS_VARIABLE not in os.environ:
        return None
    entries = map(str.strip, os.environ[VISIBLE_GPUS_VARIABLE].split(","))
    return list(takewhile(lambda entry: entry and not entry.startswith("-"), entries))


def build_node(**fields: object) -> Node:
    try:
        return Node.model_validate(fields)
    except ValidationError as error:
        raise BadInputError(describe(error)) from None


def measure(node: Node, gpus: int | None, work_folder: Path) -> Node:
    """`node` with this machine's resources. `gpus` overrides the number that is found."""
    visible = visible_gpus()
    if visible and gpus is not None and gpus > len(visible):
        raise BadInputError(
            f"cannot offer {gpus} GPUs: {VISIBLE_GPUS_VARIABLE} names only {len(visible)}; unset it, or offer fewer"
        )
    found = _confine(_installed_gpus(), visible)[:gpus]
    models = {gpu.model for gpu in found}
    resources = {
        CPU: len(os.sched_getaffinity(0)),
        MEMORY: psutil.virtual_memory().total,
        DISK: shutil.disk_usage(work_folder).total,
        GPU: (len(found) if gpus is None else gpus) or None,
    }
    return build_node(
        name=node.name,
        shard=node.shard,
        labels=({GPU_MODEL_LABEL: models.pop()} if len(models) == 1 else {}) | node.labels,
        resources=resources,
        gpu_memory=min((gpu.memory for gpu in found), default=None),
    )


@contextmanager
def gauge() -> Iterator[Gauge]:
    """NVML stays open, since opening it can take seconds."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield list
        return
    try:
        gpus = _confine(_installed_gpus(), visible_gpus())
        yield lambda: list(map(_utilisation, gpus))
    finally:
        pynvml.nvmlShutdown()


def _utilisation(gpu: Gpu) -> float | None:
    try:
        return int(pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)).gpu) / 100
    except pynvml.NVMLError:  # As for a GPU that is split by MIG.
        return None


def _confine(installed: list[Gpu], visible: list[str] | None) -> list[Gpu]:
    if visible is None:
        return installed
    confined = []
    for entry in visible:
        named = [gpu for index, gpu in enumerate(installed) if entry == str(index) or gpu.uuid.startswith(entry)]
        if len(named) != 1:
            break
        confined += named
    return confined


def _installed_gpus() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        try:
            return [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            _log.warning("found no GPUs: NVML says %s", error)
        return []


def _gpu(index: int) -> Gpu:
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = pynvml.nvmlDeviceGetMemoryInfo(device).total
    return Gpu(pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device), memory)
