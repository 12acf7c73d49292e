"""What the remainder of a device is worth to a mix of shares.

Each share has a price, and a remainder is worth the dearest set of shares that fits into it. Good prices are the dual
solution of the linear program that packs the mix into the fewest devices: with them, the sets that such a packing uses
are worth a whole device, and every other set less. They are found by a subgradient method, in integers.
"""

from functools import lru_cache
from math import gcd

import numpy as np

from apportion.amounts import MILLI
from apportion_engine.compiling import entries_using
from apportion_engine.scoring.arrays import Array

_ROUNDS = 512
_WHOLE = MILLI << 10  # The price of a device.
_FIRST_STEP = _WHOLE // 64


@lru_cache(maxsize=64)
def remainder_worths(shares: tuple[tuple[int, int], ...], whole: int) -> tuple[int, ...]:
    """For each remainder from 0 to `MILLI`, given (share, jobs) pairs. An idle device is worth `whole`."""
    if not shares:
        return (0,) * MILLI + (whole,)
    unit = gcd(*(share for share, _ in shares))
    sizes, jobs = np.array([share // unit for share, _ in shares]), np.array([count for _, count in shares])
    worths, last, totals = np.zeros((3, MILLI // unit + 1), np.int64)
    _settle_prices(sizes, jobs, sizes * unit * _WHOLE // MILLI, worths, last, totals)
    return tuple((totals * whole // totals[-1])[np.arange(MILLI + 1) // unit].tolist())


@entries_using(MILLI)
def _settle_prices(sizes: Array, jobs: Array, prices: Array, worths: Array, last: Array, totals: Array) -> None:
    """Add the worths of the later rounds to `totals`.

    Each round fills one device with the dearest set. The shares that it took get cheaper, and all get dearer by what
    the mix has of them for one device, so a share that is left over grows dear and a plentiful filler grows cheap.
    """
    device = len(worths) - 1
    for turn in range(_ROUNDS):
        for left in range(device + 1):
            worths[left], last[left] = 0, -1
        bill = 0
        for share in range(len(sizes)):
            bill += jobs[share] * prices[share]
            for left in range(sizes[share], device + 1):
                worth = worths[left - sizes[share]] + prices[share]
                if worth > worths[left]:
                    worths[left], last[left] = worth, share
        if turn >= _ROUNDS // 2:
            for left in range(device + 1):
                totals[left] += worths[left] * _WHOLE // worths[device]

        step = _FIRST_STEP * (_ROUNDS - turn) // _ROUNDS
        for share in range(len(sizes)):
            prices[share] = prices[share] * _WHOLE // worths[device] + step * jobs[share] * worths[device] // bill
        left = device
        while last[left] >= 0:
            prices[last[left]] = max(prices[last[left]] - step, 1)
            left -= sizes[last[left]]
