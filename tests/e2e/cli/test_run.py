"""`run` and `logs`, with real processes."""

import json
import os
import signal
import sys
from pathlib import Path

from tests.support.waiting import wait_until


def state(cluster, name):
    return cluster.json("get", "jobs", name)[0]["state"]


def test_run_prints_the_output_and_exits_with_the_status(cluster):
    done = cluster.cli("run", "--queue", "q", "--", "sh", "-c", "echo hi; exit 5", check=False)
    assert (done.stdout, done.returncode) == ("hi\n", 5)


def test_both_streams_arrive_byte_for_byte(cluster):
    script = "import sys; sys.stdout.buffer.write(bytes(range(256)) * 40_000); sys.stderr.buffer.write(b'\\xff!')"
    done = cluster.cli("run", "-q", "q", "--", sys.executable, "-c", script, text=False)
    assert done.stdout == bytes(range(256)) * 40_000
    assert done.stderr.endswith(b"\xff!")


def test_arguments_pass_through_no_shell(live):
    arguments = ["$HOME; *", "--help", "", "'é'"]
    assert live("run", "-q", "q", "printf", "%s\\n", *arguments).out.split("\n") == [*arguments, ""]


def test_options_reach_the_job(live):
    options = "--name sized --gpu 2 --cpu 500m --memory 64Mi --priority 7 --grace-period 1s"
    assert live("run", "-q", "q", *options.split(), "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES").out == "0,1\n"
    [job] = json.loads(live("get", "jobs", "sized", "-o", "json").out)
    assert (job["resources"], job["priority"]) == ({"gpu": 2, "cpu": 0.5, "memory": "64Mi"}, 7)


def test_a_missing_program_fails_as_in_a_shell(live):
    assert "no-such-program" in live("run", "-q", "q", "no-such-program", status=127).err


def test_logs_gives_the_output_again(live):
    line = ("run", "-q", "q", "--name", "pair", "--replicas", "2", "--", "sh", "-c", "echo out; echo err >&2")
    assert live(*line).out == "out\nout\n"
    assert live("logs", "pair") == ("out\nout\n", "err\nerr\n")
    assert live("logs", "pair", "--replica", "1", "--follow") == ("out\n", "err\n")
    attempts = json.loads(live("logs", "pair", "-o", "json").out)
    assert [(it["replica"], it["stdout"], it["stderr"]) for it in attempts] == [(n, "out\n", "err\n") for n in (0, 1)]
    assert "no replica 2" in live("logs", "pair", "--replica", "2", status=2).err
    assert "already exists" in live(*line).err


def test_a_waiting_job_says_why_until_someone_cancels_it(cluster, live):
    run = cluster.spawn("run", "-q", "q", "--name", "greedy", "--gpu", "3", "--", "true")
    assert run.stderr.readline() == "job greedy waits: no node has enough gpu\n"
    assert run.stderr.readline() == "for details: apportion explain job greedy\n"
    live("cancel", "greedy")
    assert run.communicate() == ("", "job greedy was cancelled\n")
    assert run.returncode == 1


def test_ctrl_c_cancels_the_job_and_shows_its_last_output(cluster):
    script = "trap 'echo bye; exit' TERM; echo hello; sleep 600 & wait"
    run = cluster.spawn("run", "-q", "q", "--name", "stopped", "--", "sh", "-c", script)
    assert run.stdout.readline() == "hello\n"
    run.send_signal(signal.SIGINT)
    assert run.communicate()[0] == "bye\n"
    assert run.returncode == 130
    assert state(cluster, "stopped") == "cancelled"


def test_a_closed_pipe_cancels_the_job(cluster):
    run = cluster.spawn("run", "-q", "q", "--name", "chatty", "--", "sh", "-c", "while sleep 0.05; do echo y; done")
    assert run.stdout.readline() == "y\n"
    run.stdout.close()
    assert run.wait() == 141
    assert "Traceback" not in run.stderr.read()
    wait_until(lambda: state(cluster, "chatty") == "cancelled")


def test_an_evicted_job_says_so_and_runs_again(cluster, live, tmp_path):
    shares = {"guest": 0, "host": 2}
    cluster.apply({"queues": [{"name": name, "resources": {"gpu": {"quota": n}}} for name, n in shares.items()]})
    script = 'if [ -e "$0" ]; then echo second; else touch "$0"; echo first; sleep 600; fi'
    run = cluster.spawn("run", "-q", "guest", "--gpu", "2", "--", "sh", "-c", script, tmp_path / "checkpoint")
    assert run.stdout.readline() == "first\n"
    live("run", "-q", "host", "--name", "returning", "--gpu", "2", "--", "true")
    output, remarks = run.communicate()
    assert (output, run.returncode) == ("second\n", 0)
    assert "was evicted" in remarks
    assert "returning" in remarks


def test_wait_says_nothing_of_an_eviction_from_before_it_began(cluster, live):
    cluster.apply({"queues": [{"name": "ranked", "shard": "sim", "resources": {"gpu": {"limit": 1}}}]})
    job = {"queue": "ranked", "resources": {"gpu": 1}}
    for name, priority in (("low", 1), ("high", 2)):
        cluster.apply({"jobs": [job | {"name": name, "priority": priority}]})
        wait_until(lambda name=name: state(cluster, name) == "running")
    live("cancel", "low", "high")
    assert [it["outcome"] for it in cluster.json("history", "--job", "low")] == ["evicted"]
    assert live("wait", "low", status=1).err == "job low was cancelled\n"
    live("wait", "high", status=1)
    live("delete", "job", "low", "high")
    live("delete", "queue", "ranked")


def test_a_job_whose_output_cannot_be_written_is_cancelled(cluster):
    with Path("/dev/full").open("w") as full:
        run = cluster.spawn("run", "-q", "q", "--name", "full", "--", "sh", "-c", "echo hi; sleep 60", stdout=full)
    assert (run.wait(60), "cancelled job full" in run.stderr.read()) == (1, True)
    wait_until(lambda: cluster.json("get", "jobs", "full")[0]["state"] == "cancelled")


def test_closed_standard_streams_are_like_dev_null(cluster):
    done = cluster.cli(
        "run", "-q", "q", "--", "sh", "-c", "echo hi; exit 4", check=False, preexec_fn=lambda: os.close(1)
    )
    assert (done.returncode, "Traceback" in done.stderr) == (4, False)


def test_a_detached_job_is_waited_for_retried_and_gets_its_variables_and_folder(live, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PASSED", "on")
    script = "echo $GIVEN $PASSED >>tries; exit $((4 + $(wc -l <tries)))"
    options = "-q q --detach --retries 1 --env GIVEN=a=b -e PASSED --workdir ."
    flaky, fine = live("run", *options.split(), "sh", "-c", script).out.strip(), live("run", "-dq", "q", "true").out
    ended = json.loads(live("wait", fine.strip(), flaky, "-o", "json", status=6).out)
    assert [job["state"] for job in ended] == ["succeeded", "failed"]
    assert (tmp_path / "tries").read_text() == "a=b on\n" * 2
    assert "unknown job" in live("wait", flaky, "absent", status=2).err


def test_a_command_books_the_defaults_and_hears_why_it_was_stopped(live):
    told = live("run", "-q", "q", "--name", "slow", "--time-limit", "100ms", "--disk", "1%", "sleep", "60", status=124)
    assert "job slow failed: it reached its time limit of 100ms" in told.err
    [attempt] = json.loads(live("history", "--job", "slow", "-o", "json").out)
    assert attempt["resources"].items() > {("cpu", 0.25), ("memory", 1 << 30)}


def test_the_replicas_of_a_gang_agree_on_the_rendezvous_however_soon_the_first_ends(live):
    script = "echo $RANK $WORLD_SIZE $MASTER_ADDR:$MASTER_PORT"
    seen = sorted(map(str.split, live("run", "-q", "q", "--replicas", "3", "sh", "-c", script).out.splitlines()))
    assert seen == [[rank, "3", seen[0][2]] for rank in "012"]


def test_a_gang_fails_for_the_cause_and_not_for_the_peer_that_noticed(live, tmp_path):
    os.mkfifo(tmp_path / "link")
    script = "if [ $RANK = 0 ]; then exec tail /dev/zero >link; else cat link; exit 1; fi"
    options = f"-q q --replicas 2 --memory 32Mi --workdir {tmp_path}"
    assert "failed: it exceeded its memory request" in live("run", *options.split(), "sh", "-c", script, status=137).err
