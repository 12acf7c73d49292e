"""What the registry needs of a database. `postgres.py` implements it, and the fault simulation does so in memory."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from apportion_protocol.node_messages import NodeFact, NodeFacts
from apportion_registry.leases import Lengths
from apportion_runtime.buckets import Level
from apportion_runtime.clock import Clock


class NodeStore(Protocol):
    """The nodes that the ledger has accepted, and the one change that it has not answered yet.

    A change is stored before the ledger hears of it. Otherwise a crash could leave the ledger with a ready node that no
    lease watches. `version` is the last one given out, even to a change that was refused or a node that is deleted.
    """

    version: int
    unanswered: NodeFacts | None

    def is_closed(self) -> bool: ...

    async def facts(self) -> list[NodeFact]:
        """In the order of their names."""

    async def lease_lengths(self) -> dict[str, Lengths]:
        """By agent, for those that have ever had any but the default."""

    async def save_lease_lengths(self, lengths: Mapping[str, Lengths]) -> None:
        """Raises if another registry has taken over, even if there are none to save."""

    async def begin(self, change: NodeFacts) -> None:
        """Store a change as unanswered. Its facts carry the next version."""

    async def accept(self) -> None:
        """Apply the unanswered change to the nodes."""

    async def discard(self) -> None:
        """Drop the unanswered change."""


class UtilisationStore(Protocol):
    """Each queue's measured GPU time, and the busy part of it. What is added stays in memory until it is written."""

    def add(self, levels: Mapping[str, Level], from_ms: int, until_ms: int) -> None: ...

    async def write(self, now_ms: int) -> None: ...

    async def gpu_hours(self, length_ms: int, now_ms: int) -> dict[str, tuple[float, float]]:
        """By queue, the measured and the busy GPU hours that are written for the last `length_ms`."""

    async def keep_deleting_old_hours(self, clock: Clock) -> None: ...


class Stores(NamedTuple):
    nodes: NodeStore
    utilisation: UtilisationStore
