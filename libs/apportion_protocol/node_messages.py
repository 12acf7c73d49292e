"""What agents, the registry and the ledger tell each other about nodes.

    agent    -> registry   Offer, then a Heartbeat every 2 s, which renews the agent's lease on its nodes
    registry -> ledger     NodeFacts: the new version of each node that has changed
    agent    -> ledger     Sync: the starts and exits that it has seen
    ledger   -> agent      Desired: all that should run on each node that has changed

An agent has one sync in flight at a time, so it never sees an older desired set after a newer one.

An agent of an earlier release must work with these messages, and the registry stores `NodeFacts`. So keep the encoded
names, and the order of the fields of each `array_like` struct. Add a field at the end, with a default.
"""

from enum import StrEnum
from typing import Annotated, Literal

import msgspec
from pydantic import Field

from apportion.cluster import Node
from apportion.messages import Effect, Many
from apportion.model import Input, Name, Output, ShortText

HEARTBEAT_S = 2
SILENT_AFTER_S = 10
LOST_AFTER_S = 180  # The default of a shard's `lostAfter`, and the only one that earlier releases know.
EXTENSION_S = 3600

Presence = Literal["ready", "silent", "lost"]
Order = Literal["cordoned", "uncordoned", "drained"]


class Condition(Input):
    """A machine's health. Under any `pressure`, the node takes no new work. `faults` name what is out of order."""

    pressure: tuple[ShortText, ...] = ()
    faults: tuple[ShortText, ...] = ()
    enforces: dict[Name, ShortText] = Field(default_factory=dict)

    @property
    def troubles(self) -> tuple[str, ...]:
        return self.pressure + self.faults


class Status(Input):
    """`order` is the admin's latest cordon, drain or uncordon, which overrides `cordoned` in the node's spec."""

    order: Order | None = None
    reason: ShortText | None = None
    condition: Condition = Field(default_factory=Condition)


class Terms(Output):
    """The timers of a lease, which count from the request that it answers.

    A silent node first gets no new jobs. Later it stops its own jobs, and only after that does the ledger requeue them,
    so a replica never runs twice at once. With a `lostAfter` of 3 minutes it stops them at 120 s and kills them at
    150 s. A registry that is about to stop adds `extension_s` to all three. An earlier release sends no terms.
    """

    id: str = ""
    lost_after_s: float = LOST_AFTER_S
    extension_s: float = 0

    @property
    def max_heartbeat_s(self) -> float:
        return self.lost_after_s / 15

    @property
    def max_silence_s(self) -> float:
        return self.lost_after_s / 3

    @property
    def stop_after_s(self) -> float:
        return self.lost_after_s * 2 / 3 + self.extension_s

    @property
    def kill_after_s(self) -> float:
        return self.lost_after_s * 5 / 6 + self.extension_s


class Following(Input):
    """The id of the terms that an agent has passed on to its shims. It will never go back to earlier ones.

    With `has_fixed_grace`, some shims are of an earlier release, and take 30 s to kill a job under any terms.
    """

    terms: Name
    has_fixed_grace: bool = False


# An agent leaves it out until it has been given terms, since the registry of an earlier release would refuse it.
_Follows = Annotated[Following | None, Field(exclude_if=lambda it: it is None)]


class Offer(Input):
    """All the nodes of one agent.

    `again` marks the offer of an agent that finds nodes missing from its lease. Simulated nodes that another agent has
    taken over are then left with that agent.
    """

    agent: Name
    simulated: bool = False
    again: bool = False
    nodes: Many[Node]
    condition: Condition = Field(default_factory=Condition)
    follows: _Follows = None


class Heartbeat(Input):
    """With `leaving`, the agent is about to end, and its nodes take no more work."""

    agent: Name
    leaving: bool = False
    follows: _Follows = None


class Lease(Output):
    """How many nodes the agent's lease covers."""

    nodes: int
    terms: Terms = Field(default_factory=Terms)


class ShardTimers(Output):
    """Each shard's `lostAfter`."""

    lost_after_s: dict[str, float]


class NodeFact(Input):
    """Without a `spec`, the node is deleted. The ledger ignores a version that is not above the one it has."""

    name: Name
    version: int
    spec: Node | None = None
    agent: Name | None = None
    simulated: bool = False
    presence: Presence = "ready"
    status: Status = Field(default_factory=Status)


class NodeFacts(Input):
    """The ledger replies once it has committed them. Its reply to an empty list is its latest version, in digits.

    `guarded` names the nodes whose jobs these facts would requeue, although their machines may still be running them.
    If any of those nodes has a job, the ledger refuses the whole message. `action` is the admin and the command that
    caused the change.
    """

    facts: list[NodeFact]
    guarded: list[Name] = Field(default_factory=list)
    action: tuple[Name, Effect] | None = None


class Report(msgspec.Struct, array_like=True):
    """`lost` is for an attempt that ended through no fault of the job's, which is then requeued.

    With the start of a gang's first replica comes the `rendezvous`, as ADDRESS:PORT, at which the others will find it.
    That of a script starts with a secret, so it is shown to nobody.
    """

    allocation: int
    event: Literal["started", "exited", "lost"]
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] | None = None
    message: Annotated[str, msgspec.Meta(max_length=1000, pattern=r"^[^\x00]*$")] | None = None
    rendezvous: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._:%-]{1,253}:[0-9]{1,5}$")] | None = None
    by_itself: bool = False  # It succeeded before it was told to stop.


class Measure(msgspec.Struct, array_like=True, gc=False):
    """What an attempt has used since it started. A figure that its node cannot measure is None."""

    allocation: int
    cpu_ms: Annotated[int, msgspec.Meta(ge=0, le=1 << 60)] | None = None
    peak_memory: Annotated[int, msgspec.Meta(ge=0, le=1 << 60)] | None = None
    gpu_utilisation: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None  # The mean over time and over its GPUs.


class Feature(StrEnum):
    """What an agent can do that those of earlier releases cannot. An agent announces all that its release has here.

    The ledger's `api/agent_features.py` fails an attempt whose agent lacks what it needs.
    """

    ACCOUNTS = "accounts"
    OUTPUT_FILES = "output-files"
    PORTS = "ports"
    INTERACTIVE = "interactive"
    SCRIPTS = "scripts"
    NEW_TIME_LIMITS = "new-time-limits"


class Sync(msgspec.Struct):
    """`since` is the stamp of the last reply. The reply acknowledges the reports, which are safe to repeat."""

    agent: str
    since: tuple[int, int] | None = None
    reports: list[Report] = []
    measures: list[Measure] = []  # An attempt's last one comes with the report of its end.
    knows_accounts: bool = False  # `Feature.ACCOUNTS`, for a ledger that reads no `features`.
    features: list[str] = []  # Each is a `Feature`, or one of a later release.


class OutputFile(msgspec.Struct, array_like=True, frozen=True):
    """A file to which these streams are appended. It `is_shared` with other replicas, or other members of an array."""

    path: str
    streams: list[str]
    is_shared: bool = False


class ProcessSpec(msgspec.Struct, array_like=True, frozen=True):
    """What a real node needs to start a process. `cpu` is in thousandths, and an amount of 0 sets no limit."""

    cpu: int = 0
    pooled: bool = False
    burst_cpu: int = 0
    memory: int = 0
    disk: int = 0
    time_limit_ms: int | None = None
    env: dict[str, str] = {}
    workdir: str | None = None
    image: str | None = None
    rendezvous: str | None = None  # Without one, a replica of a gang opens its own.
    is_kept_apart: bool = False  # It came from an issued credential, and must not reach the jobs of other queues.
    resources: dict[str, int] = {}  # All that it was allocated, by name. The agent picks its MIG instances from this.
    account: str | None = None  # The Unix account of the personal credential that submitted it.
    keeps_running: bool = False  # It is not stopped when the node's lease expires.
    output_files: list[OutputFile] = []
    is_repeat: bool = False  # Its replica has run before. It is known only for a job with a shared output file.

    ports: list[str] = []
    stdin: bool = False
    tty: bool = False
    script: str | None = None  # Only replica 0 runs it, so it is empty for the others.


class ArrayPlace(msgspec.Struct, array_like=True, frozen=True):
    """A job's place in its array. All but `index` describe the whole array."""

    name: str
    id: int
    index: int
    count: int
    first: int
    last: int


class Launch(msgspec.Struct, array_like=True):
    job: str
    queue: str
    replica: int
    replicas: int
    command: list[str]
    gpus: list[int]
    grace_ms: int
    duration_ms: int | None
    started_ms: int | None
    exit_code: int = 0  # A simulated attempt ends with this after its duration.
    share: int = 1000  # Of each of its GPUs, in thousandths.
    gpu_usage: float | None = None  # What a simulated attempt reports.
    terms: ProcessSpec | None = None
    job_id: int = 0
    array: ArrayPlace | None = None
    # The duration and exit code that a simulated attempt would have without its time limit, if it has one.
    unlimited_end: tuple[int | None, int] | None = None


class Assignment(msgspec.Struct, array_like=True):
    """`launch` comes with every assignment that is starting, and with those that run if the sync had no `since`.

    `time_limit_ms` is the job's present limit, or 0 for none. The ledger of an earlier release leaves it out.
    """

    allocation: int
    state: Literal["starting", "running", "stopping"]
    launch: Launch | None = None
    time_limit_ms: int | None = None


class Desired(msgspec.Struct):
    """The reply to a sync. A `full` one lists every node of the agent; any other, those that changed since."""

    stamp: tuple[int, int]
    full: bool
    nodes: dict[str, list[Assignment]]
