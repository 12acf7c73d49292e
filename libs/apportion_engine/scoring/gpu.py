"""The kernels on a GPU, through CuPy. The nodes and the table stay on the device; kernels.cu has the code.

A launch or a transfer costs more than a small round's work, so each call sends one array and reads back at most one.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from apportion_engine.scoring.arrays import CONSTANTS, GROUP, Array, Arrays

xp = cupy
KERNELS = "load", "fill", "summarise", "place"
_THREADS = 128
_RUN = 32  # Replicas that one block places before the whole device catches the table up. Each has a warp.
_REPLICAS_PER_READ = 64 * _RUN  # Bounds the launches that are wasted on replicas after one that does not fit.
_WORD_BYTES = 8
_ARRAYS_STRUCT = np.dtype([("fields", np.int64, len(Arrays._fields) + 3)])


def source() -> str:
    constants = CONSTANTS | {"THREADS": _THREADS, "RUN": _RUN}
    header = "".join(f"#define {name} ({value})\n" for name, value in constants.items())
    return header + files(__package__).joinpath("kernels.cu").read_text()


@cache
def compiled() -> dict[str, Any]:
    module = cupy.RawModule(code=source())
    return {name: module.get_function(name) for name in KERNELS}


def write(target: Array, values: NDArray[np.integer]) -> None:
    target.set(values)


def load(arrays: Arrays, nodes: list[int], offsets: list[int], vectors: list[int]) -> None:
    arrays.clock[0] += 1
    given = _send(nodes + offsets + vectors)
    compiled()["load"]((_blocks(len(nodes)),), (_THREADS,), (_struct(arrays), given, len(nodes)))


def fill(arrays: Arrays, slots: list[int]) -> list[int]:
    struct, given = _struct(arrays), _send(slots)
    compiled()["fill"]((_blocks(len(arrays.group_stamps)), len(slots)), (_THREADS,), (struct, given))
    compiled()["summarise"]((len(slots),), (_THREADS,), (struct, given))
    best: list[int] = given.get().tolist()
    return best


def place(arrays: Arrays, slots: list[int], counts: Sequence[int], most: int) -> list[int]:
    replicas = np.repeat(slots, counts).tolist()
    out = cupy.zeros(2 + most, np.int64)  # Whether a replica did not fit, the length written, and what is written.
    for start in range(0, len(replicas), _REPLICAS_PER_READ):
        if start and out[:1].get()[0]:
            break
        _place_runs(arrays, replicas[start : start + _REPLICAS_PER_READ], out)
    result = out.get()
    written: list[int] = result[2 : 2 + result[1]].tolist()
    return written


def _place_runs(arrays: Arrays, replicas: list[int], out: Array) -> None:
    runs = [replicas[start : start + _RUN] for start in range(0, len(replicas), _RUN)]
    distinct = [list(set(run)) for run in runs]
    given = _send([slot for run, its_slots in zip(runs, distinct, strict=True) for slot in its_slots + run])
    kernels, struct, at, blocks = compiled(), _struct(arrays), given.data.ptr, _blocks(len(arrays.group_stamps))
    for run, its_slots in zip(runs, distinct, strict=True):
        kernels["fill"]((blocks, len(its_slots)), (_THREADS,), (struct, at))
        at += len(its_slots) * _WORD_BYTES
        kernels["place"]((1,), (_RUN * GROUP,), (struct, at, len(run), int(arrays.clock[0]), out))
        at += len(run) * _WORD_BYTES
        arrays.clock[0] += len(run)


def _send(numbers: list[int]) -> Array:
    given = cupy.empty(len(numbers), np.int64)
    given.set(np.array(numbers, np.int64))
    return given


def _blocks(warps: int) -> int:
    return -(-warps * GROUP // _THREADS)


def _struct(arrays: Arrays) -> NDArray[np.void]:
    """`struct Arrays` of kernels.cu. CuPy passes a host array of one element by value."""
    on_host = arrays._replace(clock=int(arrays.clock[0]))
    fields = [field if isinstance(field, int) else field.data.ptr for field in on_host]
    sizes = len(arrays.stamps), len(arrays.group_stamps), arrays.mix.shape[1]
    return np.array([*fields, *sizes], np.int64).view(_ARRAYS_STRUCT)
