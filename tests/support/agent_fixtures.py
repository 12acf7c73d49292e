from contextlib import ExitStack

import pytest

from tests.support.agent_runner import Machine


@pytest.fixture
async def machine_with(nats_address, tmp_path):
    """Makes an agent's runner with these settings. Whatever it still runs is killed after the test."""
    machines = []
    with ExitStack() as stack:

        def machine_with(**settings):
            machines.append(Machine(stack, {"work_dir": str(tmp_path / "work")} | settings))
            return machines[-1]

        yield machine_with
        for machine in machines:
            await machine.empty()


@pytest.fixture
def machine(machine_with):
    return machine_with()


@pytest.fixture
def nats_address(monkeypatch):
    """Nothing connects to it. An agent only asks which of its own addresses leads there."""
    monkeypatch.setenv("APPORTION_NATS_URL", "nats://secret@127.0.0.1:1")
