"""Jobs with an image. Real engines are used where APPORTION_TEST_IMAGE names an image with a shell, as in infra/vm."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from apportion.errors import BadInputError
from apportion_protocol.node_messages import Report
from tests.support.waiting import eventually

IMAGE = os.environ.get("APPORTION_TEST_IMAGE")
MIB = 1 << 20


@pytest.fixture
def mock_engine(tmp_path, monkeypatch):
    """Installs a program that prints the arguments of `run`, and answers anything else with this status."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, status):
        (tmp_path / name).write_text(f'#!/bin/sh\n[ "$1" = run ] || exit {status}\nprintf "%s\\0" "$@"\n')
        (tmp_path / name).chmod(0o755)

    return install


@pytest.fixture(params=["docker", "podman"])
def real(request, node_with, monkeypatch, tmp_path):
    if not IMAGE:
        pytest.skip("needs Docker and Podman, and an image named in APPORTION_TEST_IMAGE; see infra/vm")
    monkeypatch.delenv("DOCKER_HOST")
    (tmp_path / "shared").mkdir()
    node = node_with(container_engine=request.param, mounts=[str(tmp_path / "shared")], resources={"cpu": 2})
    node.containers = lambda: subprocess.check_output([request.param, "ps", "--all", "--quiet"]).split()
    return node


async def test_an_engine_that_does_not_answer_is_not_offered(mock_engine, node_with, tmp_path):
    mock_engine("docker", 1)
    mock_engine("podman", 0)
    node = node_with(container_engine="auto", mounts=["/usr"])
    assert node.machine.node.labels["container-engine"] == "podman"
    env = {"TOKEN": "secret", "LD_PRELOAD": "/evil.so", "TEXT": "a\nb", "ssh_key": "c\nd", "TABS": "e\tf"}
    await node.run("--rm", "$x", image="busybox:1", env=env, gpus=[3], memory=64 * MIB)
    arguments = node.log().data.decode().split("\0")[:-1]
    assert arguments[-3:] == ["busybox:1", "--rm", "$x"]
    assert {"--device=nvidia.com/gpu=3", f"--memory={64 * MIB}", "--volume=/usr:/usr", "--env=TEXT=a\nb"} < {*arguments}
    assert "secret" not in " ".join(arguments)
    assert {"TOKEN=secret", "CUDA_VISIBLE_DEVICES=0"} < set((node.data_dir.folder(1) / "env").read_text().split())
    assert "--env=ssh_key" in arguments
    assert not any("TABS" in it for it in arguments)
    assert env.keys() & node.data_dir.attempt(1).spec.env.keys() == {"ssh_key"}


async def test_an_engine_that_the_admin_names_must_work(mock_engine, node_with):
    mock_engine("docker", 1)
    with pytest.raises(BadInputError, match="`docker ps` does not work"):
        node_with(container_engine="docker")


async def test_a_job_runs_in_its_image_within_its_limits(real, tmp_path):
    script = 'echo "$TEXT" $RANK >note; touch $TMPDIR/own; ls /tmp | grep own; echo err >&2; cd /sys/fs/cgroup; '
    script += "cat memory.max cpu.max; exit 5"
    terms = {
        "env": {"TEXT": " é # $x"},
        "workdir": str(tmp_path / "shared"),
        "memory": 64 * MIB,
        "cpu": 500,
        "replicas": 2,
    }
    assert await real.run("sh", "-c", script, image=IMAGE, **terms) == Report(1, "exited", 5)
    assert (real.log().data.decode(), real.log("stderr").data) == (f"own\n{64 * MIB}\n50000 100000\n", b"err\n")
    assert (tmp_path / "shared" / "note").read_text() == " é # $x 1\n"
    assert (real.containers(), list(Path(real.machine.scratch_root).iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("trap", "grace_ms", "status", "output"),
    [("echo saved; exit 3", 60_000, 3, b"up\nsaved\n"), ("", 500, 137, b"up\n")],
)
async def test_a_container_gets_sigterm_and_then_sigkill(real, trap, grace_ms, status, output):
    await real.shell(f"trap '{trap}' TERM; echo up; sleep 600 & wait", image=IMAGE, grace_ms=grace_ms)
    real.driver.stop(1)
    assert (await real.end(), real.log().data) == (Report(1, "exited", status), output)
    assert not real.containers()


@pytest.mark.parametrize(
    ("hog", "reason"),
    [
        ("tail /dev/zero; sleep 600", "memory request"),
        ("exec tail /dev/zero", "memory request"),
        ("dd if=/dev/zero of=/tmp/big bs=1M count=20; sleep 600", "disk request"),
        ("exec 3>/tmp/big; rm /tmp/big; dd if=/dev/zero bs=1M count=20 >&3; sleep 600", "disk request"),
    ],
)
async def test_a_hog_in_a_container_is_stopped(real, hog, reason):
    report = await real.run("sh", "-c", hog, image=IMAGE, memory=64 * MIB, disk=10 * MIB)
    assert (report.exit_code, reason in report.message, real.containers()) == (137, True, [])


async def test_a_container_makes_way_for_a_dedicated_job_and_goes_when_its_shim_is_killed(real):
    await real.shell("while :; do cat /sys/fs/cgroup/cpuset.cpus.effective; sleep 1; done", image=IMAGE, cpu=500)
    [shim] = psutil.Process().children()
    await real.shell("echo up; exec sleep 600", number=2, cpu=1000)
    await eventually(lambda: real.log().data.split()[-1] == b"0", 60)
    shim.send_signal(signal.SIGKILL)
    assert ((await real.end()).event, real.containers()) == ("lost", [])
