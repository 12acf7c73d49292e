"""The manual's pages on scheduling: each example is run, and its result is compared with the table below it."""

import json
import re
from typing import get_args

import pytest

from apportion_engine.model import life_cycle
from apportion_engine.records.changes import StopCause
from tests.support.paths import ROOT

SCHEDULING, IN_QUOTA, LIFE_CYCLE, OVER_TIME, USERS, CLASSES = (
    (ROOT / "docs" / f"{name}.md").read_text()
    for name in ("scheduling", "in-quota-reclaim", "life-cycle", "over-time", "users", "gpu-classes")
)

# What a column of an example's table shows, from a job or a queue and the whole result.
COLUMNS = {
    "fair share": lambda queue, _: f"{queue['fairShare'].get('gpu', 0):g}",
    "usage": lambda queue, _: f"{queue['allocated'].get('gpu', 0):g}",
    "replicas running": lambda job, _: str(len(job["running"])),
    "on": lambda job, _: ", ".join(replica["node"] for replica in job["running"]),
    "stopped by": lambda job, result: ", ".join({it["rule"] for it in result["evictions"] if it["job"] == job["name"]}),
    "first starts at": lambda job, _: f"{job['startedAt']:g}",
    "ends at": lambda job, _: f"{job['endedAt']:g}",
}


def section(page, heading):
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", page, re.DOTALL | re.MULTILINE)[1]


def table_in(text):
    """The header and the rows of the first table, as lists of cells."""
    lines = re.search(r"(?:^\|.*\n)+", text, re.MULTILINE)[0].splitlines()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    return header, rows


def cluster_file_in(text):
    return re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1]


def examples(page):
    """Each cluster file of a page with the table after it, named for its heading."""
    sections = {heading: section(page, heading) for heading in re.findall(r"^##+ (.*)", page, re.MULTILINE)}
    found = [
        pytest.param(cluster_file_in(text), table_in(text.partition("```yaml")[2]), id=heading)
        for heading, text in sections.items()
        if "```yaml" in text
    ]
    assert len(found) == page.count("```yaml") > 0
    return found


def assert_matches(table, result):
    (kind, *columns), rows = table
    actual = [[it["name"], *(COLUMNS[column](it, result) for column in columns)] for it in result[f"{kind}s"]]
    assert actual == rows


@pytest.fixture
def run(call, tmp_path):
    def run(command, text, *options):
        (tmp_path / "example.yaml").write_text(text)
        return json.loads(call(command, tmp_path / "example.yaml", "--output", "json", *options).out)

    return run


@pytest.fixture
def simulate(run):
    return lambda text: run("simulate", text, "--compare", "none", "--no-html")["runs"][0]


@pytest.mark.parametrize(("text", "table"), examples(SCHEDULING) + examples(USERS) + examples(CLASSES))
def test_an_example_of_scheduling_matches_its_table(run, text, table):
    assert_matches(table, run("plan", text))


@pytest.mark.parametrize(("text", "table"), examples(LIFE_CYCLE) + examples(OVER_TIME))
def test_an_example_that_takes_time_matches_its_table(simulate, text, table):
    assert_matches(table, simulate(text))


@pytest.mark.parametrize(("text", "table"), examples(IN_QUOTA))
def test_an_example_of_in_quota_reclaim_matches_its_table(run, text, table):
    (_, *names), rows = table
    for mode, *cells in rows:
        queues = {queue["name"]: queue for queue in run("plan", text, "--set", f"inQuotaReclaim={mode}")["queues"]}
        figures = ([queues[name][field].get("gpu", 0) for field in ("allocated", "fairShare")] for name in names)
        assert [mode, *(f"{usage:g} ({share:g})" for usage, share in figures)] == [mode, *cells]


def test_the_example_of_an_eviction_message(run):
    (eviction,) = run("plan", cluster_file_in(section(SCHEDULING, "Protected jobs")))["evictions"]
    assert eviction["message"] in " ".join(section(SCHEDULING, "Explanations").split())


def test_only_the_limit_on_moves_keeps_its_example_waiting(run):
    within_quota = cluster_file_in(section(SCHEDULING, "The limit on moves")).replace("quota: 0", "quota: 3")
    assert [len(job["running"]) for job in run("plan", within_quota)["jobs"]] == [2, 1]


@pytest.mark.parametrize(
    ("old", "new", "start"),
    [
        pytest.param("arrival: 90s", "arrival: 90s, priority: 90", 90, id="a higher priority may use a hold"),
        pytest.param("duration: 100s, arrival: 50s", "arrival: 50s", 190, id="a hold expires"),
    ],
)
def test_the_variations_on_the_example_of_a_hold(simulate, old, new, start):
    jobs = simulate(cluster_file_in(section(LIFE_CYCLE, "Holds")).replace(old, new))["jobs"]
    assert jobs[-1]["startedAt"] == start
    assert f"at {start} s" in section(LIFE_CYCLE, "Holds").partition("Three more rules")[2]


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("Job states", {*life_cycle.JOB_STATES}),
        ("Allocation states", {*life_cycle.ALLOCATION_STATES}),
        ("Outcomes", {*life_cycle.OUTCOME.values(), *get_args(StopCause)} - {"cause of stop"}),
    ],
)
def test_the_page_lists_what_the_life_cycle_tables_have(heading, values):
    _, rows = table_in(section(LIFE_CYCLE, heading))
    assert sorted(row[0] for row in rows) == sorted(values)
