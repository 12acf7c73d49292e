"""The ledger's state machine on real tables, stepped by hand on a clock that the test sets."""

from contextlib import asynccontextmanager
from importlib.resources import files
from itertools import count
from math import inf
from types import SimpleNamespace

from apportion.callers import OWNER
from apportion.cluster import Node
from apportion.errors import BadInputError
from apportion.messages import Apply, Page, Rerun, Selection, SnapshotQuery, Update
from apportion_engine import Mode, Scheduler, State, snapshot
from apportion_ledger.api.queries import Queries
from apportion_ledger.api.snapshots import Snapshots
from apportion_ledger.events.replication_log import ReplicationLog
from apportion_ledger.machine.commands import Edits
from apportion_ledger.machine.jobs.intake import Submission
from apportion_ledger.reads.memory import Memory, MemoryReader
from apportion_ledger.reads.slices import Slicer
from apportion_ledger.storage.loading import load_ledger
from apportion_ledger.storage.postgres import PostgresStore
from apportion_protocol.node_messages import Measure, NodeFact, Report, Sync
from apportion_runtime import database

AGENT = "agent"


def copy_of(state):
    copy = State()
    for change in snapshot(state):
        copy.apply(change)
    return copy


class _IdleCommitLoop:
    """A test reads only between its batches, so every read can run at once."""

    def __init__(self):
        self.version = 0

    async def read(self, look):
        return look()

    def has_writes(self):
        return False


class Rig:
    """It has the attributes of a `Core` that reads need. With `forks`, every read of the state uses a forked copy."""

    def __init__(self, connection, forks=False):
        self.connection, self._forks = connection, forks
        self.clock = SimpleNamespace(now_ms=lambda: self.now_ms, monotonic_s=lambda: self.now_ms / 1000)
        self.commit_loop, self.query_reader = _IdleCommitLoop(), None
        self.now_ms = 1_000_000
        self._versions = count(1)

    @classmethod
    @asynccontextmanager
    async def open(cls, forks=False):
        async with database.lead("ledger", files("apportion_ledger") / "migrations") as connection:
            rig = cls(connection, forks)
            await rig.restart()
            try:
                yield rig
            finally:
                rig.query_reader.close()

    async def restart(self):
        self.store = PostgresStore(self.connection)
        self.ledger = await load_ledger(self.store, self.now_ms)
        self.log = ReplicationLog(self.ledger)
        if self.query_reader:
            self.query_reader.close()
        self.query_reader = MemoryReader(self.commit_loop, Memory(self.ledger, self.log), -1 if self._forks else inf)
        self.followers = {shard: copy_of(state) for shard, state in self.states.items()}

    @property
    def states(self):
        return {shard: applier.state for shard, applier in self.ledger.catalog.appliers.items()}

    async def batch(self, *acts):
        """Commit the acts together, and return what each returned or raised."""
        names = [name for (name,) in await self.connection.fetch("SELECT name FROM jobs")]
        self.ledger.commands.known.by_name, _ = await self.store.look_up(names, [])
        self.ledger.begin(self.now_ms)
        outcomes = []
        for act in acts:
            try:
                outcomes.append(act())
            except BadInputError as refusal:
                outcomes.append(refusal)
        batch = self.ledger.finish()
        await self.store.commit(batch, self.ledger.builder.last_id)
        self.commit_loop.version += 1
        for shard, changes in batch.changes.items():
            for change in changes:
                self.followers.setdefault(shard, State()).apply(change)
        return outcomes

    @property
    def queries(self):
        return Queries(self.connection, self.query_reader, Slicer(self.commit_loop.has_writes), self.clock)

    async def query(self, name, view, query, caller=OWNER):
        """The items of one page, such as `query("jobs", LiveJobView, JobsQuery())`."""
        arguments = (caller, query) if name == "jobs" else (query,)
        return Page[view].model_validate_json(await getattr(self.queries, name)(*arguments)).items

    async def snapshot(self, caller=OWNER, **options):
        slicer = Slicer(self.commit_loop.has_writes)
        snapshots = Snapshots(self.ledger.commands, self.connection, self.query_reader, slicer, self.clock)
        return await snapshots.take(caller, SnapshotQuery(**options))

    def apply(self, caller=OWNER, **sections):
        command = Apply.model_validate(sections)
        submissions = list(map(Submission.of, command.jobs))
        return lambda: self.ledger.commands.apply(Edits.of(command), submissions, caller, replaces=command.replace)

    def cancel(self, *jobs, caller=OWNER):
        return lambda: self.change("cancel", *jobs, caller=caller)().results

    def change(self, verb, *jobs, caller=OWNER, **fields):
        """Cancel, update, pause, resume or requeue."""
        given = (Update if verb == "update" else Selection)(jobs=jobs, **fields)
        return lambda: self.ledger.commands.change(getattr(self.ledger.commands.updates, verb), given, caller)

    def rerun(self, *jobs, caller=OWNER, **fields):
        return lambda: self.ledger.commands.rerun(Rerun(jobs=jobs, **fields), caller)

    def delete(self, jobs=(), queues=(), reservations=(), caller=OWNER):
        return lambda: self.ledger.commands.delete(jobs, queues, reservations, caller)

    def node(self, name, presence="ready", status=None, simulated=True, **spec):
        """Without a spec, the node is deleted."""
        node = Node.model_validate({"name": name, **spec}) if spec else None
        stated = {"simulated": simulated, "presence": presence, "status": status}
        fact = NodeFact(name=name, version=next(self._versions), spec=node, agent=AGENT, **stated)
        return lambda: self.ledger.fleet.apply_facts([fact])

    def report(self, allocation, event, exit_code=None, agent=AGENT):
        return lambda: self.ledger.fleet.report(Sync(agent, None, [Report(allocation, event, exit_code)]))

    def measure(self, allocation, agent=AGENT, **figures):
        return lambda: self.ledger.fleet.report(Sync(agent, measures=[Measure(allocation, **figures)]))

    def plan(self, shard="default", *, evicting=False):
        """Decided now, on the follower's copy, so it is stale by the time that other acts have gone before it."""
        scheduler = Scheduler(self.followers[shard], Mode.LIVE)
        decisions = (scheduler.preemption_round if evicting else scheduler.placement_round)(self.now_ms)
        return lambda: self.ledger.shard(shard).commit_plan(decisions)
