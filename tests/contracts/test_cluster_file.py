import json
import re
from datetime import timedelta
from pathlib import Path

import pytest

from apportion import clusterfile
from apportion.amounts import UNLIMITED, Amount
from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion.resources import Bounds

REFERENCE_PAGE = Path(__file__).parents[2] / "docs" / "cluster-file.md"
SMALL = "queues:\n  - name: q\njobs:\n  - name: j\n    queue: q\n    minReplicas: 1\n    resources: {gpu: 2}\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name="cluster.yaml"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return clusterfile.load(tmp_path / name)

    return load


@pytest.fixture
def example(load):
    return load(re.search(r"```yaml\n(.*?)```", REFERENCE_PAGE.read_text(), re.DOTALL)[1])


def job(fields):
    return f"jobs: [{{name: j, queue: q, {fields}}}]"


def test_the_example_of_the_docs_is_read(example):
    train = example.jobs[0]
    assert train.resources == {"gpu": Amount(2000), "cpu": Amount(8000), "memory": Amount(25_000, percent=True)}
    assert (train.replicas, train.minimum, train.grace_period) == (4, 2, timedelta(minutes=2))
    assert train.prefer == {"rack": ["r1"]}
    assert example.nodes[0].all_labels == {"class": "h100", "rack": "r1"}


def test_a_written_cluster_reads_back_the_same(example, load):
    assert load(clusterfile.dump(example)) == example
    assert load(example.to_json(), "cluster.json") == example
    assert load(example.model_dump_json(), "cluster.json") == example


@pytest.mark.parametrize("name", ["no", "010", "1e3", "1.10", "null", "True", "2024-01-02", "gpu-01.example.org"])
def test_names_that_yaml_could_take_for_values_stay_names(load, name):
    cluster = load(f"queues: [{{name: {name if name != 'null' else repr(name)}}}]")
    assert cluster.queues[0].name == name
    assert load(clusterfile.dump(cluster)) == cluster


def test_a_command_keeps_its_arguments_as_typed(load):
    cluster = load(job("command: [sleep, 010, 1.50, yes, '', ' a ', \"é\\n\"]"))
    assert cluster.jobs[0].command == ["sleep", "010", "1.50", "yes", "", " a ", "é\n"]
    assert load(clusterfile.dump(cluster)) == cluster


def test_a_named_resource_starts_with_no_quota_and_no_limit(load):
    cluster = load("queues: [{name: q, resources: {gpu: {}}}]")
    assert cluster.queues[0].resources == {"gpu": Bounds(Amount(0), UNLIMITED, 1, Amount(0))}
    assert load(clusterfile.dump(cluster)) == cluster


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("job: []", "unknown field 'job'; did you mean 'jobs'?"),
        (job("replica: 2"), "jobs[0] (j): unknown field 'replica'; did you mean 'replicas'?"),
        (job("replicas: 1, replicas: 2"), "line 1: the key 'replicas' is given twice"),
        (job("minReplicas: 1, min_replicas: 1"), "'minReplicas' is given twice"),
        (job("resources: {gpu: 1, GPU: 2}"), "'gpu' is given twice"),
        (job("resources: {memory: 500m}"), "jobs[0] (j): resources: memory: '500m' would be thousandths of a byte"),
        (job("resources: {gpu: 1.5}"), "neither whole GPUs nor a share of one"),
        (job("resources: {GPUs: 1}"), "write gpu"),
        (job("resources: {cpu: 101%}"), "at most 100%"),
        (job("resources: {cpu: unlimited}"), "write 100% for all of a node"),
        (job("resources: {disk: 1e30}"), "too large to store"),
        (job("resources: {gpu: 1, gpuMemory: 1Gi}"), "keep one of them"),
        (job("replicas: 2, minReplicas: 3"), "minReplicas (3) is above replicas (2)"),
        (job("replicas: 0"), "replicas: should be greater than or equal to 1"),
        (job("replicas: 1000000000000"), "replicas: should be less than or equal to 100000"),
        (job("running: [{node: a}, {node: b}]"), "2 replicas are listed as running or succeeded"),
        (job("command: python train.py"), "expected a list, such as [python, train.py]"),
        (job('command: ["a\\0"]'), "NUL"),
        (job("duration: soon"), "write it like 30s"),
        (job("gpuUsage: 85"), "gpuUsage: should be less than or equal to 1"),
        (job("cpuMode: pooled"), "'dedicated' or 'shared'"),
        ("jobs: [{name: j}]", "jobs[0] (j): queue: this field is required"),
        ("queues: [{name: q, resources: {gpu: {quota: 2, floor: 3}}}]", "the floor of 3 is above the quota of 2"),
        ("queues: [{name: q, resources: {gpu: 8}}]", "such as {quota: 8, limit: 16}"),
        ("queues: [{name: q, resources: {gpu: {weight: -1}}}]", "weight: expected a number from 0"),
        ("queues: [{name: q}, {name: q}]", "duplicate name 'q'"),
        ("queues: [{name: a b}]", "queues[0].name: a name is made of letters"),
        ("queues: [{name: 'a.*'}]", "a name is made of letters"),
        ("queues: [{name: 'a.>'}]", "a name is made of letters"),
        ("queues: [{name: ''}]", "a name is made of letters"),
        ("queues: {name: q}", "queues: expected a list"),
        ("nodes: [{name: n, resources: {gpu: 0.5}}]", "a whole number of GPUs"),
        ("nodes: [{name: n, resources: {cpu: 50%}}]", "expected a plain amount"),
        ("nodes: [{name: n, resources: {cpu: 4}, sharedCpu: {cores: 8}}]", "which is only 4"),
        ("nodes: [{name: n, class: a, labels: {class: b}}]", "keep one"),
        ('nodes: [{name: n, labels: {a: "\\e[2J"}}]', "control characters"),
        ("- name: q", "expected a mapping"),
        ("queues: [", "not valid YAML"),
        ("queues:\n\t- name: q", "indent with spaces"),
        ("queues:\n  - name:\xa0q\n    priority: 1", "no-break spaces"),
        ("```yaml\nqueues: []\n```", "remove the ``` lines"),
        ("queues: *nothing", "has no complete anchor"),
        ("queues: &loop [*loop]", "has no complete anchor"),
        ("queues: [{name: caf\xe9}]".encode("latin-1"), "not UTF-8"),
    ],
)
def test_a_refusal_names_the_file_the_place_and_the_cause(load, content, message):
    with pytest.raises(BadInputError, match=rf"cluster\.yaml: .*{re.escape(message)}"):
        load(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"queues": [{"name": "q", "name": "r"}]}', "the key 'name' is given twice"),
        ('{"queues": [\n{"name": "q"},]}', "line 2, column"),
        ("// Ours\n{}", "found '// Ours'"),
        ('{"jobs": [{"name": "j", "queue": "q", "gpuUsage": NaN}]}', "gpuUsage"),
        ('{"jobs": [{"name": "j", "queue": "q", "command": ["\\ud800"]}]}', "command"),
        ('{"queues": [{"name": "q", "\\ud800": 1}]}', "queues"),
        ('{"queues": [{"name": "q", "priority": ' + "9" * 5000 + "}]}", "JSON"),
    ],
    ids=lambda value: value[:40],
)
def test_json_is_refused_as_clearly(load, content, message):
    with pytest.raises(BadInputError, match=rf"cluster\.json: .*{re.escape(message)}"):
        load(content, "cluster.json")


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster.json"])
def test_nesting_is_bounded(load, name):
    with pytest.raises(BadInputError, match=r"nested more than 32 levels|maximum nesting depth"):
        load("[" * 100_000, name)


def test_aliases_are_bounded(load):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]" for n in range(1, 12)]
    with pytest.raises(BadInputError, match="aliases expand to more than"):
        load("\n".join(["a0: &a0 x", *levels]))


def test_several_problems_are_reported_together_up_to_a_bound(load):
    with pytest.raises(BadInputError) as refusal:
        load(json.dumps({"jobs": [{"name": f"j{n}"} for n in range(25)]}))
    lines = str(refusal.value).splitlines()
    assert len(lines) == 11
    assert lines[-1].endswith("and 15 more problems")


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    with pytest.raises(BadInputError, match=r"absent\.yaml: cannot be read: No such file"):
        clusterfile.load(tmp_path / "absent.yaml")
    with pytest.raises(BadInputError, match="Is a directory"):
        clusterfile.load(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        "queues: [{name: q, resources: {gpu: {quota: 8, limit: 4}}}]",
        "queues: [{name: q, resources: {gpu: {quota: -1, floor: 4}, cpu: {quota: 150%, weight: 0}}}]",
        "queues: [{name: p, resources: {gpu: {quota: 1}}}, {name: c, parent: p, resources: {gpu: {quota: 9}}}]",
        "nodes: [{name: n, resources: {gpu: 4096}}, {name: empty}]",
        "queues: [{name: same}]\nnodes: [{name: same}, {name: Same}]",
        job("resources: {}"),
        job("resources: {gpu: 100000, example.org/fpga: 2}"),
        job("replicas: 4, running: [{node: n}], succeeded: 1"),
    ],
)
def test_odd_files_are_legal_and_survive_a_round_trip(load, content):
    cluster = load(content)
    assert cluster != Cluster()
    assert load(clusterfile.dump(cluster)) == cluster


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "{}", "queues:\njobs: []\n"])
def test_an_empty_file_is_an_empty_cluster(load, content):
    assert load(content) == Cluster()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(SMALL.replace("\n", "\r\n"), id="windows line ends"),
        pytest.param(SMALL.encode("utf-8-sig"), id="byte order mark"),
        pytest.param(SMALL.encode("utf-16"), id="powershell redirection"),
        pytest.param(SMALL.rstrip(), id="no last line end"),
        pytest.param(f"# Ours\n\n---\n{SMALL}\n\n...\n", id="comments and markers"),
        pytest.param(SMALL.replace("jobs:", "---\njobs:"), id="two documents"),
        pytest.param(SMALL.replace("minReplicas", "min_replicas").replace("gpu", "GPU"), id="other spellings"),
        pytest.param(SMALL.replace("2", "'2'").replace("1", '"1"'), id="quoted numbers"),
        pytest.param(SMALL.replace("name: q", "name: q\n    parent:\n  -"), id="empty entries"),
        pytest.param(SMALL.replace("queue: q", "<<: {queue: q, minReplicas: 9}"), id="merged keys"),
    ],
)
def test_yaml_as_people_save_it(load, content):
    assert load(content) == load(SMALL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["cluster.JSON", "cluster.txt"])
def test_json_as_people_save_it(load, encoding, name):
    cluster = load(SMALL)
    assert load(cluster.model_dump_json(indent=2).encode(encoding), name) == cluster


def test_files_add_up_in_order_and_may_not_repeat_a_name(tmp_path):
    first, second = tmp_path / "first.yaml", tmp_path / "second.json"
    first.write_text(SMALL)
    second.write_text('{"jobs": [{"name": "a", "queue": "q"}]}')
    assert [job.name for job in clusterfile.load(first, second).jobs] == ["j", "a"]
    with pytest.raises(BadInputError, match=r"second\.json: jobs: duplicate name 'a'"):
        clusterfile.load(first, second, second)
