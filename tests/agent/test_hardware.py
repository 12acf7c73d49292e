import os
from types import SimpleNamespace

import pynvml
import pytest

from apportion.cluster import Node
from apportion.errors import BadInputError
from apportion_agent.hardware import gauge, measure
from apportion_agent.meter import Meter
from apportion_runtime.node_messages import Launch

GIB = 1 << 30


@pytest.fixture(autouse=True)
def two_big_gpus_and_a_small_one(monkeypatch):
    devices = [("GPU-aa", "H100", 80 * GIB), ("GPU-bb", "H100", 80 * GIB), ("GPU-cc", "L4", 24 * GIB)]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": devices.__len__,
        "nvmlDeviceGetHandleByIndex": devices.__getitem__,
        "nvmlDeviceGetUUID": lambda device: device[0],
        "nvmlDeviceGetName": lambda device: device[1],
        "nvmlDeviceGetMemoryInfo": lambda device: SimpleNamespace(total=device[2]),
    }.items():
        monkeypatch.setattr(pynvml, name, function)


def gpus_of(node):
    return node.model_dump()["resources"].get("gpu"), node.model_dump()["gpuMemory"], node.labels.get("gpu-model")


@pytest.mark.parametrize(
    ("visible", "override", "expected"),
    [
        (None, None, (3, "24Gi", None)),
        (None, 2, (2, "80Gi", "H100")),
        (None, 0, (None, None, None)),
        ("2", None, (1, "24Gi", "L4")),
        ("GPU-b,0,9,2", None, (2, "80Gi", "H100")),
        ("", None, (None, None, None)),
        ("-1", 4, (4, None, None)),
    ],
)
def test_the_gpus_on_offer(monkeypatch, tmp_path, visible, override, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus_of(measure(Node(name="n"), override, tmp_path)) == expected


def test_without_a_driver_there_are_no_gpus(monkeypatch, tmp_path):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    node = measure(Node(name="n"), None, tmp_path)
    assert set(node.resources) == {"cpu", "memory", "disk"}
    assert node.resources["cpu"].value == 1000 * len(os.sched_getaffinity(0))


def test_more_gpus_than_the_agent_is_confined_to_are_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(BadInputError, match="names only 1"):
        measure(Node(name="n"), 2, tmp_path)


def test_utilisation_follows_the_visible_gpus_and_is_unknown_where_nvml_has_none(monkeypatch):
    def rates(uuid):
        if uuid == "GPU-bb":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu={"GPU-aa": 80, "GPU-cc": 10}[uuid])

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", rates)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0,1")
    places = {
        "two": ([0, 1], 1000),
        "half": ([0], 500),
        "busy half": ([1], 500),
        "mig": ([1, 2], 1000),
        "unreal": ([3], 1000),
    }
    launches = [Launch(job, "q", 0, 1, [], gpus, 0, None, None, 0, share, 0.5) for job, (gpus, share) in places.items()]
    with gauge() as read:
        readings = {it.job: (it.gpus, it.usage) for it in Meter(read).read(launches)}
    assert readings == {"two": (2000, pytest.approx(0.45)), "half": (500, 0.2), "busy half": (500, 1)}
