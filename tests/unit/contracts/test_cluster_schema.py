"""The schema for editors, against the real reader."""

import itertools
import json
import re

import pytest
import yaml
from jsonschema import Draft7Validator

from apportion import assembly, clusterfile, documents
from apportion.errors import BadInputError
from apportion_reports.schemas.editor import cluster_file
from tests.support.paths import ROOT

SCHEMA = cluster_file()
VALIDATOR = Draft7Validator(SCHEMA)


class EditorLoader(yaml.CSafeLoader):
    """An editor reads YAML 1.2, in which a time is text."""


EditorLoader.add_constructor("tag:yaml.org,2002:timestamp", EditorLoader.construct_scalar)


def verdicts(text):
    """Whether the reader accepts it, and whether the schema does."""
    try:
        is_read = bool(assembly.as_cluster(*documents.read_yaml(text.encode())))
    except BadInputError:
        is_read = False
    return is_read, VALIDATOR.is_valid(yaml.load(text, EditorLoader))


def job(fields):
    return f"jobs: [{{name: j, queue: q, {fields}}}]"


def test_the_command_prints_a_schema_that_describes_every_field(call):
    assert json.loads(call("schema", "cluster-file").out) == SCHEMA
    Draft7Validator.check_schema(SCHEMA)
    models = SCHEMA, *SCHEMA["definitions"].values()
    assert [name for it in models for name, field in it["properties"].items() if "description" not in field] == []
    assert SCHEMA["definitions"]["Job"]["properties"]["gracePeriod"]["default"] == "30s"


def test_every_example_fits_and_so_does_its_snapshot():
    pages = [path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    texts = [it for page in pages for _, it in re.findall(r"(```yaml|<<EOF)\n(.*?)\n(?:```|EOF)", page, re.DOTALL)]
    texts += [path.read_text() for path in ROOT.glob("infra/examples/*.yaml")]
    examples = [it for it in texts if re.search(r"^(shards|queues|nodes|jobs):", it, re.MULTILINE)]
    assert len(examples) > 10
    for text in examples:
        assert verdicts(text) == (True, True), text
        cluster = assembly.as_cluster(*documents.read_yaml(text.encode()))
        assert verdicts(clusterfile.dump(cluster)) == verdicts(cluster.model_dump_json()) == (True, True), text


def test_the_schema_accepts_the_lenient_spellings_that_the_reader_does():
    for text in (
        "{}",
        "queues:\njobs: [null]",
        "queues: [{name: 010, parent: '', shard: , priority: '-3'}, {name: no}, {name: 1.10}]",
        "queues: [{name: q, resources: {GPU: {Quota: -1, limit: Unlimited, weight: '0.5'}, fpga: {quota: 50%}}}]",
        "shards: [{name: s, in_quota_reclaim: within-quota, placement: BinPack, holdAfter: 1H 30m}]",
        "nodes: [{name: n, class: 4090, labels: {a/b: true}, gpuMemory: 80 GiB, sharedCpu: , cordoned: 'no'}]",
        "nodes: [{name: n, resources: {gpu: 8, cpu: 7.5, network: 25Gbps}, sharedCpu: {cores: 2}, failedGpus: [1]}]",
        job("resources: {gpu: 0.5, memory: 16Gi, cpu: , example.org/fpga: 2}, gpuUsage: 0.5"),
        job("resources: {gpu_memory: 20Gi}, replicas: '4', min_replicas: 2, preemptible: False"),
        job("command: [sleep, 1, true, ''], env: {N: 3, EMPTY: }, require: {a: 1, b: [x, 2]}, workdir: /tmp"),
        job("running: [{node: n, gpus: [0], age: 1.5}], image: 'python:3.13'"),
        "shards: [{name: a, maxMoveLoss: Unlimited, order: smallest-first}, {name: b, maxMoveLoss: 0s}]",
        "queues: [{name: q, order: submitted, shrinkForWaiting: yes, usedGpuHours: 1.5}]",
        "reservations: [{name: r, nodes: [n], from: now, until: '2027-01-20 09:00:00.5 +01:00', queues: [q]}]",
        "reservations: [{name: r, require: {rack: 3}, from: 0, until: 1-12:00:00}]",
        "jobs: [&first {name: a, queue: q}, {<<: *first, name: b}]",
    ):
        assert verdicts(text) == (True, True), text


def test_what_the_reader_refuses_is_flagged():
    for text in (
        *("job: []", "- name: q", "queues: {name: q}", "jobs: [{name: j}]", "jobs: [{name: j, queue: }]"),
        *("queues: [{name: a b}]", "queues: [{name: q, quota: 8}]", "shards: [{name: s, placement: best}]"),
        *(f"queues: [{{name: q, resources: {it}}}]" for it in ("{gpu: 8}", "{gpu: {qouta: 8}}", "{gpuMemory: {}}")),
        *(f"nodes: [{{name: n, {it}}}]" for it in ("resources: {gpu: 0.5}", "sharedCpu: {core: 1}", "cordoned: 2")),
        *("shards: [{name: s, maxMoveLoss: none}]", "reservations: [{name: r, nodes: [n], until: 1h}]"),
        *(
            f"reservations: [{{name: r, nodes: [n], from: 0, until: {it}}}]"
            for it in ("2027-01-20", "2027-01-20T08:00:00", "1800000000", "'08:00'", "tomorrow")
        ),
        *map(job, ("replica: 2", "replicas: 0", "replicas: many", "min_replicas: 0", "gpuUsage: 85", "cpuMode: pool")),
        *map(job, ("command: python a.py", "env: {A B: c}", "env: [A]", "workdir: here", "require: {a: []}")),
        *map(job, ("resources: {gpus: 1}", "resources: {gpu: 1.5}", "running: [{gpus: [0]}]", "preemptible: maybe")),
    ):
        assert verdicts(text) == (False, False), text


@pytest.mark.parametrize(
    "place",
    [
        job("resources: {%s: %s}"),
        "nodes: [{name: n, resources: {%s: %s}}]",
        "queues: [{name: q, resources: {%s: {limit: %s}}}]",
    ],
    ids=["job", "node", "queue"],
)
def test_units_get_the_same_verdict_from_reader_and_schema(place):
    units = "", "m", "M", "k", "Gi", "gi", "mi", "mb", " GiB", "GB", "Gbit", "Mbps", "Gb/s", "GB/s", "bits", "%", "x"
    amounts = [*(f"'2{unit}'" for unit in units if unit != "m"), "2000m", "2", "1e3", "-1", "-2", "unlimited", "[]"]
    for resource, amount in itertools.product(("gpu", "cpu", "memory", "network", "fpga"), amounts):
        is_read, fits = verdicts(place % (resource, amount))
        assert is_read == fits, (resource, amount)


def test_durations_get_the_same_verdict_from_reader_and_schema():
    for written in (
        "0",
        "1.5",
        "'90'",
        "30s",
        "1h30m",
        "2 D",
        "250ms",
        "1.5h",
        "-1",
        "soon",
        "1w",
        "1h30",
        "PT1M",
        "[]",
    ):
        is_read, fits = verdicts(job(f"duration: {written}"))
        assert is_read == fits, written
