"""GPU hours over a window, on a clock that the test sets."""

from apportion_ledger.accounting.queue_history import QueueHistory
from apportion_protocol.audit_messages import Lookback, Totals

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000


def job(queue, gpus):
    return {"name": queue, "queue": queue, "resources": {"gpu": gpus}}


async def test_levels_add_up_over_changes_of_quota_and_restarts_but_not_over_gaps(rig):
    async def watch(minutes):
        history = QueueHistory(rig, rig.connection, rig.clock)
        for _ in range(minutes):
            await history.sample()
            rig.now_ms += MINUTE
        return history, await history.window(Lookback(7 * DAY))

    def queues(**quotas):
        return [{"name": name, "parent": "top", "resources": {"gpu": {"quota": it}}} for name, it in quotas.items()]

    rig.now_ms = 1000 * DAY
    await rig.batch(
        rig.apply(queues=[{"name": "top"}, *queues(a=6, b=2)], jobs=[job("b", 8)]), rig.node("n", resources={"gpu": 8})
    )
    await rig.batch(rig.plan(), rig.apply(jobs=[job("a", 4)]))
    await watch(120)
    rig.now_ms += 3 * HOUR
    await rig.restart()
    await rig.batch(rig.apply(queues=queues(a=1, b=7)))
    history, week = await watch(60)
    assert week.totals == {
        "top": Totals(3, 24, 0, 0, 12_000),
        "a": Totals(3, 0, 9, 0, 4000),
        "b": Totals(3, 24, 0, 13, 8000),
    }
    assert [(it.number, it.allocated, it.quota) for it in week.steps if it.queue == "b"] == [
        (0, 8, 2),
        (1, 8, 2),
        (5, 8, 7),
    ]
    assert (await history.window(Lookback(30 * MINUTE))).totals["a"] == Totals(0.5, 0, 0.5, 0, 4000)
    rig.now_ms += DAY  # As if it had been frozen.
    assert (await history.window(Lookback(7 * DAY))).totals == week.totals
