"""A stand-in for the ledger, and services that run as tasks of the test."""

import asyncio
import itertools
from contextlib import asynccontextmanager, suppress

from apportion.errors import BadInputError, UnavailableError
from apportion_protocol import internal
from apportion_protocol.node_messages import Assignment, Desired, Launch, ProcessSpec, ShardTimers
from apportion_runtime.bus import Bus


def launch(*command, gpus=(), grace_ms=30_000, duration_ms=None, started_ms=None, replicas=1, **terms):
    how = list(command), list(gpus), grace_ms, duration_ms, started_ms
    return Launch("job", "queue", replicas - 1, replicas, *how, terms=ProcessSpec(**terms))


async def until(condition):
    async with asyncio.timeout(60):
        while not (found := condition()):
            await asyncio.sleep(0.005)
    return found


@asynccontextmanager
async def running(serve, status=None, **options):
    """`serve` on a connection of its own, cancelled at the end. With `status`, entered once that answers."""
    async with Bus.connect() as bus:
        task = asyncio.create_task(serve(bus, **options))
        try:
            while status and not task.done():
                with suppress(UnavailableError):
                    await bus.ask(internal.status(status), None)
                    break
                await asyncio.sleep(0.005)
            yield task
        finally:
            if task.cancel():
                with suppress(asyncio.CancelledError):
                    await task


class Ledger:
    """Every reply to a sync lists all the agent's nodes. While `away`, it refuses everything as unavailable."""

    def __init__(self, bus):
        self.bus = bus
        self.facts = {}
        self.pushes = []
        self.lost_after_s = {}
        self.assigned = {}
        self.ends = {}
        self.presence_at_end = {}
        self.away = self.tells_version = False
        self.loses_replies = False
        self.unanswered = 0
        self._numbers = itertools.count(1)

    @classmethod
    @asynccontextmanager
    async def serving(cls):
        async with Bus.connect() as bus:
            ledger = cls(bus)
            await bus.serve(internal.NODE_FACTS, ledger._take_facts)
            await bus.serve(internal.SYNC, ledger._sync)
            await bus.serve(internal.SHARD_TIMERS, ledger._timers)
            await bus.flush()
            yield ledger

    def presence(self):
        return {name: fact.presence for name, fact in self.facts.items() if fact.spec}

    def state(self, allocation):
        return self.assigned[allocation][1].state

    async def assign(self, node, what):
        allocation = next(self._numbers)
        self.assigned[allocation] = node, Assignment(allocation, "starting", what)
        await self._nudge(self.facts[node])
        return allocation

    async def stop(self, allocation):
        node, assignment = self.assigned[allocation]
        assignment.state = "stopping"
        await self._nudge(self.facts[node])

    async def end_of(self, allocation):
        return await until(lambda: self.ends.get(allocation))

    async def _nudge(self, fact):
        await self.bus.publish(internal.nudge_simulator(fact.agent) if fact.simulated else internal.nudge(fact.name))

    def _fail_if(self, condition):
        if condition:
            self.unanswered += 1
            raise UnavailableError("the ledger is away")

    async def _timers(self, _):
        return ShardTimers(lost_after_s=self.lost_after_s)

    async def _take_facts(self, push):
        self._fail_if(self.away)
        if any(fact.spec and "refused" in fact.spec.resources for fact in push.facts):
            raise BadInputError("too many kinds of resource")
        if not push.facts and self.tells_version:
            return str(max(fact.version for fact in self.facts.values())).encode()
        self.pushes += [push.facts] * bool(push.facts)
        for fact in push.facts:
            if fact.name not in self.facts or fact.version > self.facts[fact.name].version:
                self.facts[fact.name] = fact
        self._fail_if(self.loses_replies)
        return None

    async def _sync(self, sync):
        self._fail_if(self.away)
        nodes = {name: [] for name, fact in self.facts.items() if fact.agent == sync.agent}
        for report in sync.reports:
            node, assignment = self.assigned.get(report.allocation, (None, None))
            if node in nodes and report.event != "started":
                del self.assigned[report.allocation]
                self.ends[report.allocation] = report
                self.presence_at_end[report.allocation] = self.facts[node].presence
            elif node in nodes and assignment.state == "starting":
                assignment.state = "running"
        for node, assignment in self.assigned.values():
            if node in nodes:
                nodes[node].append(assignment)
        return Desired((1, 1), sync.since is None, nodes)
