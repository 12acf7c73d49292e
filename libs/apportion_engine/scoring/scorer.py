"""The one interface to scoring. It keeps a table of scores in step with a state."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import islice
from typing import TypeVar, cast

from apportion_engine.model.entities import Binding, Node
from apportion_engine.model.layout import Layout
from apportion_engine.model.shapes import Shape
from apportion_engine.model.state import State
from apportion_engine.scoring.arrays import Kernels
from apportion_engine.scoring.backends import Backend, Scoring, choose_backend, first_line
from apportion_engine.scoring.crossover import MAX_SHAPES, Clock, timed
from apportion_engine.scoring.mix import Mix, Needs, count_needs, expected_mix
from apportion_engine.scoring.table import MAX_ASKS, Ask, Table

__all__ = ["MAX_ASKS", "Ask", "Scorer"]

T = TypeVar("T")


class Scorer:
    """With `counts_stopping_as_free`, it also offers resources that stopping replicas have yet to give up.

    `backend` is where it last scored. Under `auto` it needs a `clock` to find out that a GPU is faster. If that GPU
    later fails, it goes on with the same decisions on the CPU, and `problem` says why.
    """

    def __init__(
        self, state: State, scoring: Scoring, *, counts_stopping_as_free: bool = False, clock: Clock | None = None
    ) -> None:
        self._state, self._scoring, self._clock = state, scoring, clock
        self.counts_stopping_as_free = counts_stopping_as_free
        self._free_on = Node.free_later if counts_stopping_as_free else Node.free_now
        self.backend: Backend = "cpu"
        self.problem: str | None = None
        self._table: Table | None = None
        self._offered: list[Binding] = []  # What the table has counted as taken, whether the caller took it or not.
        self._mix: Mix | None = None
        self._version = -1  # Of the layout, when the mix was made.
        self._needs = Needs()
        self._needs_for: tuple[Layout, str] | None = None
        self._needs_until = 0, 0  # The jobs ever added, and the layout's version.
        self._gpu_is_faster: dict[tuple[int, int], bool] = {}  # By the powers of two of the nodes and the shapes.

    def fitting(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes of which one replica fits on some node."""
        found: list[Shape] = []
        for start in range(0, len(shapes) if self._state.layout.nodes else 0, MAX_ASKS):
            some = shapes[start : start + MAX_ASKS]
            fits = self._ask(partial(Table.fitting, asks=[Ask(shape) for shape in some]))
            found += [shape for shape, fit in zip(some, fits, strict=True) if fit]
        return found

    def place(self, asks: Sequence[tuple[Ask, int]]) -> list[Binding]:
        """Where so many replicas of each ask would go, in order, up to the first that does not fit."""
        if not self._state.layout.nodes:
            return []
        self._offered = self._ask(lambda table: table.place([ask for ask, _ in asks], [count for _, count in asks]))
        return self._offered

    def has_scores_for(self, ask: Ask) -> bool:
        return self._table is not None and self._table.has(ask)

    def _ask(self, question: Callable[[Table], T]) -> T:
        try:
            return question(self._current_table())
        except Exception as error:  # CuPy's errors share no narrower base, and any other will recur on the CPU.
            self._table = None  # It may have counted replicas as placed that nobody has heard of.
            if self.backend == "cpu" or self._scoring != "auto":
                raise
            self._scoring, self.problem = "cpu", f"the GPU failed ({first_line(error)})"
        return question(self._current_table())

    def _current_table(self) -> Table:
        state, layout, policy = self._state, self._state.layout, self._state.settings.placement
        changed = state.changed_nodes.take(self) or set()
        if self._offered:
            changed.update(node for node, _, _ in self._offered)
            self._offered = []
        if not self._needs_last(layout, policy):
            self._needs = count_needs(layout, state.jobs.shapes.values() if policy == "defrag" else ())
            self._needs_for, self._mix, few = (layout, policy), None, len(layout.nodes) // 16
            # New needs rescore everything, so they wait until a good part of the jobs or of the nodes is new.
            self._needs_until = state.jobs_ever_added + max(len(state.jobs) // 2, few), layout.version + few
        if self._mix is None or self._version != layout.version:
            self._table, self._mix, self._version = None, expected_mix(layout, self._needs), layout.version
        if self._table is None:
            self.backend = choose_backend(self._scoring, len(layout.nodes))
            if self._scoring == "auto" and self.backend == "gpu" and not self._gpu_proves_faster():
                self.backend = "cpu"
            self._table = self._build(self.backend)
        elif changed:
            self._table.load(changed)
        return self._table

    def _needs_last(self, layout: Layout, policy: str) -> bool:
        jobs, version = self._needs_until
        is_recent = self._state.jobs_ever_added <= jobs and layout.version <= version
        return self._needs_for == (layout, policy) and (is_recent or policy != "defrag")

    def _build(self, backend: Backend) -> Table:
        assert self._mix
        kernels = cast(Kernels, import_module(f"{__package__}.{backend}"))
        return Table(kernels, self._state.layout, self._state.settings.placement, self._mix, self._free_on)

    def _gpu_proves_faster(self) -> bool:
        layout, asks = self._state.layout, [Ask(it) for it in islice(self._state.jobs.shapes.values(), MAX_SHAPES)]
        size = len(layout.nodes).bit_length(), len(asks).bit_length()
        if size not in self._gpu_is_faster and self._clock and asks:
            gpu = timed(partial(self._build, "gpu"), layout, asks, self._clock)
            self._gpu_is_faster[size] = gpu.beat(timed(partial(self._build, "cpu"), layout, asks, self._clock))
        return self._gpu_is_faster.get(size, False)
