"""Many jobs as arrays, which is how a restart loads them and how a snapshot sends them.

A job is one column of `rows`: its id, the index of its template, the index of its queue in file order, since when it
has waited, and where its name is in `names`. A million jobs of one sweep share one template.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from apportion_engine.records.changes import JobsAdded, JobTemplate

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class JobBatch:
    """A `JobsAdded` in a form that can be edited. `rows[JobBatch.ID]` has the jobs' ids, and so on."""

    ID, TEMPLATE, QUEUE, SINCE_MS, NAME_AT, NAME_LENGTH = range(6)

    templates: list[JobTemplate]
    names: bytes
    rows: Rows

    @classmethod
    def of(cls, templates: list[JobTemplate], names: Sequence[str], rows: Iterable[Sequence[int] | Rows]) -> Self:
        """`rows` are those from `ID` to `SINCE_MS`. Names are ASCII, so their lengths count bytes too."""
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        return cls(templates, "".join(names).encode(), np.array([*rows, lengths.cumsum() - lengths, lengths], np.int64))

    @classmethod
    def unpack(cls, added: JobsAdded) -> Self:
        return cls(added.templates, added.names, np.frombuffer(added.rows, "<i8").reshape(cls.NAME_LENGTH + 1, -1))

    def pack(self) -> JobsAdded:
        """Sorted by id, and without the templates that no job uses."""
        rows = self.rows[:, self.rows[self.ID].argsort(kind="stable")].astype("<i8", copy=False)
        is_used = np.bincount(rows[self.TEMPLATE], minlength=len(self.templates)) > 0
        rows[self.TEMPLATE] = (is_used.cumsum() - 1)[rows[self.TEMPLATE]]
        return JobsAdded(list(compress(self.templates, is_used)), self.names, rows.tobytes())

    def with_rows(self, rows: Rows) -> "JobBatch":
        return JobBatch(self.templates, self.names, rows)

    def followed_by(self, other: "JobBatch") -> "JobBatch":
        rows = other.rows.copy()
        rows[self.TEMPLATE] += len(self.templates)
        rows[self.NAME_AT] += len(self.names)
        return JobBatch(self.templates + other.templates, self.names + other.names, np.hstack((self.rows, rows)))
