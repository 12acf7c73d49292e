"""The requests that change the ledger, and those of the agents and the replicas."""

import asyncio
import hashlib
from collections.abc import Callable, Collection, Iterable
from functools import partial

import msgspec

from apportion.cluster import Queue, Shard
from apportion.durations import milliseconds, parse_duration
from apportion.messages import Apply, Cancel, Command, Delete, Query, Result, Submit
from apportion_ledger.feed import Feed
from apportion_ledger.machine.commands import Submission
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.rows import AllocationRow
from apportion_ledger.sequencer import Sequencer
from apportion_runtime.database import Connection
from apportion_runtime.log_messages import Fetch, Fetched, Heads, Plan, Verdict
from apportion_runtime.node_messages import Assignment, Desired, Launch, NodeFacts, Sync

_JOBS_PER_TURN = 200


class _Program(msgspec.Struct, rename="camel"):
    """The part of a job's spec that only its agent needs."""

    command: list[str] = []
    duration: str | None = None
    exit_code: int = 0
    gpu_usage: float | None = None


_decode_program = msgspec.json.Decoder(_Program).decode


class Desk:
    def __init__(self, sequencer: Sequencer, ledger: Ledger, feed: Feed, connection: Connection) -> None:
        self._sequencer, self._ledger, self._feed, self._connection = sequencer, ledger, feed, connection

    async def apply(self, command: Submit) -> bytes:
        return await (await self.enqueue(command))

    async def enqueue(self, command: Submit) -> asyncio.Future[bytes]:
        """Returns once the command has its place in line."""
        shards: list[Shard] = command.shards if isinstance(command, Apply) else []
        queues: list[Queue] = command.queues if isinstance(command, Apply) else []
        submissions: list[Submission] = []
        for at in range(0, len(command.jobs), _JOBS_PER_TURN):
            if at:
                await asyncio.sleep(0)
            submissions += map(Submission.of, command.jobs[at : at + _JOBS_PER_TURN])
        parts = [each.to_json().encode() for each in (*shards, *queues)] + [each.spec for each in submissions]
        act = partial(self._ledger.commands.apply, shards, queues, submissions)
        return self._once(command, parts, act, [job.name for job in command.jobs])

    async def cancel(self, command: Cancel) -> bytes:
        act = partial(self._ledger.commands.cancel, command.jobs)
        return await self._once(command, [b"cancel", command.to_json().encode()], act, command.jobs)

    async def delete(self, command: Delete) -> bytes:
        act = partial(self._ledger.commands.delete, command.jobs, command.queues)
        return await self._once(command, [b"delete", command.to_json().encode()], act, command.jobs)

    async def node_facts(self, message: NodeFacts) -> None:
        await self._sequencer.write(partial(self._ledger.fleet.take, message.facts))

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
        return await self._sequencer.read(partial(self._desired, sync))

    def _once(
        self, command: Command, parts: Iterable[bytes], act: Callable[[], list[Result]], jobs: Collection[str]
    ) -> asyncio.Future[bytes]:
        fingerprint = hashlib.sha256(b"\n".join(parts)).hexdigest() if command.key else ""
        return self._sequencer.write(
            partial(self._ledger.commands.once, command.key, fingerprint, act), jobs, command.key
        )

    async def _desired(self, sync: Sync) -> Desired:
        stamp, full, nodes = self._ledger.fleet.wanted(sync)

        def needs_launch(row: AllocationRow) -> bool:
            return row.stopping_ms is None and (full or row.started_ms is None)

        jobs = {row.job_id for there in nodes.values() for _, row in there if needs_launch(row)}
        specs = await self._connection.fetch("SELECT id, spec FROM jobs WHERE id = ANY($1)", list(jobs)) if jobs else []
        programs = {job: _decode_program(spec) for job, spec in specs}
        desired: dict[str, list[Assignment]] = {name: [] for name in nodes}
        for name, there in nodes.items():
            for allocation, row in there:
                assignment = Assignment(
                    row.id, "stopping" if allocation.stop else "running" if row.started_ms else "starting"
                )
                if needs_launch(row):
                    job, program = allocation.job, programs[row.job_id]
                    duration_ms = None if program.duration is None else milliseconds(parse_duration(program.duration))
                    grace_ms = self._ledger.shard(row.shard).state.grace_ms(job)
                    how = program.command, list(row.gpus), grace_ms, duration_ms, row.started_ms, program.exit_code
                    use = allocation.footprint.share, program.gpu_usage
                    assignment.launch = Launch(row.job, row.queue, row.replica, job.replicas, *how, *use)
                desired[name].append(assignment)
        return Desired(stamp, full, desired)
