from apportion_ledger.accounting.gauges import Gauges


async def test_room_that_is_held_is_neither_free_nor_allocated(rig):
    def submit(name, gpus):
        return rig.apply(jobs=[{"name": name, "queue": "q", "resources": {"gpu": gpus}}])

    def gpus():
        values = {it.name: it.value for it in Gauges(rig.ledger).look()}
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
