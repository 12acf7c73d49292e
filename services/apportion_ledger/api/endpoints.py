"""The requests that change the ledger, and those of the agents and the followers."""

import asyncio
import hashlib
from collections.abc import Callable, Collection, Iterable
from functools import partial

from apportion.callers import OWNER, Caller
from apportion.jobs import patterns
from apportion.messages import Apply, Command, Delete, Query, Rerun, Submit
from apportion_ledger.api.assignments import AgentTooOldError, desired
from apportion_ledger.api.checkups import Checkups
from apportion_ledger.api.proposer_leases import ProposerLeases
from apportion_ledger.api.submissions import read_command
from apportion_ledger.commit_loop import CommitLoop
from apportion_ledger.events.replication_log import ReplicationLog
from apportion_ledger.machine.commands import KEY_SEPARATOR, Edits, Given
from apportion_ledger.machine.jobs.intake import Submission
from apportion_ledger.machine.jobs.known import Needs
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.receipts import Answer, receipt
from apportion_ledger.reads.memory import Cost, Memory, MemoryReader
from apportion_ledger.storage.store import Store
from apportion_protocol.bodies import OFF_THE_LOOP_BYTES, encode
from apportion_protocol.log_messages import Fetch, Fetched, Heads, LeaseReply, LeaseRequest, Plan, PlanResult
from apportion_protocol.node_messages import Desired, NodeFacts, Sync
from apportion_runtime.clock import Clock

_PLACING = "allocate", "rebind"
_NO_EDITS = Edits()
_SNAPSHOT_COST = Cost(queue=5, node=2, job=2, allocation=3)


class Endpoints:
    def __init__(
        self,
        commit_loop: CommitLoop,
        ledger: Ledger,
        log: ReplicationLog,
        store: Store,
        memory: MemoryReader,
        leases: ProposerLeases,
        clock: Clock,
    ) -> None:
        self._commit_loop, self._ledger, self._log, self._store = commit_loop, ledger, log, store
        self._memory, self._leases, self._clock = memory, leases, clock
        self.checkups = Checkups(log, clock)

    async def apply(self, kind: type[Submit], caller: Caller, body: bytes) -> bytes:
        if len(body) > OFF_THE_LOOP_BYTES:
            return await self.enqueue(caller, *await asyncio.to_thread(read_command, kind, body))
        return await self.enqueue(caller, *read_command(kind, body))

    def enqueue(self, caller: Caller, command: Submit, submissions: list[Submission]) -> asyncio.Future[bytes]:
        edits = Edits.of(command) if isinstance(command, Apply) else _NO_EDITS
        commands, names = self._ledger.commands, [each.added.name for each in submissions]
        is_dry_run, arrays = isinstance(command, Apply) and command.dry_run, [it for it in submissions if it.indices]
        needs = Needs([it.added.name for it in arrays], names.copy() if command.replace else ())
        names += [name for each in submissions for _, name in each.dependencies]

        def act() -> bytes:
            run = commands.preview if is_dry_run else commands.apply
            results = run(edits, submissions, caller, replaces=command.replace)
            return receipt(results, commands.warnings(edits, submissions))

        if is_dry_run:  # It does not use up its key.
            return self._commit_loop.write(act, names, needs=needs)
        parts = edits.encoded()
        parts += [each.spec + each.user.encode() if each.user else each.spec for each in submissions]
        parts += [b"replace"] * command.replace + [it.added.name.encode() for it in submissions if it.is_paused]
        return self._once(caller, command, parts, act, names, needs)

    async def change(self, verb: str, act: Callable[[Given, Caller], Answer], caller: Caller, command: Given) -> bytes:
        """Cancel, update, pause, resume or requeue."""
        parts, (names, _) = [verb.encode(), command.to_json().encode()], patterns.split(command.jobs)
        change = partial(self._ledger.commands.change, act, command, caller)
        return await self._once(caller, command, parts, lambda: receipt(*change()), names)

    async def rerun(self, caller: Caller, command: Rerun) -> bytes:
        def act() -> bytes:
            return receipt(*self._ledger.commands.rerun(command, caller))

        parts = [b"rerun", command.to_json().encode()]
        return await self._once(caller, command, parts, act, command.jobs, Needs(reruns=command.jobs))

    async def delete(self, caller: Caller, command: Delete) -> bytes:
        def act() -> bytes:
            return receipt(self._ledger.commands.delete(command.jobs, command.queues, command.reservations, caller))

        parts = [b"delete", command.to_json().encode()]
        return await self._once(caller, command, parts, act, command.jobs, Needs(members=command.jobs))

    async def node_facts(self, message: NodeFacts) -> bytes:
        """The answer to a message without facts is the highest version that the ledger has."""
        await self._commit_loop.write(
            partial(self._ledger.fleet.apply_facts, message.facts, set(message.guarded), message.action)
        )
        known = () if message.facts else self._ledger.fleet.nodes.values()
        return str(max((each.fact.version for each in known), default="")).encode()

    async def lease(self, caller: Caller, request: LeaseRequest) -> LeaseReply:
        if is_granted := self._grant(caller, request):
            self.checkups.granted(request)
        return LeaseReply(is_granted)

    async def propose(self, caller: Caller, plan: Plan) -> PlanResult:
        if caller.role == "placement" and any(it.victims or it.rule not in _PLACING for it in plan.decisions):
            raise caller.refusal("propose to stop jobs or to hold resources")

        def act() -> int:
            return self._ledger.shard(plan.lease.shard).commit_plan(plan.decisions) if has_lease else 0

        has_lease = self._grant(caller, plan.lease)
        committed = await self._commit_loop.write(act)
        return PlanResult(self._log.head(plan.lease.shard), committed)

    async def fetch(self, request: Fetch) -> Fetched | bytes:
        if request.after and (entries := await self._commit_loop.read(partial(self._log.entries_after, request))):
            return entries
        # It is shared, because placement and preemption both ask for it after a restart.
        return await self._memory.read(_encoded_snapshot, request.shard, cost=_SNAPSHOT_COST, shared=True)

    async def heads(self, _: Query) -> Heads:
        return self._log.heads()

    async def sync(self, caller: Caller, sync: Sync) -> Desired:
        def report(told: Sync) -> None:
            self._ledger.fleet.require_agent(caller, sync.agent)
            self._ledger.fleet.report(told)

        async def look() -> Desired:
            self._ledger.fleet.require_agent(caller, sync.agent)
            return await desired(self._ledger, self._store, sync)

        if sync.reports or sync.measures:
            await self._commit_loop.write(partial(report, sync))
        while True:
            try:
                return await self._commit_loop.read_with_store(look)
            except AgentTooOldError as error:
                await self._commit_loop.write(partial(report, Sync(sync.agent, sync.since, error.ends)))

    def _grant(self, caller: Caller, request: LeaseRequest) -> bool:
        if caller is not OWNER and caller.role != request.service:
            raise caller.refusal(f"act as {request.service}")
        self._ledger.shard(request.shard)
        return self._leases.grant(request, self._clock.monotonic_s())

    def _once(
        self,
        caller: Caller,
        command: Command,
        parts: Iterable[bytes],
        act: Callable[[], bytes],
        jobs: Collection[str],
        needs: Needs | None = None,
    ) -> asyncio.Future[bytes]:
        # A name may be issued again to another person, who must not get the first one's receipts.
        whose = f"{caller.name} {caller.account}" if caller.account else caller.name
        key = f"{whose}{KEY_SEPARATOR}{command.key}" if command.key and caller is not OWNER else command.key
        fingerprint = hashlib.sha256(b"\n".join(parts)).hexdigest() if key else ""
        return self._commit_loop.write(partial(self._ledger.commands.once, key, fingerprint, act), jobs, key, needs)


def _encoded_snapshot(memory: Memory, shard: str) -> bytes:
    return encode(memory.log.snapshot(shard))
