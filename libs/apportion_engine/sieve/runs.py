"""The allocations and the holds, in arrays, and in victim order within each leaf."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType

import numpy as np

from apportion_engine.arrays import Ints, RowNumbers, with_room
from apportion_engine.model.columns import Footprint, plus
from apportion_engine.model.entities import Allocation, Job, Node
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import turn_of
from apportion_engine.model.state import State
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.lines import Lines

_MAX_INSERTS = 64  # More than these are quicker to sort anew.

_Run = tuple[Allocation, str, int] | tuple[Job, int, Footprint, tuple[int, ...]]
"""An allocation with its phase and its job's rank, or one of the places that a job holds on a node."""


class RunArrays:
    """Only the nodes that have changed are read again, and what was tried and undone there costs no row."""

    def __init__(self, state: State, kernels: ModuleType, number: Mapping[Queue, int], lines: Lines) -> None:
        self._lines = lines
        self._state, self._layout, self._kernels, self._number = state, state.layout, kernels, number
        self.table = np.zeros((0, t.RUN_FIELDS + 2 * self._layout.width), np.int64)
        self.allocation_at: dict[int, Allocation] = {}
        self._order, self._length = np.zeros(0, np.int64), 0
        self._row_of: dict[Node, dict[_Run, int]] = {}
        self._minimum_of: dict[Job, set[Allocation]] = {}  # For the jobs that run more than their minimum.
        self._gang_of: dict[Job, tuple[int, int]] = {}  # GROUP_SIZE and GROUP_SINCE, for a minimum of several.
        self._numbers = RowNumbers()
        self._tree: Ints | None = None

    def order(self, tree: Ints) -> Ints:
        """Brings the table up to date, and with it the tree's fields that point into the order."""
        changed = self._state.changed_nodes.take(self)
        gone, new = self._compare(self._state.nodes.values() if changed is None else changed)
        is_new_tree, self._tree = tree is not self._tree, tree
        if gone or new or is_new_tree:
            rows = self._write(new)
            length = self._length + len(rows) - len(gone)
            self._order = with_room(self._order, length)
            if is_new_tree or len(gone) + len(rows) > _MAX_INSERTS:
                kept = np.setdiff1d(self._order[: self._length], gone, assume_unique=True)
                used = np.append(kept, rows).astype(np.int64)
                self._order[:length] = used[np.lexsort(self.table[used, t.SORT_FIELDS - 1 :: -1].T)]
                tree[:, t.FIRST_RUN] = 0
                tree[:, t.END_RUN] = np.bincount(self.table[used, t.BUCKET], minlength=len(tree))
                self._kernels.reorder(self.table, self._order, length, used[:0], used[:0], tree)
            else:
                self._kernels.reorder(
                    self.table, self._order, self._length, np.array(gone, np.int64), np.array(rows, np.int64), tree
                )
            self._length = length
            for row in gone:
                self._numbers.give_back(row)
                self.allocation_at.pop(row, None)
        return self._order[: self._length]

    def rows_of(self, allocations: Iterable[Allocation]) -> list[int]:
        return [self._row_of[each.node][_run_of(each)] for each in allocations]

    @contextmanager
    def protecting(self, allocations: Collection[Allocation]) -> Iterator[None]:
        """Meanwhile these, which can be stopped, count as if they could not."""
        rows = self.rows_of(allocations)
        for row in rows:
            self.table[row, t.IS_STOPPABLE] = False
        try:
            yield
        finally:
            for row in rows:
                self.table[row, t.IS_STOPPABLE] = True

    def _compare(self, nodes: Iterable[Node]) -> tuple[list[int], dict[tuple[Node, _Run], None]]:
        """The rows that are out of date, and the runs that need one."""
        gone, new, of_several = list[int](), dict[tuple[Node, _Run], None](), set[Job]()
        for node in nodes:
            now: set[_Run] = set(map(_run_of, node.allocations))
            if node.holds:
                now.update((job, at, *place) for job, places in node.holds.items() for at, place in enumerate(places))
            row_of = self._row_of.setdefault(node, {})
            for run in now.symmetric_difference(row_of):
                if run in now:
                    new[node, run] = None
                else:
                    gone.append(row_of.pop(run))
                if isinstance(run[0], Allocation) and run[0].job.record.replicas > 1:
                    of_several.add(run[0].job)
        for each in (each for job in of_several for each in self._with_a_new_standing(job)):
            if (row := self._row_of[each.node].pop(_run_of(each), None)) is not None:
                gone.append(row)
                new[each.node, _run_of(each)] = None
        return gone, new

    def _with_a_new_standing(self, job: Job) -> Iterable[Allocation]:
        """Which replicas of an elastic job are its minimum depends on all of them, and so does what that loses."""
        before, gang = self._minimum_of.pop(job, None), self._gang_of.pop(job, None)
        if len(job.active) > job.min_remaining:
            self._minimum_of[job] = set(job.oldest_first()[: job.min_remaining])
        now = self._minimum_of.get(job)
        if len(minimum := now or job.active.values()) > 1 and not job.shape.varying:
            self._gang_of[job] = len(minimum), max(each.since_ms for each in minimum)
        if gang != self._gang_of.get(job):
            return job.active.values()
        if before is None or now is None:
            return job.active.values() if before is not now else ()
        return [each for each in before ^ now if job.active.get(each.replica) is each]

    def _write(self, new: Iterable[tuple[Node, _Run]]) -> list[int]:
        rows, values, zeros = list[int](), list[int](), [0] * self._layout.width
        amounts: dict[Footprint, list[int]] = {}
        for node, run in new:
            rows.append(row := self._numbers.take())
            self._row_of[node][run] = row
            if len(run) == 3:
                allocation = self.allocation_at[row] = run[0]
                job, footprint, gpus = allocation.job, allocation.footprint, allocation.gpus
                minimum = self._minimum_of.get(job)
                bucket, is_minimum = self._number[job.queue], minimum is None or allocation in minimum
                since_ms, replica = allocation.since_ms, allocation.replica
                is_stoppable = job.record.preemptible and run[1] == "live"
            else:
                job, replica, footprint, gpus = run
                bucket, is_minimum, since_ms, is_stoppable = t.ROOT, True, job.waiting_since_ms, False
            if footprint not in amounts:
                amounts[footprint] = [
                    footprint.per_device,
                    *plus(zeros, footprint.on_node),
                    *plus(zeros, footprint.charge),
                ]
            values += (
                bucket,
                job.record.priority,
                is_minimum,
                -turn_of(job.base_rank),
                -job.id,
                -since_ms,
                node.row,
                replica,
            )
            values += self._number[job.queue], self._lines.number(job.queue, job.record.user)
            values += self._layout.fit(job.shape).row, is_stoppable, job in self._minimum_of
            values += (
                job.record.checkpoint_ms or t.NO_LIMIT,
                *((is_minimum and self._gang_of.get(job)) or (1, since_ms)),
            )
            values += *_devices(gpus), *amounts[footprint]
        self.table = with_room(self.table, self._numbers.end)
        self.table[rows] = np.array(values, np.int64).reshape(len(rows), self.table.shape[1])
        return rows


def _run_of(allocation: Allocation) -> _Run:
    return allocation, allocation.phase, allocation.job.base_rank


def _devices(gpus: tuple[int, ...]) -> tuple[int, int, int]:
    """FIRST_GPU, GPU_BITS and MORE_GPUS."""
    if len(gpus) < 2:
        return (gpus[0], 1, 0) if gpus else (0, 0, 0)
    bits = sum([1 << gpu - gpus[0] for gpu in gpus if gpu - gpus[0] < t.MAX_GPU_BITS])
    return gpus[0], bits, len(gpus) - bits.bit_count()
