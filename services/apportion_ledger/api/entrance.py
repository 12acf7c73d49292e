"""Deciding who may enter a job or reach its ports, and recording who did.

The ledger only opens the way. It tells the job's agent whom to expect, and the bytes then go between that agent and the
client, on subjects that NATS closes to everyone else (`apportion_protocol/roles.py`).
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import NoReturn

import asyncpg

from apportion.callers import Caller
from apportion.errors import BadInputError, ForbiddenError, NotFoundError, UnavailableError
from apportion.messages import Enter, Entrance, JobsQuery, Page, Result
from apportion.views import LiveJobView
from apportion.wire.transport import NobodyListensError, round_trip
from apportion_ledger.commit_loop import CommitLoop
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.reads.tables import TableReader
from apportion_protocol import internal
from apportion_protocol.bodies import decode, encode
from apportion_protocol.stream_messages import Admission
from apportion_runtime.bus import Bus
from apportion_runtime.clock import Clock

_TIMEOUT_S = 10
_OPENINGS_PER_NODE = 8
_RECORD_A_PORT_EVERY_S = 3600  # A browser opens many connections, and each has a stream of its own.
_LAUNCHED = """
    SELECT a.id, a.node, a.replica, a.started_ms, a.stopping_ms, a.user_name, jobs.queue, account, submitted_by
    FROM jobs JOIN allocations a ON a.job_id = jobs.id
    WHERE jobs.name = $1 AND a.ended_ms IS NULL AND a.launched_ms IS NOT NULL AND a.replica = coalesce($2, a.replica)
    ORDER BY a.stopping_ms IS NOT NULL, a.replica LIMIT 1
"""


class Doorkeeper:
    """`jobs` answers a query for jobs, from which a refusal takes its cause."""

    def __init__(
        self,
        bus: Bus,
        commit_loop: CommitLoop,
        ledger: Ledger,
        tables: TableReader,
        jobs: Callable[[Caller, JobsQuery], Awaitable[bytes]],
        clock: Clock,
    ) -> None:
        self._bus, self._commit_loop, self._ledger = bus, commit_loop, ledger
        self._tables, self._jobs, self._clock = tables, jobs, clock
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_OPENINGS_PER_NODE))
        self._recorded_ports: dict[tuple[Caller, int], float] = {}

    async def enter(self, caller: Caller, request: Enter) -> Entrance:
        rows = await self._tables.fetch(_LAUNCHED, request.job, request.replica)
        if not rows:
            await self._explain_absence(caller, request)
        [attempt], ledger = rows, self._ledger

        def look() -> tuple[list[str], bool]:
            node = ledger.fleet.nodes.get(attempt["node"])
            return list(ledger.catalog.lineage(attempt["queue"])), bool(node and node.fact.simulated)

        lineage, is_simulated = await self._commit_loop.read(look)
        _require_rights(caller, request, attempt, lineage)
        if is_simulated:
            raise BadInputError(f"job {request.job!r} is on the simulated node {attempt['node']}, which runs nothing")
        if attempt["stopping_ms"] is not None:
            raise BadInputError(f"job {request.job!r} is being stopped")
        if attempt["started_ms"] is None:
            raise UnavailableError(f"job {request.job!r} is still starting on {attempt['node']}; try again")
        admission = Admission(
            allocation=attempt["id"], user=caller.stream_token, expires_s=caller.expires_s, request=request
        )
        entrance = await self._ask_agent(attempt["node"], admission)
        await self._record(caller, request, attempt["id"])  # The client learns the stream's subjects only after this.
        return entrance

    async def _explain_absence(self, caller: Caller, request: Enter) -> NoReturn:
        name = request.job
        jobs = decode(Page[LiveJobView], await self._jobs(caller, JobsQuery(names=[name], fold=True))).items
        if not jobs:
            raise NotFoundError(f"unknown job {name!r}")
        job = jobs[0]
        if job.array:
            raise BadInputError(f"{name!r} is an array, and not one job; name one of its jobs, as in {name}.INDEX")
        if request.replica is not None and request.replica >= job.replicas:
            raise BadInputError(f"job {name!r} has no replica {request.replica}; its last is {job.replicas - 1}")
        if job.ended_at:
            raise BadInputError(f"job {name!r} has ended ({job.state})")
        if job.state == "pending":
            raise BadInputError(f"job {name!r} is not running yet{f': {job.reason}' if job.reason else ''}")
        if job.state == "starting" or request.replica is None:
            raise UnavailableError(f"job {name!r} is still starting; try again")
        raise BadInputError(f"replica {request.replica} of job {name!r} is not running")

    async def _ask_agent(self, node: str, admission: Admission) -> Entrance:
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._slots[node]:
                subject = internal.admit(node)
                reply = await round_trip(self._bus.connection, subject, encode(admission), None, _TIMEOUT_S)
        except NobodyListensError:
            raise UnavailableError(
                f"no connection to the agent of {node}: it is not running, or is too old to let anyone into a job"
            ) from None
        except TimeoutError:
            raise UnavailableError(f"no connection: no answer from the agent of {node} within {_TIMEOUT_S} s") from None
        return decode(Entrance, reply.data)

    async def _record(self, caller: Caller, request: Enter, allocation: int) -> None:
        now_s, recorded, key = self._clock.monotonic_s(), self._recorded_ports, (caller, allocation)
        while recorded and recorded[oldest := next(iter(recorded))] < now_s - _RECORD_A_PORT_EVERY_S:
            del recorded[oldest]
        if request.port and key in recorded:
            return
        result = Result(kind="job", name=request.job, effect="forwarded" if request.port else "entered")
        await self._commit_loop.write(lambda: self._ledger.builder.record_actions(caller.name, [result]))
        if request.port:
            recorded.setdefault(key, now_s)


def _require_rights(caller: Caller, request: Enter, attempt: asyncpg.Record, lineage: list[str]) -> None:
    action = f"reach the ports of job {request.job!r}" if request.port else f"enter job {request.job!r}"
    caller.require_job(attempt["user_name"], lineage, action)
    caller.require_account(attempt["account"], action)
    if attempt["submitted_by"] is None and caller.role != "admin" and not request.port:
        raise ForbiddenError(
            f"not allowed: job {request.job!r} shares its Unix user with all that the cluster's owner has submitted, "
            "so only an admin may enter it"
        )
