"""`apportion simulate`, as an admin uses it."""

import json
import re
from datetime import UTC, datetime, timedelta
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
    assert (high["expectedStart"], high["jobsAhead"]) == (None, 0)


def test_and_when_it_can_expect_to_start(runs, file):
    file.write_text(OVERSOLD.replace("duration: 4h", "timeLimit: 4h"))
    low, high = runs("--until", "2h")["disabled"]["jobs"]
    assert (low["expectedStart"], low["jobsAhead"], high["expectedStart"]) == (None, None, 4 * 3600 + 60)


def test_a_job_resumes_from_its_last_checkpoint(runs, file):
    file.write_text(OVERSOLD.replace("duration: 4h", "duration: 4h, checkpointEvery: 45m"))
    run = runs("--stop-delay", "0s")["withinQuota"]
    assert (run["jobs"][0]["endedAt"], run["shards"][0]["lostGpuHours"]) == (6.25 * 3600, 1)


def test_a_replay_lasts_beyond_a_reservation_whose_dates_count_from_now(runs, file):
    until = datetime.now(UTC) + timedelta(days=500)
    file.write_text(OVERSOLD + f"reservations: [{{name: r, nodes: [n], from: 0s, until: '{until.isoformat()}'}}]")
    (run,) = runs("--compare", "none").values()
    assert (run["cutShort"], run["jobs"][0]["startedAt"]) == (False, pytest.approx(500 * 86_400, abs=600))


@pytest.mark.parametrize(
    ("compared", "labels"),
    [
        ("order", ["submitted", "smallestFirst"]),
        ("maxMoveLoss=0s,Unlimited", ["maxMoveLoss=0s", "maxMoveLoss=unlimited"]),
        ("usage-half-life=OFF,1d", ["usageHalfLife=off", "usageHalfLife=1d"]),
    ],
)
def test_the_settings_of_time_can_be_compared(runs, compared, labels):
    assert list(runs("--compare", compared)) == labels


def test_off_unsets_the_half_life_that_a_file_has(runs, file):
    file.write_text(OVERSOLD + "shards: [{name: default, usageHalfLife: 1d}]")
    assert [run["asWritten"] for run in runs("--compare", "usageHalfLife=off,1d").values()] == [False, True]


@pytest.mark.parametrize("age", ["age: 10h", ""])
@pytest.mark.parametrize(("until", "used", "lost"), [("30m", 2, 0), ("1h", 4, 4), ("2h", 4, 4)])
def test_hours_from_before_the_start_are_neither_used_nor_lost(runs, file, age, until, used, lost):
    file.write_text(OVERSOLD.replace("duration: 4h", f"running: [{{node: n, {age}}}]"))
    run = runs("--until", until, "--stop-delay", "0s")["withinQuota"]
    assert queues(run, "gpuHours", "lostGpuHours")["batch"] == [used, lost]
    assert sum(eviction["lostGpuSeconds"] for eviction in run["evictions"]) == lost * 3600


def test_work_on_a_cordoned_node_does_not_put_the_shard_above_its_capacity(runs, file):
    cordoned = OVERSOLD.replace("nodes: [", "nodes: [{name: c, resources: {gpu: 8}, cordoned: true}, ")
    file.write_text(cordoned.replace("gracePeriod: 1m", "running: [{node: c, age: 2h}]"))
    [shard] = runs("--until", "3h")["disabled"]["shards"]
    assert (shard["gpuHours"], shard["utilisation"]) == (4 * 2 + 4 * 2, 16 / (4 * 3 + 4 * 2))


def test_a_job_hears_of_a_shard_that_has_its_class_and_no_queue(runs, file):
    east = OVERSOLD.replace("nodes: [", "shards: [{name: east}]\nnodes: [{name: e, shard: east, class: h100}, ")
    file.write_text(east.replace("arrival: 1h", "require: {class: h100}"))
    run = runs()["disabled"]
    assert [shard["name"] for shard in run["shards"]] == ["default"]
    assert run["jobs"][1]["reason"].startswith("only shard east has nodes with class=h100")


def test_output_html_prints_the_page_and_writes_a_file_only_if_one_is_named(call, file):
    page = call("simulate", file, "--output", "html").out
    assert list(Path().iterdir()) == [file]
    assert call("simulate", file, "-o", "html", "--html", "page.html").out == page == Path("page.html").read_text()
    assert "figure" in dict(Tags(page).found)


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
        (["--compare", "maxMoveLoss"], "maxMoveLoss=0s,1h,unlimited"),
        (["--compare", "usageHalfLife"], "usageHalfLife=off,1d,7d"),
        (["--set", "minRuntime=off"], "cannot read 'off'"),
        (["--preemptible"], "applies only to a trace"),
        (["--until", "0s"], "more than 0s"),
        (["--html", "cluster.yaml"], "one of the files to read"),
        (["--html", "missing/page.html"], "folder that exists"),
    ],
)
def test_bad_options_are_refused_and_write_nothing(call, file, options, message):
    assert message in call("simulate", file, *options, status=2).err
    assert (list(Path().iterdir()), file.read_text()) == ([file], OVERSOLD)
