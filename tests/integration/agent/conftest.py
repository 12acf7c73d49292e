import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.agent_rig import NodeRig
from tests.support.unix_accounts import unix_accounts


@pytest.fixture
async def node_with(monkeypatch, tmp_path):
    """Makes a node with these settings. Whatever it still runs is killed after the test."""
    # Nothing connects to this address. The driver only asks which of its own addresses leads there.
    monkeypatch.setenv("APPORTION_NATS_URL", "nats://secret@127.0.0.1:1")
    nodes = []
    with ExitStack() as stack:

        def node_with(gpus=None, **settings):
            nodes.append(NodeRig(stack, {"work_dir": str(tmp_path / "work")} | settings, gpus))
            return nodes[-1]

        yield node_with
        for node in nodes:
            await node.stop_all()


@pytest.fixture
def work_dir():
    """A work folder that every account can enter, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def add_account():
    with unix_accounts() as add:
        yield add


@pytest.fixture(scope="module")
def alice(add_account):
    return add_account("alice", groups=["lab"])


@pytest.fixture(scope="module")
def bob(add_account):
    return add_account("bob")


@pytest.fixture
def node(node_with):
    return node_with()
