"""Whatever a reader is given, it returns a result or refuses the input. It never fails in any other way."""

import io
import json
import re
import zipfile
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from apportion import clusterfile
from apportion.amounts import KNOWN_RESOURCES, MAX_AMOUNT, UNLIMITED, parse_amount, show, write_amount
from apportion.durations import parse_duration, write_duration
from apportion.errors import BadInputError
from apportion_agent.settings import read_settings
from apportion_audit.audit import audit
from apportion_audit.explain.queue import explain_queue
from apportion_audit.sources.files import Prometheus, read_survey
from apportion_audit.sources.kai import series
from apportion_audit.sources.kai.prometheus import PrometheusClient
from apportion_engine import plan
from apportion_reports.audit import page, text
from tests.support.audit.kai_exports import gauge, group, line, listed, node, pod, queue, reading, snapshot
from tests.support.malformed import corrupted, edited, odd_scalars
from tests.support.paths import ROOT
from tests.support.strategies import examples
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN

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
    """`attempt` is given Hypothesis's `draw`. Some inputs must be read and some refused, or the test shows little."""
    tally = Counter()

    @examples(count)
    @given(st.data())
    def check(data):
        try:
            attempt(data.draw)
            tally["read"] += 1
        except refusal:
            tally["refused"] += 1

    check()
    assert min(tally["read"], tally["refused"]) > tally.total() / 20


@pytest.fixture
def save(tmp_path):
    def save(content, name="input"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return save


def one_in(count):
    return st.integers(1, count).map(lambda drawn: drawn == count)


@st.composite
def damaged(draw, document):
    """The content of a file, and its name."""
    in_bytes = draw(one_in(3))
    content, name = json.dumps(document if in_bytes else draw(edited(document))), "input.json"
    if draw(st.booleans()):
        name, style = "input.yaml", draw(st.sampled_from((None, False)))
        if "\\ud800" not in content:  # YAML's writer cannot write half a character, so its reader gets the JSON.
            content = yaml.dump(json.loads(content), Dumper=yaml.CSafeDumper, default_flow_style=style)
    return draw(corrupted(content.encode())) if in_bytes else content.encode(), name


def quantities(*units):
    numbers = st.integers(0, 2000) | st.integers(0, 1 << 60) | st.integers(0, 9000).map(lambda it: it / 1000)
    written = st.builds("{}{}{}".format, numbers, st.sampled_from(("", " ")), st.sampled_from(units))
    garbled = written.flatmap(lambda it: corrupted(it.encode())).map(lambda it: it.decode("latin-1"))
    return st.one_of(written, numbers, odd_scalars, garbled)


def report_on(survey):
    report = audit(survey)
    for each in survey.queues[:3]:
        text.queue_explanation(explain_queue(survey, each.name))
    json.loads(report.model_dump_json())
    text.audit(report, everything=True)
    page.page(report)


def test_an_amount_that_is_read_is_written_back_exactly():
    resources = st.sampled_from([*KNOWN_RESOURCES, "fpga"])
    amounts = quantities("", "m", "%", "k", "Gi", "PiB", "Mbit", "e3", "e-3")

    def attempt(draw):
        resource = draw(resources)
        amount = parse_amount(resource, draw(amounts))
        assert amount == UNLIMITED or 0 <= amount.value <= MAX_AMOUNT
        written = write_amount(resource, amount)
        assert show(resource, amount.value)
        assert [amount] * 2 == [parse_or_none(resource, each) for each in (written, str(written))]

    def parse_or_none(resource, written):
        try:
            return parse_amount(resource, written)
        except ValueError:
            return None

    fuzz(attempt, 2000, ValueError)


def test_a_duration_that_is_read_is_written_back_exactly():
    durations = quantities("", "ms", "s", "M", "h30m", "d 1s", "y")

    def attempt(draw):
        duration = parse_duration(draw(durations))
        try:
            assert parse_duration(write_duration(duration)) == duration >= timedelta(0)
        except ValueError as error:
            raise AssertionError(f"what was written cannot be read: {error}") from None

    fuzz(attempt, 1500, ValueError)


def test_cluster_files(save):
    good = example("cluster-file.md")
    good["jobs"][0] |= {"env": {"A": "b"}, "priority": 1, "succeeded": 1, "gpuUsage": 0.5, "retries": 1, "duration": 5}
    good["nodes"][0] |= {"failedGpus": [1], "cordoned": False}

    def attempt(draw):
        path = save(*draw(damaged(good)))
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
    fuzz(lambda draw: read_settings(save(*draw(damaged(good))), {}), 300)


@pytest.mark.parametrize("form", [listed, snapshot])
def test_kai_objects(save, form):
    good, metrics = json.loads(form(*OBJECTS)), save(METRICS.encode(), "metrics")
    fuzz(lambda draw: report_on(read_survey([save(*draw(damaged(good))), metrics])), 80)


def test_kai_archives(save):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("snapshot.json"), snapshot(QUEUES[0]), zipfile.ZIP_DEFLATED)

    def attempt(draw):
        content = bytearray(buffer.getvalue())
        at = draw(st.randoms(use_true_random=True)).randrange(len(content))  # `integers` favours the first bytes.
        content[at] = draw(st.sampled_from((0, 1, 255)) | st.integers(0, 255))
        read_survey([save(draw(corrupted(bytes(content))) if draw(one_in(3)) else content)])

    fuzz(attempt, 300)


def test_metrics(save):
    objects, words = save(listed(*OBJECTS).encode(), "objects"), re.split(r'([ "\n])', METRICS)

    def attempt(draw):
        odd = draw(st.dictionaries(st.integers(0, len(words) - 1), odd_scalars.map(str), max_size=4))
        content = "".join(odd.get(at, word) for at, word in enumerate(words)).encode(errors="surrogatepass")
        path = save(draw(corrupted(content)) if draw(st.booleans()) else content)
        report_on(read_survey([objects, path] if draw(st.booleans()) else [path]))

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

    def attempt(draw):
        def fetch(_server, url):
            answer = {"data": good_answer(url), "warnings": ["slow"]}
            return SimpleNamespace(status=200), json.dumps(
                draw(edited(answer)) if draw(one_in(10)) else answer
            ).encode()

        monkeypatch.setattr(PrometheusClient, "_fetch", fetch)
        report_on(read_survey([objects], Prometheus("http://127.0.0.1", None, 1), timedelta(minutes=10)))

    fuzz(attempt, 100)
