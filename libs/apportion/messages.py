"""The bodies of the public requests and their replies."""

from datetime import datetime, timedelta
from typing import Annotated, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json, to_json

from apportion.cluster import Duration, Environment, Job, Node, Priority, Queue, Reservation, Shard, require_unique
from apportion.durations import parse_date, write_time
from apportion.events import JobEvent
from apportion.jobs.patterns import require_few
from apportion.jobs.ports import PortName
from apportion.model import (
    NUMERIC,
    OR_NEWER,
    FullPath,
    Input,
    Name,
    NameOrPattern,
    Output,
    ScriptText,
    ShortText,
    Text,
    Tidy,
    any_case,
    at_most,
)
from apportion.views import JobState, UsageView

T = TypeVar("T")
DEFAULT_TERM = "xterm"
MAX_EXEC_BYTES = 64 << 10
MAX_OUTPUT_LOOKUPS = 1000
Many = Annotated[list[T], Field(fail_fast=True)]  # Stops at the first error, to bound memory.
Id = Annotated[int, Field(ge=0, lt=2**63), NUMERIC]
Stream = Literal["stdout", "stderr"]
LiveState = Literal["pending", "running"]
UsageKey = Literal["user", "queue", "class"]
Kind = Literal["shard", "queue", "node", "job", "reservation"]
Effect = Literal[
    "created",
    "updated",
    "unchanged",
    "cancelled",
    "deleted",
    "cordoned",
    "uncordoned",
    "drained",
    "entered",
    "forwarded",
    "replaced",
    "resubmitted",
    "paused",
    "resumed",
    "requeued",
]
_JobNames = Annotated[Many[NameOrPattern], AfterValidator(require_few)]


class Command(Input):
    """A command that is sent again with the same `key` gets its first answer, and does nothing more."""

    key: ShortText | None = None


class Submit(Command):
    """With `replace`, a job whose name is that of one that has ended becomes the next run of that name."""

    jobs: Tidy[Many[Job]]
    replace: bool = False

    @model_validator(mode="after")
    def _unique_jobs(self) -> Self:
        require_unique("jobs", (job.name for job in self.jobs))
        return self

    def to_json(self) -> str:
        """A priority that a job gives is kept even if it is the default, since a queue treats the two differently."""
        text, default = super().to_json(), Job.model_fields["priority"].default
        given = [at for at, it in enumerate(self.jobs) if it.priority == default and "priority" in it.model_fields_set]
        if not given:
            return text
        fields = from_json(text)
        for at in given:
            fields["jobs"][at]["priority"] = default
        return to_json(fields).decode()


class Apply(Submit):
    """With `dryRun`, the answer is the one that the command would get, and nothing changes.

    `plannedNodes` are nodes that the reservations may name although they have not joined yet. They are not created.
    If the command gives children to a queue with live jobs, `moveJobsTo` names the new leaf below it that takes them.
    """

    shards: Tidy[Many[Shard]] = Field(default_factory=list)
    queues: Tidy[Many[Queue]] = Field(default_factory=list)
    jobs: Tidy[Many[Job]] = Field(default_factory=list)
    dry_run: bool = False
    reservations: Tidy[Many[Reservation]] = Field(default_factory=list)
    planned_nodes: Tidy[Many[Node]] = Field(default_factory=list)
    move_jobs_to: Tidy[Many[Name]] = Field(default_factory=list)

    @model_validator(mode="after")
    def _unique_settings(self) -> Self:
        require_unique("shards", (shard.name for shard in self.shards))
        require_unique("queues", (queue.name for queue in self.queues))
        require_unique("reservations", (reservation.name for reservation in self.reservations))
        return self


class Selection(Command):
    """The live jobs that have these names or match these patterns. The name of an array stands for all its jobs.

    `queues`, with those below them, `users` and `state` narrow that down. Without `jobs`, `queues` and `users` choose
    among all jobs. A job that the caller may not change is refused if it is named, and otherwise passed over.
    """

    jobs: _JobNames = Field(default_factory=list)
    queues: Many[Name] = Field(default_factory=list)
    users: Many[Name] = Field(default_factory=list)
    state: Annotated[LiveState, any_case(LiveState)] | None = None

    @model_validator(mode="after")
    def _selects(self) -> Self:
        if not ("jobs" in self.model_fields_set or self.queues or self.users):
            raise ValueError("jobs: this field is required, unless there are queues or users")
        return self

    def to_json(self) -> str:
        """An empty list of jobs is kept, since it is no mistake."""
        return to_json({**from_json(super().to_json()), "jobs": self.jobs}).decode()


class Cancel(Selection):
    pass


class JobSettings(Command):
    """What can change in a job once it is submitted. One that is left out stays as it is."""

    priority: Priority | None = None
    time_limit: Duration | None = None
    queue: Name | None = None

    @model_validator(mode="after")
    def _limit_is_positive(self) -> Self:
        if self.time_limit == timedelta(0):
            raise ValueError("a timeLimit of 0 would stop the job at once; cancel it, or give a longer one")
        return self


class Update(Selection, JobSettings):
    """A running job's priority and time limit can change. Only an admin or a lead may raise that limit."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.priority is None and not (self.time_limit or self.queue):
            raise ValueError("nothing to update; give a priority, a time limit or a queue")
        return self


class Rerun(JobSettings):
    """Runs ended jobs again. Of an array, those that failed or were cancelled, or with `all` all that have ended."""

    jobs: Many[Name]
    all: bool = False


class Delete(Command):
    jobs: Many[Name] = Field(default_factory=list)
    queues: Many[Name] = Field(default_factory=list)
    reservations: Many[Name] = Field(default_factory=list)


class DeleteNodes(Input):
    """With `force`, the caller confirms that nothing runs on them any more."""

    nodes: Many[Name]
    force: bool = False


class Uncordon(Input):
    nodes: Many[Name]


class Cordon(Uncordon):
    """`reason` is shown with the node, and to the owners of the jobs that a drain stops."""

    reason: ShortText | None = None


class Difference(Output):
    """One setting, such as `parent` or `resources.gpu.quota`, with its values as a cluster file would give them."""

    field: str
    old: bool | str | int | float | None
    new: bool | str | int | float | None


class Result(Output):
    """For an updated shard, queue or reservation, `changed` names the fields that differ, and `values` says how."""

    kind: Kind
    name: str
    effect: Effect
    changed: list[str] = Field(default_factory=list, exclude_if=lambda changed: not changed)
    values: list[Difference] = Field(default_factory=list, exclude_if=lambda values: not values)


class Receipt(Output):
    """The answer to a command, sent once it is committed. `warnings` name what is legal, but surely a mistake."""

    results: list[Result]
    warnings: list[str] = Field(default_factory=list, exclude_if=lambda warnings: not warnings)


class Query(Input):
    """A query without arguments."""


class PagedQuery(Query):
    """`after` is the `next` of the page before."""

    queue: Name | None = None
    after: Id = 0
    limit: Annotated[int, Field(ge=1, le=10_000), NUMERIC] = 1000


class JobsQuery(PagedQuery):
    """`names` may have patterns. With `active`, only the jobs that have not ended.

    An array stands for its members. With `fold` it is one item instead, which is in a `state` if any member is.
    """

    names: _JobNames | None = None
    state: Annotated[JobState, any_case(JobState)] | None = None
    user: Name | None = None
    active: bool = False
    fold: bool = False


class HistoryQuery(PagedQuery):
    """`current` leaves out deleted jobs, whose names may have been used again. An array stands for its members."""

    job: Name | None = None
    node: Name | None = None
    current: bool = False
    user: Name | None = None


class EventsQuery(PagedQuery):
    job: Name | None = None


class ActionsQuery(Query):
    """`name` is that of a shard, a queue, a node, a job or a reservation.

    Without `allEffects`, the reply leaves out the actions whose effects the clients of earlier releases refuse.
    """

    by: Name | None = None
    name: Name | None = None
    after: Id = 0
    limit: Annotated[int, Field(ge=1, le=1000), NUMERIC] = 1000
    all_effects: bool = False


_Date = Annotated[datetime, BeforeValidator(parse_date)]
_UsageKeys = Annotated[
    Many[Annotated[UsageKey, any_case(UsageKey)]],
    Field(min_length=1),
    AfterValidator(lambda keys: list(dict.fromkeys(keys))),
]


class UsageQuery(Query):
    """The period includes `since`, and not `until`. A date is its midnight, and a time without a zone is in UTC.

    `users` and `queues` keep only those, if they have any. A queue does not stand for the queues below it.
    """

    by: _UsageKeys = Field(default=["user"])
    since: _Date | None = None
    until: _Date | None = None
    users: Many[Name] = Field(default_factory=list)
    queues: Many[Name] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.since and self.until and self.until <= self.since:
            raise ValueError(
                f"until ({write_time(self.until)}) is not after since ({write_time(self.since)}); "
                "a period ends where `until` begins, so for one day give the next"
            )
        return self


class SnapshotQuery(Query):
    """Only an admin is shown the values of variables. A person sees their own commands, and a lead those of its queues.

    With `warnings`, the reply has a further list of that name, which says where the file differs from the cluster.
    Jobs have their `user` only with `users`, since the clients of earlier releases refuse that field.
    """

    hide_env: bool = False
    warnings: bool = False
    users: bool = False


class Script(Query):
    """A batch script for Slurm, as `sbatch OPTIONS FILE ARGUMENTS` would get it in `workdir`, with the variables `env`.

    `file` is only its name, for messages and as the default name of the job.
    """

    text: ScriptText
    file: Annotated[ShortText, Field(min_length=1)] = "script"
    arguments: Annotated[Many[Text], at_most(9999)] = Field(default_factory=list)
    options: Annotated[Many[Text], at_most(1000)] = Field(default_factory=list)
    workdir: FullPath | None = None
    env: Environment = Field(default_factory=dict)


class ScriptJob(Output):
    """The job that a script stands for. `warnings` name the options that it does not honour."""

    job: Job
    warnings: list[str] = Field(default_factory=list)


class Page(Output, Generic[T]):
    """`next` is null on the last page."""

    items: list[T]
    next: int | None = None


class EventsPage(Page[JobEvent]):
    """Events that are stored later come after `last`."""

    last: int


class Usage(Output):
    """In the order of the keys. Attempts that still run are counted up to `at`."""

    items: list[UsageView]
    at: datetime
    warnings: list[str] = Field(default_factory=list)


class Action(Output):
    """Who did what, and when: one command's effect on shards, queues, nodes, jobs or reservations."""

    at: datetime
    by: str
    kind: Annotated[Kind, OR_NEWER]
    effect: Annotated[Effect, OR_NEWER]
    names: list[str]


class LogsQuery(Query):
    """With `tail`, the reply skips ahead to the last so many lines. Leave it out when you continue."""

    allocation: Id
    stream: Stream = "stdout"
    offset: Id = 0
    tail: Annotated[Id | None, Field(exclude_if=lambda it: it is None)] = None  # An older agent refuses the key.


class LogsReply(Output):
    """The next bytes of the stream. With `complete`, no more will follow.

    `skipped` counts the bytes before `data` that are no longer kept, or that `tail` passed over. To continue, add
    both to the offset.
    """

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    data: bytes
    complete: bool
    skipped: int = 0


class OutputFilesQuery(Query):
    allocations: Annotated[Many[Id], Field(max_length=MAX_OUTPUT_LOOKUPS)]


class OutputFiles(Output):
    """The full paths, as its node sees them, to which an allocation's streams are appended. Both may be one file."""

    allocation: int
    stdout: str | None
    stderr: str | None


class TerminalSize(Input):
    """In characters. It is also the body of a `resize` frame."""

    rows: Annotated[int, Field(ge=1, lt=1 << 16), NUMERIC] = 24
    columns: Annotated[int, Field(ge=1, lt=1 << 16), NUMERIC] = 80


class Enter(Input):
    """Asks for a stream: to a new `command` in the job, to its `port`, or with neither to its own terminal or pipes.

    `replica` is by default the first that runs. `stdin`, `tty` and `term` are for a command. Nothing starts until the
    stream's first frame, so this is safe to repeat.
    """

    job: Name
    replica: Annotated[int, Field(ge=0, lt=2**31), NUMERIC] | None = None
    command: Many[Text] = Field(default_factory=list)
    port: PortName | None = None
    stdin: bool = False
    tty: bool = False
    size: TerminalSize | None = None
    term: ShortText = DEFAULT_TERM

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.command and self.port:
            raise ValueError("a stream leads to a command or to a port; keep one")
        if not self.command and (self.stdin or self.tty):
            raise ValueError("stdin and tty are for a command; a job's own are set when it is submitted")
        if sum(len(word.encode()) + 1 for word in self.command) > MAX_EXEC_BYTES:
            raise ValueError(f"the command is longer than {MAX_EXEC_BYTES >> 10} KiB; pass the rest as its input")
        return self


class Entrance(Output):
    """The subjects of the stream. Subscribe to `receiveFrom`, and then send a first frame to `sendTo`."""

    allocation: int
    node: str
    send_to: str
    receive_from: str


class Exit(Output):
    """The body of an `exit` frame. `reason` says why the command did not start, or why it was killed."""

    exit_code: int
    reason: str | None = None


class Problem(Output):
    code: str
    message: str


class ErrorReply(Output):
    error: Problem
