"""The two kinds of agent."""

import asyncio
import hashlib
import socket
from contextlib import closing

from apportion import subjects
from apportion.amounts import show
from apportion.cluster import Node
from apportion.errors import BadInputError
from apportion.messages import LogsQuery, LogsReply
from apportion_agent import hardware
from apportion_agent.agent import Agent
from apportion_agent.meter import Meter
from apportion_agent.processes import ProcessRunner
from apportion_agent.reconciler import Reconciler
from apportion_agent.simulated import SimulatedRunner
from apportion_agent.workspace import Workspace
from apportion_runtime.bus import Bus
from apportion_runtime.node_messages import Offer


async def serve_machine(
    bus: Bus, *, name: str | None, shard: str, gpus: int | None, labels: dict[str, str], stop_jobs_on_exit: bool
) -> None:
    """Offer this machine. Without `stop_jobs_on_exit`, its jobs run on for the next agent once this is cancelled."""
    node = hardware.build_node(name=socket.gethostname() if name is None else name, shard=shard, labels=labels)
    with (
        Workspace.claim(node.name) as workspace,
        closing(ProcessRunner(node.name, workspace)) as runner,
        hardware.gauge() as gauge,
    ):
        node = hardware.measure(node, gpus, workspace.root)
        reconciler = Reconciler(workspace.agent, adopts=False)
        for allocation in runner.recover():
            reconciler.started(node.name, allocation)

        async def read_log(query: LogsQuery) -> LogsReply:
            return workspace.read_log(query)

        agent = Agent(bus, Offer(agent=workspace.agent, nodes=[node]), reconciler, runner, Meter(gauge))
        amounts = ", ".join(f"{resource} {show(resource, size.value)}" for resource, size in node.resources.items())
        try:
            await agent.join()
            await bus.serve(subjects.logs(node.name), LogsQuery, read_log)
            print(f"offering node {node.name}: {amounts}", flush=True)
            await agent.run(f"agent.{node.name}")
        except asyncio.CancelledError:
            if stop_jobs_on_exit:
                await agent.hand_back()
            raise


async def serve_simulated(bus: Bus, *, nodes: list[Node], stop_delay_ms: int) -> None:
    """Stand for `nodes`. Their jobs stay where they are when this agent is cancelled, for the next one to adopt."""
    if not nodes:
        raise BadInputError("there are no nodes to simulate; list some under `nodes:`")
    names = " ".join(sorted(node.name for node in nodes))
    identity = f"simulated-{hashlib.sha256(names.encode()).hexdigest()[:16]}"
    offer = Offer(agent=identity, simulated=True, nodes=nodes)
    agent = Agent(bus, offer, Reconciler(identity, adopts=True), SimulatedRunner(stop_delay_ms), Meter())
    try:
        await agent.join()
        print(f"simulating {len(nodes)} {'node' if len(nodes) == 1 else 'nodes'}", flush=True)
        await agent.run("agent.simulated")
    except asyncio.CancelledError:
        await agent.leave()
        raise
