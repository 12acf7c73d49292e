"""An upgraded agent adopts the folder and the running shims that release 0.1.0 left behind.

fixtures/shim-0.1.0.zip is that release's shim package, unchanged. `old_attempt` does what that release's agent did to
start one. File names and formats are spelled out here on purpose: if this test needs an edit, an upgrade loses jobs.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from apportion_agent.drivers.attempt import Attempt
from apportion_agent.shim.spec import Spec
from apportion_protocol.node_messages import Report
from tests.support.agent_rig import alive
from tests.support.registry_rig import until

OLD_SHIM = Path(__file__).parent / "fixtures" / "shim-0.1.0.zip"
START = "import sys; sys.path.append(sys.argv[1]); from apportion_agent.shim.main import main; main(*sys.argv[2:])"
AGENT_ID = "00112233aabbccdd"
THREADS = sorted(os.sched_getaffinity(0))
IDLE = "echo $$; exec sleep 600"


@pytest.fixture
def root(home):
    folder = home / "agent" / "node"
    (folder / "live").mkdir(parents=True)
    (folder / "ended").mkdir()
    (folder / "id").write_text(AGENT_ID)
    (folder / "lease").write_text(f"{time.clock_gettime(time.CLOCK_BOOTTIME) + 120:020.3f}".ljust(2048))
    return folder


@pytest.fixture
def old_attempt(root, tmp_path):
    """Starts a script under the old shim. Returns the shim's process, and the first line that the script prints."""
    shims = []

    async def old_attempt(number, script, **fields):
        folder, scratch = root / "live" / str(number), tmp_path / f"scratch-{number}"
        folder.mkdir()
        scratch.mkdir()
        marked = {"PATH": os.defpath, "APPORTION_ATTEMPT": f"{AGENT_ID}-{number}"}
        spec = {
            "command": ["sh", "-c", script],
            "env": marked,
            "workdir": str(scratch),
            "scratch": str(scratch),
            "account": [],
            "grace_s": 30.0,
            "log_bytes": 65536,
            "cgroups": {},
            "container": [],
            "time_limit": [0.0, "it reached its time limit of 0s"],
            "memory": [0, "it passed its memory request of 0"],
            "disk": [0, "its scratch folder passed its disk request of 0"],
            "throttled": "",
            "own_threads": [],
            "floats": True,
            "rendezvous": None,
            "private_shm": False,
        }
        (folder / "spec").write_text(json.dumps(spec | fields))
        (folder / "threads").write_text(",".join(map(str, fields.get("own_threads", THREADS))))
        for pipe in ("orders", "alive"):
            os.mkfifo(folder / pipe)
        with (
            (folder / "orders").open("r+b", buffering=0) as orders,
            (folder / "alive").open("r+b", buffering=0) as pipe,
        ):
            command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", START, OLD_SHIM, folder, root / "lease"]
            options = {"stdin": orders, "pass_fds": [pipe.fileno()], "env": marked, "start_new_session": True}
            shims.append(subprocess.Popen(command, cwd="/", **options))
        stdout = folder / "stdout"
        await until(lambda: (folder / "leader").exists() and stdout.exists() and b"\n" in stdout.read_bytes())
        return shims[-1], stdout.read_text().splitlines()[0]

    yield old_attempt
    for shim in shims:
        shim.terminate()
        shim.wait()


async def test_running_jobs_are_adopted_and_can_be_stopped_or_abandoned(old_attempt, node_with):
    await old_attempt(1, "trap 'echo saved; exit 3' TERM; echo up; sleep 600 & wait", rendezvous="10.0.0.1:29500")
    _, job = await old_attempt(2, IDLE)
    node = node_with()
    assert (node.data_dir.agent_id, node.restart()) == (AGENT_ID, {1: "10.0.0.1:29500", 2: None})
    assert node.driver.is_pinned(int(job))
    assert (node.log().data, node.log().complete) == (b"up\n", False)
    node.driver.stop(1)
    assert await node.end(1) == Report(1, "exited", 3)
    assert (node.log().data, node.log().complete, alive(job)) == (b"up\nsaved\n", True, True)
    node.driver.abandon()
    assert ((await node.end(2)).event, alive(job)) == ("lost", False)


@pytest.mark.parametrize(
    ("ending", "report"),
    [
        ("exit 0", Report(1, "exited", 0, by_itself=True)),
        ("exit 7", Report(1, "exited", 7)),
        ("head -c 2m /dev/zero >big", Report(1, "exited", 137, "too big")),
    ],
)
async def test_an_exit_during_the_upgrade_is_reported(old_attempt, node_with, ending, report):
    shim, _ = await old_attempt(1, f"echo up; {ending}", disk=[1 << 20, "too big"])
    shim.wait()
    assert await node_with().end() == report


async def test_an_old_shim_follows_the_new_agents_lease(old_attempt, node_with):
    await old_attempt(1, IDLE)
    node = node_with()
    assert node.driver.has_fixed_grace
    node.driver.renew(time.clock_gettime(time.CLOCK_BOOTTIME))
    assert await node.end() == Report(1, "lost", None, "its node was out of touch with the cluster for too long")


async def test_the_job_of_an_old_shim_that_was_killed_is_cleaned_up(old_attempt, node_with, tmp_path):
    shim, job = await old_attempt(1, "exec env -i sh -c 'echo $$; exec sleep 600'")
    shim.kill()
    shim.wait()
    assert (await node_with().end()).event == "lost"
    assert (alive(job), (tmp_path / "scratch-1").exists()) == (False, False)


@pytest.mark.skipif(len(THREADS) < 2, reason="needs two hardware threads")
async def test_old_jobs_keep_their_own_threads_and_floating_ones_are_moved_off_them(old_attempt, node_with):
    _, dedicated = await old_attempt(1, IDLE, own_threads=THREADS[:1], floats=False)
    _, fraction = await old_attempt(2, IDLE)
    node_with(resources={"cpu": len(THREADS)})
    await until(lambda: os.sched_getaffinity(int(fraction)) == set(THREADS[1:]))
    assert os.sched_getaffinity(int(dedicated)) == set(THREADS[:1])


async def test_an_old_shim_keeps_its_time_limit_and_the_agent_says_so(old_attempt, node_with, caplog):
    _, job = await old_attempt(1, IDLE)
    node = node_with()
    node.driver.set_time_limit(1, 0)
    assert not caplog.messages
    node.driver.set_time_limit(1, 1)
    assert caplog.messages == ["allocation 1 keeps its old time limit, as an earlier release started it"]
    assert alive(job)


def test_an_old_shim_is_not_told_to_move_a_container_with_gpus(tmp_path):
    """It would use `docker update`, which takes the GPUs away."""
    fields = dict.fromkeys(Spec._fields[: Spec._fields.index("private_shm")]) | {"container": ["docker", "name"]}
    for option, sent in (('--gpus="device=0"', b""), ("--init", b"p")):
        (tmp_path / "spec").write_text(json.dumps(fields | {"command": ["docker", "run", option]}))
        (tmp_path / "orders").touch()
        Attempt(1, tmp_path, "id").pin("0")
        assert (tmp_path / "orders").read_bytes() == sent


async def test_the_rotated_output_of_an_ended_attempt_is_still_served(root, node_with):
    (root / "ended" / "1").mkdir()
    (root / "ended" / "1" / "stdout.8192").write_text("last words\n")
    log = node_with().log()
    assert (log.skipped, log.data, log.complete) == (8192, b"last words\n", True)
