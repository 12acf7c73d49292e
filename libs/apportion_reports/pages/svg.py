"""The geometry of plots over time. `charts.html` draws them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import count, pairwise
from typing import ClassVar

from apportion.durations import write_duration

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_TIME_STEPS = (
    *(0.001, 0.01, 0.1, 1, 2, 5, 10, 15, 30),
    *(_MINUTE * n for n in (1, 2, 5, 10, 15, 30)),
    *(_HOUR * n for n in (1, 2, 4, 6, 12)),
    *(_DAY * n for n in (1, 2, 7, 14, 30, 100, 365, 1825, 7300, 36_500)),
)
_MAX_TIME_STEPS = 6
_MAX_VALUE_STEPS = 4


@dataclass(frozen=True)
class Frame:
    """Axes from 0 to `seconds` and from 0 to `max_value`. What is above that is drawn at the top."""

    seconds: float
    max_value: float
    width: int = 400
    height: int = 150
    left: ClassVar[int] = 38
    top: ClassVar[int] = 14

    @property
    def right(self) -> int:
        return self.width - 14

    @property
    def bottom(self) -> int:
        return self.height - 20

    def x(self, seconds: float) -> float:
        return round(self.left + (self.right - self.left) * seconds / self.seconds, 1)

    def y(self, value: float) -> float:
        return round(self.bottom - (self.bottom - self.top) * min(value / self.max_value, 1), 1)

    def time_ticks(self) -> list[tuple[float, str]]:
        step = next(step for step in _TIME_STEPS if self.seconds / step <= _MAX_TIME_STEPS)
        times = (step * n for n in range(int(self.seconds / step), -1, -1))
        first_with_label = {self.time_label(time): self.x(time) for time in times}
        return [(x, label) for label, x in first_with_label.items()]

    def time_label(self, seconds: float) -> str:
        return write_duration(timedelta(seconds=seconds), max_parts=2) if seconds else "0"

    def value_ticks(self) -> list[tuple[float, str]]:
        steps = (digit * 10**power for power in count() for digit in (1, 2, 4, 5))
        step = next(step for step in steps if self.max_value / step <= _MAX_VALUE_STEPS)
        return [(self.y(step * n), f"{step * n:,}") for n in range(int(self.max_value / step) + 1)]

    def line(self, times: Sequence[float], values: Sequence[float]) -> str:
        """A path of steps, each value lasting until the next time. The first time is 0."""
        path, last = [f"M{self.left} {self.y(values[0]):g}"], self.y(values[0])
        for time, value in self._thinned(times, values):
            if (y := self.y(value)) != last:
                path.append(f"H{self.x(time):g}V{y:g}")
                last = y
        return "".join(path) + f"H{self.right}"

    def area(self, times: Sequence[float], values: Sequence[float]) -> str:
        return f"{self.line(times, values)}V{self.bottom}H{self.left}Z"

    def marks(self, times: Iterable[float]) -> str:
        """A path of short strokes above the plot."""
        return "".join(f"M{x} 2v8" for x in sorted({round(self.x(time)) for time in times}))

    def _thinned(self, times: Sequence[float], values: Sequence[float]) -> Iterator[tuple[float, float]]:
        """The steps, or the mean of each slice of time if there are too many steps to draw."""
        slices = (self.right - self.left) // 2
        if len(times) <= slices:
            yield from zip(times, values, strict=True)
            return
        length, means = self.seconds / slices, [0.0] * slices
        for (start, end), value in zip(pairwise([*times, self.seconds]), values, strict=True):
            for index in range(int(start / length), min(int(end / length) + 1, slices)):
                means[index] += value * max(min(end, (index + 1) * length) - max(start, index * length), 0) / length
        yield from ((index * length, mean) for index, mean in enumerate(means))
