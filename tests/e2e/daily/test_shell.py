"""`run -it` and `exec`, on real terminals and pipes."""

import os
import shutil
import signal
import subprocess

import pytest

from apportion import blocking
from apportion.cluster import Job
from apportion.errors import BadInputError, NotFoundError
from tests.e2e.daily.terminal import Terminal
from tests.support.agent_rig import alive
from tests.support.waiting import eventually, wait_until

BASH = "bash", "--norc"
PROMPT = r"bash-[\d.]+[$#] "


@pytest.fixture(scope="module")
def host(cluster):
    """A job to enter."""
    job = {"name": "host", "queue": "q", "env": {"MINE": "yes"}, "resources": {"gpu": 1}, "gracePeriod": 0}
    cluster.apply({"jobs": [job | {"command": ["sh", "-c", "echo $$ > pid; exec sleep 600"]}]})
    wait_until(lambda: state(cluster, "host") == "running")
    return "host"


def state(cluster, name):
    with blocking.Client.connect(cluster.nats_url) as client:
        return next((it.state for it in client.jobs([name])), None)


def shell(cluster, name, *options):
    return Terminal(cluster.environment, "run", "-q", "q", "--name", name, *options, "-it", "--", *BASH, rows=30)


def test_a_shell_has_a_size_keys_job_control_and_an_exit_status(cluster):
    with shell(cluster, "bash", "--gpu", "1") as terminal:
        terminal.expect(PROMPT)
        terminal.type("echo is $(stty size) $TERM gpu$CUDA_VISIBLE_DEVICES\r")
        terminal.expect(r"is 30 80 xterm-256color gpu\d")
        terminal.type("""sh -c 'trap "stty size" WINCH; echo wait$?; while :; do read it && echo got $it; done'\r""")
        terminal.expect("wait0")
        terminal.resize(50, 132)
        terminal.expect("50 132")
        terminal.type("\x1a")
        terminal.expect("Stopped")
        terminal.type("fg\r")
        terminal.expect(r"(?s)fg.*done'\r\n")
        terminal.type("back\r")
        terminal.expect("got back")
        terminal.type("\x03")
        terminal.expect(PROMPT)
        terminal.type("echo status $?; exit 7\r")
        terminal.expect("status 130")
        assert (terminal.wait(), terminal.is_restored) == (7, True)


@pytest.mark.skipif(not shutil.which("vim"), reason="needs vim")
def test_a_full_screen_program_follows_a_resize(cluster, host):
    command = "vim", "-u", "NONE", "--cmd", 'autocmd VimEnter,VimResized * echo "is" &lines.."x"..&columns'
    with Terminal(cluster.environment, "exec", "-it", host, "--", *command) as terminal:
        terminal.expect("is 24x80")
        terminal.resize(40, 100)
        terminal.expect(r"\x1b\[39;1H~")
        terminal.type(":execute 'cquit' &columns\r")
        assert (terminal.wait(), terminal.is_restored) == (100, True)


def test_piped_input_ends_and_bytes_pass_unchanged(cluster, host):
    data, script = os.urandom(3 << 20), "cat /dev/stdin; echo done >&2; exit 4"
    for command in (("exec", "-i", host), ("run", "-q", "q", "-it")):
        done = cluster.cli(*command, "--", "sh", "-c", script, input=data, text=False, check=False)
        assert (done.returncode, done.stdout == data, b"done\n" in done.stderr) == (4, True, True)
    assert b"-t is ignored" in done.stderr


def test_a_terminal_alone_takes_no_keys_and_ctrl_c_cancels(cluster):
    arguments = "run", "-q", "q", "--name", "watch", "-t", "--", "sh", "-c", "stty size; sleep 600"
    with Terminal(cluster.environment, *arguments, rows=33) as terminal:
        terminal.expect("33 80")
        terminal.type("\x03")
        assert terminal.wait() == 130
    wait_until(lambda: state(cluster, "watch") == "cancelled")


def test_ctrl_c_cancels_a_shell_that_waits(cluster, host):
    with shell(cluster, "waits", "--gpu", "2") as terminal:
        terminal.expect("job waits waits: ")
        terminal.type("\x03")
        assert (terminal.wait(), terminal.is_restored, state(cluster, "waits")) == (130, True, "cancelled")


def test_closing_the_window_frees_the_gpu_before_the_grace_period_ends(cluster):
    with shell(cluster, "closed", "--grace-period", "5m") as terminal:
        terminal.expect(PROMPT)
        terminal.close_window()
        assert terminal.wait() == 128 + signal.SIGHUP
    wait_until(lambda: state(cluster, "closed") == "cancelled")


async def test_an_evicted_shell_says_so_and_does_not_run_again(cluster, client, host):
    with shell(cluster, "victim", "--gpu", "1", "--priority", "1") as terminal:
        terminal.expect(PROMPT)
        await client.submit(Job(name="urgent", queue="q", priority=90, resources={"gpu": 1}, command=["true"]))
        assert (terminal.wait(), terminal.is_restored) == (1, True)
        terminal.expect("job victim was evicted: .*urgent")
    assert (await client.wait("victim")).state == "cancelled"


async def test_a_requeued_shell_does_not_run_again(cluster, client):
    with shell(cluster, "again") as terminal:
        terminal.expect(PROMPT)
        await client.requeue("again")
        assert terminal.wait() == 1
    assert (await client.wait("again")).state == "cancelled"


def test_a_shell_outlasts_a_restart_of_the_agent_and_pipes_do_not(cluster):
    cluster.apply({"shards": [{"name": "side"}], "queues": [{"name": "side", "shard": "side"}]})
    agent = cluster.agent("side", "--shard", "side")
    piped = cluster.spawn("run", "-q", "side", "--name", "piped", "-i", "--", "cat", stdin=subprocess.PIPE)
    with Terminal(cluster.environment, "run", "-q", "side", "-it", "--", *BASH) as terminal:
        terminal.expect(PROMPT)
        terminal.type("kept=$((6 * 7)); echo set$?\r")
        terminal.expect("set0")
        print("hello", file=piped.stdin, flush=True)
        assert piped.stdout.readline() == "hello\n"
        agent.terminate()
        terminal.expect("the agent of side was stopped")
        assert piped.wait(60) == 3
        agent.wait()
        cluster.agent("side", "--shard", "side")
        terminal.expect("attached to job .* again")
        terminal.type("exit $kept\r")
        assert terminal.wait() == 42
    wait_until(lambda: state(cluster, "piped") in ("cancelled", "failed"))


async def test_a_command_is_inside_the_job(client, host):
    look = "cd /proc/$0; cat cgroup; grep Cpus_allowed status; readlink ns/mnt"
    pid = (await client.exec(host, ["cat", "pid"])).stdout.decode().strip()
    own, jobs = [await client.exec(host, ["sh", "-c", look, it]) for it in ("self", pid)]
    assert (own, own.exit_code) == (jobs, 0)
    variables = await client.exec(host, ["printenv", "MINE", "APPORTION_JOB", "CUDA_VISIBLE_DEVICES"])
    assert variables.stdout.decode().split() == ["yes", host, str((await client.job(host)).running[0].gpus[0])]


async def test_a_slow_reader_holds_the_command_back(client, host):
    async with client.enter(host, ["sh", "-c", "echo $$; exec head -c 20000000 /dev/zero"]) as process:
        pid, _, first = (await process.read())[1].partition(b"\n")
        await client.exec(host, ["sleep", "0.5"])
        assert alive(pid)
        assert len(first + (await process.communicate()).stdout) == 20_000_000


async def test_a_command_is_hung_up_on_and_what_it_leaves_ends_with_the_job(client):
    await client.submit(Job(name="brief", queue="q", command=["sleep", "600"], grace_period=0))

    async def is_running():
        return (await client.job("brief")).state == "running"

    await eventually(is_running)
    left = (await client.exec("brief", ["sh", "-c", "setsid sleep 600 & echo $!"])).stdout
    async with client.enter("brief", ["sh", "-c", "echo $$; exec sleep 600"]) as process:
        dropped = (await process.read())[1]
    await eventually(lambda: not alive(dropped))
    assert alive(left)
    async with client.enter("brief", ["sh", "-c", "trap '' TERM; echo; exec sleep 600"]) as process:
        await process.read()
        await client.cancel("brief")
        assert (await process.communicate()).exit_code == 137
    await client.wait("brief")
    assert not alive(left)
    with pytest.raises(BadInputError, match=r"job 'brief' has ended \(cancelled\)"):
        await client.exec("brief", ["true"])


async def test_what_cannot_be_entered_says_why(client, host):
    await client.submit([Job(name="fake", queue="sim-a"), Job(name="big", queue="q", resources={"gpu": 2})])
    await client.submit(Job(name="sweep", queue="sim-a", array="0-1"))

    async def is_running():
        return (await client.job("fake")).state == "running"

    await eventually(is_running)
    for job, options, cause in [
        ("fake", {}, "on the simulated node"),
        ("sweep", {}, r"is an array, and not one job; name one of its jobs, as in sweep\.INDEX"),
        ("big", {}, "is not running yet"),
        (host, {"replica": 1}, "has no replica 1; its last is 0"),
    ]:
        with pytest.raises(BadInputError, match=cause):
            await client.exec(job, ["true"], **options)
    with pytest.raises(NotFoundError):
        await client.exec("none", ["true"])
    with pytest.raises(BadInputError, match="neither `stdin` nor `tty`"):
        async with client.enter(host):
            pass
    missing = await client.exec(host, ["no-such-program"])
    assert (missing.exit_code, missing.reason) == (127, "cannot run 'no-such-program': it is not on the PATH")
    await client.cancel(["fake", "big", "sweep"])


def test_the_blocking_client_enters_too(cluster, host):
    with blocking.Client.connect(cluster.nats_url) as client:
        assert client.exec(host, ["tr", "a", "b"], stdin=b"aha").stdout == b"bhb"
        with client.enter(host, ["stty", "size"], tty=True, size=(11, 22)) as process:
            assert (b"".join(data for _, data in process), process.exit_code) == (b"11 22\r\n", 0)


def test_mistakes_on_the_command_line(call):
    assert "put -- before the command" in call("exec", "job", "grep", "-i", "loss", status=2).err
    assert "nothing to run" in call("exec", "-it", "job", status=2).err
    assert "--detach cannot be used" in call("run", "-q", "q", "-d", "-t", "--", "sh", status=2).err
    assert "remove replicas" in call("run", "-q", "q", "-t", "--replicas", "2", "--", "sh", status=2).err
