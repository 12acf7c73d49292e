"""The shim and its driver, with real processes."""

import asyncio
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from apportion.errors import BadInputError
from apportion.messages import LogsQuery
from apportion_agent.drivers import rendezvous
from apportion_agent.drivers.data_dir import LOG_CHUNK_BYTES, DataDir
from apportion_agent.shim.process_tree import identity
from apportion_agent.shim.spec import MAIN_PROCESS_FILE
from apportion_ops.servers.ports import spare_port
from apportion_protocol.node_messages import Report
from tests.support.agent_rig import alive
from tests.support.registry_rig import launch, until


@pytest.mark.parametrize(("ending", "exit_code"), [("exit 0", 0), ("exit 5", 5), ("kill -9 0", 137)])
async def test_the_status_and_both_streams_are_kept(node, ending, exit_code):
    node.driver.start(1, launch("sh", "-c", f'cat; printf "%s|" "$@"; echo err >&2; {ending}', "sh", "", "$(é) *"))
    assert await node.driver.next_ends() == [Report(1, "exited", exit_code, by_itself=not exit_code)]
    assert (node.log().data.decode(), node.log("stderr").data) == ("|$(é) *|", b"err\n")


@pytest.mark.parametrize(
    ("program", "exit_code"),
    [("no-such-program", 127), ("", 127), ("/", 126), ("x --key s3cret", 127), ("K=s3cret x", 127), ("x" * 9999, 126)],
    ids=lambda value: str(value)[:16],
)
async def test_a_command_that_cannot_start_says_why(node, program, exit_code):
    node.driver.start(1, launch(program))
    [report] = await node.driver.next_ends()
    assert (report.event, report.exit_code) == ("exited", exit_code)
    assert report.message.startswith("cannot run")
    assert "s3cret" not in report.message
    assert report.message in node.log("stderr").data.decode()


async def test_what_a_job_sees(node_with, monkeypatch, tmp_path):
    monkeypatch.setenv("APPORTION_DATABASE_URL", "secret")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    node = node_with(env={"SITE": "a", "BOTH": "node"})
    script = "env; echo FDS=$(ls /proc/self/fd); echo IGNORED=$(grep SigIgn /proc/self/status | cut -f2)"
    env = {"BOTH": "job é $HOME", "APPORTION_JOB": "another"}
    await node.run(
        "sh", "-c", script, gpus=[0, 2], env=env, workdir=str(tmp_path), rendezvous="fe80::1:29501", replicas=2
    )
    assert b"secret" not in node.log().data
    seen = dict(line.partition("=")[::2] for line in node.log().data.decode().splitlines())
    assert not int(seen["IGNORED"], 16) & 1 << signal.SIGPIPE - 1
    assert seen.items() >= {
        ("CUDA_VISIBLE_DEVICES", "4,7"),
        ("APPORTION_JOB", "job"),
        ("APPORTION_QUEUE", "queue"),
        ("APPORTION_REPLICA", "1"),
        ("APPORTION_REPLICAS", "2"),
        ("APPORTION_NODE", "node"),
        ("PYTHONUNBUFFERED", "1"),
        ("PWD", str(tmp_path)),
        ("TMPDIR", seen["APPORTION_SCRATCH"]),
        ("FDS", "0 1 2 3"),
        *{"SITE": "a", "BOTH": "job é $HOME"}.items(),
        *{"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "fe80::1", "MASTER_PORT": "29501"}.items(),
        *{"PET_NODE_RANK": "1", "PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_MASTER_PORT": "29501"}.items(),
    }


async def test_it_starts_in_a_scratch_folder_that_goes_with_it(node, tmp_path):
    (tmp_path / "precious").touch()
    script = f"pwd; ls -A; ln -s {tmp_path} link; mkdir -p locked/in; chmod 0 locked"
    assert (await node.run("sh", "-c", script)).exit_code == 0
    [scratch] = node.log().data.decode().split()
    assert Path(scratch).parent == tmp_path / "work"
    assert (Path(scratch).exists(), (tmp_path / "precious").exists()) == (False, True)


async def test_a_script_with_windows_line_ends_is_not_said_to_be_missing(node, tmp_path):
    (script := tmp_path / "job.sh").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    script.chmod(0o755)
    report = await node.run(str(script))
    assert (report.exit_code, report.message.endswith("Windows line ends")) == (127, True)


async def test_a_missing_workdir_fails_the_job(node):
    report = await node.run("true", workdir="/no/such")
    assert (report.exit_code, report.message) == (126, "cannot work in '/no/such': No such file or directory")


@pytest.mark.skipif(os.geteuid(), reason="only root can run jobs as another user")
async def test_a_root_agent_runs_jobs_as_nobody_who_cannot_read_its_credentials(node_with, home):
    (home / "nats.url").write_text("secret")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as work:
        Path(work).chmod(0o755)
        node = node_with(user=None, work_dir=work)
        script = f"id -un >/dev/stdout; touch ~/own && ls; cat {home}/nats.url /proc/{os.getpid()}/environ"
        assert (await node.run("sh", "-c", script)).exit_code == 1
        assert node.log().data == b"nobody\nown\n"


async def test_a_time_limit_fails_even_a_job_that_exits_with_0_on_sigterm(node):
    await node.shell("trap 'echo saved; exit 0' TERM; echo up; sleep 60 & wait", time_limit_ms=1500)
    assert await node.end() == Report(1, "exited", 124, "it reached its time limit of 1s500ms")
    assert node.log().data == b"up\nsaved\n"


async def test_gangs_that_start_here_get_different_ports_which_the_next_agent_knows(node, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PORTS", range(port := spare_port(), port + 1))
    assert node.driver.start(1, launch("sleep", "60", replicas=2)) == f"127.0.0.1:{port}"
    assert node.restart() == {1: f"127.0.0.1:{port}"}
    second = await node.run("true", number=2, replicas=2)
    assert (second.event, "all in use" in second.message) == ("lost", True)


async def test_an_attempt_that_a_release_without_specs_left_is_reported_with_its_output(node):
    node.data_dir.folder(1).mkdir()
    for name, text in {"command": "true", "stdout": "old\n", "stderr": "", "end": "exited 3 "}.items():
        (node.data_dir.folder(1) / name).write_text(text)
    node.restart()
    assert await node.end() == Report(1, "exited", 3)
    assert (node.log().data, node.log().complete, node.log("stderr").complete) == (b"old\n", True, True)


async def test_a_detached_child_does_not_outlive_the_job(node):
    [child] = await node.shell("(setsid sleep 60 & echo $!)")
    assert await node.driver.next_ends() == [Report(1, "exited", 0, by_itself=True)]
    assert not alive(child)


async def test_a_child_has_the_grace_even_if_its_shell_dies_at_once(node):
    child = "trap 'sleep 0.1; echo saved; exit' TERM; echo up; while :; do sleep 0.01; done"
    await node.shell(f'setsid sh -c "{child}" & wait')
    node.driver.stop(1)
    assert await node.driver.next_ends() == [Report(1, "exited", 143)]
    assert node.log().data == b"up\nsaved\n"


async def test_a_job_that_ignores_the_stop_is_killed_after_its_grace(node):
    [child] = await node.shell("trap '' TERM; sleep 60 & echo $!; wait", grace_ms=200)
    asked = time.monotonic()
    node.driver.stop(1)
    assert await node.driver.next_ends() == [Report(1, "exited", 137)]
    assert time.monotonic() - asked >= 0.2
    assert not alive(child)


async def test_without_an_agent_the_job_is_stopped_when_the_lease_ends(node):
    [job] = await node.shell("echo $$; exec sleep 60")
    node.driver.close()
    node.driver.renew(time.clock_gettime(time.CLOCK_BOOTTIME))
    await until(lambda: not alive(job))
    assert node.driver.recover().keys() == {1}
    [report] = await node.driver.next_ends()
    assert report.event == "lost"
    assert "lost contact" in report.message


async def test_a_job_that_keeps_running_outlasts_the_lease_and_its_agent_and_can_still_be_stopped(node):
    node.driver.renew(time.clock_gettime(time.CLOCK_BOOTTIME) - 3600)
    [job] = await node.shell("echo $$; exec sleep 60", keeps_running=True)
    node.restart()
    assert (await node.run("sleep", "60", number=2)).event == "lost"
    assert alive(job)
    node.driver.stop(1)
    assert await node.end() == Report(1, "exited", 143)


async def test_the_grace_after_the_lease_is_cut_where_the_agent_says(node):
    await node.shell("trap 'echo warned' TERM; echo up; while :; do sleep 0.05; done", grace_ms=3_600_000)
    now_s = time.clock_gettime(time.CLOCK_BOOTTIME)
    node.driver.renew(now_s - 3600, now_s + 3)
    assert not node.driver.has_fixed_grace
    assert ((await node.end()).event, node.log().data) == ("lost", b"up\nwarned\n")


async def test_an_orphan_is_abandoned(node):
    await node.shell("echo up; exec sleep 60", keeps_running=True)
    node.driver.stop(1, is_orphan=True)
    assert await node.end() == Report(1, "lost", None, "the cluster has given it up")


async def test_a_job_whose_lease_ended_long_ago_gets_no_grace(node):
    [job] = await node.shell("trap 'echo warned' TERM; echo $$; while :; do sleep 0.05; done")
    node.driver.renew(time.clock_gettime(time.CLOCK_BOOTTIME) - 60)
    [report] = await node.driver.next_ends()
    assert (report.event, alive(job)) == ("lost", False)
    assert b"warned" not in node.data_dir.read_log(LogsQuery(allocation=1)).data


async def test_when_the_shim_is_killed_so_is_what_it_leaves(node):
    script = 'setsid sleep 60 & exec env -i sh -c "sleep 60 & echo $PPID $! \\$! \\$\\$; wait"'
    shim, *job = await node.shell(script)
    await until((node.data_dir.folder(1) / MAIN_PROCESS_FILE).exists)
    os.kill(int(shim), signal.SIGKILL)
    [report] = await node.driver.next_ends()
    assert report.event == "lost"
    assert [alive(pid) for pid in job] == [False] * 3
    spec = node.data_dir.attempt(1).spec
    assert not any(Path(folder).exists() for folder in (spec.scratch, *spec.cgroups))


async def test_a_process_that_reuses_the_pid_of_a_job_is_left_alone(node):
    other = await asyncio.create_subprocess_exec("sleep", "60", start_new_session=True)
    pid, started, boot = identity(other.pid).split()
    node.data_dir.folder(1).mkdir()
    (node.data_dir.folder(1) / MAIN_PROCESS_FILE).write_text(f"{pid} {int(started) - 1} {boot}")
    node.driver.recover()
    [report] = await node.driver.next_ends()
    other.terminate()
    assert (report.event, await other.wait()) == ("lost", -signal.SIGTERM)


async def test_output_comes_in_chunks_and_is_complete_only_at_its_end(node):
    assert (node.log().data, node.log().complete) == (b"", False)
    node.driver.start(1, launch("sh", "-c", f"head -c {LOG_CHUNK_BYTES + 3} /dev/zero; exec sleep 60"))
    await until(lambda: len(node.log(offset=LOG_CHUNK_BYTES).data) == 3)
    assert not node.log(offset=LOG_CHUNK_BYTES).complete
    node.driver.stop(1)
    await node.driver.next_ends()
    node.driver.delete(1)
    chunks = [node.log(offset=offset) for offset in (0, LOG_CHUNK_BYTES, 2**63 - 1)]
    assert [(len(chunk.data), chunk.complete) for chunk in chunks] == [(LOG_CHUNK_BYTES, False), (3, True), (0, True)]
    assert node.driver.recover() == {}


@pytest.mark.parametrize(("name", "problem"), [("node", "already running"), ("..", "cannot be the name")])
def test_a_data_dir_that_is_in_use_or_badly_named_is_refused(node, name, problem):
    with pytest.raises(BadInputError, match=problem), DataDir.lock(name, 0):
        pass


async def test_the_newest_output_is_kept_and_the_logs_of_the_oldest_attempts_are_deleted(node_with):
    node = node_with(log_size="64Ki", kept_logs="200Ki")
    for number in range(1, 6):
        await node.run("sh", "-c", "yes | head -c 1m; echo end", number=number)
        node.driver.delete(number)
    assert node.log(number=5).skipped >= (1 << 20) - (64 << 10)
    assert node.log(number=5, offset=1 << 20).data == b"end\n"
    assert [bool(node.log(number=number).data) for number in range(1, 6)] == [False, False, True, True, True]


@pytest.mark.skipif(os.geteuid(), reason="only root can run jobs as another user")
async def test_a_work_folder_that_jobs_cannot_enter_is_refused(node_with):
    with pytest.raises(BadInputError, match="nobody, who cannot enter"):
        node_with(user="nobody")


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent can run jobs as different users")
@pytest.mark.parametrize(
    ("given", "is_kept_apart", "user"),
    [
        ({"user": None}, False, "nobody"),
        ({"user": None}, True, "queue-queue"),
        ({"user": "daemon"}, True, "daemon"),
        ({"user": "nobody", "users": {"queue": "daemon"}}, False, "daemon"),
    ],
)
async def test_whom_a_job_runs_as(node_with, given, is_kept_apart, user):
    node = node_with(work_dir="/var/tmp", **given)
    await node.run("true", is_kept_apart=is_kept_apart)
    spec = node.data_dir.attempt(1).spec
    assert spec.env["USER"] == user
    assert (spec.account[0] > 65_535) == (user == "queue-queue")


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent can run jobs as different users")
@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"user": None}, "their queue's own user if an issued credential submitted them, or else as nobody"),
        ({"user": "daemon"}, "daemon"),
        ({"user": "nobody", "users": {"a": "daemon"}}, "daemon in queue a, or else as nobody"),
    ],
)
async def test_the_agent_says_whom_jobs_run_as(node_with, given, said):
    assert node_with(work_dir="/var/tmp", **given).driver.accounts.describe() == f"jobs run as {said}"


@pytest.mark.parametrize("private_shm", [True, False])
async def test_a_queues_own_user_can_look_itself_up_and_the_others(node_with, private_shm):
    if os.geteuid() or subprocess.call(["unshare", "--mount", "true"], stderr=subprocess.DEVNULL):
        pytest.skip("needs root, and a mount namespace")
    node = node_with(work_dir="/var/tmp", user=None, private_shm=private_shm)
    script = 'id -un; id -gn; id -u daemon; [ "$(getent passwd $USER | cut -d: -f6)" = "$HOME" ]'
    assert (await node.run("sh", "-c", script, is_kept_apart=True)).exit_code == 0
    assert node.log().data.split() == [b"queue-queue", b"queue-queue", b"1"]
    assert "queue-queue" not in Path("/etc/passwd").read_text()
    assert not Path(node.data_dir.attempt(1).spec.private_folder).exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only a root agent can run jobs as different users")
async def test_a_user_who_cannot_write_to_its_home_gets_the_scratch_folder(node_with):
    node = node_with(work_dir="/var/tmp", user="daemon")
    assert (await node.run("sh", "-c", 'touch ~/cache && [ "$HOME" = "$APPORTION_SCRATCH" ]')).exit_code == 0


async def test_torchrun_in_a_job_of_one_replica_uses_all_its_gpus_and_a_port_of_its_own(node, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PORTS", range(port := spare_port(), port + 1))
    script = "echo ${PET_NPROC_PER_NODE:--} ${PET_MASTER_PORT:--} ${RANK:--} ${WORLD_SIZE:--}; exec sleep 60"
    assert await node.shell(script, number=3) == ["-", "-", "-", "-"]
    assert await node.shell(script, gpus=[0, 1, 2]) == ["3", str(port), "-", "-"]
    node.restart()
    assert await node.shell(script, number=2, gpus=[3, 4], env={"PET_NPROC_PER_NODE": "1"}) == ["1", "-", "-", "-"]


async def test_a_job_may_lock_as_much_memory_as_the_settings_say(node_with):
    assert await node_with(memlock="32Ki").shell("ulimit -l") == ["32"]
