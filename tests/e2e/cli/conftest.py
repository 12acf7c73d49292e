import pytest


@pytest.fixture
def live(call, cluster, monkeypatch):
    """`call`, against the shared cluster."""
    monkeypatch.setenv("APPORTION_HOME", str(cluster.home))
    return call
