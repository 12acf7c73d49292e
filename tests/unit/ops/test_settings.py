"""The variables and addresses that a deployment gives to the services."""

import asyncio

import pytest

from apportion.errors import BadInputError
from apportion.home import each_server
from apportion_ledger.events.streams import REPLICAS, replicas
from apportion_runtime import health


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


@pytest.mark.parametrize("text", ["0", "6", "three", "3.0"])
def test_a_bad_number_of_replicas_is_refused(text, monkeypatch):
    monkeypatch.setenv(REPLICAS, text)
    with pytest.raises(BadInputError, match=REPLICAS):
        replicas()


async def test_a_health_file_that_cannot_be_made_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(health.VARIABLE, str(tmp_path / "missing" / "alive"))
    with pytest.raises(ExceptionGroup) as raised:
        await health.showing(lambda _bus: asyncio.Event().wait(), None)
    assert raised.group_contains(BadInputError, match=health.VARIABLE)
