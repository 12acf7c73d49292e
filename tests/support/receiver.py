"""An HTTP server on loopback that takes a webhook's requests."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

TOKEN = "t0ken-in-the-url"


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes
    status: int

    @property
    def event(self):
        return json.loads(self.body)


class Receiver:
    """It answers with `status` and `headers`, and only while `awake` is set. Until `listen`, it refuses connections."""

    def __init__(self, tls=None):
        self.status, self.headers, self.requests, self.awake = 204, {}, [], threading.Event()
        self.awake.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["Content-Length"])), receiver.status
                headers = {name.lower(): value for name, value in self.headers.items()}
                receiver.requests.append(Request(self.path, headers, body, status))
                receiver.awake.wait()
                with suppress(OSError):
                    self.send_response(status)
                    for name, value in ({"Content-Length": "0"} | receiver.headers).items():
                        self.send_header(name, value)
                    self.end_headers()

            def log_message(self, *_):
                pass

        self._server, self._thread = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False), None
        self._server.handle_error = lambda *_: None
        self._server.server_bind()
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}/{TOKEN}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.awake.set()
        if self._thread:
            self._server.shutdown()
        self._server.server_close()

    def listen(self):
        self._server.server_activate()
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        return self

    @property
    def accepted(self):
        """The job and the kind of each event, in the order of their first acceptance."""
        events = {it["id"]: it for it in (each.event for each in list(self.requests) if each.status < 300)}
        return [(it["subject"], it["type"].removeprefix("apportion.job.")) for it in events.values()]
