"""A cluster of simulated nodes in a temporary home, for `demo` and `bench`."""

import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from apportion.client import Client
from apportion.cluster import Cluster, Node
from apportion_ops.local.supervisor import AGENT, Role, Supervisor, services


@contextmanager
def throwaway_roles(nodes: list[Node], *, scoring: str = "auto", stop_delay: str = "0s") -> Iterator[list[Role]]:
    """The processes of a cluster in a new home. From here on, this process knows of no other cluster."""
    with tempfile.TemporaryDirectory(prefix="apportion-") as folder:
        for variable in [name for name in os.environ if name.startswith("APPORTION_")]:
            del os.environ[variable]
        os.environ["APPORTION_HOME"] = folder
        file = Path(folder, "nodes.json")
        file.write_text(Cluster(nodes=nodes).to_json())
        agent = Role(AGENT, ["agent", "--simulate", str(file), "--stop-delay", stop_delay], "agent.simulated")
        yield [*services(scoring), agent]


@asynccontextmanager
async def throwaway_cluster(
    nodes: list[Node], *, scoring: str = "auto", stop_delay: str = "0s"
) -> AsyncIterator[Client]:
    with throwaway_roles(nodes, scoring=scoring, stop_delay=stop_delay) as roles:
        async with Supervisor.running(roles, any_port=True), Client.connect() as client:
            yield client
