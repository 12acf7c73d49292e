"""The requests that change the ledger, and those of the agents and the replicas."""

import asyncio
import hashlib
from collections.abc import Callable, Collection, Iterable
from functools import partial

from apportion.cluster import Queue, Shard
from apportion.messages import Apply, Cancel, Command, Delete, Query, Result, Submit
from apportion_ledger.assignments import desired
from apportion_ledger.feed import Feed
from apportion_ledger.machine.commands import Submission
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.sequencer import Sequencer
from apportion_ledger.submissions import read_command
from apportion_runtime.bus import OFF_THE_LOOP_BYTES
from apportion_runtime.database import Connection
from apportion_runtime.log_messages import Fetch, Fetched, Heads, Plan, Verdict
from apportion_runtime.node_messages import Desired, NodeFacts, Sync


class Desk:
    def __init__(self, sequencer: Sequencer, ledger: Ledger, feed: Feed, connection: Connection) -> None:
        self._sequencer, self._ledger, self._feed, self._connection = sequencer, ledger, feed, connection

    async def apply(self, kind: type[Submit], body: bytes) -> bytes:
        if len(body) > OFF_THE_LOOP_BYTES:
            return await self.enqueue(*await asyncio.to_thread(read_command, kind, body))
        return await self.enqueue(*read_command(kind, body))

    def enqueue(self, command: Submit, submissions: list[Submission]) -> asyncio.Future[bytes]:
        shards: list[Shard] = command.shards if isinstance(command, Apply) else []
        queues: list[Queue] = command.queues if isinstance(command, Apply) else []
        parts = [each.to_json().encode() for each in (*shards, *queues)] + [each.spec for each in submissions]
        act = partial(self._ledger.commands.apply, shards, queues, submissions)
        return self._once(command, parts, act, [each.added.name for each in submissions])

    async def cancel(self, command: Cancel) -> bytes:
        act = partial(self._ledger.commands.cancel, command.jobs)
        return await self._once(command, [b"cancel", command.to_json().encode()], act, command.jobs)

    async def delete(self, command: Delete) -> bytes:
        act = partial(self._ledger.commands.delete, command.jobs, command.queues)
        return await self._once(command, [b"delete", command.to_json().encode()], act, command.jobs)

    async def node_facts(self, message: NodeFacts) -> bytes:
        await self._sequencer.write(partial(self._ledger.fleet.take, message.facts))
        known = () if message.facts else self._ledger.fleet.known.values()
        return str(max((each.fact.version for each in known), default="")).encode()

    async def propose(self, plan: Plan) -> Verdict:
        taken = await self._sequencer.write(lambda: self._ledger.shard(plan.shard).commit_plan(plan.decisions))
        return Verdict(self._feed.head(plan.shard), taken)

    async def fetch(self, request: Fetch) -> Fetched:
        async def look() -> Fetched:
            return self._feed.fetch(request)

        return await self._sequencer.read(look)

    async def heads(self, _: Query) -> Heads:
        return self._feed.heads()

    async def sync(self, sync: Sync) -> Desired:
        if sync.reports:
            await self._sequencer.write(partial(self._ledger.fleet.report, sync))
        return await self._sequencer.read(partial(desired, self._ledger, self._connection, sync))

    def _once(
        self, command: Command, parts: Iterable[bytes], act: Callable[[], list[Result]], jobs: Collection[str]
    ) -> asyncio.Future[bytes]:
        fingerprint = hashlib.sha256(b"\n".join(parts)).hexdigest() if command.key else ""
        return self._sequencer.write(
            partial(self._ledger.commands.once, command.key, fingerprint, act), jobs, command.key
        )
