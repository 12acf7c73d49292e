import asyncio
from itertools import product

from apportion_audit import fairness
from apportion_audit.survey import QueueInfo
from apportion_engine import views
from apportion_ledger.accounting import queue_figures
from apportion_ledger.accounting.gauges import Gauges
from tests.support.ledger_rig import Rig
from tests.support.waiting import eventually


def test_starved_and_borrowed_mean_what_they_do_in_the_audit():
    amounts, bounds = range(4), [None, *range(4)]
    for quota, limit, allocated, requested, fair_share in product(bounds, bounds, amounts, amounts, amounts):
        ours = views.QueueGpus(None, quota, limit, allocated, requested, fair_share)
        its = QueueInfo("q", quota=quota, limit=limit, allocated=allocated, requested=requested, fair_share=fair_share)
        assert (queue_figures.starved(ours), queue_figures.borrowed(ours)) == (
            fairness.starved(its),
            fairness.borrowed(its),
        )


async def test_an_export_of_a_large_cluster_gets_the_last_reading_and_asks_for_the_next(database_url):
    def jobs():
        return [it.value for it in gauges.points() if it.name == "shard_jobs"]

    async with Rig.open(forks=True) as rig:
        await rig.batch(rig.apply(queues=[{"name": "q"}], jobs=[{"name": "j", "queue": "q"}]))
        gauges = Gauges(rig, rig.clock)
        reading = asyncio.create_task(gauges.run())
        assert jobs() == []
        await eventually(lambda: jobs() == [1])
        reading.cancel()


async def test_gpus_that_are_held_are_neither_free_nor_allocated(rig):
    def submit(name, gpus):
        return rig.apply(jobs=[{"name": name, "queue": "q", "resources": {"gpu": gpus}}])

    def gpus():
        values = {it.name: it.value for it in Gauges(rig, rig.clock).points()}
        return [values[f"shard_{kind}_gpus"] for kind in ("allocated", "held", "free")]

    await rig.batch(rig.node("n", resources={"gpu": 8}), rig.apply(queues=[{"name": "q"}]), submit("first", 4))
    await rig.batch(rig.plan(), submit("large", 7))
    rig.now_ms += 1000
    await rig.batch(submit("overtaker", 2))
    await rig.batch(rig.plan())
    [first] = [it.id for it in rig.states["default"].allocations.values() if it.job.name == "first"]
    await rig.batch(rig.report(first, "started"), rig.report(first, "exited", 0))
    assert gpus() == [2, 0, 6]
    rig.now_ms += 61_000
    await rig.batch(rig.plan(evicting=True))
    assert gpus() == [2, 6, 0]


async def test_only_a_few_users_are_named_and_the_rest_are_added_up(rig):
    jobs = [{"name": f"j{n}", "queue": "q", "user": f"u{n % 100}", "resources": {"gpu": 1}} for n in range(101)]
    queue = {"name": "q", "gpuClasses": {"h100": {"quota": 6}}}
    node = rig.node("n", resources={"gpu": 4}, labels={"class": "h100"})
    await rig.batch(node, rig.apply(queues=[queue, {"name": "other"}], jobs=jobs))
    await rig.batch(rig.plan())
    points = Gauges(rig, rig.clock).points()
    waiting, gpus = (
        {it.attributes["user"]: it.value for it in points if it.name == name}
        for name in ("user_waiting_jobs", "user_allocated_gpus")
    )
    assert (len(waiting) <= 21, sum(waiting.values()), sum(gpus.values()), gpus["(others)"]) == (True, 97, 4, 0)
    starved = [
        (it.attributes["queue"], it.attributes["class"], it.value) for it in points if "class_starved" in it.name
    ]
    assert starved == [("q", "h100", 2)]
