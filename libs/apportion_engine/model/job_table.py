"""A shard's jobs by id. Those that came in bulk stay rows of arrays until someone asks for them.

Most of a deep backlog is not looked at for hours, and making a million objects would take most of a restart.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import compress, pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from apportion_engine.model.backlog import Backlog
from apportion_engine.model.changes import JobAdded, JobsAdded
from apportion_engine.model.jobs import Job, Shape
from apportion_engine.model.queues import Queue

ID, KIND, QUEUE, SINCE_MS, NAME_AT, NAME_LENGTH = range(6)
Rows = NDArray[np.int64]


def as_added(job: Job) -> JobAdded:
    fixed = job.priority, job.preemptible, job.replicas, job.minimum, job.shape.request, job.grace_ms, job.retries
    return JobAdded(job.id, job.name, job.queue.name, *fixed, job.waiting_since_ms, tuple(sorted(job.done)))


class Bulk(NamedTuple):
    """A `JobsAdded` that can be worked on. `rows[ID]` has the jobs' ids, and so on for each constant above."""

    kinds: list[JobAdded]
    names: bytes
    rows: Rows

    @classmethod
    def of(cls, kinds: list[JobAdded], names: Sequence[str], columns: Iterable[Sequence[int] | Rows]) -> Self:
        """The columns are those up to `SINCE_MS`."""
        lengths = np.fromiter(map(len, names), np.int64, len(names))
        return cls(kinds, "".join(names).encode(), np.array([*columns, lengths.cumsum() - lengths, lengths], np.int64))

    @classmethod
    def unpack(cls, added: JobsAdded) -> Self:
        return cls(added.kinds, added.names, np.frombuffer(added.rows, "<i8").reshape(NAME_LENGTH + 1, -1))

    def pack(self) -> JobsAdded:
        """In the order of their ids, and with only the kinds that they have."""
        rows = self.rows[:, self.rows[ID].argsort(kind="stable")].astype("<i8", copy=False)
        is_used = np.bincount(rows[KIND], minlength=len(self.kinds)) > 0
        rows[KIND] = (is_used.cumsum() - 1)[rows[KIND]]
        return JobsAdded(list(compress(self.kinds, is_used)), self.names, rows.tobytes())

    def before(self, other: "Bulk") -> "Bulk":
        rows = other.rows.copy()
        rows[KIND] += len(self.kinds)
        rows[NAME_AT] += len(self.names)
        return Bulk(self.kinds + other.kinds, self.names + other.names, np.hstack((self.rows, rows)))


_NO_BULK = Bulk.of([], [], [[]] * 4)


class JobTable(Mapping[int, Job]):
    """Going through it makes every job. `made` has those that are objects, among them all that have ever changed."""

    def __init__(self, backlog: Backlog) -> None:
        self.made: dict[int, Job] = {}
        self._backlog = backlog
        self._bulk = _NO_BULK
        self._is_row = np.zeros(0, np.bool_)
        self._rows_left = 0
        self._shapes: Sequence[Shape] = ()
        self._queues: Sequence[Queue] = ()

    def __getitem__(self, id: int) -> Job:
        try:
            return self.made[id]
        except KeyError:
            ids = self._bulk.rows[ID]
            if self._rows_left and int(ids[0]) <= id <= int(ids[-1]):
                at = int(ids.searchsorted(id))
                if ids[at] == id and self._is_row[at]:
                    return self._make(at)
            raise

    def __iter__(self) -> Iterator[int]:
        if self._bulk is not _NO_BULK:
            for at in np.flatnonzero(self._is_row).tolist():
                self._make(at)
            self.made, self._bulk, self._is_row = dict(sorted(self.made.items())), _NO_BULK, self._is_row[:0]
        return iter(self.made)

    def __len__(self) -> int:
        return len(self.made) + self._rows_left

    def add_bulk(self, added: JobsAdded, shapes: Sequence[Shape], queues: Sequence[Queue]) -> None:
        """`shapes` are those of its kinds. The jobs are counted in their shapes, and filed in the backlog."""
        iter(self)
        self._bulk, self._shapes, self._queues = Bulk.unpack(added), shapes, queues
        rows = self._bulk.rows
        self._is_row, self._rows_left = np.ones(rows.shape[1], np.bool_), rows.shape[1]
        cells = rows[QUEUE] * len(shapes) + rows[KIND]
        order = cells.argsort(kind="stable")
        ids = rows[ID][order].tolist()
        for start, end in pairwise([*np.flatnonzero(np.diff(cells[order], prepend=-1)).tolist(), len(ids)]):
            example = self._job(order[start])
            example.shape.count(example.minimum, end - start)
            self._backlog.enter(example, ids[start:end])

    def queues_in_use(self, but: Collection[int]) -> set[Queue]:
        """Without counting the jobs with these ids, which must have been made."""
        of_rows = np.unique(self._bulk.rows[QUEUE][self._is_row]).tolist()
        return {job.queue for job in self.made.values() if job.id not in but} | {self._queues[it] for it in of_rows}

    def as_bulk(self) -> JobsAdded:
        kinds: dict[tuple[object, ...], int] = {}
        examples, kind_of, jobs = list[JobAdded](), [], self.made.values()
        for it in jobs:
            key = it.shape, it.priority, it.preemptible, it.replicas, it.minimum, it.grace_ms, it.retries, *it.done
            if key not in kinds:
                kinds[key] = len(examples)
                examples.append(as_added(it))
            kind_of.append(kinds[key])
        columns = list(self.made), kind_of, [it.queue.index for it in jobs], [it.waiting_since_ms for it in jobs]
        rows = self._bulk.rows[:, self._is_row]
        rows[QUEUE] = np.array([queue.index for queue in self._queues], np.int64)[rows[QUEUE]]
        return self._bulk._replace(rows=rows).before(Bulk.of(examples, [it.name for it in jobs], columns)).pack()

    def _job(self, at: int) -> Job:
        id, kind, queue, since_ms, name_at, length = self._bulk.rows[:, at].tolist()
        name = self._bulk.names[name_at : name_at + length].decode()
        return Job(self._bulk.kinds[kind], self._shapes[kind], id, name, self._queues[queue], since_ms)

    def _make(self, at: int) -> Job:
        job = self._job(at)
        self.made[job.id], self._is_row[at], self._rows_left = job, False, self._rows_left - 1
        self._backlog.recognise(job)
        return job
