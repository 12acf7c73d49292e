"""The one interface to the sieve. Each answer is for the state as it is then, with a session's tentative changes."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from importlib import import_module
from itertools import pairwise
from math import inf
from types import ModuleType
from typing import NamedTuple

import numpy as np

from apportion_engine.arrays import Ints
from apportion_engine.model.columns import GPU
from apportion_engine.model.ends import Patience
from apportion_engine.model.entities import NEVER, Allocation, Job, Node
from apportion_engine.model.layout import ClassNodes, Fences
from apportion_engine.model.layout import request_rows as rq
from apportion_engine.model.shapes import Shape
from apportion_engine.model.state import State
from apportion_engine.session import Session
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.groups import GroupArrays, Shortlist
from apportion_engine.sieve.lines import Lines
from apportion_engine.sieve.nodes import FreeOn, NodeArrays
from apportion_engine.sieve.passes import Passes
from apportion_engine.sieve.queues import QueueArrays
from apportion_engine.sieve.runs import RunArrays
from apportion_engine.sieve.tables import Moves, Way

_RUNS_PER_STEP = 200  # Looking at so many takes as long as one step of `Session.work`.
_FAILED_SLOTS = 509
_NO_RUNS, _NO_ORDER = np.zeros((1, t.RUN_FIELDS), np.int64), np.zeros(0, np.int64)


class Only(NamedTuple):
    """A job is *open ended* if it has no time limit, or saves checkpoints."""

    for_ms: int = NEVER
    preemptible: bool = False
    open_ended: bool = False


class Thrift(NamedTuple):
    """The two bounds on lost work that a `Preemptor` has."""

    most_loss: float = inf
    patience: Patience | None = None


_ANY_LOSS = Thrift()


class Sieve:
    """It belongs to one state, and builds each of its arrays when that is first needed.

    `max_work` is `SearchLimits.runs_per_sifting`.
    """

    def __init__(self, state: State, max_work: int = 1 << 62) -> None:
        self._state, self._max_work = state, max_work
        self._layout: object = None

    def fitting(self, session: Session, counts_stopping_as_free: bool) -> Shortlist:
        """The groups whose increment could be admitted, and fit in free resources."""

        free_on = Node.free_later if counts_stopping_as_free else Node.free_now
        return self._fitting(session, self._current().all_rows(), free_on)

    def idle_in_holds(self) -> list[Node]:
        """The nodes on which holds keep GPUs idle."""
        self._current()
        free, unheld = (self._nodes(it).current().free for it in (Node.free_later, Node.free_but_for_holds))
        rows = self._state.layout.rows
        is_idle = unheld[: len(rows), t.ACTUAL, GPU] > np.maximum(free[: len(rows), t.ACTUAL, GPU], 0)
        return list(map(rows.__getitem__, is_idle.nonzero()[0].tolist()))

    def fitting_but_for_holds(self, session: Session, gaps: Sequence[tuple[int, int]], only: Only) -> Shortlist:
        """As `fitting`, if nothing were held.

        Of held GPUs, a job gets only the `gaps`: thousandths of a GPU, each with the longest limit and grace it allows.
        """
        rows = self._current().oldest_first()
        table, room = self._groups.table[rows], self._nodes(Node.free_later).current()
        lengths = table[:, t.TIME_LIMIT] + table[:, t.GRACE]
        longest, gpus = np.array(sorted(gaps), np.int64).reshape(-1, 2).T
        unheld = np.maximum(room.free[: len(room.nodes), t.ACTUAL, GPU], 0).sum()
        most = np.append(gpus[::-1].cumsum()[::-1], 0)[longest.searchsorted(lengths)] + unheld
        request = room.requests[table[:, t.REQUEST]]
        may_fit = request[:, rq.ESTIMATE, GPU] * (request[:, rq.UNIT, GPU] == rq.FIXED) * table[:, t.INCREMENT] <= most
        is_wanted = (lengths <= only.for_ms) & (table[:, t.PREEMPTIBLE] >= only.preemptible)
        is_wanted &= (table[:, t.SAVES_WORK] | (table[:, t.TIME_LIMIT] == t.NO_LIMIT)) >= only.open_ended
        return self._fitting(session, rows[may_fit & is_wanted], Node.free_but_for_holds)

    def _fitting(self, session: Session, rows: Ints, free_on: FreeOn) -> Shortlist:
        def sift(rows: Ints, closed: Fences) -> Ints:
            room, work = self._arrays(session, Way.FREE, free_on, closed)
            with_holds = free_on is not Node.free_but_for_holds
            return rows[: self._kernels.sift_fitting(room, work, self._groups.table, rows, with_holds)]

        return Shortlist(
            self._groups, rows, partial(self._passes.by_closed_nodes, session, sift, self._state.classes.limited)
        )

    def hopeful(self, session: Session, way: Way, moves: Moves, newest: int = 0) -> Shortlist:
        """The groups whose increment could start if it took all that this way allows.

        With `newest`, only among so many: those whose first jobs came last.
        """

        def sift(rows: Ints, closed: Fences) -> Ints:
            room, work = self._arrays(session, way, Node.free_later, closed)
            setting, movers = self._setting(session, moves, closed), np.empty(len(work.order), np.int64)
            if _has_a_reservation(closed):  # A move to a closed node frees something in total.
                work.columns[t.VARIES] = True
            passed = self._kernels.sift_hopeful(
                room, work, setting, self._groups.table, rows, int(way), movers, np.full(_FAILED_SLOTS, -1)
            )
            session.work += room.counters.item(t.WORK) // _RUNS_PER_STEP
            return rows[:passed]

        rows = self._current().oldest_first()[-newest:]
        if self._state.ends.quiet_ms(session.now_ms) < self._state.settings.max_patience_ms:
            self._groups.note_waits(rows)
        classes = self._state.classes
        claims = classes.limited if way is Way.PREEMPT else classes.trees if way >= Way.RECLAIM else ()
        in_one = partial(self._passes.by_closed_nodes, session, sift, ())
        return Shortlist(self._groups, rows, partial(self._passes.in_any_class, session, in_one, claims))

    def due_a_hold(self, session: Session, page: slice | None) -> list[Job]:
        """In turn, the first jobs of the groups that could get a hold. With `page`, only among those of such ranks."""
        groups = self._current()
        rows = groups.oldest_first()
        rows = groups.in_rank_order(rows)[page].copy() if page else rows
        rows = self._lines.within_caps(groups.table, rows)
        if not rows.size:
            return []
        groups.note_waits(rows)
        room, work = self._arrays(session, Way.HOLD, Node.free_later)
        rows = rows[: self._kernels.sift_due_a_hold(room, work, self._setting(session), groups.table, rows)]
        table = groups.table[rows]
        return [self._state.jobs[id] for id in table[np.lexsort(groups.turn_columns(table)), t.JOB].tolist()]

    def first_within_fair_share(self, session: Session) -> Iterator[Iterator[Job]]:
        """For each leaf, in turn: the first jobs of its groups that could get a hold once they have waited."""
        rows = self._current().oldest_first()
        rows = self._lines.within_caps(self._groups.table, rows)
        room, work = self._arrays(session, Way.FREE, Node.free_later)
        self._queues.amounts(None, session.shares)
        rows = rows[: self._kernels.sift_within_fair_share(room, work, self._groups.table, rows)]
        table = self._groups.table[rows]
        table = table[np.lexsort((*self._groups.turn_columns(table), table[:, t.LEAF]))]
        starts = np.flatnonzero(np.diff(table[:, t.LEAF], prepend=-1)).tolist()
        for start, end in pairwise([*starts, len(rows)]):
            yield (self._state.jobs[table.item(at, t.JOB)] for at in range(start, end))

    def nodes_with_room(
        self, session: Session, job: Job, but_for_holds: bool = False, with_reserved: bool = False
    ) -> list[Node]:
        """Those on which a replica may fit, once the stopping ones have exited."""
        self._current()
        request = session.layout.fit(job.shape).row
        room = self._nodes(Node.free_but_for_holds if but_for_holds else Node.free_later).without(
            session.other_classes if with_reserved else session.access(job).barred
        )
        self._kernels.count_on_each_node(room, request)
        session.work += len(room.nodes) // _RUNS_PER_STEP
        return list(map(session.layout.rows.__getitem__, room.nodes[:, t.COUNT].nonzero()[0].tolist()))

    def may_fit(self, shapes: Sequence[Shape], counts_stopping_as_free: bool) -> list[int]:
        """For each shape: 0 if no replica fits in free resources, and otherwise 1."""
        self._current()
        requests = np.array([fit.row for fit in map(self._state.layout.fit, shapes)], np.int64)
        self._kernels.fit_somewhere(
            self._nodes(Node.free_later if counts_stopping_as_free else Node.free_now).current(), requests
        )
        answers: list[int] = requests.tolist()
        return answers

    def everything(self) -> Shortlist:
        return Shortlist(self._current(), self._groups.oldest_first(), lambda rows: rows)

    def nodes_but_for_overtakers(self, session: Session, job: Job) -> list[Node]:
        """Those that could take a replica once the job's overtakers have ended, the nearest to free first."""
        row = self._current().row_for(job)
        room, work = self._arrays(session, Way.HOLD, Node.free_later, session.access(job).barred)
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
        thrift: Thrift = _ANY_LOSS,
    ) -> list[tuple[Allocation, bool]]:
        """Count allocations as gone, in victim order, until the increment fits and `min_nodes` nodes have more room.

        Returns those that are on such nodes, each with whether one more replica fits with it. If the increment does
        not fit even without all that the job may take, it returns none. With `instead`, it makes room for that shape.
        """
        row = self._current().row_for(job)
        wanted = (session.layout.fit(instead).row, 1) if instead else (row.item(t.REQUEST), row.item(t.INCREMENT))
        room, work = self._arrays(session, way, Node.free_later, session.access(job).barred)
        out, setting = np.empty(len(work.order), np.int64), self._setting(session, moves, session.access(job).barred)
        work.columns[t.THRIFT][: t.THRIFT_FIELDS] = thrift.most_loss, *(thrift.patience or (0, 0, inf))
        with self._runs.protecting(without):
            count = self._kernels.walk(room, work, setting, row, int(way), *wanted, min_nodes, out)
        return self._taken(session, room, out[:count])

    def take_by_loss(
        self,
        session: Session,
        job: Job,
        way: Way,
        min_nodes: int,
        usual: Collection[Allocation],
        without: Collection[Allocation],
        thrift: Thrift = _ANY_LOSS,
    ) -> list[tuple[Allocation, bool]]:
        """As `take_in_order`, those that lose least first. `usual` is what that has given."""
        row = self._current().row_for(job)
        room, work = self._arrays(session, way, Node.free_later, session.access(job).barred)
        setting, usual_rows = (
            self._setting(session, Moves.TO_WHAT_IS_FREE, session.access(job).barred),
            np.array(self._runs.rows_of(usual), np.int64),
        )
        keys, out = np.empty(len(work.runs)), np.empty(len(work.order), np.int64)
        work.columns[t.THRIFT][: t.THRIFT_FIELDS] = thrift.most_loss, *(thrift.patience or (0, 0, inf))
        with self._runs.protecting(without):
            count = self._kernels.walk_by_loss(room, work, setting, row, int(way), min_nodes, usual_rows, keys, out)
        return self._taken(session, room, out[:count])

    def _taken(self, session: Session, room: t.Room, runs: Ints) -> list[tuple[Allocation, bool]]:
        session.work += room.counters.item(t.WORK) // _RUNS_PER_STEP
        return [(self._runs.allocation_at[max(run, ~run)], run < 0) for run in runs.tolist()]

    @cached_property
    def _kernels(self) -> ModuleType:
        return import_module(f"{__package__}.entries")

    def _current(self) -> GroupArrays:
        state = self._state
        if self._layout is not state.layout:
            self._layout, self._queues = state.layout, QueueArrays(state)
            self._lines = Lines(state)
            self._groups = GroupArrays(state, self._queues.number, self._lines)
            self._runs = RunArrays(state, self._kernels, self._queues.number, self._lines)
            self._passes = Passes(self._groups, self._queues)
            self._node_arrays: dict[FreeOn, NodeArrays] = {}
        self._queues.update_tree()
        return self._groups

    def _arrays(self, session: Session, way: Way, free_on: FreeOn, closed: Fences = ()) -> tuple[t.Room, t.Work]:
        queues, runs, order = self._queues, _NO_RUNS, _NO_ORDER
        amounts = queues.amounts(session.gpu_class, None if way is Way.FREE else session.shares)
        if way is not Way.FREE:
            order, runs = self._runs.order(queues.tree), self._runs.table
        work = t.Work(amounts, queues.tree, queues.top_down, queues.heaps, queues.columns, runs, order)
        return self._nodes(free_on).without(closed), work

    def _nodes(self, free_on: FreeOn) -> NodeArrays:
        if free_on not in self._node_arrays:
            self._node_arrays[free_on] = NodeArrays(self._state, self._kernels, free_on)
        return self._node_arrays[free_on]

    def _setting(self, session: Session, moves: Moves = Moves.NONE, closed: Fences = ()) -> t.Setting:
        """The kernels do not see the `closed` nodes, though a victim may move to reserved ones."""
        moves = Moves.ANYWHERE if moves and _has_a_reservation(closed) else moves
        settings = self._state.settings
        mode = settings.in_quota_reclaim
        return t.Setting(
            session.now_ms,
            settings.hold_after_ms,
            mode != "disabled",
            mode == "strictPriority",
            -1 if settings.max_move_loss_ms is None else settings.max_move_loss_ms,
            self._state.ends.quiet_ms(session.now_ms),
            settings.max_patience_ms,
            self._state.are_jobs_patient(session.now_ms),
            int(moves),
            self._max_work,
        )


def _has_a_reservation(fences: Fences) -> bool:
    return not all(isinstance(each, ClassNodes) for each in fences)
