"""Finding an address and a port to listen on."""

import random
import socket
from ipaddress import IPv4Address

from apportion.errors import BadInputError

LOOPBACK = "127.0.0.1"
_SPARE_PORTS = range(20_000, 32_000)  # Below the ports that the kernel gives to outgoing connections.


def own_address(address: IPv4Address) -> str:
    """The address as text, after checking that it belongs to this machine."""
    if address.is_unspecified or not is_free(0, str(address)):
        raise BadInputError(f"cannot listen on {address}; name the one address at which other machines reach this one")
    return str(address)


def is_free(port: int, address: str = LOOPBACK) -> bool:
    try:
        socket.create_server((address, port)).close()
    except OSError:
        return False
    return True


def spare_port() -> int:
    return next(filter(is_free, random.SystemRandom().sample(_SPARE_PORTS, 200)))
