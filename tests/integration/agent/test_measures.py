"""What real processes have used."""

import asyncio
import sys

import pytest

from apportion_agent.drivers import processes
from apportion_agent.fingerprint.cgroups import Cgroups
from apportion_agent.fingerprint.gpus import Gpus
from tests.support.fake_nvml import Device, FakeNvml
from tests.support.registry_rig import launch, until

MIB = 1 << 20
WORK = "import time\nheld = b'x' * (60 << 20)\nwhile time.process_time() < 0.3: pass\n"


@pytest.fixture(params=["cgroups", "no cgroups"])
def node(request, node_with, monkeypatch):
    if request.param == "no cgroups":
        monkeypatch.setattr(Cgroups, "probe", lambda self, _: self)
    return node_with()


async def test_a_short_job_is_measured_without_its_file_cache_and_the_next_agent_knows(node):
    script = 'dd if=/dev/zero of=big bs=1M count=150; "$0" -S -c "$1"; true'
    await node.run("sh", "-c", script, sys.executable, WORK)
    node.restart()
    measure = node.driver.measure(1)
    assert measure.cpu_ms >= 290
    assert (60 * MIB < measure.peak_memory < 120 * MIB, measure.gpu_utilisation) == (True, None)


async def test_a_running_job_is_measured_with_all_its_processes(node):
    script = '(setsid "$0" -S -c "$1" &); exec "$0" -S -c "$1"'
    node.driver.start(1, launch("sh", "-c", script, sys.executable, f"{WORK}time.sleep(600)"))
    await until(lambda: (it := node.driver.measure(1)) and it.cpu_ms >= 560 and it.peak_memory > 120 * MIB)


async def test_a_job_that_never_started_has_no_measure(node_with):
    await (node := node_with()).run("no-such-program")
    assert node.driver.measure(1) is None


async def test_the_mean_of_its_gpus_survives_the_agent(node_with, monkeypatch):
    monkeypatch.setattr(processes, "_READ_GPUS_EVERY_S", 0)
    FakeNvml(monkeypatch, Device("GPU-aa"), Device("GPU-bb"))

    async def read(*readings):
        """Returns once the driver has taken them all."""
        left = list(readings)
        monkeypatch.setattr(gpus, "utilisation", lambda: left.pop(0))
        with pytest.raises(IndexError):
            await asyncio.wait_for(node.driver.keep_reading_gpus(), 60)

    with Gpus.open() as gpus:
        node = node_with(gpus=gpus)
        await node.shell("echo up; exec sleep 600", gpus=[0, 1])
        await read([1, 1], [1, 0], [None, 1])
        assert node.driver.measure(1).gpu_utilisation == 0.75
        node.restart()
        await read([0, 0])
    node.driver.stop(1)
    await node.end()
    assert node.driver.measure(1).gpu_utilisation == 0.5
