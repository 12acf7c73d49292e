"""The requests that change the ledger, and those of the agents and the replicas."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial

from apportion.callers import OWNER, Caller
from apportion.cluster import Queue, Shard
from apportion.messages import Apply, Cancel, Command, Delete, Query, Result, Submit
from apportion_ledger.api.assignments import desired
from apportion_ledger.api.proposer_leases import Turns
from apportion_ledger.api.submissions import read_command
from apportion_ledger.events.replication_log import Feed
from apportion_ledger.machine.commands import KEY_OF, Submission
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.sequencer import Sequencer
from apportion_protocol.bodies import OFF_THE_LOOP_BYTES
from apportion_protocol.log_messages import Claim, Fetch, Fetched, Heads, Plan, Turn, Verdict
from apportion_protocol.node_messages import Desired, NodeFacts, Sync
from apportion_runtime.database import Connection

_PLACING = "allocate", "rebind"


class Desk:
    def __init__(self, sequencer: Sequencer, ledger: Ledger, feed: Feed, connection: Connection) -> None:
        self._sequencer, self._ledger, self._feed, self._connection = sequencer, ledger, feed, connection
        self._turns = Turns()

    async def apply(self, kind: type[Submit], caller: Caller, body: bytes) -> bytes:
        if len(body) > OFF_THE_LOOP_BYTES:
            return await self.enqueue(caller, *await asyncio.to_thread(read_command, kind, body))
        return await self.enqueue(caller, *read_command(kind, body))

    def enqueue(self, caller: Caller, command: Submit, submissions: list[Submission]) -> asyncio.Future[bytes]:
        shards: list[Shard] = command.shards if isinstance(command, Apply) else []
        queues: list[Queue] = command.queues if isinstance(command, Apply) else []
        parts = [each.to_json().encode() for each in (*shards, *queues)] + [each.spec for each in submissions]
        act = partial(self._ledger.commands.apply, shards, queues, submissions, caller)
        return self._once(caller, command, parts, act, [each.added.name for each in submissions])

    async def cancel(self, caller: Caller, command: Cancel) -> bytes:
        act = partial(self._ledger.commands.cancel, command.jobs, caller)
        return await self._once(caller, command, [b"cancel", command.to_json().encode()], act, command.jobs)

    async def delete(self, caller: Caller, command: Delete) -> bytes:
        act = partial(self._ledger.commands.delete, command.jobs, command.queues, caller)
        return await self._once(caller, command, [b"delete", command.to_json().encode()], act, command.jobs)

    async def node_facts(self, message: NodeFacts) -> bytes:
        await self._sequencer.write(
            partial(self._ledger.fleet.take, message.facts, set(message.guarded), message.action)
        )
        known = () if message.facts else self._ledger.fleet.known.values()
        return str(max((each.fact.version for each in known), default="")).encode()

    async def claim(self, caller: Caller, claim: Claim) -> Turn:
        return Turn(self._grant(caller, claim))

    async def propose(self, caller: Caller, plan: Plan) -> Verdict:
        if caller.role == "placement" and any(it.victims or it.rule not in _PLACING for it in plan.decisions):
            raise caller.refusal("propose to stop jobs or to hold room")

        def act() -> int:
            return self._ledger.shard(plan.claim.shard).commit_plan(plan.decisions) if has_turn else 0

        has_turn = self._grant(caller, plan.claim)
        taken = await self._sequencer.write(act)
        return Verdict(self._feed.head(plan.claim.shard), taken)

    async def fetch(self, request: Fetch) -> Fetched:
        async def look() -> Fetched:
            return self._feed.fetch(request)

        return await self._sequencer.read(look)

    async def heads(self, _: Query) -> Heads:
        return self._feed.heads()

    async def sync(self, caller: Caller, sync: Sync) -> Desired:
        def report() -> None:
            self._ledger.fleet.require_agent(caller, sync.agent)
            self._ledger.fleet.report(sync)

        async def look() -> Desired:
            self._ledger.fleet.require_agent(caller, sync.agent)
            return await desired(self._ledger, self._connection, sync)

        if sync.reports:
            await self._sequencer.write(report)
        return await self._sequencer.read(look)

    def _grant(self, caller: Caller, claim: Claim) -> bool:
        if caller is not OWNER and caller.role != claim.service:
            raise caller.refusal(f"act as {claim.service}")
        self._ledger.shard(claim.shard)
        return self._turns.grant(claim, time.monotonic())

    def _once(
        self,
        caller: Caller,
        command: Command,
        parts: Iterable[bytes],
        act: Callable[[], list[Result]],
        jobs: Collection[str],
    ) -> asyncio.Future[bytes]:
        key = f"{caller.name}{KEY_OF}{command.key}" if command.key and caller is not OWNER else command.key
        fingerprint = hashlib.sha256(b"\n".join(parts)).hexdigest() if key else ""
        return self._sequencer.write(partial(self._ledger.commands.once, key, fingerprint, act), jobs, key)
