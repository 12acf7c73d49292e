import pytest

from apportion_cli.main import main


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
