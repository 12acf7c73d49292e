"""Putting an agent together, for a real node or for simulated ones."""

import asyncio
import hashlib
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing

from apportion import mistakes, subjects
from apportion.amounts import show
from apportion.cluster import Cluster, Node
from apportion.messages import LogsQuery, LogsReply
from apportion.words import enforcement
from apportion_agent.drivers.data_dir import DataDir
from apportion_agent.drivers.processes import ProcessDriver
from apportion_agent.drivers.simulated import SimulatedDriver
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.fingerprint.health import HealthMonitor
from apportion_agent.fingerprint.machine import Machine
from apportion_agent.fingerprint.problems import Problem
from apportion_agent.settings import Settings
from apportion_agent.shim import scratch
from apportion_agent.streams.server import StreamServer
from apportion_agent.sync.agent import TIMERS, Agent, Timers
from apportion_agent.sync.measures import MeasureSchedule
from apportion_agent.sync.reconciler import Reconciler
from apportion_agent.sync.utilisation import UtilisationSampler
from apportion_protocol import internal
from apportion_protocol.node_messages import Offer
from apportion_runtime.bus import Bus

_log = logging.getLogger(__name__)


async def serve_machine(bus: Bus, *, settings: Settings, stop_jobs_on_exit: bool, timers: Timers = TIMERS) -> None:
    """Offer this machine until cancelled. Without `stop_jobs_on_exit`, its jobs keep running for the next agent."""
    name = settings.node_name
    with DataDir.lock(name, settings.kept_logs.value) as data_dir, ExitStack() as stack:
        gpus = stack.enter_context(Gpus.open(settings.gpu_count))
        scratch_bytes = sum(scratch.size(attempt.spec.scratch) for attempt in data_dir.live_attempts() if attempt.spec)
        data_dir.keep_gpu_numbers(gpus)
        machine = Machine(settings, gpus, scratch_bytes)
        for problem in machine.problems:  # These are usual for an agent without root, and it copes with them.
            _log.info("%s", problem)
        _warn([machine.node], gpus.problems(offers_gpu_memory=bool(settings.gpu_memory)))
        driver = stack.enter_context(closing(ProcessDriver(machine, data_dir)))
        health = HealthMonitor(
            machine, data_dir.agent_id, str(data_dir.root), lambda: driver.enforces, driver.is_pinned
        )
        reconciler = Reconciler(data_dir.agent_id, adopts=False, measures=MeasureSchedule(driver.measure))
        for allocation, rendezvous in driver.recover().items():
            reconciler.started(name, allocation, rendezvous)

        async def read_log(query: LogsQuery) -> LogsReply:
            return data_dir.read_log(query)

        loop = asyncio.get_running_loop()

        def check_health() -> Offer:
            current = health.offer()
            data_dir.save_gpu_numbers(gpus.numbering)
            loop.call_soon_threadsafe(driver.leave_failed_instances)
            return current

        offer = check_health()
        agent = Agent(bus, offer, reconciler, driver, UtilisationSampler(gpus.utilisation), timers=timers)
        amounts = ", ".join(f"{it} {show(it, size.value)}" for it, size in machine.node.resources.items())
        detail = f"{driver.accounts.describe()}, with limits on {enforcement(driver.enforces)}"
        stack.callback(asyncio.create_task(driver.keep_reading_gpus()).cancel)
        try:
            await agent.join()
            # Issued credentials read logs through the ledger, which checks their queue.
            await bus.serve(subjects.logs(name), read_log, issued=False)
            async with StreamServer.running(name, data_dir.attempt) as streams:
                await bus.serve(internal.admit(name), streams.admit, issued=False)
                print(f"offering node {name}: {amounts}", flush=True)
                await agent.run(f"agent.{name}", "; ".join((detail, *offer.condition.troubles)), check_health)
        except asyncio.CancelledError:
            await (agent.hand_back() if stop_jobs_on_exit else agent.leave())
            raise


async def serve_simulated(bus: Bus, *, nodes: list[Node], stop_delay_ms: int, timers: Timers = TIMERS) -> None:
    """Simulate `nodes` until cancelled. Their jobs then stay where they are, for the next agent to adopt."""
    _warn(nodes)
    names = " ".join(sorted(node.name for node in nodes))
    identity = f"simulated-{hashlib.sha256(names.encode()).hexdigest()[:16]}"
    offer = Offer(agent=identity, simulated=True, nodes=nodes)
    driver = SimulatedDriver(stop_delay_ms)
    reconciler = Reconciler(identity, adopts=True, measures=MeasureSchedule(driver.measure))
    agent = Agent(bus, offer, reconciler, driver, UtilisationSampler(), timers=timers)
    try:
        await agent.join()
        print(f"simulating {len(nodes)} {'node' if len(nodes) == 1 else 'nodes'}", flush=True)
        await agent.run("agent.simulated")
    except asyncio.CancelledError:
        await agent.leave()
        raise


def _warn(nodes: list[Node], problems: Sequence[Problem] = ()) -> None:
    for warning in (*problems, *mistakes.in_cluster(Cluster(nodes=nodes))):
        _log.warning("%s", warning)
