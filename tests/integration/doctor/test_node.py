"""`apportion doctor` on a node. NVML, the engines, /sys and systemd are stand-ins."""

import json
import os
import shutil
import signal
import subprocess
import time

import psutil
import pynvml
import pytest

from apportion_agent.checkup import host, people
from apportion_agent.fingerprint import devices
from apportion_agent.fingerprint.cgroups import Cgroups
from apportion_ops.doctor import clocks
from apportion_ops.servers import programs
from tests.support.fake_nvml import LOST, Device, FakeNvml, spark
from tests.support.up import is_alive
from tests.support.waiting import wait_until

A, B = "GPU-00000000-0000-0000-0000-00000000000a", "GPU-00000000-0000-0000-0000-00000000000b"
LIBCUDA = r"""
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return getenv("INIT") ? atoi(getenv("INIT")) : 0; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0; }
int cuDeviceGetCount(int *count) { *count = getenv("COUNT") ? atoi(getenv("COUNT")) : 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = atoi(getenv("CUDA_VISIBLE_DEVICES")); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { uuid[15] = 10 + (getenv("SWAP") ? 1 - device : device); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuMemAlloc_v2(void **memory, size_t bytes) { *memory = malloc(bytes); return 0; }
int cuMemsetD32_v2(unsigned *memory, unsigned word, size_t count) { while (count--) memory[count] = word; return 0; }
int cuMemcpyDtoH_v2(void *to, void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
"""


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    """A machine without NVIDIA's library, until `nvml(device...)` installs some GPUs."""
    library = FakeNvml(monkeypatch)
    library.init_error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    library.missing_functions = "SystemGetCudaDriverVersion", "SystemGetDriverVersion"
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: (library.init_error and fail()) or len(library.devices))

    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)

    def install(*gpus, init_error=0):
        library.devices, library.init_error = list(gpus), init_error

    return install


@pytest.fixture
def card(write, root):
    def card(slot=1, driver="nvidia", kind="0x030200"):
        folder = write(f"sys/bus/pci/devices/0000:0{slot}:00.0/vendor", "0x10de\n").parent
        (folder / "class").write_text(kind)
        (folder / "driver").symlink_to(root / "drivers" / driver)

    return card


@pytest.fixture
def program(write, root, monkeypatch):
    """The PATH has only these programs, so no real engine is asked."""
    monkeypatch.setenv("PATH", str(root / "bin"))
    return lambda name, script="": write(f"bin/{name}", f"#!/bin/sh\n{script}\n")


def test_what_a_machine_lacks_is_skipped_and_nothing_is_created(node, root, home):
    said = node()
    assert said.having("skipped") >= {"driver", "gpus", "containers", "container-gpus", "infiniband", "systemd"}
    assert not said.having("problem")
    assert "can be created" in said["work-folder"]
    assert [*root.iterdir(), *home.iterdir()] == []


def test_healthy_gpus_are_named_with_the_driver(node, nvml, card, monkeypatch):
    nvml(Device(A), Device(B, instances={0: "3g.40gb", 2: "3g.40gb"}))
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12040)
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "550.54")
    card(1), card(2), card(3, kind="0x068000"), card(4, "vfio-pci")  # An NVSwitch, and a GPU for a guest.
    said = node()
    assert said.all("driver") == ["ok: NVIDIA 550.54, for CUDA up to 12.4"]
    assert said.all("gpus") == ["ok: 1 x H100 (80Gi), 2 x nvidia.com/mig-3g.40gb"]
    assert "gpu 1, nvidia.com/mig-3g.40gb 2" in said["offer"]


@pytest.mark.parametrize(
    ("error", "driver", "words"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "none", "libnvidia-ml.so.1, is missing -> install"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "nvidia", "restart the machine"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "nouveau", "blacklist"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "nvidia", "/dev/nvidia*"),
        (0, "nvidia", "NVML lists none"),
    ],
)
def test_a_card_without_a_working_driver_is_a_problem_unless_it_is_not_wanted(node, nvml, card, error, driver, words):
    nvml(init_error=error)
    card(driver=driver)
    assert (said := node()["driver"]).startswith("problem")
    assert words in said
    assert node("--gpu", "0")["driver"].startswith("skipped")


@pytest.mark.parametrize(
    ("second", "start"),
    [
        (Device(B, broken=LOST), "problem: GPU 1 failed"),
        (Device(B, ecc_errors=2), "problem: GPU 1 failed: it has had uncorrectable"),
        (Device(B, instances={}), f"warning: the MIG GPU {B} has no instance"),
        (Device(B, mig_is_pending=True), "warning: a change of MIG mode"),
        (spark(), "warning: GPU 1 has no memory of its own"),
    ],
)
def test_a_fault_of_one_gpu_leaves_the_other_healthy(node, nvml, second, start):
    nvml(Device(A, "A100"), second)
    first, fault = node().all("gpus")
    assert first.startswith("ok: 1 x A100")
    assert fault.startswith(start)


def test_when_no_gpu_can_be_read_the_driver_is_blamed(node, nvml):
    nvml(*(Device(it, broken=pynvml.NVML_ERROR_UNKNOWN) for it in (A, B)))
    assert (said := node())["driver"].startswith("problem: no GPU can be read")
    assert said.all("gpus") == ["skipped: NVML can read none"]


def test_a_card_that_nvml_does_not_list(node, nvml, card):
    nvml(Device(A))
    card(1), card(2)
    assert node()["driver"].startswith("warning: the PCI bus has 2 NVIDIA GPUs, but NVML lists only 1")


def test_device_files_are_tried_as_the_user_of_jobs(node, nvml, write):
    nvml(Device(A))
    write("dev/nvidiactl", mode=0o600), write("dev/nvidia0", mode=0o600)
    assert "nvidia-uvm: missing" in node()["gpu-access"]
    write("dev/nvidia-uvm", mode=0o600)
    assert node()["gpu-access"].startswith("ok")
    if not os.geteuid():
        said = node("--user", "nobody")
        assert said["gpu-access"].startswith("problem: jobs run as nobody, who cannot open")
        assert said["work-folder"].startswith("problem: jobs run as nobody, who cannot enter")


@pytest.mark.parametrize(
    ("fault", "words"),
    [(lambda: time.sleep(600), "no answer within 2 s"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "crashed")],
)
def test_a_driver_that_hangs_or_crashes_stops_no_other_check(node, monkeypatch, fault, words):
    monkeypatch.setattr(pynvml, "nvmlInit", fault)
    said = node("--timeout", "1")
    assert words in said["driver"]
    assert "nvidia-smi" in said["driver"]
    assert said["offer"].startswith("skipped")
    assert said["work-folder"].startswith("ok")


def test_an_unforeseen_error_shows_neither_a_traceback_nor_its_text(node, monkeypatch):
    monkeypatch.setattr(Cgroups, "inspect", lambda _: {}["hunter2"])
    said = node()
    assert said["cgroups"].startswith("problem: cannot check it (KeyError in test_node.py")
    assert "hunter2" not in said.output


def test_an_engine_that_hangs_is_killed(node, program, root):
    program("docker", f"echo $$ > {root}/pid; exec /bin/sleep 600")
    assert node("--timeout", "1", engine="docker")["containers"].startswith("problem: no answer within 2 s")
    pid = int((root / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)))


def test_a_broken_engine_is_a_problem_only_if_the_agent_would_refuse_to_start(node, program):
    assert node(engine="auto")["containers"].startswith("skipped")
    program("docker", "echo 'permission denied' >&2; exit 1")
    assert node(engine="auto")["containers"].startswith("warning: `docker ps` does not work for this user ('permission")
    assert node(engine="docker")["containers"].startswith("problem")
    program("docker")
    assert node("--mount", "/no/such", engine="docker")["containers"].startswith("problem: cannot mount '/no/such'")


def test_docker_needs_the_hook_and_without_root_one_setting(node, nvml, program, write):
    nvml(Device(A))
    program("docker")
    assert "install NVIDIA's Container Toolkit" in node(engine="docker")["container-gpus"]
    program("nvidia-container-runtime-hook")
    assert node(engine="docker")["container-gpus"].startswith("ok")
    program("docker", f"echo '{json.dumps({'SecurityOptions': ['name=rootless']})}'")
    write("config.toml", "#no-cgroups = true\n")
    assert "rootless Docker answers" in (said := node(engine="docker"))["containers"]
    assert "no-cgroups=true" in said["container-gpus"]
    write("config.toml", "[nvidia-container-cli]\nno-cgroups = true\n")
    assert node(engine="docker")["container-gpus"].startswith("ok")


def test_podman_needs_a_current_cdi_spec_with_the_names_that_the_agent_uses(node, nvml, program, write, root):
    def check(*names):
        edits = {"mounts": [{"hostPath": str(root / "libcuda.so.550")}]}
        spec = {"kind": "nvidia.com/gpu", "devices": [{"name": it} for it in names], "containerEdits": edits}
        write("cdi/nvidia.json", json.dumps(spec))
        return node(engine="podman")["container-gpus"]

    nvml(Device(A), Device(B))
    program("podman")
    write("cdi/junk.yaml", "[1, {"), write("cdi/list.yaml", "[1]"), write("cdi/other.yaml", "kind: amd.com/gpu")
    assert node(engine="podman")["container-gpus"].startswith("problem: no CDI spec in")
    assert "no CDI spec has nvidia.com/gpu=1," in check("0", "all")
    assert "is out of date" in check("0", "1")
    write("libcuda.so.550")
    assert check("0", "1").startswith("ok")
    nvml(Device(A), Device(B, broken=LOST))
    assert f"nvidia.com/gpu={A}" in check("0", "1")


def test_infiniband(node, write, root, monkeypatch):
    monkeypatch.setattr(devices, "_DEV", root / "dev")
    monkeypatch.setattr(host.resource, "getrlimit", lambda _: (-1, -1))
    write("ib/mlx5_0/ports/1/state", "1: DOWN\n")
    faults = node("--config", write("agent.yaml", "memlock: 8Mi")).all("infiniband")
    assert [it.split()[1:3] for it in faults] == [["no", "port"], ["containers", "get"], ["jobs", "may"]]
    write("ib/mlx5_1/ports/1/state", "4: ACTIVE\n"), write("dev/infiniband/uverbs1")
    assert node()["infiniband"] == "ok: 1 of 2 ports active: mlx5_1/1"


def test_the_unit_must_delegate_and_spare_its_jobs(node, program, write):
    write("systemd/any")
    program("systemctl", r"printf 'LoadState=loaded\nActiveState=failed\nDelegate=no\nKillMode=control-group\n'")
    assert [it.split()[3] for it in node().all("systemd")] == ["Delegate=yes,", "KillMode=process,", "failed,"]
    program("systemctl", r"printf 'LoadState=loaded\nActiveState=active\nDelegate=yes\nKillMode=process\n'")
    assert node()["systemd"].startswith("ok")


def test_missing_cgroups_are_a_warning_that_can_fail_a_script(node, call, root, monkeypatch):
    monkeypatch.setattr(host, "Cgroups", lambda: Cgroups(root))
    assert node()["cgroups"].startswith("warning: no cgroup controller for cpuset, cpu, memory, pids")
    call("doctor", "node", "--container-engine", "none", "--fail-on", "warning", status=4)


@pytest.mark.parametrize(
    ("text", "check", "start"),
    [
        ("pressure: {disk: 100%}", "work-folder", "problem"),
        ("workDir: /dev/null/x", "work-folder", "problem"),
        ("user: no-such-user", "job-user", "problem: this machine has no user"),
        ("resources: {fpga: 50%}", "offer", "problem: fpga: none was found"),
        ("resources: {cpu: 9000}", "offer", "warning: offering 9000 cpu, but found only"),
        ("resources: {gpu: 8}", "offer", "warning: offering 8 gpu, but found none"),
        ("pressure: {memory: 100%}", "offer", "warning: short of memory"),
        ("wrokDir: /tmp", "agent-settings", "problem"),
    ],
)
def test_the_agents_file_counts(doctor, write, text, check, start):
    said = doctor("--config", write("agent.yaml", f"containerEngine: none\n{text}"))
    assert said[check].startswith(start)
    assert said["nats"].startswith("skipped: there is no cluster yet")


@pytest.mark.skipif(os.geteuid(), reason="only root can run jobs as people")
def test_it_says_whether_jobs_can_run_as_people(node, monkeypatch):
    said = node("--work-dir", "/var/tmp", "--min-uid", "500")
    assert said["people"] == "ok: personal jobs run as their own accounts, from uid 500 up"
    assert node()["people"].startswith("warning: not every account can enter")
    monkeypatch.setattr(people, "_UNIT_CREDENTIAL", "/etc/passwd")
    assert node("--work-dir", "/var/tmp")["people"].startswith("problem: every job can read the credential in")
    monkeypatch.setattr(os, "geteuid", lambda: 65534)
    assert node()["people"] == "skipped: an agent that is not root refuses all personal jobs"


def test_on_a_worker_it_reads_the_files_of_the_unit(doctor, write, root, nvml, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PATH": os.defpath, "HOME": str(root), "APPORTION_HOME": str(root / "lib")})
    nvml(Device(A), Device(B))
    write("etc/agent.yaml", "{name: gpu-07, containerEngine: none}")
    write(
        "etc/agent.env",
        '# No address yet.\nAPPORTION_NATS_URL=\nCUDA_VISIBLE_DEVICES="1"',
    )
    said = doctor()
    assert "node gpu-07" in said["offer"]
    assert said["gpus"] == "ok: 1 x H100 (80Gi), within CUDA_VISIBLE_DEVICES"
    assert said["nats"].startswith("problem: there is no address")
    assert said["programs"].startswith("skipped")


def test_a_fresh_machine_is_told_what_up_needs(doctor, program, root, monkeypatch):
    monkeypatch.setattr(programs, "_DEBIAN_POSTGRES", root)
    program("nats-server", "echo 'nats-server: v2.10.1'")
    nats, postgres = doctor().all("programs")
    assert nats == "ok: nats-server: v2.10.1"
    assert postgres.startswith("problem: postgresql is not installed")
    assert "apt-get install -y postgresql" in postgres


def test_an_unsynchronised_clock_matters_only_with_other_machines(node, monkeypatch):
    monkeypatch.setattr(clocks, "_kernel_error_us", lambda: 16_000_000)
    assert node()["clock"].startswith("ok: not synchronised")
    monkeypatch.setenv("APPORTION_NATS_URL", "nats://head.invalid")  # `doctor node` contacts no server.
    assert node()["clock"].startswith("warning")


def test_text_from_outside_stays_text(call, root, nvml):
    nvml(Device(A, "H100\x1b[2J\nok"), Device(B, broken=LOST))
    lines = call("doctor", "node", "--container-engine", "none", status=4).out.splitlines()
    assert "\x1b" not in "".join(lines)
    at = next(number for number, line in enumerate(lines) if line.startswith("problem  gpus"))
    assert r"H100\x1b[2J\nok" in lines[at - 1]
    assert lines[at + 1].lstrip().startswith("to do: look for its Xid")


@pytest.mark.parametrize("line", ["--image busybox", "cluster --run-trial-jobs", "cluster --gpu 1", "--timeout 0"])
def test_options_that_make_no_sense_are_refused(call, root, line):
    assert not call("doctor", *line.split(), status=2).out


def test_a_trial_without_gpus_runs_one_job_and_leaves_nothing(node, root, home):
    assert node("--run-trial-jobs")["trial"] == f"ok: a process without a GPU: it ran as uid {os.geteuid()}"
    assert [*(root / "work").iterdir(), *home.iterdir()] == []
    assert "there is no engine" in node("--run-trial-jobs", "--image", "busybox")["trial"]


@pytest.mark.parametrize(
    ("variable", "words"),
    [
        ("NONE=1", f"ok: a process on GPU 1: CUDA wrote and read the memory of {B}"),
        ("INIT=802", "cuInit failed with CUDA_ERROR_SYSTEM_NOT_READY (802) -> start nvidia-fabricmanager"),
        ("COUNT=2", "it was given one GPU, but CUDA sees 2"),
        ("SWAP=1", f"problem: a process on GPU 1 was given {B}, but"),
    ],
)
def test_a_trial_opens_each_gpu_through_cuda(node, nvml, write, root, monkeypatch, variable, words):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, to build a stand-in for libcuda")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", root / "libcuda.so.1", write("cuda.c", LIBCUDA)], check=True)
    monkeypatch.setattr("apportion_ops.doctor.examination.find_spec", lambda _: None)
    nvml(Device(A), Device(B))
    _, second = node("--run-trial-jobs", "--env", f"LD_LIBRARY_PATH={root}", "--env", variable).all("trial")
    assert words in second


def test_a_trial_in_a_container_says_what_the_engine_said(node, nvml, program, monkeypatch):
    monkeypatch.setattr("apportion_ops.doctor.examination.find_spec", lambda _: None)
    nvml(Device(A))
    program("docker", "[ $1 = run ] || exit 0; echo 'could not select device driver' >&2; exit 125")
    said = node("--run-trial-jobs", "--image", "busybox", engine="docker")["trial"]
    assert said.startswith("problem: a container on GPU 0 failed with status 125")
    assert said.endswith("install NVIDIA's Container Toolkit, and then restart Docker")
