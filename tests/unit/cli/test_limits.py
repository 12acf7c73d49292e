"""Input that is meant to exhaust a reader, given to each command that reads a file, under a cap on memory."""

import json
import os
import subprocess
import sys

import pytest

from apportion.clusterfile import MAX_FILE_BYTES

# One interpreter runs every command, to save start-up time. A cap on its CPU time serves as the timeout.
CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4_000_000_000,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from apportion_cli.main import main
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            main(line.split())
        except SystemExit as ended:
            print(json.dumps([ended.code, errors.getvalue()]))
"""
READERS = ["apply -f", "plan", "simulate --no-html", "audit --from", "agent --simulate", "agent --config"]
TOO_DEEP, TOO_ALIASED = "nested more than 100 levels deep", "aliases expand to more than 5,000,000 values"


def bomb(first, level):
    levels = (f"a{n}: &a{n} {level.format(', '.join([f'*a{n - 1}'] * 10))}" for n in range(1, 12))
    return "\n".join([f"a0: &a0 {first}", *levels])


BOMBS = {
    "aliases.yaml": (bomb("x", "[{}]"), TOO_ALIASED),
    "merges.yaml": (bomb("{a: b}", "{{<<: [{}]}}"), TOO_ALIASED),
    "long-text.yaml": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 10_000}]", TOO_ALIASED),
    "objects.yaml": (f"a: &a [{'{}, ' * 1000}]\nb: [{'*a, ' * 1000}]", TOO_ALIASED),
    "lists.yaml": ("[" * 100_000, TOO_DEEP),
    "lists.json": ("[" * 100_000, TOO_DEEP),
    "mappings.yaml": ("{" * 100_000, TOO_DEEP),
    "mappings.json": ('{"a":' * 100_000, TOO_DEEP),
    "braces.json": ("{" * 100_000, TOO_DEEP),
    "replicas.yaml": ("jobs: [{name: j, queue: q, replicas: 1000000000000}]", "less than or equal to 100000"),
    "replicas.json": ('{"jobs": [{"name": "j", "queue": "q", "replicas": 1e12}]}', "less than or equal to 100000"),
}


def capped(folder, lines, **options):
    done = subprocess.run([sys.executable, "-c", CAPPED, *lines], cwd=folder, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return dict(zip(lines, map(json.loads, done.stdout.splitlines()), strict=True))


def test_every_reader_refuses_every_bomb_and_names_the_limit(tmp_path):
    for name, (content, _) in BOMBS.items():
        (tmp_path / name).write_text(content)
    (tmp_path / "large.yaml").touch()
    os.truncate(tmp_path / "large.yaml", MAX_FILE_BYTES + 1)
    limits = {name: limit for name, (_, limit) in BOMBS.items()} | {"large.yaml": "is larger than 1,024 MiB"}
    expected = {f"{reader} {name}": limit for reader in READERS for name, limit in limits.items()}
    expected |= {f"agent --config replicas.{kind}": "unknown field 'jobs'" for kind in ("yaml", "json")}
    expected |= {f"agent --config {name}": "is larger than 1 MiB" for name in ("large.yaml", "/dev/zero", "-")}
    with open("/dev/zero", "rb") as endless:  # noqa: PTH123
        outcomes = capped(tmp_path, list(expected), stdin=endless)
    assert not {line: it for line, it in outcomes.items() if it[0] != 2 or expected[line] not in it[1]}


def test_the_deepest_tree_and_the_most_replicas_are_planned_audited_and_explained(call, tmp_path):
    queues = [{"name": f"q{n}", "parent": f"q{n - 1}" if n else None} for n in range(1000)]
    jobs = [
        {"name": "guest", "queue": "guests", "resources": {"gpu": 8}, "running": [{"node": "n"}]},
        {"name": "j", "queue": "q999", "resources": {"gpu": 1}, "replicas": 100_000, "minReplicas": 4},
    ]
    cluster = {
        "queues": [{"name": "guests", "resources": {"gpu": {"quota": 0}}}, *queues],
        "nodes": [{"name": "n", "resources": {"gpu": 8}}],
        "jobs": jobs,
    }
    (path := tmp_path / "deep.json").write_text(json.dumps(cluster))
    assert len(json.loads(call("plan", path, "--scoring", "cpu", "-o", "json").out)["jobs"][1]["running"]) == 8
    assert len(json.loads(call("audit", "--from", path, "-o", "json").out)["queues"]) == 1001
    assert len(json.loads(call("explain", "queue", "q999", "--from", path, "-o", "json").out)["divisions"]) == 1000


@pytest.mark.parametrize("command", ["plan", "simulate --no-html", "audit --from"])
@pytest.mark.parametrize(
    "fields", [{}, {"resources": {"memory": 1}, "arrival": 1}, {"resources": {"gpu": 1}, "succeeded": 100_000}]
)
def test_replicas_that_nothing_else_bounds_are_limited_offline(call, tmp_path, command, fields):
    jobs = [{"name": f"j{n}", "queue": "q", "replicas": 100_000, **fields} for n in range(21)]
    nodes = [{"name": "n", "resources": {"gpu": 8, "memory": "1Ti"}}]
    (path := tmp_path / "many.json").write_text(json.dumps({"queues": [{"name": "q"}], "nodes": nodes, "jobs": jobs}))
    assert "more than 2,000,210 replicas" in call(*command.split(), path, status=2).err


@pytest.mark.parametrize("resources", [{"gpu": 0.5}, {"gpuMemory": "1Gi"}, {"cpu": "1%"}, {"fpga": 1}])
def test_any_number_of_replicas_may_wait(call, tmp_path, resources):
    jobs = [{"name": f"j{n}", "queue": "q", "replicas": 100_000, "resources": resources} for n in range(100)]
    nodes = [{"name": "n", "resources": {"gpu": 8, "cpu": 64}, "gpuMemory": "80Gi"}]
    (path := tmp_path / "many.json").write_text(json.dumps({"queues": [{"name": "q"}], "nodes": nodes, "jobs": jobs}))
    assert "0 jobs running and 100 pending" in call("plan", path, "--scoring", "cpu").out


def test_apply_refuses_a_job_that_no_machine_could_start(call, tmp_path):
    job = {
        "name": "j",
        "queue": "q",
        "command": ["\xe9" * 100_000] * 6,
        "env": dict.fromkeys("ABCDEFGHIJ", "x" * 100_000),
    }
    (path := tmp_path / "job.json").write_text(json.dumps({"jobs": [job]}))
    assert "job 'j': its command and env are larger than 2 MiB" in call("apply", path, status=2).err
