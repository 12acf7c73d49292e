"""A shard's jobs by id. Jobs that were loaded as a batch stay rows of arrays until something asks for them.

Most of a deep backlog is not looked at for hours, and making a million objects would take most of a restart.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from operator import attrgetter

import numpy as np

from apportion.jobs.indices import member_names
from apportion_engine.model.backlog import Backlog
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import ID_MASK, TURN_SHIFT, base_rank, delay_for_size_ms
from apportion_engine.model.shapes import Shape
from apportion_engine.records.changes import ArrayAdded, Gated, JobAdded, JobsAdded, JobTemplate
from apportion_engine.records.job_batch import JobBatch, Rows
from apportion_engine.records.job_record import JobRecord
from apportion_engine.records.values import Request

_NO_BATCH = JobBatch.of([], [], [[]] * 5)


@dataclass(slots=True)
class _SharedRecord:
    """Jobs with equal records share one object, which saves most of their memory."""

    record: JobRecord
    shape: Shape
    jobs: int = 0


class JobTable(Mapping[int, Job]):
    """Iterating turns every row into an object. `objects` has those made so far, including all that ever changed."""

    def __init__(self, backlog: Backlog) -> None:
        self.objects: dict[int, Job] = {}
        self.shapes: dict[Request, Shape] = {}
        self._records: dict[JobRecord, _SharedRecord] = {}
        self._backlog = backlog
        self._batch = _NO_BATCH
        self._is_row = np.zeros(0, np.bool_)
        self._rows_left = 0
        self._batch_records: Sequence[_SharedRecord] = ()  # For each template of the batch.
        self._batch_queues: Sequence[Queue] = ()
        self._expected: Sequence[int] = ()

    def __getitem__(self, id: int) -> Job:
        try:
            return self.objects[id]
        except KeyError:
            ids = self._batch.rows[JobBatch.ID]
            if self._rows_left and int(ids[0]) <= id <= int(ids[-1]):
                at = int(ids.searchsorted(id))
                if ids[at] == id and self._is_row[at]:
                    return self._make_object(at)
            raise

    def __iter__(self) -> Iterator[int]:
        self.make_all_objects()
        return iter(self.objects)

    def __len__(self) -> int:
        return len(self.objects) + self._rows_left

    def by_rank(self, rank: int) -> Job:
        return self[rank & ID_MASK]

    def add(self, added: JobAdded, queue: Queue) -> None:
        shared = self._shared(added.record)
        self._count(shared, 1)
        queue.count_jobs(added.record.user, 1)
        since_ms = added.waiting_since_ms
        submitted_ms = since_ms if added.submitted_ms is None else added.submitted_ms
        job = Job(added.id, added.name, queue, shared.record, shared.shape, since_ms, added.succeeded, submitted_ms)
        self.objects[job.id] = job
        self._backlog.dirty.add(job)

    def add_array(self, added: ArrayAdded, queue: Queue) -> None:
        shared, at_ms = self._shared(added.record), added.at_ms
        self._count(shared, len(added.indices))
        queue.count_jobs(added.record.user, len(added.indices))
        named = enumerate(member_names(added.name, added.indices), added.first_id)
        jobs = {id: Job(id, name, queue, shared.record, shared.shape, at_ms, (), at_ms) for id, name in named}
        self.objects |= jobs
        self._backlog.dirty.update(jobs.values())

    def change(self, job: Job, record: JobRecord) -> None:
        shared = self._shared(record)
        self._count(shared, 1)
        self._count(self._records[job.record], -1)
        job.record = shared.record
        job.update_rank()
        self._backlog.dirty.add(job)

    def set_gates(self, gated: Gated) -> None:
        for job in map(self.__getitem__, gated.jobs):
            if job.gate and not gated.reason:
                job.waiting_since_ms = gated.at_ms
            job.gate = gated.reason
            self._backlog.dirty.add(job)

    def expect_changes(self, ids: Sequence[int]) -> None:
        """These jobs of the next batch are about to change, so it makes them objects at once. That only saves time."""
        self._expected = ids

    def add_batch(self, added: JobsAdded, queues: Sequence[Queue]) -> None:
        self.make_all_objects()
        self._batch, self._batch_queues = JobBatch.unpack(added), queues
        self._batch_records = [self._shared(template.record) for template in added.templates]
        rows = self._batch.rows
        for template, jobs in enumerate(np.bincount(rows[JobBatch.TEMPLATE]).tolist()):
            if jobs:
                self._count(self._batch_records[template], jobs)
        self._is_row, self._expected = ~np.isin(rows[JobBatch.ID], self._expected), ()
        for job in map(self._job_of, *rows.compress(~self._is_row, axis=1).tolist()):
            self.objects[job.id] = job
            self._backlog.dirty.add(job)
            job.queue.count_jobs(job.record.user, 1)
        self._rows_left = int(self._is_row.sum())
        self._index_rows()

    def _index_rows(self) -> None:
        """The jobs of each template and queue are indexed together, with one example for each template."""
        rows, templates, queues = self._batch.rows, len(self._batch.templates), self._batch_queues
        cells = rows[JobBatch.QUEUE] * templates + rows[JobBatch.TEMPLATE]
        at = np.flatnonzero(self._is_row)
        order = np.sort(cells[at] * len(cells) + at) % len(cells)  # As a stable `argsort`, which is far slower.
        ids, submitted_ms = rows[JobBatch.ID][order], rows[JobBatch.SUBMITTED_MS][order]
        starts = np.flatnonzero(np.diff(cells[order], prepend=-1))
        examples: dict[int, Job] = {}
        for (start, end), cell in zip(
            pairwise([*starts.tolist(), len(ids)]), cells[order[starts]].tolist(), strict=True
        ):
            queue, template = divmod(cell, templates)
            example = examples.get(template) or examples.setdefault(template, self._job_at(order[start]))
            example.queue = queues[queue]
            example.queue.count_jobs(example.record.user, end - start)
            self._backlog.add_rows(example, _ranks(example, ids[start:end], submitted_ms[start:end]))

    def update_ranks(self, leaves: Collection[Queue]) -> None:
        """The order of these leaves has changed."""
        for job in self.objects.values():
            if job.queue in leaves:
                job.update_rank()
                self._backlog.dirty.add(job)

    def remove(self, job: Job) -> None:
        del self.objects[job.id]
        self._backlog.remove(job)
        self._count(self._records[job.record], -1)
        job.queue.count_jobs(job.record.user, -1)

    def queues_in_use(self, but: Collection[int]) -> set[Queue]:
        """The queues that have jobs, not counting the jobs with these ids, which must be objects."""
        of_rows = np.unique(self._batch.rows[JobBatch.QUEUE][self._is_row]).tolist()
        of_objects = {job.queue for job in self.objects.values() if job.id not in but}
        return of_objects | {self._batch_queues[index] for index in of_rows}

    def as_batch(self) -> JobsAdded:
        jobs, indexes = self.objects.values(), defaultdict[JobRecord | JobTemplate, int](count().__next__)
        # Nearly every job has no replica that has succeeded, and its record is much quicker to look up than a template.
        keys = (JobTemplate(it.record, tuple(sorted(it.succeeded))) if it.succeeded else it.record for it in jobs)
        columns = (
            self.objects,
            map(indexes.__getitem__, keys),
            map(attrgetter("queue.index"), jobs),
            map(attrgetter("waiting_since_ms"), jobs),
            map(attrgetter("submitted_ms"), jobs),
        )
        arrays = [np.fromiter(column, np.int64, len(jobs)) for column in columns]
        templates = [key if isinstance(key, JobTemplate) else JobTemplate(key) for key in indexes]
        objects = JobBatch.of(templates, [it.name for it in jobs], arrays)
        rows = self._batch.rows.compress(self._is_row, axis=1)
        rows[JobBatch.QUEUE] = np.array([queue.index for queue in self._batch_queues], np.int64)[rows[JobBatch.QUEUE]]
        return self._batch.with_rows(rows).followed_by(objects).pack()

    def _shared(self, record: JobRecord) -> _SharedRecord:
        shared = self._records.get(record)
        if shared is None:
            shape = self.shapes.get(record.request) or self.shapes.setdefault(record.request, Shape(record.request))
            shared = self._records[record] = _SharedRecord(record, shape)
        return shared

    def _count(self, shared: _SharedRecord, jobs: int) -> None:
        shared.jobs += jobs
        shared.shape.count(shared.record.min_replicas, jobs)
        if not shared.jobs:
            del self._records[shared.record]
            if not shared.shape.jobs:
                del self.shapes[shared.shape.request]

    def _job_at(self, at: int) -> Job:
        return self._job_of(*self._batch.rows[:, at].tolist())

    def _job_of(
        self, id: int, template: int, queue: int, since_ms: int, submitted_ms: int, name_at: int, length: int
    ) -> Job:
        name, shared = self._batch.names[name_at : name_at + length].decode(), self._batch_records[template]
        succeeded = self._batch.templates[template].succeeded
        return Job(id, name, self._batch_queues[queue], shared.record, shared.shape, since_ms, succeeded, submitted_ms)

    def _make_object(self, at: int) -> Job:
        job = self._job_at(at)
        self.objects[job.id], self._is_row[at], self._rows_left = job, False, self._rows_left - 1
        self._backlog.adopt(job)
        return job

    def make_all_objects(self) -> None:
        if self._batch is not _NO_BATCH:
            for at in np.flatnonzero(self._is_row).tolist():
                self._make_object(at)
            self.objects, self._batch, self._is_row = dict(sorted(self.objects.items())), _NO_BATCH, self._is_row[:0]


def _ranks(example: Job, ids: Rows, submitted_ms: Rows) -> list[int]:
    """Of jobs that differ from the example only in these."""
    shared = base_rank(example.record, 0, 0)
    if not example.queue.smallest_first:
        return [shared | id for id in ids.tolist()]
    turns = (submitted_ms + delay_for_size_ms(example.record)).tolist()
    return [shared | turn << TURN_SHIFT | id for id, turn in zip(ids.tolist(), turns, strict=True)]


def as_added(job: Job) -> JobAdded:
    """The change that would add this job as it is now, without its allocations."""
    past = job.waiting_since_ms, tuple(sorted(job.succeeded)), job.submitted_ms
    return JobAdded(job.id, job.name, job.queue.name, job.record, *past)
