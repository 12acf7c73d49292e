"""What the private Postgres and the private nats-server have in common: getting a port, and starting on it."""

import signal
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from apportion_ops.local.access import LOOPBACK, Access, is_free, spare_port
from apportion_ops.local.children import POLL_S, Child, ChildFailedError
from apportion_ops.local.tls import Tls


class Server(ABC):
    """A server with its data in the home. A new home gets the usual port, unless `any_port` is set."""

    name: ClassVar[str]
    usual_port: ClassVar[int]

    def __init__(self, home: Path, *, any_port: bool = False, address: str = LOOPBACK, tls: Tls | None = None) -> None:
        self.home, self.address, self.tls = home, address, tls
        self.data = home / self.name
        self.child = Child(home, self.name, signal.SIGINT)  # On SIGTERM, Postgres would wait for its clients.
        self._access_file = home / f"{self.name}.json"
        self.access = Access.load(self._access_file, None if any_port else self.usual_port)

    @property
    @abstractmethod
    def url(self) -> str: ...

    def start(self) -> None:
        """Return once it takes connections, on another port if its own is busy."""
        while True:
            if not is_free(self.access.port, self.address):
                self.access.port = spare_port()
                self.access.save(self._access_file)
            try:
                return self.start_on_its_port()
            except ChildFailedError:
                if is_free(self.access.port, self.address):  # Otherwise another process took it first.
                    raise

    def start_on_its_port(self) -> None:
        self._spawn()
        while not self._is_ready():
            if self.child.status is not None:
                raise self.child.failure()
            time.sleep(POLL_S)

    def stop(self) -> None:
        self.child.stop()

    @abstractmethod
    def _spawn(self) -> None: ...

    @abstractmethod
    def _is_ready(self) -> bool:
        """Judged without connecting, since whatever answers on the port may be somebody else's server."""
