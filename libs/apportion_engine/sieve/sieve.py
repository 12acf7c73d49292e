"""The one interface to the sieve. Each answer is for the state as it is then, with a session's tentative changes."""

from collections.abc import Collection, Sequence
from functools import cached_property
from importlib import import_module
from types import ModuleType

import numpy as np

from apportion_engine.arrays import Ints
from apportion_engine.model.columns import GPU
from apportion_engine.model.entities import Allocation, Job, Node
from apportion_engine.model.shapes import Shape
from apportion_engine.model.state import State
from apportion_engine.session import Session
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.groups import GroupArrays, Shortlist
from apportion_engine.sieve.nodes import NodeArrays
from apportion_engine.sieve.queues import QueueArrays
from apportion_engine.sieve.runs import RunArrays
from apportion_engine.sieve.tables import Moves, Way

_RUNS_PER_STEP = 200  # Looking at so many takes as long as one step of `Session.work`.
_NO_RUNS, _NO_ORDER = np.zeros((1, t.RUN_FIELDS), np.int64), np.zeros(0, np.int64)


class Sieve:
    """It belongs to one state, and builds each of its arrays when that is first needed.

    `max_work` is `SearchLimits.runs_per_sifting`.
    """

    def __init__(self, state: State, max_work: int = 1 << 62) -> None:
        self._state, self._max_work = state, max_work
        self._layout: object = None

    def fitting(self, session: Session, counts_stopping_as_free: bool) -> Shortlist:
        """The groups whose increment could be admitted, and fit in free resources."""

        def sift(rows: Ints) -> Ints:
            room, work = self._arrays(session, Way.FREE, counts_stopping_as_free)
            return rows[: self._kernels.sift_fitting(room, work, self._groups.table, rows)]

        return Shortlist(self._current(), self._groups.all_rows(), sift)

    def hopeful(self, session: Session, way: Way, moves: Moves, newest: int = 0) -> Shortlist:
        """The groups whose increment could start if it took all that this way allows.

        With `newest`, only among so many: those whose first jobs came last.
        """

        def sift(rows: Ints) -> Ints:
            room, work = self._arrays(session, way, True)
            setting, movers = self._setting(session, moves), np.empty(len(work.order), np.int64)
            passed = self._kernels.sift_hopeful(room, work, setting, self._groups.table, rows, int(way), movers)
            session.work += room.counters.item(t.WORK) // _RUNS_PER_STEP
            return rows[:passed]

        return Shortlist(self._current(), self._groups.oldest_first()[-newest:], sift)

    def due_a_hold(self, session: Session, page: slice | None) -> list[Job]:
        """By rank, the first jobs of the groups that could get a hold. With `page`, only among those of such ranks."""
        groups = self._current()
        rows = groups.oldest_first()
        rows = groups.in_rank_order(rows)[page].copy() if page else rows
        if not rows.size:
            return []
        groups.note_waits(rows)
        room, work = self._arrays(session, Way.HOLD, True)
        rows = rows[: self._kernels.sift_due_a_hold(room, work, self._setting(session), groups.table, rows)]
        ids = groups.table[groups.in_rank_order(rows), t.JOB].tolist() if rows.size else []
        return [self._state.jobs[id] for id in ids]

    def may_fit(self, shapes: Sequence[Shape], counts_stopping_as_free: bool) -> list[int]:
        """For each shape: 0 if no replica fits in free resources, and otherwise 1."""
        self._current()
        requests = np.array([fit.row for fit in map(self._state.layout.fit, shapes)], np.int64)
        self._kernels.fit_somewhere(self._room(counts_stopping_as_free), requests)
        answers: list[int] = requests.tolist()
        return answers

    def everything(self) -> Shortlist:
        return Shortlist(self._current(), self._groups.oldest_first(), lambda rows: rows)

    def nodes_but_for_overtakers(self, session: Session, job: Job) -> list[Node]:
        """Those that could take a replica once the job's overtakers have ended, the nearest to free first."""
        row = self._current().row_for(job)
        room, work = self._arrays(session, Way.HOLD, True)
        self._kernels.count_but_for_overtakers(room, work, row)
        session.work += (len(work.order) + room.counters.item(t.WORK)) // _RUNS_PER_STEP
        overtakers = room.nodes[:, t.TAKEN]
        if not overtakers[room.is_usable[: len(overtakers)]].any():
            return []
        rows = room.nodes[:, t.COUNT].nonzero()[0]
        rows = rows[np.lexsort((overtakers[rows], -room.free[rows, t.ACTUAL, GPU]))]
        return list(map(session.layout.rows.__getitem__, rows.tolist()))

    def take_in_order(
        self,
        session: Session,
        job: Job,
        way: Way,
        min_nodes: int,
        moves: Moves,
        without: Collection[Allocation] = (),
        instead: Shape | None = None,
    ) -> list[tuple[Allocation, bool]]:
        """Count allocations as gone, in victim order, until the increment fits and `min_nodes` nodes have more room.

        Returns those that are on such nodes, each with whether one more replica fits with it. If the increment does
        not fit even without all that the job may take, it returns none. With `instead`, it makes room for that shape.
        """
        row = self._current().row_for(job)
        wanted = (session.layout.fit(instead).row, 1) if instead else (row.item(t.REQUEST), row.item(t.INCREMENT))
        room, work = self._arrays(session, way, True)
        out, setting = np.empty(len(work.order), np.int64), self._setting(session, moves)
        with self._runs.protecting(without):
            count = self._kernels.walk(room, work, setting, row, int(way), *wanted, min_nodes, out)
        session.work += room.counters.item(t.WORK) // _RUNS_PER_STEP
        return [(self._runs.allocation_at[max(run, ~run)], run < 0) for run in out[:count].tolist()]

    @cached_property
    def _kernels(self) -> ModuleType:
        return import_module(f"{__package__}.entries")

    def _current(self) -> GroupArrays:
        state = self._state
        if self._layout is not state.layout:
            self._layout, self._queues = state.layout, QueueArrays(state)
            self._groups = GroupArrays(state, self._queues.number)
            self._runs = RunArrays(state, self._kernels, self._queues.number)
            self._free_now = NodeArrays(state, self._kernels, Node.free_now)
            self._free_later = NodeArrays(state, self._kernels, Node.free_later)
        self._queues.update_tree()
        return self._groups

    def _arrays(self, session: Session, way: Way, counts_stopping_as_free: bool) -> tuple[t.Room, t.Work]:
        queues, runs, order = self._queues, _NO_RUNS, _NO_ORDER
        queues.update_usage()
        if way is not Way.FREE:
            queues.update_shares(session.shares)
            order, runs = self._runs.order(queues.tree), self._runs.table
        work = t.Work(queues.queues, queues.tree, queues.top_down, queues.heaps, queues.columns, runs, order)
        return self._room(counts_stopping_as_free), work

    def _room(self, counts_stopping_as_free: bool) -> t.Room:
        return (self._free_later if counts_stopping_as_free else self._free_now).current()

    def _setting(self, session: Session, moves: Moves = Moves.NONE) -> t.Setting:
        settings = self._state.settings
        mode = settings.in_quota_reclaim
        return t.Setting(
            session.now_ms,
            settings.hold_after_ms,
            mode != "disabled",
            mode == "strictPriority",
            int(moves),
            self._max_work,
        )
