"""The one interface to scoring. It keeps a table in step with a state."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import islice
from typing import TypeVar, cast

from apportion_engine.model.jobs import Place, Shape
from apportion_engine.model.nodes import Node, Room
from apportion_engine.model.state import State
from apportion_engine.scoring import Path, Scoring, choose, first_line
from apportion_engine.scoring.arrays import Kernels
from apportion_engine.scoring.crossover import MOST_SHAPES, Clock, timed
from apportion_engine.scoring.mix import Mix, expected_mix
from apportion_engine.scoring.table import MOST_ASKS, Ask, Table

__all__ = ["MOST_ASKS", "Ask", "Scorer"]

T = TypeVar("T")


class Scorer:
    """A state has one scorer. With `wait_for_room`, it also uses room that stopping replicas have yet to leave.

    `path` is where it last scored. Under `auto` it needs a `clock` to find that a GPU is faster. If that then fails, it
    answers from the CPU from then on, with the decisions that the GPU would have made, and `problem` says why.
    """

    def __init__(
        self, state: State, scoring: Scoring, *, wait_for_room: bool = False, clock: Clock | None = None
    ) -> None:
        self._state, self._scoring = state, scoring
        self._room_of = _room_to_come if wait_for_room else Node.room_now
        self.path: Path = "cpu"
        self.problem: str | None = None
        self._table: Table | None = None
        self._mix: Mix | None = None
        self._built_for: tuple[object, str] | None = None
        self._mix_lasts_until = 0
        self._clock = clock
        self._gpu_is_faster: dict[tuple[int, int], bool] = {}  # By the powers of two of the nodes and the shapes.

    def fitting(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Those of which one replica fits somewhere."""
        found: list[Shape] = []
        for start in range(0, len(shapes) if self._state.layout.nodes else 0, MOST_ASKS):
            some = shapes[start : start + MOST_ASKS]
            fits = self._ask(partial(Table.fitting, asks=[Ask(shape) for shape in some]))
            found += [shape for shape, fit in zip(some, fits, strict=True) if fit]
        return found

    def place(self, steps: Sequence[tuple[Ask, int]]) -> list[Place]:
        """Where so many replicas of each ask would go, in order, up to the first that does not fit."""
        if not self._state.layout.nodes:
            return []
        spots = self._ask(lambda table: table.place([ask for ask, _ in steps], [count for _, count in steps]))
        # The table has taken this room. Reading those nodes again gives back whatever the caller does not take too.
        self._state.changed_nodes.update(node for node, _, _ in spots)
        return spots

    def _ask(self, question: Callable[[Table], T]) -> T:
        try:
            return question(self._current_table())
        except Exception as error:  # CuPy's errors share no narrower base, and any other will recur on the CPU.
            self._table = None  # It may have taken room for spots that nobody has heard of.
            if self.path == "cpu" or self._scoring != "auto":
                raise
            self._scoring, self.problem = "cpu", f"the GPU failed ({first_line(error)})"
        return question(self._current_table())

    def _current_table(self) -> Table:
        state, layout, policy = self._state, self._state.layout, self._state.settings.placement
        mix_is_old = policy == "defrag" and state.jobs_added > self._mix_lasts_until
        if self._mix is None or self._built_for != (layout, policy) or mix_is_old:
            self._table = None
            self._mix = expected_mix(layout, state.shapes.values() if policy == "defrag" else ())
            self._built_for = layout, policy
            # A new mix rescores everything, so it waits until a good part of the jobs is new.
            self._mix_lasts_until = state.jobs_added + max(len(state.jobs) // 2, len(layout.nodes) // 16)
        if self._table is None:
            self.path = choose(self._scoring, len(layout.nodes))
            if self._scoring == "auto" and self.path == "gpu" and not self._proves_faster():
                self.path = "cpu"
            self._table = self._build(self.path)
        elif state.changed_nodes:
            self._table.load(state.changed_nodes)
        state.changed_nodes.clear()
        return self._table

    def _build(self, path: Path) -> Table:
        assert self._mix
        kernels = cast(Kernels, import_module(f"{__package__}.{path}"))
        return Table(kernels, self._state.layout, self._state.settings.placement, self._mix, self._room_of)

    def _proves_faster(self) -> bool:
        layout, asks = self._state.layout, [Ask(it) for it in islice(self._state.shapes.values(), MOST_SHAPES)]
        size = len(layout.nodes).bit_length(), len(asks).bit_length()
        if size not in self._gpu_is_faster and self._clock and asks:
            gpu = timed(partial(self._build, "gpu"), layout, asks, self._clock)
            self._gpu_is_faster[size] = gpu.beat(timed(partial(self._build, "cpu"), layout, asks, self._clock))
        return self._gpu_is_faster.get(size, False)


def _room_to_come(node: Node) -> Room:
    return node.free, node.devices
