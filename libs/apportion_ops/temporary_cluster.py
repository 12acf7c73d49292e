"""A cluster of simulated nodes in a temporary home, for `demo` and `bench`."""

import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from apportion.client import Client
from apportion.cluster import Cluster, Node
from apportion_ops.supervisor import AGENT, Component, Supervisor, services


@contextmanager
def temporary_components(
    nodes: list[Node], *, scoring: str = "auto", stop_delay: str = "0s"
) -> Iterator[list[Component]]:
    """Point this process at a new home, dropping all its APPORTION_ variables, and yield the components to run."""
    with tempfile.TemporaryDirectory(prefix="apportion-") as folder:
        for variable in [name for name in os.environ if name.startswith("APPORTION_")]:
            del os.environ[variable]
        os.environ["APPORTION_HOME"] = folder
        file = Path(folder, "nodes.json")
        file.write_text(Cluster(nodes=nodes).to_json())
        agent = Component(AGENT, ["agent", "--simulate", str(file), "--stop-delay", stop_delay], "agent.simulated")
        yield [*services(scoring), agent]


@asynccontextmanager
async def temporary_cluster(
    nodes: list[Node], *, scoring: str = "auto", stop_delay: str = "0s"
) -> AsyncIterator[Client]:
    with temporary_components(nodes, scoring=scoring, stop_delay=stop_delay) as components:
        async with Supervisor.running(components, any_port=True), Client.connect() as client:
            yield client
