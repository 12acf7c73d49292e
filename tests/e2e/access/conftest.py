import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from apportion_cli.main import main
from tests.support.up import Up

NODE = "own.node"
SECRET = "s3cret-of-the-job"
QUEUES = [{"name": "vision"}, {"name": "detect", "parent": "vision"}, {"name": "speech"}]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """An `up` with TLS, in which the job `theirs` of the queue `speech` runs, and has printed its secret."""
    work = tempfile.mkdtemp(prefix="apportion-test-")  # Outside pytest's folder, so that any user can reach it.
    os.chmod(work, 0o755)  # noqa: PTH101
    with Up(tmp_path_factory.mktemp("guarded")) as up:
        up.start("--tls", "--scoring", "cpu", "--name", NODE, "--config", up.agent_file(user=None, workDir=work))
        job = {"name": "theirs", "queue": "speech", "env": {"TOKEN": SECRET}, "gracePeriod": 0}
        up.apply({"queues": QUEUES, "jobs": [job | {"command": ["sh", "-c", "echo $TOKEN $$; exec sleep 600"]}]})
        up.urls = {}
        yield up
    shutil.rmtree(work)


@pytest.fixture
def issue(guarded, home, monkeypatch, capfd):
    """The URL of a credential, which is issued the first time that it is named."""
    monkeypatch.setenv("APPORTION_HOME", str(guarded.home))

    def issue(role, name=None, *queues, options=()):
        name = name or f"a-{role}"
        if name not in guarded.urls:
            queues = queues or ["vision"] * (role == "submitter")
            capfd.readouterr()
            arguments = ["credential", "issue", name, "--role", role, "-o", "json", *(f"-q{it}" for it in queues)]
            arguments += options
            with ThreadPoolExecutor() as thread:  # The command runs an event loop, and so may the test.
                thread.submit(main, arguments, standalone_mode=False).result()
            guarded.urls[name] = json.loads(capfd.readouterr().out)["url"]
        return guarded.urls[name]

    return issue


@pytest.fixture
def elsewhere(issue, monkeypatch, tmp_path):
    """`with elsewhere(url):` runs commands as on a machine that has that address, if any, and no home."""

    @contextmanager
    def elsewhere(url=""):
        with monkeypatch.context() as patch:
            patch.setenv("APPORTION_HOME", str(tmp_path / "no-home"))
            patch.setenv("APPORTION_NATS_URL", url)
            yield

    return elsewhere
