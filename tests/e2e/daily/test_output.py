"""A job's output: its files, its last lines, the marks in it, and reading it when its node has gone."""

import json
import re

import pytest

from tests.support.waiting import wait_until

SMALL = {"cpu": "10m", "memory": "64Mi", "disk": "1Mi"}


@pytest.fixture(scope="module")
def node(cluster):
    return next(it["name"] for it in cluster.json("get", "nodes") if not it["simulated"])


@pytest.fixture
def job(cluster):
    def job(name, script, status=0, **fields):
        cluster.apply(
            {"jobs": [{"name": name, "queue": "q", "resources": SMALL, "command": ["sh", "-c", script]} | fields]}
        )
        assert status is None or cluster.cli("wait", name, check=False).returncode == status

    return job


def twice(folder):
    """A script that fails the first time."""
    return f"if mkdir {folder}/ran 2>/dev/null; then seq 1 3; echo oops >&2; exit 1; else seq 4 5; fi"


def test_run_takes_a_file_relative_to_the_current_folder(cluster, node, tmp_path):
    (folder := tmp_path / "100%").mkdir()
    line = "run", "-q", "q", "--name", "here", "-o", "logs/%j-%3r.out", "--error-file", "%N.err"
    done = cluster.cli(*line, "--", "sh", "-c", "echo out; echo err >&2", cwd=folder)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    assert [(folder / it).read_text() for it in ("logs/here-000.out", f"{node}.err")] == ["out\n", "err\n"]
    done = cluster.cli("run", "-q", "q", "-d", "-o", "JSON", "--output-file", "/dev/null", "--", "true")
    assert json.loads(done.stdout)["results"][0]["effect"] == "created"


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (["-o", "yaml"], 2, "for a file of that name, use --output-file"),
        (["--output-file", "%x.out"], 2, "unknown pattern '%x'"),
        (["--output-file", "/dev/null/out"], 126, "cannot write its output to '/dev/null/out': Not a directory"),
    ],
)
def test_a_bad_path_is_explained(cluster, options, status, cause):
    done = cluster.cli("run", "-q", "q", *options, "--", "true", check=False)
    assert done.returncode == status
    assert cause in done.stderr


def test_attempts_are_marked_and_the_tail_reaches_back_through_them(cluster, node, job, tmp_path):
    job("retried", twice(tmp_path), retries=1)
    done = cluster.cli("logs", "retried")
    assert done.stdout == "1\n2\n3\n4\n5\n"
    marks = [f"--- retried, attempt {n} on {node} ({end}) ---" for n, end in ((1, "failed"), (2, "succeeded"))]
    assert done.stderr.splitlines() == [marks[0], "oops", marks[1]]
    assert [cluster.cli("logs", "retried", "--tail", n).stdout for n in (0, 1, 3)] == ["", "5\n", "3\n4\n5\n"]


async def test_a_followed_tail_and_the_client(cluster, client, job, tmp_path):
    job("long", f"seq 300000; until test -e {tmp_path}/go; do sleep 0.05; done; echo end", status=None)
    wait_until(lambda: cluster.cli("logs", "long", "-n", "1").stdout == "300000\n")
    following = cluster.spawn("logs", "long", "--tail", "2", "--follow")
    assert [following.stdout.readline() for _ in range(2)] == ["299999\n", "300000\n"]
    chunk = await client.logs("long", tail=1)
    (tmp_path / "go").touch()
    assert following.communicate() == ("end\n", "")
    assert (chunk.data, (await client.logs("long", offset=chunk.skipped + len(chunk.data))).data) == (
        b"300000\n",
        b"end\n",
    )
    assert cluster.cli("logs", "long", "--tail", "100001").stdout.split() == [*map(str, range(200_001, 300_001)), "end"]
    assert await client.output_files("long") == []


def test_an_array_and_its_runs(cluster, node, tmp_path):
    line = "run", "-q", "q", "--name", "sweep", "--array", "8-10", "--memory", "64Mi", "-o", tmp_path / "all.out"
    cluster.cli(*line, "--", "sh", "-c", "echo a; echo $APPORTION_ARRAY_INDEX")
    done = cluster.cli("logs", "sweep", "--tail", "1")
    assert done.stdout == "8\n9\n10\n"
    assert done.stderr.splitlines() == [f"--- sweep.{it}, attempt 1 on {node} (succeeded) ---" for it in (8, 9, 10)]
    assert sorted((tmp_path / "all.out").read_text().split()) == ["10", "8", "9", "a", "a", "a"]

    assert cluster.cli(*line, "--replace", "--", "echo", "b").stdout == "b\n" * 3
    done = cluster.cli("logs", "sweep.9")
    assert done.stdout == "a\n9\nb\n"
    assert done.stderr.splitlines() == [f"--- sweep.9, run {it}, attempt 1 on {node} (succeeded) ---" for it in (1, 2)]
    assert cluster.cli("logs", "sweep", "--last", "--follow").stdout == "b\n" * 3
    assert (tmp_path / "all.out").read_text().count("--- apportion: job sweep.") == 3


async def test_output_is_read_from_its_file_when_the_node_has_gone(cluster, client, node, job, tmp_path):
    cluster.cli("cordon", node)
    agent = cluster.agent("goes")
    (tmp_path / "kept.out").write_text("of an older job\n")
    job("kept", twice(tmp_path), retries=1, workdir=str(tmp_path), output="%j.out")
    job("pair", "echo $APPORTION_REPLICA", replicas=2, output=f"{tmp_path}/pair.out")
    job("elsewhere", "echo hi", output=f"{tmp_path}/moved.out")
    job("swept", "echo $APPORTION_ARRAY_INDEX", array="9-10", output=f"{tmp_path}/%A-%3a.out")
    cluster.cli("rerun", "swept.9")
    cluster.cli("wait", "swept")
    [files] = await client.output_files("elsewhere")
    assert (files.stdout, files.stderr) == (f"{tmp_path}/moved.out",) * 2
    (tmp_path / "moved.out").unlink()
    agent.terminate()
    agent.wait()
    cluster.cli("uncordon", node)

    done = cluster.cli("logs", "kept")
    assert done.stdout == "1\n2\n3\noops\n4\n5\n"
    assert f"read from {tmp_path}/kept.out" in done.stderr
    assert re.search(r"--- apportion: job kept, replica 0, starts on goes", done.stderr)
    cluster.cli("delete", "node", "goes")
    assert cluster.cli("logs", "kept", "--tail", "2", "--follow").stdout == "4\n5\n"
    assert sorted(cluster.cli("logs", "pair").stdout.split()) == ["0", "1"]
    assert [cluster.cli("logs", "swept", *it).stdout for it in ([], ["--last"])] == ["9\n9\n10\n", "9\n10\n"]
    done = cluster.cli("logs", "elsewhere", check=False)
    assert done.returncode == 3
    assert f"also written to {tmp_path}/moved.out, which cannot be read on this machine: No such file" in done.stderr
