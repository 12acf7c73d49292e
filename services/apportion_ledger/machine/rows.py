"""The rows of the ledger's tables. The migrations say what the columns mean."""

from typing import NamedTuple, Self

from msgspec import Raw, Struct

from apportion.messages import Effect, Kind
from apportion.views import AllocationOutcome, JobOutcome, Rule
from apportion_engine import Awaited, Ending, JobRecord, changes
from apportion_protocol.node_messages import Presence

StandingEntry = changes.Backoff | changes.HoldSet | changes.HoldLifted | changes.HoldsPaused | changes.UsageSet


class Row(Struct, omit_defaults=True, gc=False):
    pass


class ShardRow(Row):
    name: str
    spec: Raw


class QueueRow(Row):
    name: str
    position: int
    parent: str | None
    spec: Raw


class ReservationRow(Row):
    name: str
    spec: Raw


class StandingRow(Row):
    key: str
    shard: str
    entry: StandingEntry


class NodeRow(Row):
    name: str
    position: int
    version: int
    spec: Raw
    agent: str | None
    simulated: bool
    presence: Presence
    status: Raw


class NewJobRow(Row):
    id: int
    name: str
    queue: str
    spec: Raw
    record: JobRecord
    submitted_ms: int
    user_name: str
    submitted_by: str | None = None
    account: str | None = None
    first_id: int | None = None
    array_name: str | None = None
    array_size: int | None = None
    awaited: list[Awaited] | None = None
    is_blocked: bool = False
    paused_by: str | None = None
    ready_ms: int | None = None


class GateRow(Row):
    """Without `ready_ms`, the stored one stays."""

    id: int
    is_blocked: bool = False
    paused_by: str | None = None
    ready_ms: int | None = None


class JobEndRow(Row):
    id: int
    outcome: JobOutcome
    exit_code: int | None
    reason: str | None
    ended_ms: int | None
    cancelled_by: str | None = None


class AllocationRow(Row):
    id: int
    job_id: int
    job: str
    queue: str
    shard: str
    replica: int
    node: str
    gpus: tuple[int, ...]
    resources: dict[str, int]
    pool_cpu: int | None
    placed_ms: int
    user_name: str
    gpu_class: str | None = None
    launched_ms: int | None = None
    started_ms: int | None = None
    stopping_ms: int | None = None
    stop_cause: changes.StopCause | None = None
    rule: Rule | None = None
    for_job_id: int | None = None
    for_job: str | None = None
    lost_gpu_seconds: float | None = None
    reason: str | None = None
    outcome: AllocationOutcome | None = None
    exit_code: int | None = None
    ended_ms: int | None = None
    rendezvous: str | None = None
    cpu_ms: int | None = None
    peak_memory: int | None = None
    gpu_utilisation: float | None = None
    run: int | None = None  # None is the first.

    @property
    def public_rule(self) -> Rule | None:
        """A user's requeue is no rule of the scheduler, and the clients of earlier releases would refuse it as one."""
        return None if self.rule == "requeue" else self.rule


class ProgressRow(Row):
    """The columns of an allocation that change while it simply runs."""

    id: int
    started_ms: int | None = None
    cpu_ms: int | None = None
    peak_memory: int | None = None
    gpu_utilisation: float | None = None

    @classmethod
    def of(cls, row: AllocationRow) -> Self:
        return cls(row.id, row.started_ms, row.cpu_ms, row.peak_memory, row.gpu_utilisation)


class KeyRow(Row):
    key: str
    fingerprint: str
    receipt: Raw
    at_ms: int


class ActionRow(Row):
    id: int
    at_ms: int
    caller: str
    kind: Kind
    effect: Effect
    names: list[str]


class StoredJob(NamedTuple):
    """What a command needs to know of a job or an array that it names. `ending` is None until that has ended."""

    id: int
    queue: str
    spec: bytes
    record: JobRecord
    account: str | None
    submitted_by: str | None = None
    first_id: int | None = None
    array_name: str | None = None
    array_size: int | None = None
    ending: Ending | None = None
