"""Requests and kinds of node as rows of integers, so that thousands of pairs are resolved at once.

`resolve` gives the same amounts as `requests.resolve_request`, which resolves one pair. Each row is [field, column].
"""

from typing import NamedTuple

import numpy as np

from apportion.amounts import GPU_MEMORY, HUNDRED_PERCENT, MILLI
from apportion_engine.arrays import Flags, Ints
from apportion_engine.model.columns import CPU, GPU, POOL, Columns
from apportion_engine.records.values import PART_SHIFT, WHOLE_GPU, Request

# A request's fields. UNIT says how to read AMOUNT. INFO is not by column.
AMOUNT, UNIT, ESTIMATE, INFO, REQUEST_FIELDS = range(5)
FIXED, PERCENT, IF_OFFERED, BYTES_OF_A_GPU, PERCENT_OF_A_GPU = range(5)
MATCH, SHARED_CPU, SERIAL = range(3)

# A kind's fields: what is free when it is empty, and whether it offers each resource. OTHER is not by column.
EMPTY, OFFERED, OTHER, KIND_FIELDS = range(4)
GPU_BYTES, POOL_CORES, OVERCOMMIT = range(3)

MANY = 1 << 31
"""More replicas than any job has."""


class Resolved(NamedTuple):
    """As the fields of a `Footprint`, for each pair. They mean nothing where the pair is not `possible`."""

    possible: Flags
    charge: Ints
    on_node: Ints
    extra_parts: Ints

    @property
    def per_device(self) -> Ints:
        parts: Ints = (np.minimum(self.charge[..., GPU], MILLI) << PART_SHIFT) + self.extra_parts
        return parts


def amounts_and_units(request: Request, columns: Columns) -> tuple[list[int], list[int]] | None:
    """None if it asks for a resource that has no column, and so fits nowhere."""
    amounts, units = [0] * len(columns.names), [FIXED] * len(columns.names)
    for name, (value, percent) in request.amounts:
        if name == GPU_MEMORY:
            amounts[GPU], units[GPU] = value, PERCENT_OF_A_GPU if percent else BYTES_OF_A_GPU
        elif (column := columns.index.get(name)) is not None:
            amounts[column], units[column] = value, PERCENT if percent else FIXED
        elif value or percent:
            return None
    for name, (value, _) in request.defaults:
        if (column := columns.index.get(name)) is not None:
            amounts[column], units[column] = value, IF_OFFERED
    return amounts, units


def resolve(requests: Ints, kinds: Ints, pooled: bool) -> Resolved:
    """Each request on the kind at the same index."""
    amounts, units, other, sizes = requests[:, AMOUNT], requests[:, UNIT], kinds[:, OTHER], kinds[:, EMPTY].copy()
    charge, extra_parts = amounts * ((units != IF_OFFERED) | kinds[:, OFFERED]), np.zeros(len(kinds), np.int64)
    possible = (requests[:, INFO, SHARED_CPU] * other[:, POOL_CORES] > 0) if pooled else np.ones(len(kinds), np.bool_)
    if pooled:
        sizes[:, CPU] = other[:, POOL_CORES]
    if (is_percent := units == PERCENT).any():
        possible &= ~(is_percent & (sizes == 0)).any(axis=1)
        high, low = np.divmod(sizes[is_percent], HUNDRED_PERCENT)  # Their product could overflow.
        charge[is_percent] = high * amounts[is_percent] + low * amounts[is_percent] // HUNDRED_PERCENT
        gpu = charge[is_percent[:, GPU], GPU]
        charge[is_percent[:, GPU], GPU] = np.where(gpu > MILLI, gpu - gpu % MILLI, np.maximum(gpu, 1))
    if (at := np.flatnonzero(units[:, GPU] >= BYTES_OF_A_GPU)).size:
        value, size = amounts[at, GPU], other[at, GPU_BYTES]
        whole = np.where(units[at, GPU] == PERCENT_OF_A_GPU, HUNDRED_PERCENT, size)
        possible[at] &= (size > 0) & (value <= whole)
        parts = (np.minimum(value, whole).astype(object) * WHOLE_GPU // np.maximum(whole, 1)).astype(np.int64)
        charge[at, GPU], extra_parts[at] = np.divmod(np.maximum(parts, 1 << PART_SHIFT), 1 << PART_SHIFT)
    if not pooled:
        return Resolved(possible, charge, charge, extra_parts)
    on_node = charge.copy()
    on_node[:, POOL], on_node[:, CPU] = charge[:, CPU], 0
    possible &= on_node[:, POOL] <= other[:, POOL_CORES]
    charge[:, CPU] = on_node[:, POOL] * MILLI // np.maximum(other[:, OVERCOMMIT], 1)
    return Resolved(possible, charge, on_node, extra_parts)


def count_when_empty(requests: Ints, kinds: Ints) -> Ints:
    """As `free_resources.count_in`: how many replicas of each request an empty node of its kind fits, up to MANY."""
    free, dedicated = kinds[:, EMPTY], resolve(requests, kinds, pooled=False)
    count = np.zeros(len(kinds), np.int64)
    per_device, gpus = dedicated.per_device, dedicated.charge[:, GPU]
    shares = free[:, GPU] // MILLI * (WHOLE_GPU // np.maximum(per_device, 1 << PART_SHIFT))
    on_devices = np.where(gpus == 0, MANY, shares // np.maximum(gpus // MILLI, 1))
    if requests[:, INFO, SHARED_CPU].any():
        pooled = resolve(requests, kinds, pooled=True)
        count = np.minimum(_count_in(free, pooled), on_devices)
        free = free - count[:, None] * pooled.on_node
    total: Ints = np.minimum(count + _count_in(free, dedicated), on_devices)
    return total


def _count_in(free: Ints, resolved: Resolved) -> Ints:
    by_column = np.where(resolved.on_node > 0, free // np.maximum(resolved.on_node, 1), MANY)
    count: Ints = np.minimum(by_column.min(axis=1), MANY) * resolved.possible
    return count
