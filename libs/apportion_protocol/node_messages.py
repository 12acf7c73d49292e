"""What agents, the registry and the ledger tell each other about nodes.

An agent offers its nodes to the registry and keeps their lease with heartbeats. The registry tells the ledger versioned
facts. The agent learns what to run by syncing with the ledger: it sends what it has seen, and gets the whole desired
set of each node that has changed. It has one sync in flight at a time, so it never sees an older set after a newer one.
"""

from typing import Annotated, Literal

import msgspec
from pydantic import Field

from apportion.cluster import Node
from apportion.messages import Effect, Many
from apportion.model import Input, Name, Output, ShortText

# Silence first stops new placements, much later the node stops its own jobs, and only then are they requeued.
HEARTBEAT_S = 2
SILENT_AFTER_S = 10
SELF_FENCE_AFTER_S = 120
LOST_AFTER_S = 180

Presence = Literal["ready", "silent", "lost"]
Order = Literal["cordoned", "uncordoned", "drained"]


class Condition(Input):
    """What an agent finds of its machine. Under any `pressure`, it takes no new work. `faults` explain failed GPUs."""

    pressure: tuple[ShortText, ...] = ()
    faults: tuple[ShortText, ...] = ()
    enforces: dict[Name, ShortText] = Field(default_factory=dict)

    @property
    def troubles(self) -> tuple[str, ...]:
        return self.pressure + self.faults


class Status(Input):
    """`order` is the admin's latest, which outranks `cordoned` in the node's spec."""

    order: Order | None = None
    reason: ShortText | None = None
    condition: Condition = Field(default_factory=Condition)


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


class Heartbeat(Input):
    """With `leaving`, the agent is about to end, and its nodes take no more work."""

    agent: Name
    leaving: bool = False


class Lease(Output):
    """How many nodes the registry holds for the agent."""

    nodes: int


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
    """The ledger's reply follows the commit. To no facts, it is the latest version that the ledger has, in digits.

    The `guarded` nodes would lose their jobs by these facts, though their machines may still run them. If they have
    any, the ledger refuses it all. `action` says who gave the order that the facts carry out.
    """

    facts: list[NodeFact]
    guarded: list[Name] = Field(default_factory=list)
    action: tuple[Name, Effect] | None = None


class Report(msgspec.Struct, array_like=True):
    """`lost` is for an attempt that ended through no fault of the job's, which is then requeued.

    With the start of a gang's first replica comes the `rendezvous`, as ADDRESS:PORT, at which the others will find it.
    """

    allocation: int
    event: Literal["started", "exited", "lost"]
    exit_code: Annotated[int, msgspec.Meta(ge=0, le=255)] | None = None
    message: Annotated[str, msgspec.Meta(max_length=1000, pattern=r"^[^\x00]*$")] | None = None
    rendezvous: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z0-9._:%-]{1,253}:[0-9]{1,5}$")] | None = None
    by_itself: bool = False  # It succeeded before it was told to stop.


class Sync(msgspec.Struct):
    """`since` is the stamp of the last reply. The reply acknowledges the reports, which are safe to repeat."""

    agent: str
    since: tuple[int, int] | None = None
    reports: list[Report] = []


class Terms(msgspec.Struct, array_like=True, frozen=True):
    """What only a real node needs of an attempt. `cpu` is in thousandths, and an amount of 0 sets no bound."""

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
    exit_code: int = 0  # With which a simulated attempt ends after its duration.
    share: int = 1000  # Of each of its GPUs, in thousandths.
    gpu_usage: float | None = None  # What a simulated attempt reports.
    terms: Terms | None = None
    job_id: int = 0


class Assignment(msgspec.Struct, array_like=True):
    """`launch` comes with every assignment that is starting, and with all of them in a full reply."""

    allocation: int
    state: Literal["starting", "running", "stopping"]
    launch: Launch | None = None


class Desired(msgspec.Struct):
    """The reply to a sync. A `full` one lists every node of the agent; any other, those that changed since."""

    stamp: tuple[int, int]
    full: bool
    nodes: dict[str, list[Assignment]]
