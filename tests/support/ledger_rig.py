"""The ledger's state machine on real tables, stepped by hand on a clock that the test sets."""

from contextlib import asynccontextmanager
from importlib.resources import files
from itertools import count

from apportion.cluster import Node
from apportion.errors import BadInputError
from apportion.messages import Apply
from apportion_engine import Mode, Scheduler, State, snapshot
from apportion_ledger.machine.commands import Submission
from apportion_ledger.storage.store import Store
from apportion_protocol.node_messages import NodeFact, Report, Sync
from apportion_runtime import database

AGENT = "agent"


def copy_of(state):
    copy = State()
    for change in snapshot(state):
        copy.apply(change)
    return copy


class Rig:
    def __init__(self, connection):
        self.connection = connection
        self.now_ms = 1_000_000
        self._versions = count(1)

    @classmethod
    @asynccontextmanager
    async def open(cls):
        async with database.lead("ledger", files("apportion_ledger") / "migrations") as connection:
            rig = cls(connection)
            await rig.restart()
            yield rig

    async def restart(self):
        self.store = Store(self.connection)
        self.ledger = await self.store.load(self.now_ms)
        self.replicas = {shard: copy_of(state) for shard, state in self.states.items()}

    @property
    def states(self):
        return {shard: life.state for shard, life in self.ledger.catalog.lives.items()}

    async def batch(self, *acts):
        """Commit the acts together, and return what each returned or raised."""
        names = [name for (name,) in await self.connection.fetch("SELECT name FROM jobs")]
        self.ledger.commands.jobs, _ = await self.store.look_up(names, [])
        self.ledger.begin(self.now_ms)
        outcomes = []
        for act in acts:
            try:
                outcomes.append(act())
            except BadInputError as refusal:
                outcomes.append(refusal)
        batch = self.ledger.finish()
        await self.store.commit(self.ledger, batch)
        for shard, changes in batch.changes.items():
            for change in changes:
                self.replicas.setdefault(shard, State()).apply(change)
        return outcomes

    def apply(self, **sections):
        command = Apply.model_validate(sections)
        submissions = list(map(Submission.of, command.jobs))
        return lambda: self.ledger.commands.apply(command.shards, command.queues, submissions)

    def cancel(self, *jobs):
        return lambda: self.ledger.commands.cancel(jobs)

    def delete(self, jobs=(), queues=()):
        return lambda: self.ledger.commands.delete(jobs, queues)

    def node(self, name, presence="ready", status=None, simulated=True, **spec):
        """Without a spec, the node is deleted."""
        node = Node.model_validate({"name": name, **spec}) if spec else None
        stated = {"simulated": simulated, "presence": presence, "status": status}
        fact = NodeFact(name=name, version=next(self._versions), spec=node, agent=AGENT, **stated)
        return lambda: self.ledger.fleet.take([fact])

    def report(self, allocation, event, exit_code=None, agent=AGENT):
        return lambda: self.ledger.fleet.report(Sync(agent, None, [Report(allocation, event, exit_code)]))

    def plan(self, shard="default", *, evicting=False):
        """Decided now, on the replica, so it is stale by the time that other acts have gone before it."""
        scheduler = Scheduler(self.replicas[shard], Mode.LIVE)
        decisions = (scheduler.preemption_round if evicting else scheduler.placement_round)(self.now_ms)
        return lambda: self.ledger.shard(shard).commit_plan(decisions)
