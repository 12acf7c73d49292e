"""Telling files apart, and reading them as people save them."""

import gzip
import json
import subprocess
import sys
from datetime import timedelta

import pytest
import yaml

from apportion.errors import BadInputError
from tests.support.audit.kai_exports import by_name, gauge, listed, node, pod, queue, reading, says, snapshot

QUEUES = [queue("lab", 8, 3, 9), queue("vision", 8, 3, 9, parent="lab")]
YAML = yaml.safe_dump(json.loads(listed(*QUEUES)))
METRICS = "# HELP go_threads Threads.\n# TYPE go_threads gauge\ngo_threads 9\n" + gauge(
    "queue_fair_share_gpu", {"vision": 8}
)
BARE = [{key: it[key] for key in ("metadata", "spec", "status")} for it in QUEUES]


@pytest.mark.parametrize(
    "texts",
    [
        [YAML],
        [yaml.safe_dump_all([None, *QUEUES, None])],
        [json.dumps(each) for each in QUEUES],
        [json.dumps(QUEUES)],
        [json.dumps({"apiVersion": "scheduling.run.ai/v2", "kind": "QueueList", "items": BARE})],
        [YAML, listed(*QUEUES)],
        [YAML.replace("spec:", "Spec:").replace("parentQueue", "parent_queue").replace("kind: Queue", "Kind: queue")],
        [YAML.replace("items:\n", "items:\n-\n")],
    ],
)
def test_every_form_of_the_queue_objects_gives_the_same_accounts(read, texts):
    survey = read(*texts)
    assert survey.is_kai
    assert [(it.name, it.parent, it.quota, it.allocated, it.requested) for it in survey.queues] == [
        ("lab", None, 8000, 3000, 9000),
        ("vision", "lab", 8000, 3000, 9000),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("objects", [YAML, listed(*QUEUES)], ids=["yaml", "json"])
def test_windows_files_read_like_clean_ones(read, encoding, objects):
    saved = [text.replace("\n", "\r\n").encode(encoding) for text in (objects, "\n" + METRICS)]
    assert read(*saved).queues == read(YAML, METRICS).queues
    assert by_name(read(*saved))["vision"].fair_share == 8000


def test_cluster_files_add_up_whatever_their_names(read):
    job = {"name": "j", "queue": "q", "resources": {"gpu": 2}}
    survey = read(
        "# Ours\nqueues: [{name: q}]", json.dumps({"jobs": [job]}), "{nodes: [{name: n, resources: {gpu: 4}}]}", ""
    )
    assert (survey.is_kai, survey.gpus, survey.queues[0].requested) == (False, {"default": 4000}, 2000)


def test_a_cluster_file_on_standard_input_imports_no_reader_of_kai():
    script = (
        "import sys; from apportion_audit.sources.files import read_survey\n"
        "readers = {'prometheus_client', 'apportion_audit.sources.kai.objects'}\n"
        "print(read_survey(['-']).source, readers & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], input=b"queues: [{name: q}]", capture_output=True, check=True)
    assert done.stdout == b"standard input set()\n"


def test_kais_files_import_no_http_library():
    script = (
        "import sys; from apportion_audit.sources.files import read_survey\n"
        "print(read_survey(['-']).is_kai, 'httpx2' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=YAML.encode(), capture_output=True, check=True)
    assert done.stdout == b"True False\n"


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["queues: [{name: q}]", YAML], r"input-0: is an Apportion cluster file, but .*input-1 is for a KAI"),
        ([""], "input-0: is empty"),
        ([YAML, "\n"], "input-1: is empty"),
        (["NAME   PRIORITY   PARENT\nlab\n"], "input-0: is not a cluster file, KAI's Queue objects"),
        ([YAML.replace("scheduling.run.ai/v2", "scheduling.volcano.sh/v1beta1")], "input-0: has Volcano's queues"),
        ([listed(queue("a", "many"))], r"input-0: queue 'a': spec.resources.gpu.quota: should be a valid number"),
        ([listed(queue("a", -2))], "only -1 is allowed"),
        ([listed(queue("a", 1, "2,5"))], r"queue 'a': status.allocated.nvidia.com/gpu: cannot read '2,5'"),
        ([listed(queue("a", 1), queue("a", 2))], "queue 'a' is given twice"),
        ([listed({"kind": "Queue", "metadata": {}})], r"\(without a name\): metadata.name: this field is required"),
        ([listed(*QUEUES) * 2], "a JSON file can have only one document"),
        (["kind: List\nitems: []\n" * 2], "put a line of --- between files that were joined"),
        (["Name: lab\nAPI Version: scheduling.run.ai/v2\nKind: Queue\n"], "is the output of kubectl describe"),
        (['{"status": "success", "data": {}}'], "is an answer of Prometheus's API"),
        ([gzip.compress(YAML.encode(), mtime=0)], "is compressed with gzip"),
        (["// exported today\n" + listed(*QUEUES)], "line 1, column 1: not valid JSON: .* no comments"),
        ([f"```json\n{listed(*QUEUES)}\n```"], "not valid JSON: .* remove the ``` lines"),
        ([listed(pod("p", containers=[{}] * 1001))], "containers: has 1,001 entries; the maximum is 1,000"),
        ([listed(pod("p", containers=[1] * 1000))], r"^[^\n]*containers\[0\]: expected a mapping[^\n]*$"),
        ([listed(queue("a", True))], "quota: expected a number"),
        ([YAML, reading(0, "50 NaN")], "line 1: not Prometheus text"),
        ([listed(*QUEUES)[:-9]], "not valid JSON"),
        ([YAML, "\x1b[32m" + METRICS], "input-1: byte 0: it contains a terminal's colour codes"),
        ([YAML, METRICS + reading(0, 50).replace("GPU", "\x1b[31mGPU\x1b[m", 1)], "input-1: line 5: .* colour codes"),
        ([YAML, METRICS[:-9]], "input-1: line 4: not Prometheus text"),
        ([YAML, gauge("queue_gpu_usage", {"a" * 40_000: 1})], "line 1: longer than 65,536"),
        ([listed()], "input-0: no queue found"),
        ([reading(0, 50, "p", "vision")], "no queue found"),
        ([listed(*(queue(f"q{n}", parent=n and f"q{n - 1}") for n in range(1001)))], "more than 1000 levels"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_file_and_its_cause(read, texts, message):
    with pytest.raises(BadInputError, match=message):
        read(*texts)


def test_lines_of_metrics_are_counted_before_they_are_read(read):
    with pytest.raises(BadInputError, match="more than 10,000,000 lines"):
        read(YAML, METRICS + "\n" * 10_000_000)


def test_a_snapshot_without_queues_leaves_them_to_the_metrics(read):
    survey = read(snapshot(node("n")), gauge("queue_deserved_gpus", {"a": 4}))
    assert by_name(survey)["a"].quota == 4000
    assert says(survey, "no dry run", "lists no queue")


def test_a_time_at_the_end_of_the_calendar_does_not_date_a_snapshot(read):
    survey = read(snapshot(*QUEUES, node("n"), pod("p", node="n", started="9999-12-31T23:59:59-23:00")))
    assert survey.at.isoformat() == "2026-01-01T12:00:00+00:00"


def test_files_have_no_window(read):
    with pytest.raises(BadInputError, match="add --prometheus"):
        read(YAML, window=timedelta(days=1))


def test_a_file_with_nothing_of_use_is_named(read):
    assert says(read(YAML, "go_threads 9\n"), "Nothing that the audit reads is in", "input-1")
    assert says(read(listed(*QUEUES, {"kind": "Queues"})), "kinds are not read: queues")


def test_the_outside_export(read, shared):
    folder = shared / "cases" / "kai-export"
    accounts = by_name(read(*(folder / name for name in ("dcgm.prom", "kai.prom", "queues.yaml"))))
    assert (accounts["batch"].allocated, accounts["batch"].fair_share) == (26_000, 14_000)
    assert accounts["archive"].utilisation.mean == pytest.approx(0.03)
    assert accounts["team-c"].mean_allocated == pytest.approx(1200)
    assert {it.allocated for it in read(folder / "upstream-example-queues.yaml").queues} == {None}
