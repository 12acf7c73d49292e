"""The public NATS subjects, each with its message and its reply. The client, the services and AsyncAPI use these."""

import re
from types import NoneType
from typing import Generic, Self, TypeVar

from apportion.cluster import Cluster
from apportion.events import JobEvent
from apportion.messages import (
    Action,
    ActionsQuery,
    Apply,
    Cancel,
    Cordon,
    Delete,
    DeleteNodes,
    Enter,
    Entrance,
    EventsPage,
    EventsQuery,
    HistoryQuery,
    JobsQuery,
    LogsQuery,
    LogsReply,
    OutputFiles,
    OutputFilesQuery,
    Page,
    Query,
    Receipt,
    Rerun,
    Script,
    ScriptJob,
    Selection,
    SnapshotQuery,
    Submit,
    Uncordon,
    Update,
    Usage,
    UsageQuery,
)
from apportion.views import AllocationView, LiveJobView, NodeView, QueueView, ReservationView

Body = TypeVar("Body")
Reply = TypeVar("Reply")
PARAMETER = re.compile(r"{(\w+)}")


class Subject(str, Generic[Body, Reply]):
    """A NATS subject with the types of its message and its reply. `bytes` means a body that is empty or text."""

    body: type[Body]
    reply: type[Reply]
    summary: str

    def __new__(cls, address: str, body: type[Body], reply: type[Reply], summary: str) -> Self:
        subject = super().__new__(cls, address)
        subject.body, subject.reply, subject.summary = body, reply, summary
        return subject

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.body, self.reply, self.summary)

    def __call__(self, name: str) -> Self:
        """The subject with a name, or "*", in place of its last token, which is a {parameter}."""
        return type(self)(self[: self.rindex("{")] + token(name), self.body, self.reply, self.summary)

    def undecoded(self) -> "Subject[bytes, bytes]":
        """The same subject with raw bodies, for code that decodes them faster itself, or only forwards them."""
        return Subject(self, bytes, bytes, self.summary)


def token(name: str) -> str:
    """A name as one token of a subject.

    Of the characters that a name may hold, only the dot means something to NATS.
    """
    return name.replace(".", "%2E")


def events(queue: str | None = None, job: str | None = None) -> str:
    """The subject of a job's events; a part that is left out is a wildcard."""
    return f"{PREFIX}.events.{token(queue or '*')}.{token(job or '*')}"


def stream(node: str, user_token: str, stream_id: str) -> tuple[str, str]:
    """The subjects of a stream's frames: those to the job, and those from it."""
    start = f"{PREFIX}.streams.{token(node)}.{user_token}.{stream_id}"
    return f"{start}.in", f"{start}.out"


PREFIX = "apportion.v1"

SUBMIT = Subject(f"{PREFIX}.submit", Submit, Receipt, "Submits jobs.")
APPLY = Subject(
    f"{PREFIX}.apply", Apply, Receipt, "Creates or replaces shards, queues and reservations, and submits jobs."
)
CANCEL = Subject(f"{PREFIX}.cancel", Cancel, Receipt, "Stops jobs, which do not run again.")
UPDATE = Subject(f"{PREFIX}.update", Update, Receipt, "Changes the priority, the time limit or the queue of jobs.")
PAUSE = Subject(f"{PREFIX}.pause", Selection, Receipt, "Keeps jobs from starting.")
RESUME = Subject(f"{PREFIX}.resume", Selection, Receipt, "Lets paused jobs start.")
REQUEUE = Subject(f"{PREFIX}.requeue", Selection, Receipt, "Stops jobs, which then wait in their queues again.")
RERUN = Subject(f"{PREFIX}.rerun", Rerun, Receipt, "Runs ended jobs again.")
DELETE = Subject(
    f"{PREFIX}.delete", Delete, Receipt, "Deletes finished or pending jobs, idle queues, and reservations."
)
DELETE_NODES = Subject(f"{PREFIX}.delete-nodes", DeleteNodes, Receipt, "Deletes nodes whose agents have stopped.")
CORDON = Subject(f"{PREFIX}.cordon", Cordon, Receipt, "Gives nodes no new jobs.")
DRAIN = Subject(f"{PREFIX}.drain", Cordon, Receipt, "Cordons nodes, and evicts their jobs.")
UNCORDON = Subject(f"{PREFIX}.uncordon", Uncordon, Receipt, "Lets nodes take jobs again.")
ENTER = Subject(f"{PREFIX}.enter", Enter, Entrance, "Opens a stream to a command in a job, or to one of its ports.")
INBOX = Subject(f"{PREFIX}.inbox", Submit, NoneType, "Submits jobs without waiting for the ledger.")

JOBS = Subject(f"{PREFIX}.get.jobs", JobsQuery, Page[LiveJobView], "Lists jobs, oldest first.")
QUEUES = Subject(f"{PREFIX}.get.queues", Query, Page[QueueView], "Lists all queues, as one page.")
NODES = Subject(f"{PREFIX}.get.nodes", Query, Page[NodeView], "Lists all nodes, as one page.")
RESERVATIONS = Subject(
    f"{PREFIX}.get.reservations",
    Query,
    Page[ReservationView],
    "Lists the reservations that have not ended, as one page.",
)
HISTORY = Subject(f"{PREFIX}.get.history", HistoryQuery, Page[AllocationView], "Lists allocations, oldest first.")
SNAPSHOT = Subject(f"{PREFIX}.get.snapshot", SnapshotQuery, Cluster, "Returns the cluster as a cluster file.")
EVENTS = Subject(f"{PREFIX}.get.events", EventsQuery, EventsPage, "Lists stored events, oldest first.")
ACTIONS = Subject(f"{PREFIX}.get.actions", ActionsQuery, Page[Action], "Lists who did what, oldest first.")
USAGE = Subject(f"{PREFIX}.get.usage", UsageQuery, Usage, "Adds up GPU and CPU hours by user, queue or class.")
OUTPUT_FILES = Subject(
    f"{PREFIX}.get.output-files",
    OutputFilesQuery,
    Page[OutputFiles],
    "Lists the files to which allocations write their output, as one page.",
)
SCRIPT_JOB = Subject(f"{PREFIX}.get.script-job", Script, ScriptJob, "Turns a batch script into a job to submit.")
logs = Subject(f"{PREFIX}.logs.{{node}}", LogsQuery, LogsReply, "Reads the next bytes of an allocation's output.")

JOB_EVENTS = Subject(events("{queue}", "{job}"), JobEvent, NoneType, "Reports what happens to jobs.")
ALL_EVENTS = f"{PREFIX}.events.>"
EVENTS_STREAM = "APPORTION_EVENTS"
INBOX_STREAM = "APPORTION_INBOX"

# It is not public, but the client listens to it.
takeover = Subject(
    "apportion.internal.v1.takeover.{service}",
    bytes,
    NoneType,
    "A new leader lists the requests to repeat.",
)
TAKEOVERS = takeover("*")
