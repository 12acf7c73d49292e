"""The groups of waiting jobs, in arrays."""

from collections.abc import Callable, Mapping
from itertools import pairwise

import numpy as np

from apportion_engine.arrays import Ints, RowNumbers, with_room
from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.entities import Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import ID_MASK, PRIORITY_SHIFT, STANDING_SHIFT, turn_of
from apportion_engine.model.shapes import KeysByUser, SchedulingKey
from apportion_engine.model.state import State
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.lines import Lines


class GroupArrays:
    def __init__(self, state: State, number: Mapping[Queue, int], lines: Lines) -> None:
        self.lines = lines
        self._state, self._layout, self._number = state, state.layout, number
        self.table, self.keys = np.zeros((0, t.GROUP_FIELDS), np.int64), np.zeros(0, object)
        self._row_of: dict[PendingGroup, int] = {}
        self._numbers = RowNumbers()
        self._oldest_first: Ints | None = None

    def all_rows(self) -> Ints:
        """In no fixed order, and with some that are unused."""
        self._update()
        return np.arange(self._numbers.end)

    def oldest_first(self) -> Ints:
        """By their first jobs, so that where a sifting's work runs out does not depend on how rows were handed out."""
        self._update()
        if self._oldest_first is None:
            rows = self.table[: self._numbers.end, t.INCREMENT].nonzero()[0]
            self._oldest_first = rows[self.table[rows, t.JOB].argsort(kind="stable")]
        return self._oldest_first.copy()

    def _update(self) -> None:
        backlog = self._state.backlog
        changed = backlog.changed_groups.take(self)
        waiting = []
        for group in backlog.groups() if changed is None else changed:
            self._oldest_first = None
            if group.replicas:
                waiting.append(group)
            elif (row := self._row_of.pop(group, None)) is not None:
                self.table[row, t.INCREMENT], self.keys[row] = 0, None
                self._numbers.give_back(row)
        if waiting:
            self._write(waiting)

    def note_waits(self, rows: Ints) -> None:
        """Fill in since when their first jobs wait. That takes the job itself, which placement has no need to load."""
        for row in rows[self.table[rows, t.WAITING_SINCE] == t.UNKNOWN].tolist():
            self.table[row, t.WAITING_SINCE :] = self._waits(self._state.jobs[self.table.item(row, t.JOB)])

    def in_rank_order(self, rows: Ints) -> Ints:
        return rows[np.lexsort(rank_columns(self.table[rows]))]

    def turn_columns(self, table: Ints) -> tuple[Ints, ...]:
        """As `rank_columns`, with the users' turns."""
        columns = rank_columns(table)
        return *columns[:2], self.lines.turns(table), *columns[2:]

    def row_for(self, job: Job) -> Ints:
        """One job, in the form of a row of the table."""
        return np.array((*self._fields(job.key, job.rank), *self._waits(job)), np.int64)

    def _write(self, groups: list[PendingGroup]) -> None:
        row_of = self._row_of
        new = [group for group in groups if group not in row_of]
        for group, fit in [(group, self._layout.fit(group.key.shape)) for group in groups]:
            fit.could_ever_fit(group.key.increment)  # The layout counts only as far as it has been asked to.
        row_of.update((group, self._numbers.take()) for group in new)
        self.table, self.keys = with_room(self.table, self._numbers.end), with_room(self.keys, self._numbers.end)
        for group in new:
            self.keys[row_of[group]] = group.key
        rows = [(*self._fields(group.key, group.ranks[0]), t.UNKNOWN, t.UNKNOWN) for group in groups]
        self.table[[row_of[group] for group in groups]] = rows

    def _fields(self, key: SchedulingKey, rank: int) -> tuple[int, ...]:
        request, standing = self._layout.fit(key.shape).row, rank >> STANDING_SHIFT & 3
        of_key = key.increment, key.preemptible, key.time_limit_ms or t.NO_LIMIT, key.grace_ms or 0
        is_broken = not standing and key.increment < key.min_remaining
        may_not_wait, line = is_broken or bool(key.shape.request.require), self.lines.number(key.queue, key.user)
        of_rank = -(rank >> PRIORITY_SHIFT), standing, turn_of(rank), rank & ID_MASK
        rest = bool(key.checkpoint_ms), may_not_wait, line, bool(standing or is_broken)
        return request, self._number[key.queue], *of_key, *rest, *of_rank

    def _waits(self, job: Job) -> tuple[int, int]:
        return job.waiting_since_ms, self._state.hold_expired_ms.get(job, job.waiting_since_ms)


class Shortlist:
    """The groups that have passed the sieve. It is valid until the sieve is next asked about all groups."""

    def __init__(self, groups: GroupArrays, rows: Ints, sift: Callable[[Ints], Ints]) -> None:
        self._groups, self._sift, self._rows = groups, sift, sift(rows) if rows.size else rows

    def __len__(self) -> int:
        return len(self._rows)

    def sift_again(self) -> None:
        """Drop those that the tentative changes since have left without a chance."""
        self._rows = self._sift(self._rows)

    def by_user(self) -> KeysByUser:
        table = self._groups.table[self._rows]
        lists = self._split(table, rank_columns(table), t.LINE)
        return {(keys[0].queue, keys[0].user): keys for keys in lists}

    def by_leaf(self, shortest_up_to_ms: int = -1) -> dict[Queue, list[SchedulingKey]]:
        """Each leaf's keys by their users' turns, and then by the rank of their first jobs, the best last.

        Of one user's, better than those are the ones whose time limit and grace are no longer than
        `shortest_up_to_ms`, by that length.
        """
        table = self._groups.table[self._rows]
        lengths = np.minimum(table[:, t.TIME_LIMIT] + table[:, t.GRACE], shortest_up_to_ms + 1)
        lists = self._split(table, (*rank_columns(table), lengths, self._groups.lines.turns(table)), t.LEAF)
        return {keys[0].queue: keys for keys in lists}

    def _split(self, table: Ints, columns: tuple[Ints, ...], field: int) -> list[list[SchedulingKey]]:
        """One list for each value of the field, sorted by these columns, the best last."""
        if not self._rows.size:
            return []
        order = np.lexsort((*columns, table[:, field]))[::-1]
        keys, values = self._groups.keys[self._rows[order]].tolist(), table[order, field]
        starts = [0, *((values[1:] != values[:-1]).nonzero()[0] + 1).tolist(), len(keys)]
        return [keys[start:end] for start, end in pairwise(starts)]


def rank_columns(table: Ints) -> tuple[Ints, ...]:
    """For `np.lexsort`."""
    return table[:, t.JOB], table[:, t.TURN], table[:, t.STANDING], -table[:, t.PRIORITY]
