"""What needs no cluster: help, bad input, no connection, and `plan`."""

import json
import re

import pytest

from apportion.errors import BadInputError
from apportion_cli.main import main
from tests.support.commands import CLIENT_COMMANDS
from tests.support.paths import ROOT

BORROWED = """
queues:
  - {name: owner, resources: {gpu: {quota: 4}}}
  - {name: borrower, resources: {gpu: {quota: 0}}}
nodes: [{name: n1, resources: {gpu: 4}}]
jobs:
  - {name: guest, queue: borrower, resources: {gpu: 4}, running: [{node: n1}]}
  - {name: host, queue: owner, resources: {gpu: 4}}
"""


@pytest.fixture
def file(tmp_path):
    def file(content):
        (tmp_path / "cluster.yaml").write_text(content)
        return tmp_path / "cluster.yaml"

    return file


@pytest.mark.parametrize("command", sorted(main.commands))
def test_every_command_has_examples_and_is_in_the_docs(call, command):
    assert f"apportion {command}" in call(command, "--help").out.partition("Examples:")[2]
    assert f"| `{command}" in (ROOT / "docs" / "cli.md").read_text()


@pytest.mark.parametrize("line", ["audit", "explain queue q", "explain job j", "top"])
def test_without_a_cluster_the_audit_says_how_to_start_one(call, line):
    assert "apportion up" in call(*line.split(), status=3).err


def test_version(call):
    assert re.fullmatch(r"apportion \d+\.\d+\.\d+\S*\n", call("--version").out)


@pytest.mark.parametrize("line", CLIENT_COMMANDS)
def test_without_a_cluster_the_status_is_3(call, line):
    output = call(*line.split(), status=3)
    assert "apportion up" in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run -q q --gpu 1.5 -- true", "neither whole GPUs nor a share of one"),
        ("run -q q --memory 500m -- true", "write 500Mi"),
        ("run -q q --replicas 0 -- true", "replicas"),
        ("run -q q --name a>b -- true", "a name is made of"),
        ("run -q q", "name the command"),
        ("run -q q --image -x", "expected an image"),
        ("run -q q --env 1=2 true", "a variable's name"),
        ("run -q q --env NOT_SET_ANYWHERE true", "is not set here"),
        ("run -q q --env CUDA_VISIBLE_DEVICES=0 true", "ask for gpu instead"),
        ("run -q q --time-limit 0 true", "leave it out for no limit"),
        ("run -q q --class a --require class=b true", "keep one"),
        ("run -q q --require rack= true", "require.rack"),
        ("up --listen 192.0.2.1", "name the one address"),
        ("up --listen 0.0.0.0 --no-tls", "name the one address"),
        ("apply", "-f"),
        ("apply -f absent.yaml", "absent.yaml: cannot be read"),
        ("get pods", "'pods' is not one of"),
        ("get jobs --state done", "its states are pending, starting"),
        ("get nodes --queue q", "only to jobs"),
        ("plan /dev/null --set placement", "KEY=VALUE"),
        ("plan /dev/null --set placment=spread", "did you mean 'placement'"),
        ("plan /dev/null --set placement=tight", "'defrag', 'binpack' or 'spread'"),
        ("plan /dev/null --set name=x", "not a setting"),
        ("up --no-agent --gpu 1", "--no-agent"),
        ("service ledger --shard a", "--shard does not apply"),
        ("agent --label a=1 --label a=2", "given twice"),
        ("agent --name a*", "a name is made of"),
        ("agent --stop-delay 1s", "--stop-delay does not apply"),
        ("agent --simulate /dev/null --stop-delay soon", "write it like 30s"),
        ("agent --simulate /dev/null --gpu 1", "--gpu does not apply"),
        ("agent --simulate /dev/null", "no nodes to simulate"),
    ],
)
def test_bad_input_is_refused_before_any_connection(call, line, message):
    output = call(*line.split(), status=2)
    assert message in output.err
    assert not output.out


def test_an_error_escapes_control_characters(call):
    assert "\\x1b[2J.yaml: cannot be read" in call("plan", "\x1b[2J.yaml", status=2).err


def test_plan_explains_in_tables(call, file):
    text = call("plan", file(BORROWED), "--scoring", "cpu").out
    assert re.search(r"^guest +borrower +pending +0/1 ", text, re.MULTILINE)
    assert re.search(r"^host +owner +running +1/1 +n1$", text, re.MULTILINE)
    assert re.search(r"^guest +reclaim +.*host", text, re.MULTILINE)
    assert "1 job running and 1 pending, on 1 node" in text
    assert "cpu" in text.splitlines()[-1].lower()


def test_plan_shows_the_cause_of_a_wait_and_a_command_that_gives_the_rest(call, file):
    path = file(BORROWED.replace("{gpu: 4}}\n", "{gpu: 5}}\n"))
    reason = json.loads(call("plan", path, "--scoring", "cpu", "-o", "json").out)["jobs"][1]["reason"]
    assert reason.startswith("no node has enough gpu. It asks for 5 gpu")
    text, hint = call("plan", path, "--scoring", "cpu")
    assert re.search(r"^host .*  no node has enough gpu$", text, re.MULTILINE)
    assert hint.endswith(f": apportion explain job host --from {path}\n")
    assert reason in " ".join(call(*hint.partition(": apportion ")[2].split()).out.split())


def test_plan_as_json(call, file):
    guest, host = json.loads(call("plan", file(BORROWED), "-o", "json").out)["jobs"]
    assert (guest["state"], guest["evicted"]) == ("pending", 1)
    assert host["running"] == [{"node": "n1", "gpus": [0, 1, 2, 3], "cpuMode": "dedicated"}]


@pytest.mark.parametrize(("placement", "nodes_used"), [("spread", 4), ("binpack", 2)])
def test_set_reaches_every_shard_and_the_implicit_one(call, file, placement, nodes_used):
    shards = ("default", "east")
    cluster = {
        "shards": [{"name": "east", "placement": "binpack" if placement == "spread" else "spread"}],
        "queues": [{"name": shard, "shard": shard} for shard in shards],
        "nodes": [{"name": f"{shard}{n}", "shard": shard, "resources": {"gpu": 2}} for shard in shards for n in (1, 2)],
        "jobs": [{"name": f"{shard}{n}", "queue": shard, "resources": {"gpu": 1}} for shard in shards for n in (1, 2)],
    }
    outcome = json.loads(call("plan", file(json.dumps(cluster)), "--set", f"placement={placement}", "-o", "json").out)
    assert len({job["running"][0]["node"] for job in outcome["jobs"]}) == nodes_used


def test_plan_names_the_file_with_the_unknown_queue(call, file):
    assert "cluster.yaml: job 'j': unknown queue 'q'" in call("plan", file("jobs: [{name: j, queue: q}]"), status=2).err


@pytest.mark.parametrize(("options", "is_encrypted"), [((), True), (("--no-tls",), False)])
def test_listening_beyond_loopback_means_tls_unless_it_is_declined(call, monkeypatch, options, is_encrypted):
    def running(_roles, listening):
        raise BadInputError(f"tls={listening.tls}")

    monkeypatch.setattr("apportion_ops.servers.ports.own_address", str)
    monkeypatch.setattr("apportion_ops.supervisor.Supervisor.running", running)
    monkeypatch.setattr("apportion_ops.signals.cancel_on_stop", lambda: None)
    assert f"tls={is_encrypted}" in call("up", "--no-agent", "--listen", "192.0.2.1", *options, status=2).err
