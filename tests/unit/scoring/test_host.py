"""kernels.cu and gpu.py against the CPU's kernels, without a GPU."""

import importlib.util
import platform
import shutil
import sys

import pytest

from apportion_engine import scoring
from apportion_engine.scoring import backends
from tests.unit.scoring.clusters import Shard, random_file, replicas_placed
from tests.unit.scoring.host import cupy_on_host

pytestmark = pytest.mark.skipif(
    not shutil.which("g++") or platform.libc_ver()[0] != "glibc", reason="needs g++, and glibc's coroutines"
)


@pytest.fixture(scope="module", autouse=True)
def gpu_on_host(tmp_path_factory):
    spec = importlib.util.spec_from_file_location("apportion_engine.scoring.gpu", f"{scoring.__path__[0]}/gpu.py")
    gpu = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy_on_host(tmp_path_factory.mktemp("kernels")))
        patch.setitem(sys.modules, spec.name, gpu)
        patch.setattr(backends, "gpu_problem", lambda: None)
        spec.loader.exec_module(gpu)
        yield


@pytest.mark.parametrize(
    ("policy", "nodes", "gpus"),
    [("defrag", 2, None), ("defrag", 161, None), ("defrag", 5, 70), ("binpack", 33, None), ("spread", 33, None)],
)
def test_the_cuda_kernels_decide_as_the_cpu(policy, nodes, gpus):
    file = random_file(nodes, policy, nodes, jobs=120, gpus=gpus)
    on_host = Shard(file, "gpu")
    expected = list(Shard(file, "cpu").churn(0, rounds=6, batch=60))
    assert list(on_host.churn(0, rounds=6, batch=60)) == expected
    assert on_host.scorer.backend == "gpu"
    assert replicas_placed(expected) > 0
