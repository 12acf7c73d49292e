import pytest

from apportion_cli.main import main
from tests.support.up import Up


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One running `up` for the tests that do not harm it. This machine has 2 GPUs, and two nodes are simulated.

    The queue `q` takes jobs for this machine, and `sim-a` and `sim-b` for the simulated nodes.
    """
    with Up(tmp_path_factory.mktemp("cluster")) as up:
        up.start("--gpu", "2", "--scoring", "cpu")
        up.apply(
            {
                "shards": [{"name": "sim"}],
                "queues": [
                    {"name": "q"},
                    {"name": "sim", "shard": "sim", "resources": {"gpu": {"quota": 16}}},
                    {"name": "sim-a", "parent": "sim", "resources": {"gpu": {"quota": 12, "limit": 14}}},
                    {"name": "sim-b", "parent": "sim", "resources": {"gpu": {"quota": 4}}},
                ],
            }
        )
        up.simulate([{"name": f"n{n}", "shard": "sim", "resources": {"gpu": 8, "memory": "1Ti"}} for n in (1, 2)])
        yield up


@pytest.fixture
def call(capfd):
    """Run a command in this process, which spares a test the start of an interpreter."""

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments], prog_name="apportion")
        output = capfd.readouterr()
        assert ended.value.code == status, output.err
        return output

    return call


@pytest.fixture
def live(call, cluster, monkeypatch):
    """`call`, against the shared cluster."""
    monkeypatch.setenv("APPORTION_HOME", str(cluster.home))
    return call
