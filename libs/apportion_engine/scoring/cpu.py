"""The kernels on the CPU, compiled by Numba. kernels.cu has the same functions, and must decide alike."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from apportion.amounts import MILLI
from apportion_engine.compiling import by_reference, compiled, entries_using
from apportion_engine.model.columns import CPU, GPU, MEMORY, POOL
from apportion_engine.records.values import PART_SHIFT, WHOLE_GPU
from apportion_engine.scoring.arrays import (
    BINPACK,
    CONSTANTS,
    DEDICATED_SHIFT,
    DEFRAG,
    DEFRAG_SHIFT,
    FIRST_ROW,
    GROUP,
    LOSS_SHIFT,
    MAX_CARRYING,
    MIX_CPU,
    MIX_CPU_RATE,
    MIX_GPU,
    MIX_MEBIBYTE_RATE,
    MIX_MEBIBYTES,
    MIX_WEIGHT,
    NO_FIT,
    NO_OPTION,
    RANK_SHIFT,
    RANKING,
    RATE_SHIFT,
    ROWS_PER_KIND,
    SECOND_CHOICE_SHIFT,
    SEEN,
    Array,
    Arrays,
)

xp = np
entry = entries_using(CONSTANTS, Arrays._fields)


@compiled
def _usable(a: Arrays, node: int, cpu: int, memory: int, count: int, before: int, after: int) -> int:
    """The weighted GPU capacity that the mix could use, with `count` devices gone from `before` free to `after`.

    The loop has neither jumps nor divisions, so that it compiles to vector instructions.
    """
    cpu, mebibytes, suits, usable = max(cpu, 0), max(memory, 0) >> 20, a.suits[node], 0
    carrying_cpu, carrying_mebibytes = min(cpu, MAX_CARRYING), min(mebibytes, MAX_CARRYING)
    for shape in range(a.mix.shape[1]):
        gpu, its_cpu, its_mebibytes = a.mix[MIX_GPU, shape], a.mix[MIX_CPU, shape], a.mix[MIX_MEBIBYTES, shape]
        share = min(gpu, MILLI)
        reach = a.reach[node, shape] + count * ((after if after >= share else 0) - (before if before >= share else 0))
        by_cpu = carrying_cpu * a.mix[MIX_CPU_RATE, shape] >> RATE_SHIFT
        by_memory = carrying_mebibytes * a.mix[MIX_MEBIBYTE_RATE, shape] >> RATE_SHIFT
        carried = min(reach, by_cpu if its_cpu else reach, by_memory if its_mebibytes else reach)
        fits = (suits >> shape) & (gpu <= reach) & (its_cpu <= cpu) & (its_mebibytes <= mebibytes)
        usable += a.mix[MIX_WEIGHT, shape] * (reach + carried) & -fits
    return usable


@compiled
def _survey_node(a: Arrays, node: int) -> None:
    at = a.starts[node]
    a.stamps[node] = a.group_stamps[node // GROUP] = a.clock[0]
    idle = 0
    for place in range(at + a.width, a.starts[node + 1]):
        idle += a.free_vectors[place] == WHOLE_GPU
    a.idle[node] = idle
    for shape in range(a.mix.shape[1]):
        share, reach = min(a.mix[MIX_GPU, shape], MILLI), 0
        for place in range(at + a.width, a.starts[node + 1]):
            left = a.free_vectors[place] >> PART_SHIFT
            reach += left if left >= share else 0
        a.reach[node, shape] = reach
    a.usable[node] = _usable(a, node, a.free_vectors[at + CPU], a.free_vectors[at + MEMORY], 0, 0, 0)


@compiled
def _defrag_figure(a: Arrays, node: int, row: int, count: int, before: int, after: int) -> int:
    """How much worth the node loses; on a tie, a node without GPUs, then the least free."""
    at = a.starts[node]
    cpu, memory = a.free_vectors[at + CPU] - a.demand[row, CPU], a.free_vectors[at + MEMORY] - a.demand[row, MEMORY]
    lost = a.usable[node] - _usable(a, node, cpu, memory, count, before, after)
    loss = (lost + count * (a.worths[before] - a.worths[after]) + (1 << (LOSS_SHIFT - 1))) >> LOSS_SHIFT
    has_gpus = a.starts[node + 1] > at + a.width
    half = 1 << (DEFRAG_SHIFT - 1)
    free = min(max(a.free_vectors[at + (GPU if has_gpus else CPU)], 0), half - 1)
    return int((loss << DEFRAG_SHIFT) + (half if has_gpus else 0) + free)


@compiled
def _figure(a: Arrays, node: int, row: int) -> tuple[int, int]:
    """The policy's figure for one row of demand, or NO_FIT; and for a share of a GPU, its device."""
    at, gpu = a.starts[node], a.demand[row, GPU]
    first, end, idle = at + a.width, a.starts[node + 1], a.idle[node]
    if gpu == NO_OPTION or (gpu >= MILLI and idle * MILLI < gpu):
        return NO_FIT, 0
    for column in range(a.width):
        if a.demand[row, column] > 0 and a.demand[row, column] > a.free_vectors[at + column]:
            return NO_FIT, 0
    by_idle = idle if a.policy == BINPACK else (1 << 16) - idle
    if gpu == 0 or gpu >= MILLI:
        if a.policy == DEFRAG:
            return _defrag_figure(a, node, row, gpu // MILLI, MILLI, 0), 0
        if gpu:  # As for a share of an idle device: a percentage or GPU memory is a share on some nodes only.
            return ((1 << SECOND_CHOICE_SHIFT) + by_idle if a.policy == BINPACK else by_idle << 10), 0
        cpu = min(max(a.free_vectors[at + (POOL if a.demand[row, POOL] else CPU)], 0), 1 << 53)
        return ((end > first) << SECOND_CHOICE_SHIFT) + (cpu if a.policy == BINPACK else (1 << 53) - cpu), 0

    parts, best, best_left, device, tried_idle = a.demand[row, a.width], NO_FIT, 0, 0, False
    for place in range(first, end):
        left = a.free_vectors[place]
        if left < parts or left == best_left or (left == WHOLE_GPU and tried_idle):
            continue
        tried_idle |= left == WHOLE_GPU
        if a.policy == DEFRAG:
            figure = _defrag_figure(a, node, row, 1, left >> PART_SHIFT, (left - parts) >> PART_SHIFT)
        elif a.policy == BINPACK:
            figure = ((left == WHOLE_GPU) << SECOND_CHOICE_SHIFT) + by_idle
        else:
            figure = (by_idle << 10) + MILLI - (left >> PART_SHIFT)
        if figure < best or (figure == best and left < best_left):
            best, best_left, device = figure, left, place - first
    return best, device


@compiled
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


@compiled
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


@compiled
def _take(a: Arrays, slot: int, node: int, out: Array, length: int) -> int:
    _, row, device = _score(a, slot, node)
    at, gpu = a.starts[node], a.demand[row, GPU]
    out[length], out[length + 1] = node, row
    length += 2
    for column in range(a.width):
        a.free_vectors[at + column] -= a.demand[row, column]
    parts = a.demand[row, a.width]
    while gpu > 0:
        if a.free_vectors[at + a.width + device] >= parts:
            a.free_vectors[at + a.width + device] -= parts
            out[length] = device
            length += 1
            gpu -= MILLI
        device += 1
    a.clock[0] += 1
    _survey_node(a, node)
    return length


@entry
def _load(a: Arrays, nodes: Array, offsets: Array, vectors: Array) -> None:
    a = by_reference(a)
    a.clock[0] += 1
    for index in range(len(nodes)):
        node = nodes[index]
        for place in range(a.starts[node + 1] - a.starts[node]):
            a.free_vectors[a.starts[node] + place] = vectors[offsets[index] + place]
        _survey_node(a, node)


@entry
def _fill(a: Arrays, slots: Array, best: Array) -> None:
    a = by_reference(a)
    for index in range(len(slots)):
        best[index] = _refresh(a, slots[index])[0]


@entry
def _place(a: Arrays, slots: Array, counts: Array, out: Array) -> int:
    a = by_reference(a)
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


def load(arrays: Arrays, nodes: list[int], offsets: list[int], vectors: list[int]) -> None:
    _load(arrays, np.array(nodes, np.int64), np.array(offsets, np.int64), np.array(vectors, np.int64))


def fill(arrays: Arrays, slots: list[int]) -> list[int]:
    best = np.empty(len(slots), np.int64)
    _fill(arrays, np.array(slots, np.int64), best)
    return best.tolist()


def place(arrays: Arrays, slots: list[int], counts: Sequence[int], most: int) -> list[int]:
    out = np.empty(most, np.int64)
    length = _place(arrays, np.array(slots, np.int64), np.array(counts, np.int64), out)
    written: list[int] = out[:length].tolist()
    return written
