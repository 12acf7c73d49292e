import os
import shutil
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from apportion.errors import BadInputError
from apportion_agent.fingerprint import hardware
from apportion_agent.fingerprint.cgroups import Cgroups
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.sync.utilisation import UtilisationSampler
from apportion_protocol.node_messages import Launch
from tests.support.agent_rig import settings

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


def offered(**given):
    with Gpus.open() as gpus:
        found = {"cpu": 64_000, "memory": 400 * GIB, "disk": 1000 * GIB, "network": 0, "gpu": 1000 * len(gpus.found)}
        return hardware.offer(settings(**given), found, gpus, None)


def gpus_of(node):
    return node.model_dump()["resources"].get("gpu"), node.model_dump()["gpuMemory"], node.labels.get("gpu-model")


@pytest.mark.parametrize(
    ("visible", "override", "expected"),
    [
        (None, None, (3, "24Gi", None)),
        (None, 2, (2, "80Gi", "H100")),
        (None, "70%", (2, "80Gi", "H100")),
        (None, 0, (None, None, None)),
        ("2", None, (1, "24Gi", "L4")),
        ("GPU-b,0,9,2", None, (2, "80Gi", "H100")),
        ("", None, (None, None, None)),
        ("-1", 4, (4, None, None)),
    ],
)
def test_the_gpus_on_offer(monkeypatch, visible, override, expected):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus_of(offered(resources={"gpu": override})) == expected


def test_without_a_driver_there_are_no_gpus(monkeypatch, tmp_path):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    with Gpus.open() as gpus:
        found = hardware.measure(Cgroups(tmp_path), gpus, tmp_path, 0)
    assert (found["gpu"], found["cpu"]) == (0, 1000 * len(os.sched_getaffinity(0)))
    assert found["memory"] == psutil.virtual_memory().total
    assert 0 < found["disk"] < shutil.disk_usage(tmp_path).total


def test_more_gpus_than_the_agent_can_see_are_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(BadInputError, match="names only 1"):
        offered(resources={"gpu": 2})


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
    with Gpus.open() as gpus:
        readings = {it.job: (it.gpus, it.utilisation) for it in UtilisationSampler(gpus.utilisation).read(launches)}
    assert readings == {"two": (2000, pytest.approx(0.45)), "half": (500, 0.2), "busy half": (500, 1)}


def test_part_of_the_machine_stays_with_the_system_unless_the_admin_says_otherwise():
    assert offered().model_dump()["resources"] == {"cpu": 64, "memory": "380Gi", "disk": "900Gi", "gpu": 3}
    resources = {"cpu": "75%", "memory": "1Ti", "disk": "10%", "network": "10Gbit", "fpga": 2}
    node = offered(resources=resources, shared_cpu={"cores": "30%", "overcommit": 4}, node_class="a", gpu_memory="50%")
    assert node.model_dump()["resources"] == resources | {"cpu": 48, "disk": "100Gi", "gpu": 3}
    assert node.model_dump()["sharedCpu"] == {"cores": 14, "overcommit": 4}
    assert (node.all_labels["class"], node.gpu_memory.value) == ("a", 12 * GIB)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"resources": {"network": "50%"}}, "network: none was found"),
        ({"shared_cpu": {"cores": 65}}, "which is only 64"),
        ({"shared_cpu": {"cores": "1%"}}, "less than one"),
        ({"shared_cpu": {"overcommit": 2}}, "overcommit needs a shared CPU pool"),
    ],
)
def test_an_offer_that_the_machine_cannot_make_is_refused(given, problem):
    with pytest.raises(BadInputError, match=problem):
        offered(**given)


def test_a_lost_gpu_or_one_with_bad_memory_fails_and_the_others_keep_their_numbers(monkeypatch):
    trouble = {"GPU-aa": pynvml.NVML_ERROR_NOT_SUPPORTED, "GPU-bb": None, "GPU-cc": pynvml.NVML_ERROR_TIMEOUT}
    errors = {"GPU-bb": 0}

    def ecc_errors(uuid, *_):
        if trouble[uuid]:
            raise pynvml.NVMLError(trouble[uuid])
        return errors[uuid]

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEccErrors", ecc_errors)
    with Gpus.open() as gpus:
        assert (gpus.faults(), gpus.names([2])) == ({}, ["2"])
        trouble["GPU-aa"], errors["GPU-bb"] = pynvml.NVML_ERROR_GPU_IS_LOST, 1
        assert (gpus.faults().keys(), gpus.names([2])) == ({0, 1}, ["GPU-cc"])


def test_a_gpu_that_is_lost_before_the_agent_starts_hides_no_other(monkeypatch):
    def name(device):
        if device[0] == "GPU-cc":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return device[1]

    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", name)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEccErrors", lambda *_: 0)
    assert gpus_of(offered()) == (3, "80Gi", "H100")
    with Gpus.open() as gpus:
        assert gpus.faults().keys() == {2}
