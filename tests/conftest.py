"""Fixtures for every suite. No test can reach a server, or a home, that it did not make.

tests/unit and tests/property are the fast tier, which needs no servers. A test there that asks for one fails.
"""

import asyncio
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import pytest

from apportion.home import DATABASE_URL_VARIABLE, NATS_URL_VARIABLE
from apportion_cli.main import main
from apportion_engine import warm_up_preemption
from apportion_ops.servers.nats_server import NatsServer
from apportion_ops.servers.postgres import Postgres
from tests.support.paths import ROOT
from tests.support.up import Up

_FAST_TIER = [Path(__file__).with_name(name) for name in ("unit", "property")]
_database_numbers = itertools.count()


def pytest_configure():
    """A shell's background job ignores SIGINT, and so would the commands that tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart():
    """Fill Numba's cache once, so that the first services of all the workers do not compile at the same time."""
    warm_up_preemption()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if "needs_servers" in getattr(item, "fixturenames", ()) and any(map(item.path.is_relative_to, _FAST_TIER)):
        pytest.fail("the fast tier has no servers; move this test to tests/integration or tests/e2e", pytrace=False)


@pytest.fixture(scope="session")
def needs_servers():
    """Every fixture that starts a server asks for this one, which is how the fast tier's check finds them."""


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An empty APPORTION_HOME, in place of whatever cluster the developer's environment points at."""
    for variable in [name for name in os.environ if name.startswith(("APPORTION_", "OTEL_"))]:
        monkeypatch.delenv(variable)
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("APPORTION_HOME", str(folder))
    monkeypatch.setenv("XDG_CONFIG_HOME", f"{folder}-config")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/no-engine")
    return folder


@pytest.fixture
def nats_server(tmp_path_factory, needs_servers):
    """A fresh server with JetStream. `stop()` and `start()` restart it with its port and its streams."""
    server = NatsServer(tmp_path_factory.mktemp("nats"), any_port=True)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def nats_url(nats_server, home, monkeypatch):
    monkeypatch.setenv(NATS_URL_VARIABLE, nats_server.url)
    return nats_server.url


@pytest.fixture(scope="session")
def postgres(tmp_path_factory, needs_servers):
    server = Postgres(tmp_path_factory.mktemp("postgres"), any_port=True)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def database_url(postgres, home, monkeypatch):
    """An empty database on the session's Postgres."""
    name = f"test_{next(_database_numbers)}"
    _execute(postgres.url, f"CREATE DATABASE {name}")
    monkeypatch.setenv(DATABASE_URL_VARIABLE, postgres.url_of(name))
    yield postgres.url_of(name)
    _execute(postgres.url, f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def up(tmp_path_factory, needs_servers):
    """An `apportion up` that is not started yet, and is stopped after the test."""
    with Up(tmp_path_factory.mktemp("up")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, needs_servers):
    """A running `up` for a file's tests that do not harm it. This machine has 2 GPUs, and two nodes are simulated.

    The queue `q` takes jobs for this machine, and `sim-a` and `sim-b` for the simulated nodes. Files do not share it,
    because ended jobs keep their names, and which files meet in one worker differs from run to run.
    """
    with Up(tmp_path_factory.mktemp("cluster")) as up:
        up.start("--gpu", "2", "--scoring", "cpu", "--config", up.agent_file())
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


@pytest.fixture(scope="session")
def shared():
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs the outside cases and traces, in a folder named shared beside the repository")
    return folder


def _execute(url, statement):
    async def execute():
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(statement)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:  # Leaves this thread's event loop to pytest-asyncio.
        thread.submit(asyncio.run, execute()).result()


@pytest.fixture
def call(capfd):
    """Run a command in this process, to save starting an interpreter. Returns its output."""

    def call(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments], prog_name="apportion")
        output = capfd.readouterr()
        assert ended.value.code == status, output.err
        return output

    return call
