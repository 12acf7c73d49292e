"""What loading, committing and the agents' sync need of a database.

`postgres.py` implements it for the service. The fault simulation passes `Core.start` a store that is in memory.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from apportion_engine import Ending, JobRecord
from apportion_ledger.machine.batch import Batch
from apportion_ledger.machine.jobs.gate_rows import StoredGates, StoredUnit
from apportion_ledger.machine.rows import (
    AllocationRow,
    KeyRow,
    NodeRow,
    QueueRow,
    ReservationRow,
    ShardRow,
    StandingRow,
    StoredJob,
)


class JobColumns(NamedTuple):
    """Some jobs, column by column. The first `counts[0]` have `records[0]`, a `JobRecord` as JSON, and so on."""

    records: Sequence[str]
    counts: Sequence[int]
    ids: NDArray[np.int64]
    submitted_ms: NDArray[np.int64]
    names: str  # With a space between two.
    queues: list[str]


class PastAttempts(NamedTuple):
    """What the ended allocations of a live job add up to."""

    job: int
    succeeded: list[int] | None  # The numbers of the replicas.
    failures: int
    last_ended_ms: int


class StoredSpec(NamedTuple):
    text: str
    is_from_issued_credential: bool
    account: str | None
    array_id: int | None = None  # For a member, whose `text` is the spec of its array. It stays when that runs again.


class Rendezvous(NamedTuple):
    """Where a gang meets. It `is_awaited` while the first replica has been launched but has not started."""

    address: str | None = None
    is_awaited: bool = False


class Store(Protocol):
    """One leader's access to the tables. It takes one call at a time."""

    def is_closed(self) -> bool: ...

    async def take_over(self, now_ms: int) -> tuple[int, int]:
        """Start a new epoch. Returns it, and the last id that has been used."""

    async def shards(self) -> list[ShardRow]:
        """In the order of their names."""

    async def queues(self) -> list[QueueRow]:
        """In the order of their positions."""

    async def nodes(self) -> list[NodeRow]:
        """In the order of their positions."""

    async def reservations(self) -> list[ReservationRow]:
        """In the order of their names."""

    async def standing_entries(self) -> list[StandingRow]:
        """In the order of their keys."""

    async def live_allocations(self) -> list[AllocationRow]:
        """Oldest first."""

    async def live_jobs(self, after: int, limit: int) -> JobColumns | None:
        """The `limit` live jobs with the lowest ids above `after`, in any order, without arrays. None for none."""

    async def past_attempts(self) -> list[PastAttempts]: ...

    async def closed_jobs(self) -> list[tuple[int, str, Ending, str | None]]:
        """Each job that has an outcome but has not ended: its id, queue and ending, and who cancelled it."""

    async def gates(self) -> list[StoredGates]: ...

    async def units(self) -> list[StoredUnit]:
        """Oldest first."""

    async def replace_records(self, records: Mapping[int, JobRecord]) -> None: ...

    async def specs(self, jobs: Collection[int]) -> dict[int, StoredSpec]: ...

    async def rendezvous(self, jobs: Collection[int]) -> dict[int, Rendezvous]:
        """From the latest launched attempt of each job's first replica."""

    async def repeats(self, allocations: Collection[int]) -> set[int]:
        """Those whose replica has started before, in this run of its job or in an earlier one."""

    async def look_up(
        self, names: Collection[str], keys: Collection[str]
    ) -> tuple[dict[str, StoredJob], dict[str, KeyRow]]:
        """The jobs with these names, and the answers to the commands with these keys."""

    async def jobs_under(self, array: str) -> dict[str, StoredJob]:
        """The jobs whose names start with this one and a dot, whether they are its members or not."""

    async def delete_keys(self, before_ms: int) -> None: ...

    async def confirm(self) -> None:
        """Raises UnavailableError if another ledger has taken over, as a commit would."""

    async def commit(self, batch: Batch, last_id: int) -> None:
        """Write all of the batch's rows or none. After a lost connection, the caller cannot know which."""
