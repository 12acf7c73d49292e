"""Whatever a reader is given, it answers with a result or a refusal. tests/support/sweep.py says how to run more."""

import io
import json
import random
import re
import zipfile
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from apportion import clusterfile
from apportion.amounts import KNOWN_RESOURCES, MAX_AMOUNT, UNLIMITED, parse_amount, show, write_amount
from apportion.durations import parse_duration, write_duration
from apportion.errors import BadInputError
from apportion_agent.settings import read_settings
from apportion_audit.audit import audit
from apportion_audit.explain.queue import explain_queue
from apportion_audit.kai import series
from apportion_audit.kai.server import Server
from apportion_audit.sources.files import Prometheus, read_survey
from apportion_engine import plan
from apportion_reports.audit import page, text
from tests.support.audit.kai_exports import gauge, group, line, listed, node, pod, queue, reading, snapshot
from tests.support.mutations import ODD_NUMBERS, ODD_TEXTS, changed, scratched
from tests.support.paths import ROOT
from tests.support.sweep import UNTIMED_IF_CHOSEN, seeds, sweep

pytestmark = UNTIMED_IF_CHOSEN

NOW = 1_700_000_000
QUEUES = [
    queue("lab", 8, 7, 12),
    queue("a", 6, 2, 7, parent="lab", reclaimMinRuntime="1h", priority=100),
    queue("b", 2, 5, parent="lab", displayName="Bee"),
]
OBJECTS = [
    *QUEUES,
    {"kind": "PriorityClass", "metadata": {"name": "train"}, "value": 50},
    group("g", "a", minMember=1, priorityClassName="train"),
    group("h", "b"),
    pod("p", "g", 2, "n"),
    pod("w", "g", 5, nodeSelector={"rack": "r1"}),
    pod("r", "h", 4, "n"),
    pod("s", "h", 0, "n", annotations={"gpu-fraction": "0.5", "gpu-fraction-num-devices": "2"}),
    pod("t", "h", 0, "n", annotations={"gpu-memory": "1024"}),
    node("n", labels={"rack": "r1", "nvidia.com/gpu.memory": "81920"}),
]
METRICS = (
    "".join(gauge(metric, {"a": 6, "b": 0.25}) for metric in series.OF_QUEUES)
    + "".join(line(metric, 3, action="reclaim", podgroup="h", namespace="ns") for metric in series.COUNTERS)
    + reading(0, 90, "p", "a")
    + reading(1, 0.03, "r", "b", metric=series.ENGINE_ACTIVE, GPU_I_PROFILE="3g.40gb").replace("\n", " 1700000000\n")
)


def example(name):
    found = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
    return yaml.safe_load(found[1])


def fuzz(attempt, count, refusal=BadInputError):
    def case_of(seed, tally):
        return random.Random(seed), tally

    def check(case):
        dice, tally = case
        try:
            attempt(dice)
            tally["read"] += 1
        except refusal:
            tally["refused"] += 1

    tally, failures = sweep(case_of, [check], seeds(count))
    assert not failures[check]
    assert min(tally["read"], tally["refused"]) > tally.total() / 20


@pytest.fixture
def save(tmp_path):
    def save(content, name="input"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return save


def damaged(dice, document):
    """The content of a file, and its name."""
    in_bytes = dice.random() < 0.3
    content, name = json.dumps(document if in_bytes else changed(dice, document)), "input.json"
    if dice.random() < 0.4:
        name, style = "input.yaml", dice.choice((None, False))
        if "\\ud800" not in content:  # YAML's writer cannot write half a character, so its reader gets the JSON.
            content = yaml.dump(json.loads(content), Dumper=yaml.CSafeDumper, default_flow_style=style)
    return scratched(dice, content.encode()) if in_bytes else content.encode(), name


def number_and_unit(dice, units):
    number = dice.choice([dice.randint(0, 2000), dice.getrandbits(dice.randint(1, 60)), round(dice.random() * 9, 3)])
    written = f"{number}{dice.choice(('', ' '))}{dice.choice(units)}"
    odd = dice.choice([*ODD_TEXTS, *ODD_NUMBERS])
    return dice.choice([written, written, number, odd, scratched(dice, written.encode()).decode("latin-1")])


def report_on(survey):
    report = audit(survey)
    for account in survey.accounts[:3]:
        text.queue_explanation(explain_queue(survey, account.name))
    json.loads(report.model_dump_json())
    text.audit(report, everything=True)
    page.page(report)


def test_an_amount_that_is_read_is_written_back_exactly():
    def attempt(dice):
        resource = dice.choice([*KNOWN_RESOURCES, "fpga"])
        amount = parse_amount(resource, number_and_unit(dice, ("", "m", "%", "k", "Gi", "PiB", "Mbit", "e3", "e-3")))
        assert amount == UNLIMITED or 0 <= amount.value <= MAX_AMOUNT
        written = write_amount(resource, amount)
        assert show(resource, amount.value)
        assert [amount] * 2 == [parse_or_none(resource, each) for each in (written, str(written))]

    def parse_or_none(resource, written):
        try:
            return parse_amount(resource, written)
        except ValueError:
            return None

    fuzz(attempt, 5000, ValueError)


def test_a_duration_that_is_read_is_written_back_exactly():
    read = set()

    def attempt(dice):
        read.add(parse_duration(number_and_unit(dice, ("", "ms", "s", "M", "h30m", "d 1s", "y"))))

    fuzz(attempt, 3000, ValueError)
    assert all(parse_duration(write_duration(each)) == each >= timedelta(0) for each in read)


def test_cluster_files(save):
    good = example("cluster-file.md")
    good["jobs"][0] |= {"env": {"A": "b"}, "priority": 1, "succeeded": 1, "gpuUsage": 0.5, "retries": 1, "duration": 5}
    good["nodes"][0] |= {"failedGpus": [1], "cordoned": False}

    def attempt(dice):
        path = save(*damaged(dice, good))
        cluster = clusterfile.load(path)
        try:
            assert clusterfile.load(save(clusterfile.dump(cluster).encode())) == cluster
        except BadInputError as error:
            raise AssertionError(f"what was written cannot be read: {error}") from None
        report_on(read_survey([path]))
        plan(cluster, "cpu")

    fuzz(attempt, 300)


def test_agents_files(save):
    good = example("nodes.md")
    fuzz(lambda dice: read_settings(save(*damaged(dice, good)), {}), 300)


@pytest.mark.parametrize("form", [listed, snapshot])
def test_kai_objects(save, form):
    good, metrics = json.loads(form(*OBJECTS)), save(METRICS.encode(), "metrics")
    fuzz(lambda dice: report_on(read_survey([save(*damaged(dice, good)), metrics])), 80)


def test_kai_archives(save):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("snapshot.json"), snapshot(QUEUES[0]), zipfile.ZIP_DEFLATED)

    def attempt(dice):
        content = bytearray(buffer.getvalue())
        content[dice.randrange(len(content))] = dice.choice((0, 1, 255, dice.randrange(256)))
        read_survey([save(scratched(dice, bytes(content)) if dice.random() < 0.3 else content)])

    fuzz(attempt, 300)


def test_metrics(save):
    objects, words = save(listed(*OBJECTS).encode(), "objects"), re.split(r'([ "\n])', METRICS)

    def attempt(dice):
        odd = {dice.randrange(len(words)): str(dice.choice(ODD_TEXTS + ODD_NUMBERS)) for _ in range(dice.randint(0, 4))}
        content = "".join(odd.get(at, word) for at, word in enumerate(words)).encode(errors="surrogatepass")
        path = save(scratched(dice, content) if dice.random() < 0.5 else content)
        report_on(read_survey(dice.choice(([path], [objects, path]))))

    fuzz(attempt, 120)


def test_answers_of_prometheus(save, monkeypatch):
    objects = save(listed(*QUEUES).encode())

    def good_answer(url):
        asked = parse_qs(urlsplit(url).query)
        if "query" not in asked:
            return [*series.OF_QUEUES, *series.COUNTERS, *series.FULL_SCALE]
        if asked["query"] == ["time()"]:
            return {"result": [NOW, str(NOW)]}
        labels = {"queue_name": "a", "kai_scheduler_queue": "a", "action": "reclaim"}
        points = {"values": [[NOW - 60, "2"], [NOW, "3"]]} if "step" in asked else {"value": [NOW, "1"]}
        return {"result": [{"metric": labels, **points}]}

    def attempt(dice):
        def fetch(_server, url):
            answer = {"data": good_answer(url), "warnings": ["slow"]}
            return SimpleNamespace(status=200), json.dumps(
                changed(dice, answer) if dice.random() < 0.1 else answer
            ).encode()

        monkeypatch.setattr(Server, "_fetch", fetch)
        report_on(read_survey([objects], Prometheus("http://127.0.0.1", None, 1), timedelta(minutes=10)))

    fuzz(attempt, 100)
