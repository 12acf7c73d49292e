"""Failures on the way to Prometheus, from a stand-in on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from apportion.errors import BadInputError, UnavailableError
from apportion_audit.sources.files import Prometheus
from tests.support.audit.kai_exports import listed, queue, says

TOKEN = "s3cret-t0ken"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        status, body, headers = self.server.answer(self.path)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.given = [], Prometheus(f"http://127.0.0.1:{server.server_port}", f"{TOKEN}\r\n", 5)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "headers", "kind", "message"),
    [
        (401, "", {}, BadInputError, "refuses the token"),
        (302, "", {"Location": "/login?next=x"}, BadInputError, "redirect to '/login', which is not followed"),
        (422, '{"error": "too many samples"}', {}, BadInputError, "'too many samples'; a shorter window"),
        (503, '{"error": "query timed out"}', {}, UnavailableError, "status 503: 'query timed out'"),
        (502, f"Bad gateway for Bearer {TOKEN}", {}, UnavailableError, r"Bearer \[token\]"),
        (200, "<html>Sign in</html>", {}, BadInputError, "does not answer like Prometheus: '<html>"),
        (200, '{"data": {"result": [1e18, "1"]}}', {}, BadInputError, "does not answer like Prometheus"),
        pytest.param(200, '{"a":' * 100_000, {}, BadInputError, "does not answer like Prometheus", id="brackets"),
        (200, '{"data"', {"Content-Length": 99}, UnavailableError, "cut short"),
    ],
)
def test_a_failure_is_named_after_one_request_and_without_the_token(
    read, stand_in, status, body, headers, kind, message
):
    stand_in.answer = lambda _: (status, body, headers)
    with pytest.raises(kind, match=message) as raised:
        read(prometheus=stand_in.given)
    assert [header for _, header in stand_in.seen] == [f"Bearer {TOKEN}"]
    assert TOKEN not in f"{raised.value} {stand_in.given!r}"


def test_warnings_reach_the_survey(read, stand_in):
    def answer(path):
        data = {"result": [1.7e9, "1700000000"]} if "time" in path else ["up", "x) or kai_queue_gpu_usage"]
        return 200, json.dumps({"data": data, "warnings": ["a store is down"]}), {}

    stand_in.answer = answer
    assert says(read(listed(queue("a")), prometheus=stand_in.given), "partial", "a store is down")
    assert len(stand_in.seen) == 2


@pytest.mark.parametrize(("listens", "message"), [(True, "did not answer within 0.2 s"), (False, "refused")])
def test_no_answer(read, listens, message):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        with pytest.raises(UnavailableError, match=message):
            read(prometheus=Prometheus(f"http://127.0.0.1:{silent.getsockname()[1]}", None, 0.2))


@pytest.mark.parametrize(
    ("url", "token", "message"),
    [
        ("{}", None, "should look like http"),
        ("ftp://{}", None, "should look like http"),
        (f"http://me:{TOKEN}@{{}}", None, "cannot hold a user"),
        ("http://{}", f"{TOKEN}\nmore", "one line"),
    ],
)
def test_a_bad_url_or_token_is_refused_before_any_request(read, stand_in, url, token, message):
    with pytest.raises(BadInputError, match=message) as raised:
        read(prometheus=Prometheus(url.format(f"127.0.0.1:{stand_in.server_port}"), token, 5))
    assert TOKEN not in str(raised.value)
    assert not stand_in.seen
