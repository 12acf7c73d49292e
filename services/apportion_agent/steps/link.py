"""Connections between the processes of one job. Anybody can reach a node's port, but only they know its secret.

The first node's agent makes the secret, and it reaches the other nodes with the rendezvous. Both ends prove that they
know it without sending it. Each endpoint has a key of its own, so whoever takes over a port cannot use a visitor to
answer the challenge of another node.
"""

from __future__ import annotations

import hmac
import json
import os
import resource
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

# The first byte of each message.
DATA, STDIN, STDIN_TAKEN, STDOUT, STDERR, SIGNAL = b"d", b"i", b"t", b"o", b"e", b"s"
CHUNK_BYTES = 1 << 16
_HANDSHAKE_S = 30
_MAX_UNPROVEN = 256
_MAX_DESCRIPTORS = 1 << 17


class Link:
    """Any thread may send, and one receives. A broken link raises OSError."""

    def __init__(self, opened: socket.socket, key: bytes, *, is_server: bool) -> None:
        self._socket, self._sending = opened, threading.Lock()
        opened.settimeout(None)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = Connection(os.dup(opened.fileno()))
        try:
            self._wait_at_most(_HANDSHAKE_S)
            for turn in (deliver_challenge, answer_challenge)[:: 1 if is_server else -1]:
                turn(self._connection, key)
            self._wait_at_most(0)
        except (AuthenticationError, AssertionError, EOFError, OSError, ValueError):
            self._connection.close()
            opened.close()
            raise ConnectionError("what answers there is no part of this job") from None

    def send(self, kind: bytes, body: bytes = b"") -> None:
        with self._sending:
            self._connection.send_bytes(kind + body)

    def receive(self) -> tuple[bytes, bytes]:
        try:
            message = self._connection.recv_bytes()
        except EOFError:
            raise ConnectionError("the connection was closed") from None
        return message[:1], message[1:]

    def tell(self, **fields: object) -> None:
        self.send(DATA, json.dumps(fields).encode())

    def hear(self) -> dict[str, Any]:
        return dict(json.loads(self.receive()[1]))

    def is_closed(self) -> bool:
        """For a link on which the other end has nothing more to say."""
        return self._connection.poll()

    def wait_until_closed(self) -> None:
        self._connection.poll(None)

    def close(self) -> None:
        """Other threads may still be using it, so its descriptor is freed only with the object."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _wait_at_most(self, seconds: int) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, 0))


def connect(endpoint: str, secret: str) -> Link:
    """`endpoint` is ADDRESS:PORT. Raises OSError."""
    address, _, port = endpoint.rpartition(":")
    return Link(socket.create_connection((address, int(port)), _HANDSHAKE_S), _key(secret, endpoint), is_server=False)


def listen(address: str, port: int) -> socket.socket:
    """On all interfaces unless it is loopback, since other nodes may know this one by a name, or through NAT."""
    interface = address if address.startswith("127.") or address == "::1" else ""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((interface, port), family=family, backlog=socket.SOMAXCONN)


def serve(server: socket.socket, endpoint: str, secret: str, handle: Callable[[Link], None]) -> None:
    """Run for ever, with a thread for each connection. Strangers can take only a few of the job's threads."""
    unproven = threading.Semaphore(_MAX_UNPROVEN)

    def welcome(opened: socket.socket) -> None:
        with suppress(OSError), opened:
            try:
                link = Link(opened, _key(secret, endpoint), is_server=True)
            finally:
                unproven.release()
            try:
                handle(link)
            finally:
                link.close()

    while True:
        unproven.acquire()
        try:
            in_background(welcome, server.accept()[0])
        except (OSError, RuntimeError):  # It has no descriptor or thread to spare, until some connections end.
            unproven.release()
            time.sleep(0.1)


def allow_many_links() -> None:
    """A node may have hundreds of tasks, and a step thousands."""
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual, min(most, _MAX_DESCRIPTORS)), most))


def in_background(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _key(secret: str, endpoint: str) -> bytes:
    return hmac.digest(secret.encode(), endpoint.encode(), "sha256")
