from tests.support.agent_fixtures import machine, machine_with, nats_address  # noqa: F401
