"""The shim and its runner, with real processes."""

import asyncio
import os
import signal
import time
from contextlib import closing

import psutil
import pytest

from apportion.errors import BadInputError
from apportion.messages import LogsQuery
from apportion_agent import shim
from apportion_agent.processes import ProcessRunner
from apportion_agent.workspace import LOG_PIECE_BYTES, Workspace
from apportion_runtime.node_messages import Report
from tests.registry.rig import launch, until


@pytest.fixture
def workspace():
    with Workspace.claim("node") as workspace:
        yield workspace


@pytest.fixture
async def runner(workspace):
    with closing(ProcessRunner("node", workspace)) as runner:
        runner.renew(time.clock_gettime(time.CLOCK_BOOTTIME) + 60)
        yield runner
        runner.renew(0)


def log(workspace, stream="stdout", offset=0):
    return workspace.read_log(LogsQuery(allocation=1, stream=stream, offset=offset))


async def shell(runner, workspace, script, lines=1, **options):
    """Start a script, and return the words of the first lines that it prints."""
    runner.start(1, launch("sh", "-c", script, **options))
    await until(lambda: log(workspace).data.count(b"\n") >= lines)
    return log(workspace).data.decode().split()


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("ending", "exit_code"), [("exit 0", 0), ("exit 5", 5), ("kill -9 0", 137)])
async def test_the_status_and_both_streams_are_kept(runner, workspace, ending, exit_code):
    runner.start(1, launch("sh", "-c", f'cat; printf "%s|" "$@"; echo err >&2; {ending}', "sh", "", "$(é) *"))
    assert await runner.next_ends() == [Report(1, "exited", exit_code)]
    assert (log(workspace).data.decode(), log(workspace, "stderr").data) == ("|$(é) *|", b"err\n")


@pytest.mark.parametrize(
    ("program", "exit_code"),
    [("no-such-program", 127), ("", 127), ("/", 126), ("x" * 9999, 126)],
    ids=lambda value: str(value)[:16],
)
async def test_a_command_that_cannot_start_says_why(runner, workspace, program, exit_code):
    runner.start(1, launch(program))
    [report] = await runner.next_ends()
    assert (report.event, report.exit_code) == ("exited", exit_code)
    assert report.message.startswith("cannot run")
    assert report.message in log(workspace, "stderr").data.decode()


async def test_what_a_job_sees(runner, workspace, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("APPORTION_NATS_URL", "secret")
    monkeypatch.setenv("APPORTION_DATABASE_URL", "secret")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6,7")
    script = "env; echo FDS=$(ls /proc/self/fd); echo IGNORED=$(grep SigIgn /proc/self/status | cut -f2)"
    runner.start(1, launch("sh", "-c", script, gpus=[0, 2]))
    await runner.next_ends()
    seen = dict(line.partition("=")[::2] for line in log(workspace).data.decode().splitlines())
    assert "secret" not in seen.values()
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
        ("FDS", "0 1 2 3"),
    }


async def test_a_detached_child_does_not_outlive_the_job(runner, workspace):
    [child] = await shell(runner, workspace, "(setsid sleep 60 & echo $!)")
    assert await runner.next_ends() == [Report(1, "exited", 0)]
    assert not alive(child)


async def test_a_child_has_the_grace_even_if_its_shell_dies_at_once(runner, workspace):
    child = "trap 'sleep 0.1; echo saved; exit' TERM; echo up; while :; do sleep 0.01; done"
    await shell(runner, workspace, f'setsid sh -c "{child}" & wait')
    runner.stop(1)
    assert await runner.next_ends() == [Report(1, "exited", 143)]
    assert log(workspace).data == b"up\nsaved\n"


async def test_a_job_that_ignores_the_stop_is_killed_after_its_grace(runner, workspace):
    [child] = await shell(runner, workspace, "trap '' TERM; sleep 60 & echo $!; wait", grace_ms=200)
    asked = time.monotonic()
    runner.stop(1)
    assert await runner.next_ends() == [Report(1, "exited", 137)]
    assert time.monotonic() - asked >= 0.2
    assert not alive(child)


async def test_without_an_agent_the_job_is_stopped_when_the_lease_ends(runner, workspace):
    [job] = await shell(runner, workspace, "echo $$; exec sleep 60")
    runner.close()
    runner.renew(time.clock_gettime(time.CLOCK_BOOTTIME))
    await until(lambda: not alive(job))
    assert runner.recover() == [1]
    [report] = await runner.next_ends()
    assert report.event == "lost"
    assert "out of touch" in report.message


async def test_when_the_shim_is_killed_so_is_what_it_leaves(runner, workspace):
    script = 'setsid sleep 60 & exec env -i sh -c "sleep 60 & echo $PPID $! \\$! \\$\\$; wait"'
    watcher, *job = await shell(runner, workspace, script)
    await until((workspace.folder(1) / shim.LEADER_FILE).exists)
    os.kill(int(watcher), signal.SIGKILL)
    [report] = await runner.next_ends()
    assert report.event == "lost"
    assert [alive(pid) for pid in job] == [False] * 3


async def test_a_process_that_reuses_the_pid_of_a_job_is_left_alone(runner, workspace):
    other = await asyncio.create_subprocess_exec("sleep", "60", start_new_session=True)
    pid, started, boot = shim.identity(other.pid).split()
    workspace.folder(1).mkdir()
    (workspace.folder(1) / shim.LEADER_FILE).write_text(f"{pid} {int(started) - 1} {boot}")
    runner.recover()
    [report] = await runner.next_ends()
    other.terminate()
    assert (report.event, await other.wait()) == ("lost", -signal.SIGTERM)


async def test_output_comes_in_pieces_and_is_complete_only_at_its_end(runner, workspace):
    assert (log(workspace).data, log(workspace).complete) == (b"", False)
    runner.start(1, launch("sh", "-c", f"head -c {LOG_PIECE_BYTES + 3} /dev/zero; exec sleep 60"))
    await until(lambda: len(log(workspace, offset=LOG_PIECE_BYTES).data) == 3)
    assert not log(workspace, offset=LOG_PIECE_BYTES).complete
    runner.stop(1)
    await runner.next_ends()
    runner.forget(1)
    pieces = [log(workspace, offset=offset) for offset in (0, LOG_PIECE_BYTES, 2**63 - 1)]
    assert [(len(piece.data), piece.complete) for piece in pieces] == [(LOG_PIECE_BYTES, False), (3, True), (0, True)]
    assert runner.recover() == []


@pytest.mark.parametrize(("name", "problem"), [("node", "already running"), ("..", "cannot be the name")])
def test_a_workspace_is_refused(workspace, name, problem):
    with pytest.raises(BadInputError, match=problem), Workspace.claim(name):
        pass
