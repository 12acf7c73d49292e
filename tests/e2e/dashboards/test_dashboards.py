"""The dashboards' queries, on a real Prometheus that is fed by the real services under `demo --load`."""

import json
import math
import re
import time
from string import Template
from types import SimpleNamespace

import pytest
import yaml

from apportion_runtime.telemetry.metrics import GAUGES
from tests.e2e.dashboards import pipeline
from tests.e2e.dashboards.pipeline import INFRA
from tests.support.otlp import Receiver, plain
from tests.support.up import Up
from tests.support.waiting import wait_until

BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted((INFRA / "grafana" / "dashboards").glob("*.json"))}
PANELS = {panel["title"]: panel for board in BOARDS.values() for panel in board["panels"]}
QUERIES = {title: panel["targets"] for title, panel in PANELS.items() if panel["datasource"]["type"] == "prometheus"}
VARIABLES = [variable for board in BOARDS.values() for variable in board["templating"]["list"]]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with (
        Receiver() as receiver,
        pipeline.exporter(receiver) as target,
        pipeline.prometheus(tmp_path_factory.mktemp("prometheus"), target) as ask,
        Up(tmp_path_factory.mktemp("demo")) as up,
    ):
        up.environment |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
            "OTEL_BSP_SCHEDULE_DELAY": "500",
        }
        up.start("--no-agent", "--scoring", "cpu")
        load = up.spawn("demo", "--load")
        # A rate needs a sample from before the first evictions, so the nodes come after that.
        wait_until(lambda: ask("query", query='shard_evictions_total{shard="demo"}')["result"], 90)
        up.simulate(yaml.safe_load((INFRA / "examples" / "demo.yaml").read_text())["nodes"])
        yield SimpleNamespace(ask=ask, up=up, load=load, receiver=receiver)


def shown(demo, target, shard=".+"):
    """The latest number of each series, by its legend."""
    query, now = Template(target["expr"]).substitute(shard=shard, __rate_interval="10m"), time.time()
    if target.get("instant"):
        found = [(it["metric"], it["value"]) for it in demo.ask("query", query=query)["result"]]
    else:
        result = demo.ask("query_range", query=query, start=now - 1, end=now, step=0.5)["result"]
        found = [(it["metric"], it["values"][-1]) for it in result]

    def legend(labels):
        form = target.get("legendFormat", " ".join(labels.values()))
        return re.sub(r"{{(\w+)}}", lambda name: labels.get(name[1], ""), form).strip()

    assert len({legend(labels) for labels, _ in found}) == len(found), "two series have one legend"
    return {legend(labels): float(value) for labels, (_, value) in found if math.isfinite(float(value))}


def panel(demo, title, shard=".+"):
    return {name: value for target in QUERIES[title] for name, value in shown(demo, target, shard).items()}


def test_every_query_returns_data(demo):
    targets = [target for each in QUERIES.values() for target in each]
    empty = [(target, shard) for target in targets for shard in (".+", "demo", "(default|demo)")]
    give_up = time.monotonic() + 60
    while (empty := [it for it in empty if not shown(demo, *it)]) and time.monotonic() < give_up:
        time.sleep(0.25)
    assert empty == []
    for variable in (it for it in VARIABLES if it["type"] == "query"):
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert demo.ask(f"label/{label}/values", **{"match[]": metric}) == ["default", "demo"]


def test_the_alerts_read_series_that_exist(demo):
    expressions = " ".join(rule["expr"] for rule in pipeline.RULES)
    selectors = set(re.findall(r"\b(?:up|(?:queue|shard|apportion|service)_[\w:]+)(?:{.*?})?", expressions))
    assert len(selectors) > 10
    for selector in selectors:
        wait_until(lambda selector=selector: demo.ask("query", query=selector)["result"])
    assert {rule["health"] for group in demo.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}


def tells_the_story(demo):
    """What stays true while the load's jobs come and go. A parent that was counted too would add 24 starved GPUs."""
    starved, borrowed = panel(demo, "Who is starved?"), panel(demo, "Who borrows?")
    return (
        (starved, panel(demo, "Starved")) == ({"demo-speech": 24}, {"": 24})
        and borrowed.get("demo-render") == 32
        and panel(demo, "Borrowed") == {"": sum(borrowed.values())}
        and next(iter(panel(demo, "What is idle?").items()), None) == ("demo-archive", pytest.approx(8 * 0.97))
        and panel(demo, "GPUs").get("on ready nodes") == 64
        and panel(demo, "Nodes").get("ready") == 8
        and set(panel(demo, "Leaders").values()) == {1}
    )


def test_they_say_who_is_starved_who_borrows_and_what_is_idle(demo):
    wait_until(lambda: tells_the_story(demo))
    wait_until(lambda: panel(demo, "Evictions by rule")["reclaim"] and panel(demo, "Who is evicted?")["demo-batch"])
    wait_until(lambda: "QueueStarved pending demo-speech demo" in panel(demo, "Alerts"))
    assert [panel(demo, title, "default") for title in ("Who is starved?", "Who borrows?", "What is idle?")] == [{}] * 3


def test_a_failover_doubles_nothing(demo):
    for service in ("ledger", "registry"):
        demo.up.child(service).kill()
    twice = 'count(shard_gpus{shard="demo"}) == 2 and count(queue_idle_gpus{queue="demo-archive"}) == 2'
    wait_until(lambda: demo.ask("query", query=twice)["result"], 60)
    wait_until(lambda: tells_the_story(demo) and 7.76 < panel(demo, "Idle")[""] < 2 * 7.76 + 2)
    assert demo.ask("query", query=twice)["result"]
    assert demo.load.poll() is None


def test_no_query_adds_up_the_gauges_of_two_leaders():
    gauges = "|".join(name for name in GAUGES if not name.startswith("apportion_"))
    for target in (target for each in QUERIES.values() for target in each):
        rest = re.sub(r"(max( by \(.*?\) )?\(|and on \(queue\) )\w+", "", target["expr"])
        assert not re.search(gauges, rest), target["expr"]


def test_the_search_for_traces_names_attributes_that_spans_have(demo):
    named = set(re.findall(r"span\.([\w.]+)", PANELS["Traced jobs"]["targets"][0]["query"]))
    spans = wait_until(demo.receiver.spans)
    assert named
    assert all(named <= plain(span.attributes).keys() for _, span in spans)


def test_the_load_cancels_its_jobs_when_it_is_stopped(demo):
    demo.load.terminate()
    assert demo.load.wait(30) == 0, demo.load.stderr.read()
    assert {job["state"] for job in demo.up.json("get", "jobs")} <= {"cancelled", "stopping", "succeeded"}


def test_the_files_agree_with_each_other():
    provisioned = yaml.safe_load((INFRA / "grafana" / "provisioning" / "datasources" / "apportion.yaml").read_text())
    sources = [{"type": it["type"], "uid": it["uid"]} for it in provisioned["datasources"]]
    assert len(PANELS) == sum(len(board["panels"]) for board in BOARDS.values())
    for board in BOARDS.values():
        panels, names = board["panels"], {it["name"] for it in board["templating"]["list"]}
        assert all(it["datasource"] in sources for it in panels)
        assert set(re.findall(r"\${?([a-z]\w*)", json.dumps(panels))) == names
        assert len({it["id"] for it in panels}) == len(panels)
        places = [SimpleNamespace(**it["gridPos"]) for it in panels]
        cells = [(x, y) for it in places for x in range(it.x, it.x + it.w) for y in range(it.y, it.y + it.h)]
        assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]
