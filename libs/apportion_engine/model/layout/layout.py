"""The `Fit` of every shape, kept up to date as nodes come, change and go.

Whether a job could ever fit is a count over the empty nodes. Each shape is counted from the first row on, and only as
far as needed, which is a few rows for most. So a node's change costs one array operation over the shapes whose count
includes that node, and nothing for the others.
"""

from collections.abc import Iterable, Mapping
from itertools import count

import numpy as np

from apportion.amounts import GPU_MEMORY
from apportion_engine.arrays import Ints, RowNumbers, with_room
from apportion_engine.model.columns import CPU, GPU, Charge, Columns, plus
from apportion_engine.model.entities import Job, Node
from apportion_engine.model.layout import request_rows as rows
from apportion_engine.model.layout.fit import Fit
from apportion_engine.model.layout.matches import EXCLUDED, NOWHERE, Wanted
from apportion_engine.model.layout.node_table import NodeTable
from apportion_engine.model.layout.request_rows import AMOUNT, EMPTY, ESTIMATE, INFO, MATCH, UNIT, Resolved
from apportion_engine.model.layout.reserved import ReservedNodes
from apportion_engine.model.requests import Offers
from apportion_engine.model.shapes import Shape

COUNTED, _NEEDED, _NODES_SEEN, _COUNT_FIELDS = range(4)
_FIRST_STEP, _MAX_PAIRS = 4, 1 << 18
_MAX_RESOLVED_KINDS = 1 << 17
_MIN_FITS_TO_SWEEP = 64


class Layout(NodeTable):
    """`requests` and `counts` have a row for each `Fit`.

    `counts[row, COUNTED]` is exact, or else at least as many replicas as anyone has asked `could_ever_fit` about.
    """

    def __init__(self, nodes: Iterable[Node], columns: Columns) -> None:
        super().__init__(columns)
        self.requests = np.zeros((1, rows.REQUEST_FIELDS, self.width), np.int64)
        self.counts = np.zeros((1, _COUNT_FIELDS), np.int64)
        self._fits: dict[Shape, Fit] = {}
        self._fit_at: dict[int, Fit] = {}
        self._row_numbers, self._serials = RowNumbers(), count(1)
        self._uncounted: list[int] = []
        self._resolved: dict[Fit, Resolved] = {}  # The latest few.
        self._sweep_at = _MIN_FITS_TO_SWEEP
        self.reserved = ReservedNodes(self)
        for node in nodes:
            self._write(node, node.spec)
        self._sum_up()

    def fit(self, shape: Shape) -> Fit:
        return self._fits.get(shape) or self._add(shape)

    def estimate(self, job: Job) -> Charge:
        """What the job's next increment counts as, until its nodes are known."""
        increment, estimate = job.increment, self.fit(job.shape).estimate
        return estimate if increment == 1 else tuple([(column, amount * increment) for column, amount in estimate])

    def estimated_gpus(self, job: Job) -> int:
        return dict(self.estimate(job)).get(GPU, 0)

    def update(self, changed: Mapping[Node, bool]) -> list[Shape]:
        """Take in these nodes, each with whether it is still there.

        Returns the shapes whose estimate has changed, or an answer of whose `could_ever_fit` may have.
        """
        offers, counts = self.offers, self.counts[: self._row_numbers.end]
        before = np.minimum(counts[:, COUNTED], counts[:, _NEEDED])
        for node, is_there in changed.items():
            if (row := self.row_of(node)) is not None:
                seen_by = np.flatnonzero(counts[:, _NODES_SEEN] > row)
                counts[seen_by, COUNTED] -= self._count_on(seen_by, row, row + 1)
                self._write(node, node.spec if is_there else None)
                counts[seen_by, COUNTED] += self._count_on(seen_by, row, row + 1)
            elif is_there:
                self._write(node, node.spec)
        self._sum_up()
        self._resolved.clear()
        self._count_further(np.arange(len(counts)))
        recounted = self._fits_at(np.minimum(counts[:, COUNTED], counts[:, _NEEDED]) != before)
        for fit in recounted:
            fit.forget_count()
        estimated = self._fits_at(self._depends_on_change(offers)) if offers is not self.offers else []
        for fit in estimated:
            fit.update_estimate()
            self.requests[fit.row, ESTIMATE] = plus([0] * self.width, fit.estimate)
        return [fit.shape for fit in (*recounted, *estimated)]

    def forget_unused_shapes(self) -> None:
        """It does nothing until their number has doubled, so it may be called for every job that ends."""
        if len(self._fits) >= self._sweep_at:
            for shape in [shape for shape in self._fits if not shape.jobs]:
                row = self._fits.pop(shape).row
                self._row_numbers.give_back(self._fit_at.pop(row).row)
                self.counts[row] = self.requests[row] = 0
            self.matches.keep_only({fit.match for fit in self._fits.values()})
            self._resolved.clear()
            self.version += 1  # The numbers of rows and matches will be used again.
            self._sweep_at = 2 * len(self._fits) + _MIN_FITS_TO_SWEEP

    def count_when_empty(self, fit: Fit, enough: int) -> int:
        """All new shapes are counted together, so make their `Fit`s before asking about any."""
        counted, needed, nodes_seen = self.counts[fit.row].tolist()
        if enough > needed:
            self.counts[fit.row, _NEEDED] = enough
        if counted < enough and nodes_seen < len(self.rows):
            self._count_further(np.unique([fit.row, *self._uncounted]))
            self._uncounted.clear()
        return int(self.counts.item(fit.row, COUNTED))

    def resolve_on_kinds(self, fit: Fit) -> Resolved:
        if fit not in self._resolved:
            if len(self._resolved) * len(self.kinds) > _MAX_RESOLVED_KINDS:
                del self._resolved[next(iter(self._resolved))]
            kinds, request = self.kind_rows[: len(self.kinds)], self.requests[fit.row]
            requests = np.broadcast_to(request, (len(kinds), *request.shape))
            options = (rows.resolve(requests, kinds, pooled) for pooled in (True, False))
            resolved = self._resolved[fit] = Resolved(*(np.stack(it, axis=1) for it in zip(*options, strict=True)))
            is_open = np.zeros((len(kinds), 1), np.bool_)
            is_open[self.kinds_among(self.ranks(request[INFO, MATCH]) != EXCLUDED)] = True
            np.logical_and(resolved.possible, is_open, out=resolved.possible)
        return self._resolved[fit]

    def _add(self, shape: Shape) -> Fit:
        request, row, zeros = shape.request, self._row_numbers.take(), [0] * self.width
        match = self.matches.number(Wanted(request.require, request.prefer, request.has_command))
        fit = self._fits[shape] = self._fit_at[row] = Fit(self, self, shape, row, match)
        asked = rows.amounts_and_units(request, self.columns)
        info = [match if asked else NOWHERE, request.shared_cpu, next(self._serials), *zeros[3:]]
        self.requests, self.counts = with_room(self.requests, row + 1), with_room(self.counts, row + 1)
        self.requests[row] = *(asked or (zeros, zeros)), plus(zeros, fit.estimate), info
        self.counts[row, _NEEDED] = 1
        self._uncounted.append(row)
        return fit

    def _fits_at(self, is_chosen: np.ndarray) -> list[Fit]:
        return [self._fit_at[row] for row in np.flatnonzero(is_chosen).tolist()]

    def _depends_on_change(self, before: Offers) -> np.ndarray:
        """By row: whether its estimate depends on something in which the offers have changed."""
        now, units = self.offers, self.requests[: self._row_numbers.end, UNIT]
        resized = [before.smallest.get(name) != now.smallest.get(name) for name in self.columns.names]
        offered = [(name in before.somewhere) != (name in now.somewhere) for name in self.columns.names]
        depends: np.ndarray = ((units == rows.PERCENT) & resized | (units == rows.IF_OFFERED) & offered).any(axis=1)
        if before.smallest.get(GPU_MEMORY) != now.smallest.get(GPU_MEMORY):
            depends |= units[:, GPU] == rows.BYTES_OF_A_GPU
        info = self.requests[: len(units), INFO]  # One that fits nowhere has no units to tell by.
        depends |= (info[:, MATCH] == NOWHERE) & (info[:, rows.SERIAL] > 0)
        return depends

    def _count_further(self, shapes: Ints) -> None:
        """Count each of these on more and more nodes, until it has what is needed or has seen them all."""
        counts = self.counts
        while True:
            counted, needed, nodes_seen = counts[shapes].T
            is_short = (counted < needed) & (nodes_seen < len(self.rows))
            if not (shapes := shapes[is_short]).size:
                return
            start = int(nodes_seen[is_short].min())
            end = min(max(4 * start, _FIRST_STEP), len(self.rows))
            behind = shapes[nodes_seen[is_short] == start]
            step = max(_MAX_PAIRS // (end - start), 1)
            for some in (behind[at : at + step] for at in range(0, len(behind), step)):
                counts[some, COUNTED] += self._count_on(some, start, end)
            counts[behind, _NODES_SEEN] = end

    def _count_on(self, shapes: Ints, start: int, end: int) -> Ints:
        """How many replicas of each shape the nodes from `start` to before `end` fit together."""
        total, requests, kinds = (
            np.zeros(len(shapes), np.int64),
            self.requests[shapes],
            self.kind_rows[self.kind_of[start:end]],
        )
        may_fit = (self.matches.ranks[requests[:, INFO, MATCH], start:end] != EXCLUDED) & self.is_usable[start:end]
        if may_fit.size > _FIRST_STEP * len(shapes):  # A long way, so they are probably too large for most nodes.
            fixed = requests[:, AMOUNT] * (requests[:, UNIT] == rows.FIXED)
            fixed[:, CPU] *= 1 - requests[:, INFO, rows.SHARED_CPU]
            for column in np.flatnonzero(fixed.any(axis=0)):
                may_fit &= fixed[:, column, None] <= kinds[:, EMPTY, column]
        of_shape, of_node = may_fit.nonzero()
        if of_shape.size:
            np.add.at(total, of_shape, rows.count_when_empty(requests[of_shape], kinds[of_node]))
        return total
