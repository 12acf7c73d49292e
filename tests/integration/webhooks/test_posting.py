"""One request to a webhook, and what each kind of answer means."""

import base64
import hmac
import logging
import ssl
from contextlib import aclosing

import pytest

from apportion.cluster import Webhook
from apportion_ledger.webhooks import posting
from apportion_ledger.webhooks.posting import Failure, Poster
from apportion_ops.auth import tls
from tests.support.receiver import Receiver


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.setenv(name, "")


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


async def post(url, **fields):
    async with aclosing(Poster(Webhook(url=url, **fields))) as poster:
        return await poster.post("17", b"{}")


@pytest.mark.parametrize(("secret", "key"), [("plain é", "plain é".encode()), ("whsec_AAECAw==", b"\0\1\2\3")])
async def test_it_is_signed_and_logs_in_and_nothing_is_logged(receiver, caplog, secret, key):
    caplog.set_level(logging.INFO)
    assert await post(receiver.listen().url.replace("//", "//ann:p%40ss@") + "?a=b", secret=secret) is None
    [(path, headers, _, _)] = receiver.requests
    digest = hmac.digest(key, f"17.{headers['webhook-timestamp']}.{{}}".encode(), "sha256")
    assert (headers["webhook-id"], headers["webhook-signature"]) == ("17", f"v1,{base64.b64encode(digest).decode()}")
    assert headers["authorization"] == f"Basic {base64.b64encode(b'ann:p@ss').decode()}"
    assert path.endswith("?a=b")
    assert not caplog.records


@pytest.mark.parametrize(
    ("status", "headers", "failure"),
    [
        (200, {"Content-Length": "5"}, None),  # Its body never comes.
        (410, {}, Failure("it answers 410 Gone", True)),
        (429, {"Retry-After": "7"}, Failure("it answers 429 Too Many Requests", False, 7)),
        (599, {"Retry-After": "soon"}, Failure("it answers 599")),
        (307, {"Location": "/b"}, Failure("it answers 307 Temporary Redirect, and redirects are not followed", True)),
        (200, {"Content-Length": "x"}, Failure("it gives no answer in HTTP")),
    ],
)
async def test_what_an_answer_means(receiver, monkeypatch, status, headers, failure):
    monkeypatch.setattr(posting, "TIMEOUT_S", 1)
    receiver.listen().status, receiver.headers = status, headers
    assert await post(receiver.url) == failure
    assert len(receiver.requests) == 1


async def test_one_that_is_down_or_hangs(receiver, monkeypatch):
    assert await post(receiver.url) == Failure("there is no connection (Connection refused)")
    monkeypatch.setattr(posting, "TIMEOUT_S", 0.1)
    receiver.listen().awake.clear()
    assert await post(receiver.url) == Failure("it gives no answer within 0.1 s")


async def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    tls._create(certificate, key, "127.0.0.1")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setattr(posting, "_trusted", ssl.create_default_context)
    with Receiver(context) as receiver:
        failure = await post(receiver.listen().url)
        assert failure.cause.startswith("its certificate is not trusted (self")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert await post(receiver.url) is None
        assert len(receiver.requests) == 1


async def test_it_goes_through_a_proxy_unless_its_host_is_exempt(receiver, monkeypatch):
    with Receiver() as proxy:
        monkeypatch.setenv("http_proxy", proxy.listen().url.rpartition("/")[0])
        assert await post(receiver.listen().url) is None
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert await post(receiver.url) is None
        assert ([it.path for it in proxy.requests], len(receiver.requests)) == ([receiver.url], 1)
