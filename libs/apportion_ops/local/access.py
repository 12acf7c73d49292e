"""The port and the password of a private server, which last across restarts so that agents can reconnect."""

import os
import random
import secrets
import socket
import tempfile
from ipaddress import IPv4Address
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field, ValidationError

from apportion.errors import BadInputError

LOOPBACK = "127.0.0.1"
USER = "apportion"
_SPARE_PORTS = range(20_000, 32_000)  # Below the ports that the kernel gives to outgoing connections.


class Access(BaseModel):
    port: int = Field(ge=1, le=65_535)
    password: str = Field(default_factory=lambda: secrets.token_hex(20), pattern=r"^\w+$", repr=False)

    @classmethod
    def load(cls, file: Path, usual_port: int | None) -> Self:
        """What the file holds, or else new values, which are stored before anything depends on them."""
        if not file.exists():
            cls(port=usual_port or spare_port()).save(file)
        try:
            return cls.model_validate_json(file.read_bytes())
        except ValidationError:
            raise BadInputError(f'{file} is damaged; it should read {{"port": NUMBER, "password": "TEXT"}}') from None

    def save(self, file: Path) -> None:
        write_private(file, self.model_dump_json())


def write_private(file: Path, text: str) -> None:
    """Replace the file at once with one that only its owner can read."""
    with tempfile.NamedTemporaryFile("w", dir=file.parent, prefix=f".{file.name}.", delete=False) as draft:
        draft.write(f"{text}\n")
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(file)


def own_address(address: IPv4Address) -> str:
    if address.is_unspecified or not is_free(0, str(address)):
        raise BadInputError(f"cannot listen on {address}; name the one address of this machine that others reach")
    return str(address)


def is_free(port: int, address: str = LOOPBACK) -> bool:
    try:
        socket.create_server((address, port)).close()
    except OSError:
        return False
    return True


def spare_port() -> int:
    return next(filter(is_free, random.SystemRandom().sample(_SPARE_PORTS, 200)))
