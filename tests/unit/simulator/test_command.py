"""`apportion simulate`, as an admin uses it."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.paths import ROOT

EXAMPLE = ROOT / "infra" / "examples" / "in-quota.yaml"
# Under withinQuota: low runs for an hour, exits a minute later, waits for high's two hours, and runs its four again.
OVERSOLD = """
nodes: [{name: n, resources: {gpu: 4}}]
queues:
  - {name: prod, priority: 200, resources: {gpu: {quota: 4}}}
  - {name: batch, priority: 50, resources: {gpu: {quota: 4}}}
jobs:
  - {name: low, queue: batch, resources: {gpu: 4}, duration: 4h, gracePeriod: 1m}
  - {name: high, queue: prod, resources: {gpu: 4}, duration: 2h, arrival: 1h}
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path("cluster.yaml")).write_text(OVERSOLD)
    return path


@pytest.fixture
def runs(call, file):
    def runs(*options, of=file):
        output = json.loads(call("simulate", of, "--no-html", "--output", "json", *options).out)
        return {run["label"]: run for run in output["runs"]}

    return runs


def queues(run, *fields):
    return {queue["name"]: [queue[field] for field in fields] for queue in run["shards"][0]["queues"]}


def test_the_figures_are_those_worked_out_in_the_comment(runs):
    found, fields = runs(), ("maxWaitSeconds", "gpuHours", "evictions", "lostGpuHours")
    assert list(found) == ["disabled", "withinQuota", "strictPriority"]
    assert queues(found["disabled"], *fields) == {"prod": [3 * 3600, 8, 0, 0], "batch": [0, 16, 0, 0]}
    assert queues(found["withinQuota"], *fields) == {
        "prod": [60, 8, 0, 0],
        "batch": [2 * 3600, pytest.approx(4 * (5 + 1 / 60)), 1, 4],
    }
    assert queues(found["disabled"], "shortOfQuotaGpuHours") == {"prod": [12], "batch": [0]}
    assert found["disabled"]["shards"][0]["utilisation"] == pytest.approx(6 / (7 + 1 / 60), abs=1e-6)
    (eviction,) = found["withinQuota"]["evictions"]
    assert [eviction[key] for key in ("at", "job", "rule", "forJob")] == [3600, "low", "inQuotaReclaim", "high"]


def test_a_minimum_runtime_delays_the_eviction(runs):
    found = runs("--set", "inQuotaReclaim=withinQuota", "--compare", "min_runtime=0s, 90m", "--stop-delay", "0s")
    assert {label: queues(run, "maxWaitSeconds")["prod"] for label, run in found.items()} == {
        "minRuntime=0s": [0],
        "minRuntime=1h30m": [1800],
    }


def test_a_job_that_is_pending_at_the_end_says_why(runs):
    (run,) = runs("--compare", "none", "--until", "2h").values()
    _, high = run["jobs"]
    assert (run["cutShort"], high["state"], high["waitSeconds"]) == (True, "pending", 3600)
    assert "all GPUs are busy. It asks for 4 gpu" in high["reason"]


def test_the_example_shows_what_its_comments_say(runs):
    found = runs(of=EXAMPLE)
    short, lost = ([queues(run, it) for run in found.values()] for it in ("shortOfQuotaGpuHours", "lostGpuHours"))
    assert [each["production"] > [0] for each in short] == [True, False, False]
    assert lost[0]["research"] < lost[1]["research"] < lost[2]["research"]
    batch = queues(found["strictPriority"], "series")["batch"][0]
    assert all(
        allocated >= min(wanted, 4) for allocated, wanted in zip(batch["allocated"], batch["wanted"], strict=True)
    )


def test_every_field_of_the_json_is_in_the_manual(runs):
    run = runs()["withinQuota"]
    shard = run["shards"][0]
    fields = {*run, *shard, *shard["queues"][0], *shard["series"], *run["jobs"][0], *run["evictions"][0]}
    assert fields - set(re.findall(r"`(\w+)`", (ROOT / "docs" / "simulate.md").read_text())) == set()


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


def test_it_prints_a_table_and_writes_a_page_that_stands_alone(call, file):
    odd = file.rename("<script>&.yaml")
    table = call("simulate", odd).out
    assert re.search(r"prod +4 +disabled\* +1 +1 +3h ", table)
    page = Path("simulation.html").read_text()
    tags = Tags(page).found
    assert "&lt;script&gt;&amp;.yaml" in page
    assert not [tag for tag, it in tags if tag == "script" or "src" in it or it.get("href", "data:")[:5] != "data:"]
    assert sum(tag == "figure" for tag, _ in tags) == 3 * 3  # The shard and two queues, in each mode.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--compare", "placment"], "placement"),
        (["--compare", "minRuntime"], "needs values"),
        (["--compare", "placement=spread,SPREAD"], "listed twice"),
        (["--compare", "inQuotaReclaim=sometimes"], "withinQuota"),
        (["--compare", "placement", "--compare", "inQuotaReclaim", "--compare", "holdAfter=1,2"], "the maximum is 12"),
        (["--until", "0s"], "more than 0s"),
        (["--html", "cluster.yaml"], "one of the files to read"),
        (["--html", "missing/page.html"], "folder that exists"),
    ],
)
def test_bad_options_are_refused_and_write_nothing(call, file, options, message):
    assert message in call("simulate", file, *options, status=2).err
    assert (list(Path().iterdir()), file.read_text()) == ([file], OVERSOLD)
