"""The geometry of a diagram in which GPUs flow from borrowers, on the left, to starved queues."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from apportion_audit.report import Pair

WIDTH, LEFT, RIGHT = 1200, 340, 860
_BANDS_HEIGHT = 220
_MAX_BAND_HEIGHT = 70
_MIN_ROW_HEIGHT = 22
_GAP = 8


class End(NamedTuple):
    name: str
    gpus: float
    top: float
    height: float


class Band(NamedTuple):
    """`returnable` is the path of the part that reclaim can return now."""

    pair: Pair
    whole: str
    returnable: str


class Flows(NamedTuple):
    borrowers: list[End]
    starved: list[End]
    bands: list[Band]
    height: float


def flows(pairs: Sequence[Pair]) -> Flows:
    scale = min(_BANDS_HEIGHT / sum(it.gpus for it in pairs), _MAX_BAND_HEIGHT / max(it.gpus for it in pairs))
    borrowers, left_height = _ends([(it.borrower, it.gpus) for it in pairs], scale)
    starved, right_height = _ends([(it.starved, it.gpus) for it in pairs], scale)
    left, right = ({end.name: end.top for end in ends} for ends in (borrowers, starved))
    bands = []
    for it in sorted(pairs, key=lambda it: (left[it.borrower], right[it.starved])):
        start, end = left[it.borrower], right[it.starved]
        bands.append(Band(it, _band(start, end, it.gpus * scale), _band(start, end, (it.reclaimable or 0) * scale)))
        left[it.borrower] += it.gpus * scale
        right[it.starved] += it.gpus * scale
    return Flows(borrowers, starved, bands, max(left_height, right_height))


def _ends(parts: list[tuple[str, float]], scale: float) -> tuple[list[End], float]:
    totals = Counter[str]()
    for name, gpus in parts:
        totals[name] += round(gpus * 1000)
    ends, top = [], 0.0
    for name, milli in totals.items():
        height = milli / 1000 * scale
        row = max(height + _GAP, _MIN_ROW_HEIGHT)
        ends.append(End(name, milli / 1000, round(top + (row - height) / 2, 1), round(height, 1)))
        top += row
    return ends, round(top, 1)


def _band(start: float, end: float, height: float) -> str:
    middle = (LEFT + RIGHT) // 2
    there = f"M{LEFT} {start:.1f}C{middle} {start:.1f} {middle} {end:.1f} {RIGHT} {end:.1f}"
    return (
        f"{there}v{height:.1f}C{middle} {end + height:.1f} {middle} {start + height:.1f} {LEFT} {start + height:.1f}Z"
    )
