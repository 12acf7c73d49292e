"""`auto|cpu|gpu`, and the fallback. A stand-in for the GPU runs the CPU's kernels, and fails on request."""

import logging
import os
import subprocess
import sys
from itertools import count

import pytest

from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion_engine import Mode, Scheduler, describe_backend, plan, warm_up
from apportion_engine.scoring import backends, cpu, crossover
from apportion_engine.scoring.backends import GPU_FROM_NODES, choose_backend
from apportion_placement import service
from tests.unit.scoring.clusters import POLICIES, Shard, random_file


class DeviceError(Exception):
    pass


class Device:
    """Call number `fails_at` does its work and then fails, as a lost read-back would. So does every later one."""

    xp = cpu.xp

    def __init__(self):
        self.calls, self.fails_at = [], None
        self.costs, self.now = {}, 0
        for name in ("write", "load", "fill", "place"):
            setattr(self, name, self._kernel(name))

    def clock(self):
        """Some time passes between readings, plus what the device's calls cost more than the CPU's."""
        self.now += 10
        return self.now

    def _kernel(self, name):
        def call(*arguments):
            result = getattr(cpu, name)(*arguments)
            self.calls.append(name)
            self.now += self.costs.get(name, -0.1)
            if self.fails_at is not None and len(self.calls) > self.fails_at:
                raise DeviceError("cudaErrorLaunchFailure\nand a long explanation")
            return result

        return call


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setitem(sys.modules, "apportion_engine.scoring.gpu", device := Device())
    monkeypatch.setattr(backends, "gpu_problem", lambda: None)
    monkeypatch.setattr(backends, "GPU_FROM_NODES", 10)
    return device


@pytest.mark.parametrize(
    ("before", "problem"),
    [
        ("import sys; sys.modules['cupy'] = None", "CuPy is not installed (it comes with the extra cuda12 or cuda13)"),
        ("import cupy", "no usable CUDA device (cuda"),
    ],
)
def test_gpu_without_a_usable_device_is_a_clear_error(before, problem, tmp_path):
    if before == "import cupy":
        pytest.importorskip("cupy", reason="needs CuPy, from the extra cuda12 or cuda13")
    (file := tmp_path / "cluster.yaml").write_text("queues: [{name: all}]")
    code = f"{before}; from apportion_cli.main import main; main()"
    command = [sys.executable, "-c", code, "plan", file, "--scoring", "gpu"]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"error: cannot score on a GPU: {problem}")
    assert done.stderr.endswith("Use --scoring auto or cpu.\n")
    assert done.stderr.count("\n") == 1


def test_warming_up_refuses_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(backends, "gpu_problem", lambda: "no driver")
    with pytest.raises(BadInputError, match="cannot score on a GPU: no driver"):
        warm_up("gpu")


@pytest.mark.parametrize(
    ("asked", "nodes", "problem", "path", "words"),
    [
        ("cpu", GPU_FROM_NODES, None, "cpu", "scoring on the CPU with Numba"),
        ("gpu", 1, None, "gpu", "scoring on the GPU with CuPy"),
        (
            "auto",
            GPU_FROM_NODES,
            None,
            "gpu",
            "scoring on the GPU with CuPy wherever it proves faster than the CPU (auto)",
        ),
        ("auto", GPU_FROM_NODES, "no driver", "cpu", "scoring on the CPU with Numba (auto: no driver)"),
        (
            "auto",
            GPU_FROM_NODES - 1,
            None,
            "cpu",
            f"scoring on the CPU with Numba (auto: a GPU is tried from {GPU_FROM_NODES:,} nodes in a shard)",
        ),
    ],
)
def test_the_choice_is_told(asked, nodes, problem, path, words, monkeypatch):
    monkeypatch.setattr(backends, "gpu_problem", lambda: problem)
    assert (choose_backend(asked, nodes), describe_backend(asked, nodes)) == (path, words)


def test_auto_leaves_the_gpu_alone_for_a_small_shard(device, monkeypatch):
    monkeypatch.setattr(backends, "gpu_problem", lambda: pytest.fail("looked for a GPU"))
    warm_up("auto")
    shard = Shard(random_file(0, "defrag", nodes=9, jobs=20), "auto", device.clock)
    assert shard.fitting()
    assert (shard.scorer.backend, device.calls) == ("cpu", [])


@pytest.mark.parametrize("policy", POLICIES)
def test_auto_loses_no_decision_wherever_the_gpu_fails(policy, device, monkeypatch):
    file = random_file(0, policy, nodes=12, jobs=8)
    expected = list(Shard(file, "cpu").churn(0, rounds=4, batch=10))
    monkeypatch.setattr(crossover, "_SINGLES", 1)
    for device.fails_at in count():
        device.calls.clear()
        shard = Shard(file, "auto", device.clock)
        assert list(shard.churn(0, rounds=4, batch=10)) == expected
        if len(device.calls) <= device.fails_at:
            break
        assert (shard.scorer.backend, shard.scorer.problem) == ("cpu", "the GPU failed (cudaErrorLaunchFailure)")
        assert len(device.calls) == device.fails_at + 1
    assert (shard.scorer.backend, shard.scorer.problem) == ("gpu", None)
    assert set(device.calls) == {"write", "load", "fill", "place"}


@pytest.mark.parametrize("slow", ["fill", "place", "load"])
def test_auto_stays_on_the_cpu_if_the_gpu_is_slower_at_anything(device, slow):
    device.costs[slow] = 1
    shard = Shard(random_file(0, "defrag", nodes=12, jobs=8), "auto", device.clock)
    assert shard.fitting()
    timed = len(device.calls)
    assert shard.fitting()
    assert (shard.scorer.backend, len(device.calls)) == ("cpu", timed)
    assert timed


def test_gpu_does_not_fall_back(device):
    device.fails_at = 0
    with pytest.raises(DeviceError):
        Shard(random_file(0, "defrag", nodes=12, jobs=8), "gpu").fitting()


def test_a_plan_survives_a_failure_half_way_and_warns(device):
    cluster, warnings = Cluster.model_validate(random_file(0, "defrag", nodes=12, jobs=150)), []
    expected = plan(cluster, "auto", warnings.append, device.clock)
    assert not warnings
    device.fails_at = len(device.calls) * 2 - 3
    assert plan(cluster, "auto", warnings.append, device.clock) == expected
    assert warnings == ["shard default: scored on the CPU: the GPU failed (cudaErrorLaunchFailure)"]


def test_placement_logs_each_change_of_path_once(device, caplog):
    file = random_file(0, "defrag", nodes=12, jobs=30)
    scheduler = Scheduler(Shard(file, "cpu").state, Mode.LIVE, "auto", device.clock)
    expected = service._round("east", Scheduler(Shard(file, "cpu").state, Mode.LIVE))
    assert expected
    with caplog.at_level(logging.INFO, service.__name__):
        for device.fails_at in (None, None, 0, 0):
            assert service._round("east", scheduler) == expected
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("INFO", "shard east: scoring on the GPU, with 12 nodes"),
        ("WARNING", "shard east: scoring on the CPU from now on: the GPU failed (cudaErrorLaunchFailure)"),
    ]
