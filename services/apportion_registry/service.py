"""Running the registry: become the leader, load the nodes, serve, and extend the leases before it stops."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import NoReturn

from apportion import subjects
from apportion.callers import OWNER, Caller
from apportion.errors import ApportionError, UnavailableError
from apportion.messages import Query
from apportion_protocol import internal
from apportion_protocol.audit_messages import Readings
from apportion_protocol.checkup_messages import RELEASE, Checkup
from apportion_registry.directory import NodeDirectory
from apportion_registry.endpoints import NodeEndpoints
from apportion_registry.postgres import lead
from apportion_registry.store import NodeStore, Stores
from apportion_registry.timers import TIMERS, Timers
from apportion_registry.utilisation import UtilisationRecorder
from apportion_runtime.bus import Bus
from apportion_runtime.clock import SYSTEM_CLOCK, Clock
from apportion_runtime.telemetry import metrics

OpenStores = Callable[[Callable[[], bool]], AbstractAsyncContextManager[Stores]]
_log = logging.getLogger(__name__)
_MAX_NODES_NAMED = 10


async def serve(
    bus: Bus, *, clock: Clock = SYSTEM_CLOCK, timers: Timers = TIMERS, open_stores: OpenStores = lead
) -> None:
    """Serve until cancelled, and then for a few seconds more, to extend the leases.

    `open_stores` is entered once this process is the leader. Its argument tells whether the process is healthy.
    """
    async with open_stores(bus.is_connected) as stores, asyncio.TaskGroup() as tasks:
        directory = NodeDirectory(timers, await stores.nodes.lease_lengths())
        directory.record(await stores.nodes.facts(), clock.monotonic_s())
        nodes = NodeEndpoints(bus, stores.nodes, directory, clock, timers)
        await bus.serve_as(internal.OFFER, nodes.offer)
        await bus.serve_as(internal.HEARTBEAT, nodes.heartbeat)
        await bus.serve_as(subjects.DELETE_NODES, nodes.delete)
        await bus.serve_as(subjects.CORDON, partial(nodes.order, "cordoned"))
        await bus.serve_as(subjects.DRAIN, partial(nodes.order, "drained"))
        await bus.serve_as(subjects.UNCORDON, partial(nodes.order, "uncordoned"))

        utilisation = UtilisationRecorder(stores.utilisation, clock)

        async def record_readings(caller: Caller, message: Readings) -> None:
            directory.require_agent(caller, message.agent)
            if caller is OWNER or directory.node_count(message.agent):
                utilisation.record(message)

        async def checkup(_: Query) -> Checkup:
            return Checkup(RELEASE, clock.now_ms())

        await bus.serve(internal.REGISTRY_CHECKUP, checkup)
        await bus.serve_as(internal.READINGS, record_readings)
        await bus.serve(internal.UTILISATION, utilisation.look_back)
        await bus.announce_ready("registry")
        loops = [
            tasks.create_task(utilisation.run(timers.write_utilisation_every_s)),
            tasks.create_task(nodes.keep_saving_leases()),
            tasks.create_task(_keep_checking_leases(stores.nodes, nodes, timers)),
            tasks.create_task(_keep_asking_for_timers(bus, directory, timers)),
        ]
        with metrics.reporting(lambda: [metrics.leading("registry", bus.is_connected()), *utilisation.points()]):
            try:
                await asyncio.Future()
            except asyncio.CancelledError:
                if not any(it.done() for it in loops):  # The failure of one cancels this too.
                    await _extend_leases(bus, directory, clock, timers)
                raise


async def _keep_checking_leases(store: NodeStore, nodes: NodeEndpoints, timers: Timers) -> NoReturn:
    while not store.is_closed():
        await nodes.update_presence()
        await asyncio.sleep(timers.tick_s)
    raise UnavailableError("lost the connection to Postgres")


async def _keep_asking_for_timers(bus: Bus, directory: NodeDirectory, timers: Timers) -> NoReturn:
    """While the ledger is away, each agent keeps the `lostAfter` that it had."""
    while True:
        if bus.is_connected():
            with suppress(ApportionError):
                directory.set_timers((await bus.ask(internal.SHARD_TIMERS, Query())).lost_after_s)
        await asyncio.sleep(timers.ask_for_timers_every_s)


async def _extend_leases(bus: Bus, directory: NodeDirectory, clock: Clock, timers: Timers) -> None:
    """Answer each heartbeat with an extended lease, until every agent that can be reached has said that it has one."""
    leases = directory.leases
    leases.is_extending = True
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(timers.max_extending_s):
                while bus.is_connected() and any(
                    leases.will_take_extension(agent, clock.monotonic_s()) for agent in directory.unextended()
                ):
                    await asyncio.sleep(timers.extending_poll_s)
    finally:
        if left := sorted(node for nodes in directory.unextended().values() for node in nodes):
            named = ", ".join(left[:_MAX_NODES_NAMED]) + ", ..." * (len(left) > _MAX_NODES_NAMED)
            _log.warning(
                "could not extend the lease of %s (not heard from, or with an agent of an earlier release); "
                "jobs there stop unless the control plane is back soon",
                named,
            )
        else:
            _log.info("stopping; every node that runs has its lease extended by an hour")
