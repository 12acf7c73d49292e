"""Which of a node's GPUs a replica gets, wherever the scoring kernels do not choose.

`devices` has what is left of each GPU, in thousandths. `[1000, 500, 0]` is one idle GPU, one half full and one full.
"""

from collections.abc import Iterator

from apportion.amounts import MILLI


def device_choices(devices: list[int], gpu: int) -> Iterator[tuple[int, ...]]:
    """Each really different way to take `gpu` thousandths, the tightest fit first.

    GPUs with as much left are interchangeable, so 0.5 of `[1000, 500, 1000]` gives `(1,)` and then `(0,)`.
    """
    if 0 < gpu < MILLI:
        yield from [(devices.index(left),) for left in sorted(set(devices)) if left >= gpu]
        return
    idle = [-1]
    try:
        for _ in range(-(-gpu // MILLI)):
            idle.append(devices.index(MILLI, idle[-1] + 1))
    except ValueError:
        return
    yield tuple(idle[1:])


def least_busy_devices(now: list[int], later: list[int], gpu: int) -> tuple[int, ...]:
    """For a hold: of the GPUs that will have enough left `later`, those that have the most left `now`."""
    enough = (device for device, left in enumerate(later) if left >= min(gpu, MILLI))
    return tuple(sorted(sorted(enough, key=lambda device: -now[device])[: -(-gpu // MILLI)]))
