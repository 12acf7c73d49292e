"""How a request resolves on given hardware: percentages, GPU memory, defaults and shared CPU pools.

`gpuMemory: 10Gi` is a quarter of a GPU on a node whose devices have 40Gi, and half of one where they have 20Gi.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

from apportion.amounts import CPU, GPU, GPU_MEMORY, HUNDRED_PERCENT, MILLI
from apportion_engine.records.values import PART_SHIFT, WHOLE_GPU, AllocatedResources, Amount, Hardware, Request


class Offers(NamedTuple):
    """What a shard's usable nodes have. `smallest` is the least that 100% of each resource is on any that has some."""

    somewhere: frozenset[str]
    not_everywhere: frozenset[str]
    smallest: Mapping[str, int]
    largest_gpu: int  # Its memory.


def amounts_with_defaults(offered: Container[str], request: Request) -> tuple[tuple[str, Amount], ...]:
    """The request's amounts, and its defaults for the resources that are offered."""
    return (*request.amounts, *[each for each in request.defaults if each[0] in offered])


def varying_resources(request: Request) -> tuple[str, ...]:
    """Those of which it is charged more on one node than on another, even if all offer them."""
    names = [
        GPU if name == GPU_MEMORY else name for name, (_, percent) in request.amounts if percent or name == GPU_MEMORY
    ]
    return (*names, CPU) if request.shared_cpu else tuple(names)


def resolve_request(hardware: Hardware, request: Request, pooled: bool) -> AllocatedResources | None:
    """None if the request means nothing on this hardware, such as a percentage of something that it lacks."""
    if pooled and not (request.shared_cpu and hardware.pool_cores):
        return None
    amounts: dict[str, int] = {}
    extra_parts = 0
    for name, amount in amounts_with_defaults(dict(hardware.resources), request):
        size = _size(hardware, name, pooled)
        value, percent = amount
        if (percent and not size) or (name == GPU_MEMORY and not percent and value > size):
            return None
        if name == GPU_MEMORY:
            amounts[GPU], extra_parts = divmod(_parts_of_a_gpu(amount, size), 1 << PART_SHIFT)
        else:
            amounts[name] = _resolve(name, amount, size)
    pool = amounts.get(CPU, 0) if pooled else None
    if pool:
        if pool > hardware.pool_cores:
            return None
        amounts[CPU] = pool * MILLI // hardware.overcommit
    nonzero = tuple(sorted((name, value) for name, value in amounts.items() if value))
    return AllocatedResources(nonzero, pool, extra_parts)


def with_exact_share(stored: AllocatedResources, hardware: Hardware, request: Request) -> AllocatedResources:
    """Postgres has a share of a GPU only in thousandths, which earlier releases rounded up. This works out the rest."""
    memory = dict(request.amounts).get(GPU_MEMORY)
    if memory is None:
        return stored
    amounts = dict(stored.amounts)
    thousandths, extra_parts = divmod(_parts_of_a_gpu(memory, hardware.gpu_memory), 1 << PART_SHIFT)
    if amounts[GPU] - thousandths not in (0, extra_parts > 0):
        return stored  # The node has come back with other GPUs.
    return AllocatedResources(tuple((amounts | {GPU: thousandths}).items()), stored.pool, extra_parts)


def estimate_request(offers: Offers, request: Request) -> dict[str, int]:
    """What a replica counts as until its node is known: its charge on the smallest node or GPU, outside any pool."""
    estimate: dict[str, int] = {}
    for name, amount in amounts_with_defaults(offers.somewhere, request):
        size = offers.smallest.get(name, 0) if amount[1] or name == GPU_MEMORY else 0
        estimate[GPU if name == GPU_MEMORY else name] = _resolve(name, amount, size)
    return {name: value for name, value in estimate.items() if value}


def estimate_extra_parts(offers: Offers, request: Request) -> int:
    """What its `gpuMemory` takes of the smallest GPU, beyond the thousandths of the estimate."""
    memory = dict(request.amounts).get(GPU_MEMORY)
    return _parts_of_a_gpu(memory, offers.smallest.get(GPU_MEMORY, 0)) % (1 << PART_SHIFT) if memory else 0


def _size(hardware: Hardware, name: str, pooled: bool) -> int:
    """What 100% of a resource is."""
    resources = dict(hardware.resources)
    if name == GPU_MEMORY:
        return hardware.gpu_memory if resources.get(GPU) else 0
    if name == CPU:
        return hardware.pool_cores if pooled else resources.get(CPU, 0) - hardware.pool_cores
    return resources.get(name, 0)


def _parts_of_a_gpu(memory: Amount, size: int) -> int:
    """At least a thousandth, so that every replica counts against its queue."""
    value, percent = memory
    whole = HUNDRED_PERCENT if percent else size
    return max(value * WHOLE_GPU // whole, 1 << PART_SHIFT) if whole else 0


def _resolve(name: str, amount: Amount, size: int) -> int:
    value, percent = amount
    if name == GPU_MEMORY:
        return _parts_of_a_gpu(amount, size) >> PART_SHIFT
    if percent:
        value = size * value // HUNDRED_PERCENT
    if name == GPU and size:
        return value - value % MILLI if value > MILLI else max(value, 1)
    return value
