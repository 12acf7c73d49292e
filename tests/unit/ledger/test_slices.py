import asyncio
from itertools import groupby

from apportion_ledger.reads import slices
from apportion_ledger.reads.slices import Slicer


async def test_however_many_reads_there_are_other_work_waits_for_one_slice_at_a_time(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_S", 0)  # Each item is then a slice.
    slicer, steps = Slicer(lambda: False), []

    def double(number):
        steps.append("slice")
        return 2 * number

    reads = asyncio.gather(*(slicer.map(double, range(5)) for _ in range(10)))
    while not reads.done():
        steps.append("other work")
        await asyncio.sleep(0)
    assert await reads == [[0, 2, 4, 6, 8]] * 10
    assert max(len(list(run)) for step, run in groupby(steps) if step == "slice") == 1
