"""The examples of the manual's pages on scheduling."""

import json
import re

import pytest

from tests.support.paths import ROOT

DOCS = ROOT / "docs"
IN_QUOTA = (DOCS / "in-quota-reclaim.md").read_text()
EXAMPLES = re.findall(r"^### ([^\n]+)\n.*?```yaml\n(.*?)```\n\n((?:\|[^\n]*\n)+)", IN_QUOTA, re.DOTALL | re.MULTILINE)


@pytest.fixture
def planned(call, tmp_path):
    def planned(text, *options):
        (tmp_path / "example.yaml").write_text(text)
        return json.loads(call("plan", tmp_path / "example.yaml", "--output", "json", *options).out)

    return planned


def test_every_example_of_in_quota_reclaim_has_a_table():
    assert len(EXAMPLES) == IN_QUOTA.count("```yaml") > 0


@pytest.mark.parametrize(("text", "table"), [pytest.param(*example, id=title) for title, *example in EXAMPLES])
def test_an_example_comes_out_as_its_table_says(planned, text, table):
    (_, *names), _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    for mode, *cells in rows:
        queues = {queue["name"]: queue for queue in planned(text, "--set", f"inQuotaReclaim={mode}")["queues"]}
        figures = ([queues[name][field].get("gpu", 0) for field in ("allocated", "fairShare")] for name in names)
        assert [mode, *(f"{held:g} ({share:g})" for held, share in figures)] == [mode, *cells]


def test_the_example_of_a_fair_share(planned):
    text = """
    nodes: [{name: n, resources: {gpu: 16}}]
    queues: [{name: a, resources: {gpu: {quota: 3}}}, {name: b, resources: {gpu: {quota: 3, weight: 2}}}]
    jobs: [{name: a, queue: a, resources: {gpu: 16}}, {name: b, queue: b, resources: {gpu: 16}}]
    """
    assert [queue["fairShare"]["gpu"] for queue in planned(text)["queues"]] == [6, 10]


def test_the_example_of_an_explanation(planned):
    text = """
    nodes: [{name: n, resources: {gpu: 4}}]
    queues: [{name: owner, resources: {gpu: {quota: 4}}}, {name: borrower, resources: {gpu: {quota: 0}}}]
    jobs:
      - {name: guest, queue: borrower, resources: {gpu: 4}, running: [{node: n, age: 2h}]}
      - {name: host, queue: owner, resources: {gpu: 4}}
    """
    (eviction,) = planned(text)["evictions"]
    assert eviction["message"] in " ".join((DOCS / "scheduling.md").read_text().split())
