import json
import re
from datetime import timedelta

import pytest
from pydantic import ValidationError

from apportion import clusterfile, documents
from apportion.amounts import UNLIMITED, Amount
from apportion.cluster import Cluster, Job
from apportion.errors import BadInputError
from apportion.model import describe
from apportion.resources import Bounds
from tests.support.paths import ROOT

REFERENCE_PAGE = ROOT / "docs" / "cluster-file.md"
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
        (job("replicas: 1, replicas: 2"), "line 1, column 41: the key 'replicas' is given twice"),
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
        (job("require: {class: a100, h100}"), "put text that contains a comma in quotes"),
        (job("require: { class:a100 }"), "expected 'key: value', with the space"),
        (job("env: {A=b}"), "expected 'key: value'"),
        (job("command: [sh, -c, ! grep x log]"), "put text that starts with '!' in quotes"),
        ("queues: !include queues.yaml", "tags are not read"),
        (job(f"resources: {{memory: 1{' ' * 100}Gi}}"), "memory: is longer than 100 characters"),
        (job(f"duration: {'1s' * 60}"), "duration: is longer than 100 characters"),
        pytest.param(job(f"command: [{'a,' * 10_001}]"), "has 10,001 entries; the maximum is 10,000", id="arguments"),
        ("queues: *nothing", "has no complete anchor"),
        ("queues: &loop [*loop]", "has no complete anchor"),
        ("queues: [{name: caf\xe9}]".encode("latin-1"), "not UTF-8"),
        ("\x1b[36mqueues\x1b[0m: []", "byte 0: it contains a terminal's colour codes"),
        ("queues: []\n\x1a", "byte 11: not plain text: it contains the control character U+001A"),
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
        ('{"queues": [\n{"name": "q"},\n]}', "remove the comma before it"),
        ("```json\n{}\n```", "remove the ``` lines"),
        ("{'queues': []}", "only plain double quotes"),
        ("{\u201cqueues\u201d: []}", "only plain double quotes"),
        ('{"queues":\xa0[]}', "no-break spaces"),
        ('{"queues": [', "the text ends there"),
        ('{"queues": [{"name": "caf\xe9"}]}'.encode("latin-1"), "not UTF-8"),
        ('\x1b[1;39m{\n  \x1b[0m"queues": []}', "colour codes"),
        ("// Ours\n{}", "JSON has no comments"),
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


def test_numbers_in_json_stay_as_written_where_text_is_wanted(load):
    fields = '"command": [1.10, 1e3, 7], "env": {"V": 3.10}, "replicas": 1e3, "duration": 1e3'
    read = load(f'{{"jobs": [{{"name": 1.0, "queue": "q", {fields}, "resources": {{"cpu": {0.1 * 3}}}}}]}}', "a.json")
    assert read.jobs == [
        Job(
            name="1.0",
            queue="q",
            command=["1.10", "1e3", "7"],
            env={"V": "3.10"},
            replicas=1000,
            duration=1000,
            resources={"cpu": 0.3},
        )
    ]


@pytest.mark.parametrize(
    ("section", "fields"),
    [
        *(("jobs", {name: True}) for name in ("replicas", "minReplicas", "priority", "retries", "exitCode")),
        *(("jobs", {name: False}) for name in ("succeeded", "gpuUsage")),
        ("jobs", {"running": [{"node": "n", "gpus": [True]}]}),
        ("queues", {"priority": True}),
        ("queues", {"resources": {"gpu": {"weight": True}}}),
        ("nodes", {"failedGpus": [False]}),
        ("nodes", {"sharedCpu": {"cores": 0, "overcommit": True}}),
    ],
)
def test_true_and_false_are_not_numbers(load, section, fields):
    entry = {"name": "a", "queue": "q" if section == "jobs" else None} | fields
    with pytest.raises(BadInputError, match="expected a number"):
        load(json.dumps({section: [{key: it for key, it in entry.items() if it is not None}]}), "cluster.json")


@pytest.mark.parametrize(
    "env",
    [
        *({"TOKEN": it} for it in ("hunter2\0", "hunter2" * 20_000, "hunter2\ud800", ["hunter2"], {"hunter2": 1})),
        *("TOKEN=hunter2", ["TOKEN=hunter2"], {"TOKEN=hunter2": ""}, {"1": "hunter2"}),
        {"CUDA_VISIBLE_DEVICES": "hunter2"},
        {f"V{n}": "hunter2" for n in range(1001)},
    ],
    ids=range(11),
)
def test_no_refusal_quotes_a_variables_value(load, env):
    fields = {"name": "j", "queue": "q", "Env": env}
    with pytest.raises(BadInputError, match="env") as of_file:
        load(json.dumps({"jobs": [fields]}), "cluster.json")
    with pytest.raises(ValidationError) as of_message:
        Job.model_validate_json(json.dumps(fields))
    assert "hunter2" not in f"{of_file.value} {of_message.value} {describe(of_message.value)}"


@pytest.mark.parametrize("value", ["hunter2: x: y", "*hunter2", "!hunter2", "a,hunter2", '"\\qhunter2"', "'hunter2"])
@pytest.mark.parametrize("name", ["cluster.yaml", "cluster.json"])
def test_no_syntax_error_quotes_a_variables_value(load, value, name):
    with pytest.raises(BadInputError, match=r"line \d") as refusal:
        load('{"jobs": [{"name": "j", "queue": "q", "env": {"TOKEN": ' + value + "}}]}", name)
    assert "hunter2" not in str(refusal.value).partition(name)[2]


def test_nesting_is_bounded_alike_in_json_in_yaml_and_through_aliases():
    for read, nested in (
        (documents.read_json, lambda depth: "[" * depth + "]" * depth),
        (documents.read_yaml, lambda depth: "[" * depth + "]" * depth),
        (
            documents.read_yaml,
            lambda depth: f"[&a [&b {'[' * 49}{']' * 49}], {'[' * (depth - 51)}*a{']' * (depth - 51)}]",
        ),
    ):
        assert read(nested(100).encode())
        with pytest.raises(BadInputError, match="nested more than 100 levels"):
            read(nested(101).encode())


def test_a_longer_file_may_use_more_aliases(load, monkeypatch):
    monkeypatch.setattr(documents, "FREE_ALIASED_VALUES", 0)
    first = f"jobs:\n- &job {{name: j, queue: q, env: {json.dumps({f'V{n}': 'x' for n in range(100)})}}}\n"
    assert len(load(first + "".join(f"- {{<<: *job, name: j{n}}}\n" for n in range(500))).jobs[-1].env) == 100


def test_the_first_merged_mapping_wins_and_own_keys_win_over_all():
    assert documents.read_yaml(b"{c: own, <<: [{a: one, c: one}, {a: two, b: two}]}") == [
        {"a": "one", "b": "two", "c": "own"}
    ]


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster.json"])
def test_values_are_counted_before_they_are_built(load, monkeypatch, name):
    monkeypatch.setattr(documents, "MAX_VALUES", 1000)
    with pytest.raises(BadInputError, match="has more than 1,000 values"):
        load("[" + "{}," * 501, name)


@pytest.mark.parametrize(
    ("section", "fields", "count", "message"),
    [
        ("shards", {}, 10_001, "has 10,001 shards; the maximum is 10,000"),
        ("nodes", {"resources": {"gpu": 10_000}}, 1001, "has 10,010,000 GPUs; the maximum is 10,000,000"),
    ],
)
def test_a_whole_input_is_bounded(load, section, fields, count, message):
    with pytest.raises(BadInputError, match=message):
        load(json.dumps({section: [{"name": f"a{n}", **fields} for n in range(count)]}), "cluster.json")


def test_a_job_that_is_too_large_to_submit_still_loads_where_it_was_stored():
    stored = json.dumps({"name": "j", "queue": "q", "command": ["x" * 100_000] * 30})
    assert len(Cluster.model_validate_json(f'{{"jobs": [{stored}]}}').jobs[0].command) == 30


def test_a_long_list_is_read_in_order_and_its_mistakes_keep_their_places(load):
    jobs = [None, *({"name": f"j{n}", "queue": "q"} for n in range(2500))]
    cluster = load(json.dumps({"Jobs": jobs, "queues": [{"name": "q"}], "nodes": None}), "cluster.json")
    assert ([it.name for it in cluster.jobs], len(cluster.queues)) == ([f"j{n}" for n in range(2500)], 1)
    for document, message in (
        ({"jobs": [*jobs, {"name": "last"}]}, r"jobs\[2500\] \(last\): queue: this field is required$"),
        ({"jobs": [*jobs, jobs[1]]}, "duplicate name 'j0'"),
        ({"jobs": jobs, "JOBS": []}, "'jobs' is given twice"),
        ({"jobs": jobs, "queues": "q"}, "queues: expected a list"),
        ({"jobs": [{"running": [{}] * 100}] * 2000}, "and 2990 more problems$"),
    ):
        with pytest.raises(BadInputError, match=message):
            load(json.dumps(document), "cluster.json")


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
        pytest.param(SMALL.replace("name: q", "name: !!str q").replace("2}", "2, cpu: }"), id="standard tag"),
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
