import pytest

from apportion.client import Client


@pytest.fixture
async def client(cluster):
    async with Client.connect(cluster.nats_url) as client:
        yield client
