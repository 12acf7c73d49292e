"""Many jobs as arrays, which is how a restart loads them and how a snapshot sends them.

A job is one column of `rows`: its id, the index of its template, the index of its queue in file order, since when it
has waited, when it was submitted, and where its name is in `names`. A million jobs of one sweep share one template.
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

    ID, TEMPLATE, QUEUE, SINCE_MS, SUBMITTED_MS, NAME_AT, NAME_LENGTH = range(7)

    templates: list[JobTemplate]
    names: bytes
    rows: Rows

    @classmethod
    def of(cls, templates: list[JobTemplate], names: Sequence[str], rows: Iterable[Sequence[int] | Rows]) -> Self:
        """`rows` are those from `ID` to `SUBMITTED_MS`. Names are ASCII, so their lengths count bytes too."""
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        return cls(templates, "".join(names).encode(), np.array([*rows, lengths.cumsum() - lengths, lengths], np.int64))

    @classmethod
    def of_words(cls, names: str, rows: Sequence[Rows]) -> Self:
        """As `of`, for at least one job, with a space between two names. `joined` gives it its templates.

        `rows` end with `SINCE_MS`, which is taken for `SUBMITTED_MS` too.
        """
        text = f"{names} ".encode()
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(" "))
        lengths = np.diff(ends, prepend=-1) - 1
        return cls([], text, np.array([*rows, rows[-1], ends - lengths, lengths], np.int64))

    @classmethod
    def unpack(cls, added: JobsAdded) -> Self:
        return cls(added.templates, added.names, np.frombuffer(added.rows, "<i8").reshape(cls.NAME_LENGTH + 1, -1))

    @classmethod
    def joined(cls, templates: list[JobTemplate], parts: Sequence["JobBatch"]) -> Self:
        """The rows of each part must already refer to these templates."""
        rows = np.hstack([np.zeros((cls.NAME_LENGTH + 1, 0), np.int64), *(part.rows for part in parts)])
        first_job = first_byte = 0
        for part in parts:
            rows[cls.NAME_AT, first_job : first_job + part.rows.shape[1]] += first_byte
            first_job, first_byte = first_job + part.rows.shape[1], first_byte + len(part.names)
        return cls(templates, b"".join(part.names for part in parts), rows)

    def pack(self) -> JobsAdded:
        """Sorted by id, and without the templates that no job uses."""
        rows = list(self.sorted().rows)
        is_used = np.bincount(rows[self.TEMPLATE], minlength=len(self.templates)) > 0
        rows[self.TEMPLATE] = (is_used.cumsum() - 1)[rows[self.TEMPLATE]]
        packed = b"".join(np.ascontiguousarray(row, "<i8").data for row in rows)
        return JobsAdded(list(compress(self.templates, is_used)), self.names, packed)

    def sorted(self) -> "JobBatch":
        ids = self.rows[self.ID]
        return self if (ids[:-1] < ids[1:]).all() else self.with_rows(self.rows.take(ids.argsort(kind="stable"), 1))

    def with_rows(self, rows: Rows) -> "JobBatch":
        return JobBatch(self.templates, self.names, rows)

    def followed_by(self, other: "JobBatch") -> "JobBatch":
        rows = other.rows.copy()
        rows[self.TEMPLATE] += len(self.templates)
        return JobBatch.joined(self.templates + other.templates, [self, other.with_rows(rows)])
