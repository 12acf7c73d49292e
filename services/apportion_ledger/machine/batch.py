"""A batch: the rows that one transaction writes, and what is published once it has committed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from msgspec import Struct

from apportion import subjects
from apportion.cluster import CpuMode
from apportion.events import SOURCE, TYPE_PREFIX, EventKind
from apportion.messages import Effect, Kind
from apportion.views import Rule, moment
from apportion_engine import Change, JobRecord
from apportion_ledger.machine.receipts import AnyResult
from apportion_ledger.machine.rows import (
    ActionRow,
    AllocationRow,
    GateRow,
    JobEndRow,
    KeyRow,
    NewJobRow,
    NodeRow,
    QueueRow,
    ReservationRow,
    ShardRow,
    StandingRow,
)
from apportion_ledger.machine.webhook_routes import WebhookRoutes

_NAMES_PER_ACTION = 100


class Placement(Struct, rename="camel", gc=False):
    node: str
    gpus: tuple[int, ...]
    cpu_mode: CpuMode


class EventData(Struct, rename="camel", omit_defaults=True, gc=False):
    """The same JSON as `apportion.events.EventData`, which is ten times slower to build."""

    job: str
    queue: str
    message: str
    user: str | None = None
    replica: int | None = None
    placement: Placement | None = None
    exit_code: int | None = None
    rule: Rule | None = None
    for_job: str | None = None
    lost_gpu_seconds: float | None = None
    cancelled_by: str | None = None


class CloudEvent(Struct, gc=False):
    """The same JSON as `apportion.events.JobEvent`."""

    specversion: str
    id: str
    source: str
    type: str
    subject: str
    time: str
    datacontenttype: str
    data: EventData


class Event(Struct, array_like=True, gc=False):
    """A message for JetStream, as the outbox stores it."""

    subject: str
    id: str
    body: CloudEvent


class TracedEvent(Struct, gc=False):
    """An event as telemetry needs it. `since_ms` is when the phase that it ends began, such as the wait for a node."""

    kind: EventKind
    data: EventData
    job_id: int
    since_ms: int | None = None
    for_job_id: int | None = None


@dataclass(slots=True)
class Batch:
    shards: dict[str, ShardRow] = field(default_factory=dict)
    queues: dict[str, QueueRow | None] = field(default_factory=dict)  # None for one that is deleted.
    reservations: dict[str, ReservationRow | None] = field(default_factory=dict)
    standing: dict[str, StandingRow | None] = field(default_factory=dict)
    nodes: dict[str, NodeRow] = field(default_factory=dict)
    new_jobs: dict[int, NewJobRow] = field(default_factory=dict)
    job_ends: dict[int, JobEndRow] = field(default_factory=dict)
    moved_jobs: dict[int, str] = field(default_factory=dict)  # To these queues.
    records: dict[int, JobRecord] = field(default_factory=dict)  # Of jobs that were changed.
    gates: dict[int, GateRow] = field(default_factory=dict)
    restarted_jobs: list[int] = field(default_factory=list)
    deleted_jobs: list[int] = field(default_factory=list)
    allocations: dict[int, AllocationRow] = field(default_factory=dict)
    only_progress: set[int] = field(default_factory=set)  # Allocations that have changed only in a `ProgressRow`.
    keys: list[KeyRow] = field(default_factory=list)
    actions: list[ActionRow] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)

    changes: defaultdict[str, list[Change]] = field(default_factory=lambda: defaultdict(list))  # By shard.
    traced_events: list[TracedEvent] = field(default_factory=list)
    nudged: set[str] = field(default_factory=set)  # The subjects of agents that have something to start or stop.

    @property
    def has_rows(self) -> bool:
        jobs = self.new_jobs or self.job_ends or self.moved_jobs or self.deleted_jobs or self.records or self.gates
        records = self.keys or self.actions or self.events or self.standing
        return bool(
            self.shards or self.queues or self.reservations or self.nodes or jobs or self.allocations or records
        )


class BatchBuilder:
    """Collects the current batch. `next(builder)` gives a new id, for a job, an allocation, an event or a position."""

    def __init__(self, last_id: int) -> None:
        self.batch = Batch()
        self.number = 0  # Of the batch, counted from this leader's first.
        self.last_id = last_id
        self.now_ms = 0
        self.webhooks = WebhookRoutes()  # The catalog keeps them up to date.
        self._time = ""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        self.last_id += 1
        return self.last_id

    def next_ids(self, count: int) -> range:
        self.last_id += count
        return range(self.last_id - count + 1, self.last_id + 1)

    def begin(self, now_ms: int) -> None:
        """Time never runs backwards here, even if the clock does."""
        self.batch, self.number, self.now_ms = Batch(), self.number + 1, max(now_ms, self.now_ms)
        self._time = moment(self.now_ms).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def record_actions(self, caller: str, results: Iterable[AnyResult]) -> None:
        changed: defaultdict[tuple[Kind, Effect], list[str]] = defaultdict(list)
        for result in results:
            if result.effect != "unchanged":
                changed[result.kind, result.effect].append(result.name)
        for (kind, effect), names in changed.items():
            for at in range(0, len(names), _NAMES_PER_ACTION):
                some = names[at : at + _NAMES_PER_ACTION]
                self.batch.actions.append(ActionRow(next(self), self.now_ms, caller, kind, effect, some))

    def emit_traced(self, event: TracedEvent) -> None:
        self.batch.traced_events.append(event)
        self.emit(event.kind, event.data)

    def emit(self, kind: EventKind, data: EventData) -> None:
        event_id = str(next(self))
        body = CloudEvent("1.0", event_id, SOURCE, TYPE_PREFIX + kind, data.job, self._time, "application/json", data)
        self.batch.events.append(Event(subjects.events(data.queue, data.job), event_id, body))
        for subject, webhook_id in self.webhooks.of(data.queue, kind):
            self.batch.events.append(Event(subject, f"{event_id}.{webhook_id}", body))
