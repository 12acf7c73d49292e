"""The two kinds of agent."""

import asyncio
import hashlib
from contextlib import ExitStack, closing

from apportion import subjects
from apportion.amounts import show
from apportion.cluster import Node
from apportion.messages import LogsQuery, LogsReply
from apportion.words import enforcement
from apportion_agent.drivers.host import Host
from apportion_agent.drivers.processes import ProcessRunner
from apportion_agent.drivers.simulated import SimulatedRunner
from apportion_agent.drivers.workspace import Workspace
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.fingerprint.watch import Watch
from apportion_agent.settings import Settings
from apportion_agent.shim import scratch
from apportion_agent.sync.agent import Agent
from apportion_agent.sync.meter import Meter
from apportion_agent.sync.reconciler import Reconciler
from apportion_protocol.node_messages import Offer
from apportion_runtime.bus import Bus


async def serve_machine(bus: Bus, *, settings: Settings, stop_jobs_on_exit: bool) -> None:
    """Offer this machine. Without `stop_jobs_on_exit`, its jobs run on for the next agent once this is cancelled."""
    name = settings.node_name
    with Workspace.claim(name, settings.kept_logs.value) as workspace, Gpus.open() as gpus, ExitStack() as stack:
        held = sum(scratch.size(attempt.spec.scratch) for attempt in workspace.unacknowledged() if attempt.spec)
        host = Host(settings, gpus, held)
        runner, watch = stack.enter_context(closing(ProcessRunner(host, workspace))), Watch(host, workspace)
        reconciler = Reconciler(workspace.agent, adopts=False)
        for allocation, rendezvous in runner.recover().items():
            reconciler.started(name, allocation, rendezvous)

        async def read_log(query: LogsQuery) -> LogsReply:
            return workspace.read_log(query)

        offer = watch.offer()
        agent = Agent(bus, offer, reconciler, runner, Meter(gpus.utilisation))
        amounts = ", ".join(f"{it} {show(it, size.value)}" for it, size in host.node.resources.items())
        terms = f"jobs run as {host.account.name}, and are held to {enforcement(host.enforces)}"
        try:
            await agent.join()
            await bus.serve(subjects.logs(name), read_log, issued=False)  # Those ask the ledger.
            print(f"offering node {name}: {amounts}", flush=True)
            await agent.run(f"agent.{name}", "; ".join((terms, *offer.condition.troubles)), watch.offer)
        except asyncio.CancelledError:
            await (agent.hand_back() if stop_jobs_on_exit else agent.leave())
            raise


async def serve_simulated(bus: Bus, *, nodes: list[Node], stop_delay_ms: int) -> None:
    """Stand for `nodes`. Their jobs stay where they are when this agent is cancelled, for the next one to adopt."""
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
