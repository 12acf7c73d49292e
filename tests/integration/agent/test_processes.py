"""The shim and its runner, with real processes."""

import asyncio
import os
import signal
import tempfile
import time
from pathlib import Path

import pytest

from apportion.errors import BadInputError
from apportion.messages import LogsQuery
from apportion_agent.drivers import rendezvous
from apportion_agent.drivers.workspace import LOG_PIECE_BYTES, Workspace
from apportion_agent.shim.process_tree import identity
from apportion_agent.shim.spec import LEADER_FILE
from apportion_ops.local.access import spare_port
from apportion_protocol.node_messages import Report
from tests.support.agent_runner import alive
from tests.support.registry_rig import launch, until


@pytest.mark.parametrize(("ending", "exit_code"), [("exit 0", 0), ("exit 5", 5), ("kill -9 0", 137)])
async def test_the_status_and_both_streams_are_kept(machine, ending, exit_code):
    machine.runner.start(1, launch("sh", "-c", f'cat; printf "%s|" "$@"; echo err >&2; {ending}', "sh", "", "$(é) *"))
    assert await machine.runner.next_ends() == [Report(1, "exited", exit_code, by_itself=not exit_code)]
    assert (machine.log().data.decode(), machine.log("stderr").data) == ("|$(é) *|", b"err\n")


@pytest.mark.parametrize(
    ("program", "exit_code"),
    [("no-such-program", 127), ("", 127), ("/", 126), ("x --key s3cret", 127), ("K=s3cret x", 127), ("x" * 9999, 126)],
    ids=lambda value: str(value)[:16],
)
async def test_a_command_that_cannot_start_says_why(machine, program, exit_code):
    machine.runner.start(1, launch(program))
    [report] = await machine.runner.next_ends()
    assert (report.event, report.exit_code) == ("exited", exit_code)
    assert report.message.startswith("cannot run")
    assert "s3cret" not in report.message
    assert report.message in machine.log("stderr").data.decode()


async def test_what_a_job_sees(machine_with, monkeypatch, tmp_path):
    monkeypatch.setenv("APPORTION_DATABASE_URL", "secret")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    machine = machine_with(env={"SITE": "a", "BOTH": "node"})
    script = "env; echo FDS=$(ls /proc/self/fd); echo IGNORED=$(grep SigIgn /proc/self/status | cut -f2)"
    env = {"BOTH": "job é $HOME", "APPORTION_JOB": "another"}
    await machine.run(
        "sh", "-c", script, gpus=[0, 2], env=env, workdir=str(tmp_path), rendezvous="fe80::1:29501", replicas=2
    )
    assert b"secret" not in machine.log().data
    seen = dict(line.partition("=")[::2] for line in machine.log().data.decode().splitlines())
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


async def test_it_starts_in_a_scratch_folder_that_goes_with_it(machine, tmp_path):
    (tmp_path / "precious").touch()
    script = f"pwd; ls -A; ln -s {tmp_path} link; mkdir -p locked/in; chmod 0 locked"
    assert (await machine.run("sh", "-c", script)).exit_code == 0
    [scratch] = machine.log().data.decode().split()
    assert Path(scratch).parent == tmp_path / "work"
    assert (Path(scratch).exists(), (tmp_path / "precious").exists()) == (False, True)


async def test_a_missing_workdir_fails_the_job(machine):
    report = await machine.run("true", workdir="/no/such")
    assert (report.exit_code, report.message) == (126, "cannot work in '/no/such': No such file or directory")


@pytest.mark.skipif(os.geteuid(), reason="only root can run jobs as another user")
async def test_a_root_agent_runs_jobs_as_nobody_who_cannot_read_its_credentials(machine_with, home):
    (home / "nats.url").write_text("secret")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as work:
        Path(work).chmod(0o755)
        machine = machine_with(user=None, work_dir=work)
        script = f"id -un >/dev/stdout; touch ~/own && ls; cat {home}/nats.url /proc/{os.getpid()}/environ"
        assert (await machine.run("sh", "-c", script)).exit_code == 1
        assert machine.log().data == b"nobody\nown\n"


async def test_a_time_limit_fails_even_a_job_that_exits_well_when_told_to(machine):
    await machine.shell("trap 'echo saved; exit 0' TERM; echo up; sleep 60 & wait", time_limit_ms=1500)
    assert await machine.end() == Report(1, "exited", 124, "it reached its time limit of 1s500ms")
    assert machine.log().data == b"up\nsaved\n"


async def test_gangs_that_start_here_get_different_ports_which_the_next_agent_knows(machine, monkeypatch):
    monkeypatch.setattr(rendezvous, "_PORTS", range(port := spare_port(), port + 1))
    assert machine.runner.start(1, launch("sleep", "60", replicas=2)) == f"127.0.0.1:{port}"
    assert machine.restart() == {1: f"127.0.0.1:{port}"}
    second = await machine.run("true", number=2, replicas=2)
    assert (second.event, "all in use" in second.message) == ("lost", True)


async def test_an_attempt_that_a_release_without_specs_left_is_reported_with_its_output(machine):
    machine.workspace.folder(1).mkdir()
    for name, text in {"command": "true", "stdout": "old\n", "stderr": "", "end": "exited 3 "}.items():
        (machine.workspace.folder(1) / name).write_text(text)
    machine.restart()
    assert await machine.end() == Report(1, "exited", 3)
    assert (machine.log().data, machine.log().complete, machine.log("stderr").complete) == (b"old\n", True, True)


async def test_a_detached_child_does_not_outlive_the_job(machine):
    [child] = await machine.shell("(setsid sleep 60 & echo $!)")
    assert await machine.runner.next_ends() == [Report(1, "exited", 0, by_itself=True)]
    assert not alive(child)


async def test_a_child_has_the_grace_even_if_its_shell_dies_at_once(machine):
    child = "trap 'sleep 0.1; echo saved; exit' TERM; echo up; while :; do sleep 0.01; done"
    await machine.shell(f'setsid sh -c "{child}" & wait')
    machine.runner.stop(1)
    assert await machine.runner.next_ends() == [Report(1, "exited", 143)]
    assert machine.log().data == b"up\nsaved\n"


async def test_a_job_that_ignores_the_stop_is_killed_after_its_grace(machine):
    [child] = await machine.shell("trap '' TERM; sleep 60 & echo $!; wait", grace_ms=200)
    asked = time.monotonic()
    machine.runner.stop(1)
    assert await machine.runner.next_ends() == [Report(1, "exited", 137)]
    assert time.monotonic() - asked >= 0.2
    assert not alive(child)


async def test_without_an_agent_the_job_is_stopped_when_the_lease_ends(machine):
    [job] = await machine.shell("echo $$; exec sleep 60")
    machine.runner.close()
    machine.runner.renew(time.clock_gettime(time.CLOCK_BOOTTIME))
    await until(lambda: not alive(job))
    assert machine.runner.recover().keys() == {1}
    [report] = await machine.runner.next_ends()
    assert report.event == "lost"
    assert "out of touch" in report.message


async def test_a_job_whose_lease_ended_long_ago_gets_no_grace(machine):
    [job] = await machine.shell("trap 'echo warned' TERM; echo $$; while :; do sleep 0.05; done")
    machine.runner.renew(time.clock_gettime(time.CLOCK_BOOTTIME) - 60)
    [report] = await machine.runner.next_ends()
    assert (report.event, alive(job)) == ("lost", False)
    assert b"warned" not in machine.workspace.read_log(LogsQuery(allocation=1)).data


async def test_when_the_shim_is_killed_so_is_what_it_leaves(machine):
    script = 'setsid sleep 60 & exec env -i sh -c "sleep 60 & echo $PPID $! \\$! \\$\\$; wait"'
    watcher, *job = await machine.shell(script)
    await until((machine.workspace.folder(1) / LEADER_FILE).exists)
    os.kill(int(watcher), signal.SIGKILL)
    [report] = await machine.runner.next_ends()
    assert report.event == "lost"
    assert [alive(pid) for pid in job] == [False] * 3
    spec = machine.workspace.attempt(1).spec
    assert not any(Path(folder).exists() for folder in (spec.scratch, *spec.cgroups))


async def test_a_process_that_reuses_the_pid_of_a_job_is_left_alone(machine):
    other = await asyncio.create_subprocess_exec("sleep", "60", start_new_session=True)
    pid, started, boot = identity(other.pid).split()
    machine.workspace.folder(1).mkdir()
    (machine.workspace.folder(1) / LEADER_FILE).write_text(f"{pid} {int(started) - 1} {boot}")
    machine.runner.recover()
    [report] = await machine.runner.next_ends()
    other.terminate()
    assert (report.event, await other.wait()) == ("lost", -signal.SIGTERM)


async def test_output_comes_in_pieces_and_is_complete_only_at_its_end(machine):
    assert (machine.log().data, machine.log().complete) == (b"", False)
    machine.runner.start(1, launch("sh", "-c", f"head -c {LOG_PIECE_BYTES + 3} /dev/zero; exec sleep 60"))
    await until(lambda: len(machine.log(offset=LOG_PIECE_BYTES).data) == 3)
    assert not machine.log(offset=LOG_PIECE_BYTES).complete
    machine.runner.stop(1)
    await machine.runner.next_ends()
    machine.runner.forget(1)
    pieces = [machine.log(offset=offset) for offset in (0, LOG_PIECE_BYTES, 2**63 - 1)]
    assert [(len(piece.data), piece.complete) for piece in pieces] == [(LOG_PIECE_BYTES, False), (3, True), (0, True)]
    assert machine.runner.recover() == {}


@pytest.mark.parametrize(("name", "problem"), [("node", "already running"), ("..", "cannot be the name")])
def test_a_workspace_is_refused(machine, name, problem):
    with pytest.raises(BadInputError, match=problem), Workspace.claim(name, 0):
        pass
