"""Where the replicas of a gang meet, and the variables that give PyTorch and `torchrun` that address.

The ports that a job declares are chosen here too.
"""

import random
import socket
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from apportion_agent.shim.spec import Spec
from apportion_protocol.node_messages import Launch

_PORTS = range(29_500, 30_000)  # These start at PyTorch's default, and lie below the ephemeral ports.
_NAMED_PORTS = range(28_000, 29_500)
_LOOPBACK = "127.0.0.1"


def local_address(url: str) -> str:
    """The address from which this machine would reach a server. No packet is sent."""
    with suppress(OSError, ValueError):
        host = urlsplit(url if "//" in url else f"//{url}").hostname
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return _LOOPBACK


def choose_port(taken: Collection[int], ports: range | None = None) -> int:
    """A port that nothing listens on and that no other job has been given. Raises OSError."""
    ports = ports or _PORTS
    for port in random.sample(ports, len(ports)):
        if port not in taken:
            with suppress(OSError), socket.create_server(("", port)):
                return port
    raise OSError(0, f"ports {ports[0]} to {ports[-1]} are all in use")


def choose_named_ports(names: Collection[str], others: Collection[Spec]) -> dict[str, int]:
    """The numbers for a job's `ports`. Raises OSError."""
    taken, chosen = {port for spec in others for port in spec.ports.values()}, dict[str, int]()
    for name in names:
        chosen[name] = choose_port({*taken, *chosen.values()}, _NAMED_PORTS)
    return chosen


def port_of(spec: Spec) -> int:
    return int(spec.rendezvous.rpartition(":")[2]) if spec.rendezvous else spec.port


def lone_variables(launch: Launch, port: int) -> dict[str, str]:
    """For a job of one replica. It gets no RANK or WORLD_SIZE, which would make libraries wait for a process group.

    It has a port of its own, because every `torchrun` on a node would otherwise listen on the same one.
    """
    processes = {"PET_NPROC_PER_NODE": str(len(launch.gpus))} if launch.gpus else {}
    return processes | ({"PET_MASTER_PORT": str(port)} if port else {})


def torch_variables(launch: Launch, rendezvous: str) -> dict[str, str]:
    """`torchrun` reads those that start with PET_, and overwrites the others for each of its workers."""
    address, _, port = rendezvous.rpartition(":")
    both = {"MASTER_ADDR": address, "MASTER_PORT": port, "NODE_RANK": str(launch.replica)}
    return {
        **both,
        **{f"PET_{name}": value for name, value in both.items()},
        "RANK": str(launch.replica),
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(launch.replicas),
        "PET_NNODES": str(launch.replicas),
        "PET_NPROC_PER_NODE": str(max(len(launch.gpus), 1)),
    }
