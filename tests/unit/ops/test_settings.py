"""The variables and addresses that a deployment gives to the services."""

import asyncio

import pytest

from apportion.errors import BadInputError
from apportion.home import each_server
from apportion_runtime import health
from apportion_runtime.settings import HEALTH_FILE


@pytest.mark.parametrize(
    ("url", "servers"),
    [
        ("a", ["a"]),
        ("a:1, b:2,", ["a:1", "b:2"]),
        ("nats://u:p,@w@a", ["nats://u:p,@w@a"]),
        ("tls://u:p@a:1,[::1]:2?ca=a", ["tls://u:p@a:1?ca=a", "tls://u:p@[::1]:2?ca=a"]),
        ("nats://", ["nats://"]),
    ],
)
def test_each_server_gets_the_rest_of_the_address(url, servers):
    assert each_server(url) == servers


async def test_a_health_file_that_cannot_be_made_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(HEALTH_FILE, str(tmp_path / "missing" / "alive"))
    with pytest.raises(ExceptionGroup) as raised:
        await health.showing(lambda _bus: asyncio.Event().wait(), None)
    assert raised.group_contains(BadInputError, match=HEALTH_FILE)
