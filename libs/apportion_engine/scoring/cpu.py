"""The kernels on the CPU, compiled by Numba. kernels.cu has the same functions, and must decide alike."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar, cast
from zlib import crc32

import numba
import numpy as np
from numpy.typing import NDArray

from apportion.amounts import MILLI
from apportion_engine.columns import CPU, GPU, MEMORY, POOL
from apportion_engine.scoring.arrays import (
    BINPACK,
    CONSTANTS,
    DEDICATED_SHIFT,
    DEFRAG,
    FIRST_ROW,
    GROUP,
    MIX_CPU,
    MIX_GPU,
    MIX_MEBIBYTES,
    MIX_WEIGHT,
    NO_FIT,
    NO_OPTION,
    RANK_SHIFT,
    RANKING,
    ROWS_PER_KIND,
    SECOND_CHOICE_SHIFT,
    SEEN,
    STRANDED_SHIFT,
    Array,
    Arrays,
)

F = TypeVar("F", bound=Callable[..., object])
xp = np

# No kernel allocates, so Numba's reference counting, which costs more than most of them, can be left out.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def _compiled(function: F) -> F:
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def _entry(function: F) -> F:
    """Compiled together with all that it calls, and cached on disk.

    Only entries are cached, and each has one signature, so processes that compile at once write the same files.
    """
    # Numba notices changes to this file alone. The name, which the cache is filed under, stands for the rest.
    function.__qualname__ += f"_{crc32(repr((CONSTANTS, Arrays._fields)).encode()):x}"
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache can be written.
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    return cast(F, numba.njit(**_OPTIONS)(function))


@_compiled
def _usable(a: Arrays, node: int, cpu: int, memory: int, count: int, before: int, after: int) -> int:
    """The weighted GPU capacity that the mix could use, with `count` devices gone from `before` free to `after`."""
    idle = a.idle[node] - (count if before == MILLI else 0)
    cpu, mebibytes, usable = max(cpu, 0), max(memory, 0) >> 20, 0
    for shape in range(len(a.mix)):
        gpu, its_cpu, its_mebibytes = a.mix[shape, MIX_GPU], a.mix[shape, MIX_CPU], a.mix[shape, MIX_MEBIBYTES]
        if not (a.suits[node] >> shape) & 1 or its_cpu > cpu or its_mebibytes > mebibytes:
            continue
        if gpu >= MILLI:
            reach = idle * MILLI
            shares = reach // gpu
        else:
            reach = a.reach[node, shape] + count * ((after if after >= gpu else 0) - (before if before >= gpu else 0))
            shares = a.shares[node, shape] + count * (after // gpu - before // gpu)
        if shares <= 0:
            continue
        carried = shares
        if carried * its_cpu > cpu:
            carried = cpu // its_cpu
        if carried * its_mebibytes > mebibytes:
            carried = mebibytes // its_mebibytes
        if carried < shares:
            reach = reach * (shares + carried) // (2 * shares)
        usable += a.mix[shape, MIX_WEIGHT] * reach
    return usable


@_compiled
def _survey_node(a: Arrays, node: int) -> None:
    at = a.starts[node]
    a.stamps[node] = a.group_stamps[node // GROUP] = a.clock[0]
    idle = 0
    for place in range(at + a.width, a.starts[node + 1]):
        idle += a.room[place] == MILLI
    a.idle[node] = idle
    for shape in range(len(a.mix)):
        gpu, reach, shares = a.mix[shape, MIX_GPU], 0, 0
        if gpu < MILLI:
            for place in range(at + a.width, a.starts[node + 1]):
                if a.room[place] >= gpu:
                    reach += a.room[place]
                    shares += a.room[place] // gpu
        a.reach[node, shape], a.shares[node, shape] = reach, shares
    a.usable[node] = _usable(a, node, a.room[at + CPU], a.room[at + MEMORY], 0, 0, 0)


@_compiled
def _defrag_figure(a: Arrays, node: int, row: int, count: int, before: int, after: int) -> int:
    """How much more GPU capacity is stranded; on a tie, a node without GPUs, then the least free."""
    at = a.starts[node]
    cpu, memory = a.room[at + CPU] - a.demand[row, CPU], a.room[at + MEMORY] - a.demand[row, MEMORY]
    lost = a.usable[node] - _usable(a, node, cpu, memory, count, before, after)
    growth = min(max(lost + count * (a.waste[after] - a.waste[before]) + (1 << 31), 0), (1 << 32) - 1)
    has_gpus = a.starts[node + 1] > at + a.width
    half = 1 << (STRANDED_SHIFT - 1)
    free = min(max(a.room[at + (GPU if has_gpus else CPU)], 0), half - 1)
    return int((growth << STRANDED_SHIFT) + (half if has_gpus else 0) + free)


@_compiled
def _figure(a: Arrays, node: int, row: int) -> tuple[int, int]:
    """The policy's figure for one row of demand, or NO_FIT; and for a share of a GPU, its device."""
    at, gpu = a.starts[node], a.demand[row, GPU]
    first, end, idle = at + a.width, a.starts[node + 1], a.idle[node]
    if gpu == NO_OPTION or (gpu >= MILLI and idle * MILLI < gpu):
        return NO_FIT, 0
    for column in range(a.width):
        if a.demand[row, column] > 0 and a.demand[row, column] > a.room[at + column]:
            return NO_FIT, 0
    by_idle = idle if a.policy == BINPACK else (1 << 16) - idle
    if gpu == 0 or gpu >= MILLI:
        if a.policy == DEFRAG:
            return _defrag_figure(a, node, row, gpu // MILLI, MILLI, 0), 0
        if gpu:  # As for a share of an idle device: a percentage or GPU memory is a share on some nodes only.
            return ((1 << SECOND_CHOICE_SHIFT) + by_idle if a.policy == BINPACK else by_idle << 10), 0
        cpu = min(max(a.room[at + (POOL if a.demand[row, POOL] else CPU)], 0), 1 << 53)
        return ((end > first) << SECOND_CHOICE_SHIFT) + (cpu if a.policy == BINPACK else (1 << 53) - cpu), 0

    best, best_left, device, tried_idle = NO_FIT, 0, 0, False
    for place in range(first, end):
        left = a.room[place]
        if left < gpu or left == best_left or (left == MILLI and tried_idle):
            continue
        tried_idle |= left == MILLI
        if a.policy == DEFRAG:
            figure = _defrag_figure(a, node, row, 1, left, left - gpu)
        elif a.policy == BINPACK:
            figure = ((left == MILLI) << SECOND_CHOICE_SHIFT) + by_idle
        else:
            figure = (by_idle << 10) + MILLI - left
        if figure < best or (figure == best and left < best_left):
            best, best_left, device = figure, left, place - first
    return best, device


@_compiled
def _score(a: Arrays, slot: int, node: int) -> tuple[int, int, int]:
    """The score, the row of demand, and the device of a share."""
    rank, rows = np.int64(a.ranks[a.slots[slot, RANKING], node]), a.slots[slot, ROWS_PER_KIND]
    if rank >= 0:
        first = a.slots[slot, FIRST_ROW] + rows * a.kinds[node]
        for dedicated in range(max(rows, 1)):
            figure, device = _figure(a, node, first + dedicated)
            if figure != NO_FIT:
                return int((rank << RANK_SHIFT) + (dedicated << DEDICATED_SHIFT) + figure), first + dedicated, device
    return NO_FIT, 0, 0


@_compiled
def _refresh(a: Arrays, slot: int) -> tuple[int, int]:
    """The best score of a slot, and the first group that has it."""
    seen, best, best_group = a.slots[slot, SEEN], NO_FIT, 0
    for group in range(len(a.group_stamps)):
        if a.group_stamps[group] > seen:
            least = NO_FIT
            for node in range(group * GROUP, min((group + 1) * GROUP, len(a.stamps))):
                if a.stamps[node] > seen:
                    a.scores[slot, node] = _score(a, slot, node)[0]
                least = min(least, a.scores[slot, node])
            a.group_best[slot, group] = least
        if a.group_best[slot, group] < best:
            best, best_group = a.group_best[slot, group], group
    a.slots[slot, SEEN] = a.clock[0]
    return best, best_group


@_compiled
def _take(a: Arrays, slot: int, node: int, out: Array, length: int) -> int:
    _, row, device = _score(a, slot, node)
    at, gpu = a.starts[node], a.demand[row, GPU]
    out[length], out[length + 1] = node, row
    length += 2
    for column in range(a.width):
        a.room[at + column] -= a.demand[row, column]
    share = min(gpu, MILLI)
    while gpu:
        if a.room[at + a.width + device] >= share:
            a.room[at + a.width + device] -= share
            out[length] = device
            length += 1
            gpu -= share
        device += 1
    a.clock[0] += 1
    _survey_node(a, node)
    return length


@_entry
def _load(a: Arrays, nodes: Array, offsets: Array, rooms: Array) -> None:
    a.clock[0] += 1
    for index in range(len(nodes)):
        node = nodes[index]
        for place in range(a.starts[node + 1] - a.starts[node]):
            a.room[a.starts[node] + place] = rooms[offsets[index] + place]
        _survey_node(a, node)


@_entry
def _fill(a: Arrays, slots: Array, best: Array) -> None:
    for index in range(len(slots)):
        best[index] = _refresh(a, slots[index])[0]


@_entry
def _place(a: Arrays, slots: Array, counts: Array, out: Array) -> int:
    length = 0
    for index in range(len(slots)):
        for _ in range(counts[index]):
            best, group = _refresh(a, slots[index])
            if best == NO_FIT:
                return length
            node = group * GROUP
            while a.scores[slots[index], node] != best:
                node += 1
            length = _take(a, slots[index], node, out, length)
    return length


def write(target: Array, values: NDArray[np.integer]) -> None:
    target[...] = values


def load(arrays: Arrays, nodes: list[int], offsets: list[int], rooms: list[int]) -> None:
    _load(arrays, np.array(nodes, np.int64), np.array(offsets, np.int64), np.array(rooms, np.int64))


def fill(arrays: Arrays, slots: list[int]) -> list[int]:
    best = np.empty(len(slots), np.int64)
    _fill(arrays, np.array(slots, np.int64), best)
    return best.tolist()


def place(arrays: Arrays, slots: list[int], counts: Sequence[int], most: int) -> list[int]:
    out = np.empty(most, np.int64)
    length = _place(arrays, np.array(slots, np.int64), np.array(counts, np.int64), out)
    written: list[int] = out[:length].tolist()
    return written
