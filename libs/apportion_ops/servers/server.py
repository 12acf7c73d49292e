"""What the private Postgres and the private nats-server have in common: getting a port, and starting on it."""

import secrets
import signal
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, Field, ValidationError

from apportion.errors import BadInputError
from apportion_ops.auth.tls import Tls
from apportion_ops.child_process import POLL_S, Child, ChildFailedError
from apportion_ops.private_files import write_private
from apportion_ops.servers.ports import LOOPBACK, is_free, spare_port


class Access(BaseModel):
    """A server's port and password. They are stored in the home, so that agents can reconnect after a restart."""

    port: int = Field(ge=1, le=65_535)
    password: str = Field(default_factory=lambda: secrets.token_hex(20), pattern=r"^\w+$", repr=False)

    @classmethod
    def load(cls, file: Path, usual_port: int | None) -> Self:
        """Read the file, after creating it with new values if there is none."""
        if not file.exists():
            cls(port=usual_port or spare_port()).save(file)
        try:
            return cls.model_validate_json(file.read_bytes())
        except ValidationError:
            raise BadInputError(f'{file} is damaged; it should read {{"port": NUMBER, "password": "TEXT"}}') from None

    def save(self, file: Path) -> None:
        write_private(file, self.model_dump_json())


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
        """Start the server, on another port if its own is busy, and wait until it accepts connections."""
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
        """Decide without connecting, since what answers on the port may be somebody else's server."""
