"""The kernel that keeps the runs sorted."""

from apportion_engine.compiling import compiled, entries_using
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.tables import Array

_entry = entries_using(t)


@_entry
def reorder(runs: Array, order: Array, length: int, gone: Array, new: Array, tree: Array) -> None:
    """Take rows out of the first `length` of `order`, and put others in. `tree` follows, with where each bucket is."""
    for run in gone:
        length -= 1
        behind = order[_place_of(runs, order, length, run) : length + 1]
        for at in range(len(behind) - 1):
            behind[at] = behind[at + 1]
        tree[runs[run, t.BUCKET], t.END_RUN] -= 1
    for run in new:
        backwards = order[_place_of(runs, order, length, run) : length + 1][::-1]
        for at in range(len(backwards) - 1):
            backwards[at] = backwards[at + 1]
        backwards[-1] = run
        length += 1
        tree[runs[run, t.BUCKET], t.END_RUN] += 1
    end = 0
    for queue in range(len(tree)):
        first, end = end, end + tree[queue, t.END_RUN] - tree[queue, t.FIRST_RUN]
        tree[queue, t.FIRST_RUN], tree[queue, t.END_RUN], tree[queue, t.HOLDER] = first, end, -1
    for hold in order[: tree[t.ROOT, t.END_RUN]]:
        tree[runs[hold, t.RUN_LEAF], t.HOLDER] = hold


@compiled
def _place_of(runs: Array, order: Array, length: int, run: int) -> int:
    low, high = 0, length
    while low < high:
        middle, field = (low + high) // 2, 0
        while field < t.SORT_FIELDS - 1 and runs[order[middle], field] == runs[run, field]:
            field += 1
        low, high = (middle + 1, high) if runs[order[middle], field] < runs[run, field] else (low, middle)
    return low
