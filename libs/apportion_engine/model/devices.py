"""Which of a node's GPUs a replica gets, wherever the scoring kernels do not choose.

`devices` has what is left of each GPU, in parts: `WHOLE_GPU` for an idle one, and 0 for a full one.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from apportion_engine.model.columns import Footprint
from apportion_engine.model.entities import Binding, Node
from apportion_engine.model.free_resources import FreeResources, shift
from apportion_engine.records.values import WHOLE_GPU


def device_choices(devices: list[int], footprint: Footprint) -> Iterator[tuple[int, ...]]:
    """Each really different way to give it GPUs, the tightest fit first.

    GPUs with as much left are interchangeable. So if GPU 1 is half full and GPUs 0 and 2 are idle, half a GPU gives
    `(1,)` and then `(0,)`.
    """
    if 0 < footprint.per_device < WHOLE_GPU:
        yield from [(devices.index(left),) for left in sorted(set(devices)) if left >= footprint.per_device]
        return
    idle = [-1]
    try:
        for _ in range(footprint.devices):
            idle.append(devices.index(WHOLE_GPU, idle[-1] + 1))
    except ValueError:
        return
    yield tuple(idle[1:])


def bind_in(
    node: Node, options: Iterable[Footprint], room: FreeResources, replicas: int, key: Callable[[int], Any]
) -> list[Binding]:
    """Up to so many replicas in these free resources of the node, which it takes them from. `key` sorts the GPUs."""
    (free, devices), bindings = room, list[Binding]()
    for footprint in options:
        while len(bindings) < replicas and footprint.count_in(free, devices):
            enough = (device for device, left in enumerate(devices) if left >= footprint.per_device)
            gpus = tuple(sorted(sorted(enough, key=key)[: footprint.devices]))
            shift(free, devices, footprint, gpus, -1)
            bindings.append((node, footprint, gpus))
    return bindings
