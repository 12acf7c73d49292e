"""The dashboards' queries, on a real Prometheus that is fed by the real services under `demo --load`."""

import math
import re
import time
from string import Template
from types import SimpleNamespace

import pytest
import yaml

from tests.e2e.dashboards import pipeline
from tests.support.monitoring_files import INFRA, PANELS, QUERIES, RULES, VARIABLES
from tests.support.otlp import Receiver, plain
from tests.support.up import Up
from tests.support.waiting import wait_until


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
    for variable in (it for it in VARIABLES if it["query"].startswith("label_values")):
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert demo.ask(f"label/{label}/values", **{"match[]": metric}) == ["default", "demo"]


def variables(demo, **typed):
    """Every variable, when the user has typed these. Those that Grafana works out with `query_result` are asked for."""
    values = {it["name"]: "" for it in VARIABLES} | typed
    for it in VARIABLES:
        if found := re.fullmatch(r"query_result\((.+)\)", it["query"]):
            (series,) = demo.ask("query", query=Template(found[1]).substitute(values))["result"]
            labels = ",".join(f'{key}="{value}"' for key, value in series["metric"].items())
            values[it["name"]] = re.search(it["regex"].strip("/"), f"{{{labels}}} 1 1700000000000")[1]
    return values


@pytest.mark.parametrize("nothing", ["", " "])
def test_no_panel_fails_while_the_variables_are_empty(demo, nothing):
    values = variables(demo, **{it["name"]: nothing for it in VARIABLES}) | {"__rate_interval": "10m"}
    for title, panel in PANELS.items():
        for target in panel["targets"]:
            if title in QUERIES:
                demo.ask("query", query=Template(target["expr"]).substitute(values))  # It fails on an error.
            else:  # Grafana takes an empty query for a trace's id, and Tempo's data source then refuses it.
                assert re.match(r"{ \S.* }", Template(target["query"]).substitute(values)), title


def test_the_trace_panel_asks_for_the_id_that_was_typed(demo):
    query, trace = PANELS["Trace"]["targets"][0]["query"], "0af7651916cd43dd8448eb211c80319c"
    assert Template(query).substitute(variables(demo, trace=trace)) == trace


def test_the_alerts_read_series_that_exist(demo):
    expressions = " ".join(rule["expr"] for rule in RULES)
    selectors = set(re.findall(r"\b(?:up|(?:queue|shard|apportion|service)_[\w:]+)(?:{.*?})?", expressions))
    assert len(selectors) > 10
    for selector in selectors:
        wait_until(lambda selector=selector: demo.ask("query", query=selector)["result"])
    assert {rule["health"] for group in demo.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}


def shows_the_demo_load(demo):
    """What stays true while the load's jobs come and go. A parent that was counted too would add 24 starved GPUs."""
    starved, borrowed = panel(demo, "Who is starved?"), panel(demo, "Who borrows?")
    return (
        (starved, panel(demo, "Starved")) == ({"demo-speech": 24}, {"": 24})
        and borrowed.get("demo-render") == 32
        and panel(demo, "Borrowed") == {"": sum(borrowed.values())}
        and next(iter(panel(demo, "What is idle?").items()), None) == ("demo-archive", pytest.approx(8 * 0.97))
        and panel(demo, "GPUs").get("on ready nodes") == 64
        and panel(demo, "Who holds the GPUs?").items() >= {"ann": 40, "bob": 8}.items()
        and panel(demo, "Whose jobs wait?").get("eve") == 1
        and panel(demo, "GPUs by class").get("h100 on ready nodes") == 32
        and panel(demo, "Nodes").get("ready") == 8
        and set(panel(demo, "Leaders").values()) == {1}
    )


def test_they_say_who_is_starved_who_borrows_and_what_is_idle(demo):
    wait_until(lambda: shows_the_demo_load(demo))
    wait_until(lambda: panel(demo, "Evictions by rule")["reclaim"] and panel(demo, "Who is evicted?")["demo-batch"])
    wait_until(lambda: "QueueStarved pending demo-speech demo" in panel(demo, "Alerts"))
    assert [panel(demo, title, "default") for title in ("Who is starved?", "Who borrows?", "What is idle?")] == [{}] * 3


def test_a_failover_doubles_nothing(demo):
    for service in ("ledger", "registry"):
        demo.up.child(service).kill()
    twice = 'count(shard_gpus{shard="demo"}) == 2 and count(queue_idle_gpus{queue="demo-archive"}) == 2'
    wait_until(lambda: demo.ask("query", query=twice)["result"], 60)
    wait_until(lambda: shows_the_demo_load(demo) and 7.76 < panel(demo, "Idle")[""] < 2 * 7.76 + 2)
    assert demo.ask("query", query=twice)["result"]
    assert demo.load.poll() is None


def test_the_search_for_traces_names_attributes_that_spans_have(demo):
    named = set(re.findall(r"span\.([\w.]+)", PANELS["Traced jobs"]["targets"][0]["query"]))
    spans = wait_until(demo.receiver.spans)
    assert named
    assert all(named <= plain(span.attributes).keys() for _, span in spans)


def test_the_load_cancels_its_jobs_when_it_is_stopped(demo):
    demo.load.terminate()
    assert demo.load.wait(30) == 0, demo.load.stderr.read()
    assert {job["state"] for job in demo.up.json("get", "jobs")} <= {"cancelled", "stopping", "succeeded"}
