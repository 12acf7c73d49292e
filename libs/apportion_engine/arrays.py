"""NumPy arrays as tables that grow."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
_T = TypeVar("_T", bound=np.generic)


def with_room(array: NDArray[_T], length: int, axis: int = 0) -> NDArray[_T]:
    """The array if it is that long, or else a copy that is, padded with zeros. It at least doubles."""
    have = array.shape[axis]
    if length <= have:
        return array
    longer = np.zeros((*array.shape[:axis], max(length, 2 * have, 8), *array.shape[axis + 1 :]), array.dtype)
    longer.swapaxes(0, axis)[:have] = array.swapaxes(0, axis)
    return longer


class RowNumbers:
    """Hands out the rows of a table, and those that were given back first."""

    def __init__(self, first: int = 0) -> None:
        self.end = first
        self._free: list[int] = []

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        self.end += 1
        return self.end - 1

    def give_back(self, row: int) -> None:
        self._free.append(row)
