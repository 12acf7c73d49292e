"""Real OTLP from a running cluster, in which `owner` takes 4 of its GPUs back from `guest`."""

import asyncio
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from apportion.client import Client
from apportion.cluster import Cluster, Job
from apportion.errors import BadInputError
from apportion_runtime.telemetry import metrics
from apportion_runtime.telemetry.export import exporting
from tests.support import receiver as hooks
from tests.support.otlp import Receiver, plain
from tests.support.paths import ROOT
from tests.support.up import Up
from tests.support.waiting import eventually, wait_until

QUEUES = [
    {"name": "org", "resources": {"gpu": {"quota": 10}}},
    {"name": "owner", "parent": "org", "resources": {"gpu": {"quota": 8}}},
    {"name": "guest", "parent": "org", "resources": {"gpu": {"quota": 2}}, "gpuClasses": {"a100": {"quota": 1}}},
]


def job(name, queue, gpus, **fields):
    return {"name": name, "queue": queue, "resources": {"gpu": gpus}, **fields}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with Receiver() as receiver, hooks.Receiver() as down, Up(tmp_path_factory.mktemp("observed")) as up:
        up.environment |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url,
            "OTEL_METRIC_EXPORT_INTERVAL": "300",
            "OTEL_BSP_SCHEDULE_DELAY": "100",
            "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        }
        up.start("--no-agent", "--scoring", "cpu")
        up.simulate(
            [{"name": "n1", "resources": {"gpu": 9}}, {"name": "n2", "resources": {"gpu": 1}, "cordoned": True}]
        )
        jobs = [job("kept", "guest", 4, gpuUsage=0.25, priority=60), job("victim", "guest", 4, priority=10)]
        shard = {"name": "default", "minRuntime": 0, "usageHalfLife": "7d"}
        queues = [QUEUES[0] | {"webhook": {"url": down.url, "events": "evicted"}}, *QUEUES[1:]]
        up.apply({"shards": [shard], "queues": queues, "jobs": jobs})
        wait_until(lambda: len(up.json("get", "jobs", "--state", "running")) == 2)
        up.apply({"jobs": [job("claimant", "owner", 4), job("elsewhere", "owner", 2, require={"class": "none"})]})
        wait_until(lambda: up.json("get", "jobs", "claimant")[0]["state"] == "running")
        receiver.up = up
        yield receiver


def trace_of(seen, name):
    """Its spans, by service and name."""
    [trace] = {span.trace_id for _, span in seen.spans() if plain(span.attributes)["apportion.job"] == name}
    return {(service.removeprefix("apportion-"), it.name): it for service, it in seen.spans() if it.trace_id == trace}


def test_one_trace_follows_a_job_through_the_services_and_its_eviction(seen):
    steps = {
        *(("ledger", it) for it in ("submitted", "placed", "started", "evicted", "exited", "requeued")),
        *(("placement", "propose allocate"), ("agent", "launch"), ("preemption", "choose as victim")),
    }
    wait_until(lambda: len({service for service, _ in seen.spans()}) == 4)
    wait_until(lambda: trace_of(seen, "victim").keys() == steps and ("ledger", "started") in trace_of(seen, "claimant"))
    victim, claimant = trace_of(seen, "victim"), trace_of(seen, "claimant")
    root = victim.pop(("ledger", "submitted"))
    assert not root.parent_span_id
    assert {span.parent_span_id for span in victim.values()} == {root.span_id}
    eviction = victim["ledger", "evicted"]
    assert [link.trace_id for link in eviction.links] == [claimant["preemption", "propose reclaim"].trace_id]
    assert plain(eviction.attributes).items() >= {"apportion.rule": "reclaim", "apportion.for_job": "claimant"}.items()

    lines = [json.loads(line) for line in (seen.up.home / "logs" / "ledger.log").read_text().splitlines()]
    [line] = [it for it in lines if it["message"] == "job victim: evicted"]
    assert (line["trace_id"], line["span_id"]) == (root.trace_id.hex(), eviction.span_id.hex())


@pytest.mark.parametrize(
    ("name", "labels", "values"),
    [
        ("queue_deserved_gpus", "queue", {"org": 10, "owner": 8, "guest": 2}),
        ("queue_allocated_gpus", "queue", {"org": 8, "owner": 4, "guest": 4}),
        ("queue_requested_gpus", "queue", {"org": 14, "owner": 6, "guest": 8}),
        ("queue_fair_share_gpu", "queue", {"org": 10, "owner": 4, "guest": 6}),
        ("queue_starved_gpus", "queue", {"org": 2, "owner": 2, "guest": 0}),
        ("queue_borrowed_gpus", "queue", {"org": 0, "owner": 0, "guest": 2}),
        ("queue_gpu_usage", "queue", {"guest": 0.25}),
        ("queue_idle_gpus", "queue", {"guest": 3}),
        ("queue_evictions", "queue", {"owner": 0, "guest": 1}),
        ("webhook_waiting_events", "queue", {"org": 1}),
        ("webhook_deliveries", "queue", {"org": 0}),
        ("shard_gpus", "shard", {"default": 9}),
        ("shard_allocated_gpus", "shard", {"default": 8}),
        ("shard_fragmented_gpus", "shard", {"default": 1}),
        ("shard_submissions", "shard", {"default": 4}),
        ("shard_placements", "shard", {"default": 3}),
        ("shard_nodes", "state", {"ready": 1, "cordoned": 1, "pressured": 0, "silent": 0, "lost": 0}),
        ("apportion_up", "service", dict.fromkeys(("ledger", "registry", "placement", "preemption", "agent"), 1)),
        ("apportion_leader", "service", dict.fromkeys(("ledger", "registry", "placement", "preemption"), 1)),
    ],
)
async def test_a_metric_has_the_right_values(seen, name, labels, values):
    def agrees():
        assert {plain(it.attributes)[labels]: it.as_double for it in seen.points(name)} == values
        return True

    await eventually(agrees, 15)


def test_evictions_by_rule_and_waiting_times(seen):
    wait_until(lambda: [it.count for it in seen.points("shard_wait")] == [3])
    by_rule = {plain(it.attributes)["rule"]: it.as_double for it in seen.points("shard_evictions")}
    assert {rule: count for rule, count in by_rule.items() if count} == {"reclaim": 1}
    assert wait_until(lambda: 0 < seen.points("queue_longest_wait", queue="guest")[0].as_double < 240)


async def test_the_manual_lists_every_metric_and_no_label_names_a_job(seen):
    page = (ROOT / "docs" / "telemetry.md").read_text()
    listed = set(re.findall(r"`((?:queue|shard|user|webhook|apportion)_\w+)`", page))
    await eventually(lambda: {it.name for it in seen.latest()} == listed, 15)
    assert listed > metrics.GAUGES.keys() | metrics.COUNTERS.keys()

    def count():
        return sum(len(seen.points(name)) for name in listed - {"apportion_requests"})

    before = count()
    async with Client.connect(seen.up.nats_url) as client:
        await client.apply(Cluster(jobs=[Job(**job(f"more-{n}", "guest", 9)) for n in range(50)]))
    await eventually(lambda: seen.points("shard_jobs")[0].as_double == 54)
    assert count() == before
    assert plain(seen.metrics[-1].resource_metrics[0].resource.attributes)["deployment.environment.name"] == "test"


async def test_a_service_that_hangs_stops_saying_that_it_leads(monkeypatch):
    reader, readings = InMemoryMetricReader(), metrics.Observations()
    readings.declare(MeterProvider([reader], shutdown_on_exit=False).get_meter("test"))

    def leads():
        readings.take()
        return reader.get_metrics_data() is not None

    with metrics.reporting(lambda: [metrics.leading("ledger", True)]), ThreadPoolExecutor(1) as exporter:
        assert await asyncio.to_thread(leads)
        monkeypatch.setattr(metrics, "_ANSWER_WITHIN_S", 0.01)
        wait_until(lambda: not exporter.submit(leads).result())  # This blocks the loop.
        await eventually(lambda: asyncio.to_thread(leads))


def test_a_collector_that_never_answers_delays_nothing(up):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        up.environment |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "OTEL_METRIC_EXPORT_INTERVAL": "100",
            "OTEL_BSP_SCHEDULE_DELAY": "1",
        }
        up.start("--scoring", "cpu", "--config", up.agent_file())
        up.apply({"queues": [{"name": "q"}]})
        assert up.cli("run", "-q", "q", "echo", "hi").stdout == "hi\n"
        ledger = up.child("ledger")
        ledger.terminate()
        wait_until(lambda: "ledger ended with status 0" in up.output)


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_TRACES_EXPORTER", "x"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer s3cret"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "user:s3cret@127.0.0.1:1"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "256"),
    ],
)
def test_an_unsupported_setting_is_refused(monkeypatch, variable, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv(variable, value)
    with pytest.raises(BadInputError, match=f"{variable}|max_queue_size") as refused, exporting("registry"):
        pass
    assert "s3cret" not in str(refused.value)
