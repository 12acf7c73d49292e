import pytest

from apportion.home import NATS_URL_VARIABLE
from apportion_cli.commands import completion
from tests.support.commands import completions


@pytest.fixture
def connected(cluster, monkeypatch):
    monkeypatch.setenv(NATS_URL_VARIABLE, cluster.nats_url)
    monkeypatch.setattr(completion, "_TIMEOUT_S", 60)


def test_names_come_from_the_cluster(connected, call, cluster):
    call("apply", "-f", cluster.file({"jobs": [{"name": "to-complete", "queue": "sim-a", "duration": 0}]}))
    for line in ("run --queue sim-", "get queues sim-", "delete queue q sim-", "explain queue sim-"):
        assert completions(line) == ["sim-a", "sim-b"], line
    for line in ("logs to-c", "get jobs to-c", "events --job to-c"):
        assert completions(line) == ["to-complete"], line
    for line in ("drain n", "history --node n"):
        assert {"n1", "n2"} <= set(completions(line)), line
    assert completions("get nonsense ") == []
