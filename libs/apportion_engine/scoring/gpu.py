"""The kernels on a GPU, through CuPy. The nodes and the table stay on the device; kernels.cu has the code."""

from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np

from apportion.amounts import MILLI
from apportion_engine import columns
from apportion_engine.scoring import arrays as layout
from apportion_engine.scoring.arrays import GROUP, SEEN, Array, Arrays

xp = cupy
_THREADS = 128
_PLACE_THREADS = 512
_ARRAYS_STRUCT = np.dtype([("fields", np.int64, len(Arrays._fields) + 3)])


def source() -> str:
    constants = {name: value for name, value in vars(layout).items() if name.isupper() and isinstance(value, int)}
    constants |= {name: getattr(columns, name) for name in ("GPU", "CPU", "MEMORY", "POOL")}
    constants |= {"MILLI": MILLI, "PLACE_THREADS": _PLACE_THREADS}
    header = "".join(f"#define {name} ({value})\n" for name, value in constants.items())
    return header + files(__package__).joinpath("kernels.cu").read_text()


@cache
def compiled() -> dict[str, Any]:
    module = cupy.RawModule(code=source())
    return {name: module.get_function(name) for name in ("survey", "fill", "place")}


def survey(arrays: Arrays, nodes: Array) -> None:
    arrays.clock[:] += 1
    compiled()["survey"]((_blocks(len(nodes)),), (_THREADS,), (_struct(arrays), nodes, np.int64(len(nodes))))


def fill(arrays: Arrays, slots: Array) -> Array:
    _refresh(arrays, slots)
    return arrays.group_best[slots].min(axis=1)


def place(arrays: Arrays, slots: Array, counts: Array, out: Array) -> int:
    _refresh(arrays, cupy.asarray(np.unique(slots.get())))  # The whole device does this faster than the one block.
    written = cupy.zeros(1, np.int64)
    compiled()["place"]((1,), (_PLACE_THREADS,), (_struct(arrays), slots, counts, np.int64(len(slots)), out, written))
    return int(written.item())


def _refresh(arrays: Arrays, slots: Array) -> None:
    compiled()["fill"]((_blocks(len(arrays.group_stamps)), len(slots)), (_THREADS,), (_struct(arrays), slots))
    arrays.slots[slots, SEEN] = arrays.clock


def _blocks(warps: int) -> int:
    return -(-warps * GROUP // _THREADS)


def _struct(arrays: Arrays) -> np.void:
    """`struct Arrays` of kernels.cu, which is passed by value."""
    fields = [field if isinstance(field, int) else field.data.ptr for field in arrays]
    sizes = len(arrays.stamps), len(arrays.group_stamps), len(arrays.mix)
    struct: np.void = np.array([([*fields, *sizes],)], _ARRAYS_STRUCT)[0]
    return struct
