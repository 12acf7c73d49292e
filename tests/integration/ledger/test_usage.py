"""`usage` against a sum over the history that shares no code with it."""

import asyncio
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from itertools import pairwise
from random import Random

import pytest

from apportion.messages import HistoryQuery, Usage, UsageQuery
from apportion.views import AllocationView, moment
from apportion_ledger.accounting.usage import Accounts
from apportion_ledger.reads.slices import Slicer
from apportion_ledger.storage.retention import HISTORY
from apportion_runtime import retention

START = datetime(2027, 1, 27, 7, 11, 13, tzinfo=UTC)
FEBRUARY, MARCH = (datetime(2027, month, 1, tzinfo=UTC) for month in (2, 3))
USERS, QUEUES = ["ann", "bob", "cy"], ["a", "b", "gone"]
NODES = {"h": {"class": "h100"}, "a": {"labels": {"class": "a100"}}, "plain": {}}
FIGURES = "gpu_hours", "cpu_hours", "lost_gpu_hours", "idle_gpu_hours", "measured_gpu_hours"
A_MILLISECOND = 1 / 3_600_000


async def usage(rig, **query):
    accounts = Accounts(rig.connection, Slicer(lambda: False), rig.clock)
    return Usage.model_validate_json(await accounts.usage(UsageQuery(**query)))


async def expire(rig, before):
    for rows in HISTORY:
        await retention.remove(rig.connection, asyncio.Lock(), rows, round(before.timestamp() * 1000))


def added_up(history, now, by, since=None, until=None, users=(), queues=()):
    since, until = since or moment(0), until or now + timedelta(1)
    sums = defaultdict(lambda: dict.fromkeys(FIGURES, 0))
    for it in history:
        if (users and it.user not in users) or (queues and it.queue not in queues):
            continue
        key = tuple({"user": it.user, "queue": it.queue, "class": it.gpu_class}[name] for name in by)
        end = it.ended_at or now
        ran = max(min(end, until) - max(it.started_at, since), timedelta(0)) if it.started_at else timedelta(0)
        hours = Fraction(ran // timedelta(milliseconds=1), 3_600_000)
        sums[key]["gpu_hours"] += (gpu_hours := it.resources.get("gpu", 0) * hours)
        sums[key]["cpu_hours"] += it.resources.get("cpu", 0) * hours
        sums[key]["lost_gpu_hours"] += (it.lost_gpu_seconds or 0) / 3600 if since <= end < until else 0
        if it.gpu_utilisation is not None:
            sums[key]["measured_gpu_hours"] += gpu_hours
            sums[key]["idle_gpu_hours"] += gpu_hours * (1 - it.gpu_utilisation)
    return {(*key, name): float(its[name]) for key, its in sums.items() if any(its.values()) for name in FIGURES}


async def check(rig, history, **query):
    found = await usage(rig, **query)
    rows = [it.model_dump(by_alias=False) | {"class": it.gpu_class} for it in found.items]
    flat = {(*(row[key] for key in query["by"]), name): row[name] for row in rows for name in FIGURES}
    assert flat == pytest.approx(added_up(history, found.at, **query), abs=A_MILLISECOND, rel=0), query
    assert not found.warnings


async def play(rig, random):
    """About six weeks. Jobs end, fail, are evicted, lost and deleted, and some still run or are stopping."""

    def node(name, presence="ready", status=None):
        return rig.node(name, presence, status, resources={"gpu": 4, "cpu": 32}, **NODES[name])

    def submit(name, queues):
        resources = {"gpu": random.choice([0, 0.25, 1, 2]), "cpu": random.choice([0, 0.5, 3])}
        fields = {"user": random.choice(USERS), "replicas": random.choice([1, 1, 2]), "retries": 1}
        saves = {"checkpointEvery": random.choice([None, "1h"])}
        return rig.apply(jobs=[{"name": name, "queue": random.choice(queues), "resources": resources} | fields | saves])

    rig.now_ms = round(START.timestamp() * 1000)
    await rig.batch(rig.apply(queues=[{"name": it} for it in QUEUES]), *map(node, NODES))
    for step in range(80):
        rig.now_ms += random.randrange(86_400_000)
        acts = [submit(f"j{step}", QUEUES if step < 20 else QUEUES[:2]), rig.delete([f"j{random.randrange(80)}"])]
        for row in rig.ledger.allocations.rows.values():
            if random.random() < 0.8:
                acts.append(rig.report(row.id, "started"))
            if row.id % 3:
                acts.append(rig.measure(row.id, gpu_utilisation=random.random()))
            if random.random() < 0.15 or row.queue == "gone":
                acts.append(rig.report(row.id, "exited", random.choice([0, 0, 1])))
        if random.random() < 0.2 or step == 79:
            name = random.choice(list(NODES))
            acts += [random.choice([node(name, "lost"), node(name, status={"order": "drained"})]), node(name)]
        await rig.batch(*acts)
        await rig.batch(rig.plan())
    await rig.batch(rig.delete(queues=["gone"]))
    rig.now_ms += 12_345
    assert "gone" not in rig.ledger.catalog.definitions.queues
    return await rig.query("history", AllocationView, HistoryQuery())


@pytest.mark.parametrize("seed", range(3))
async def test_usage_is_the_sum_of_the_history_before_and_after_retention(rig, seed, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS_PER_BATCH", 7)
    history = await play(rig, random := Random(seed))
    assert any(it.started_at and it.started_at < FEBRUARY < it.ended_at for it in history if it.ended_at)
    assert any(it.started_at and not it.ended_at for it in history)
    assert any(it.lost_gpu_seconds for it in history)

    def periods(unit):
        edges = [FEBRUARY + unit * random.randrange(timedelta(-6) // unit, timedelta(45) // unit) for _ in range(12)]
        edges = [None, *sorted({*edges, FEBRUARY, MARCH}), None]
        return [(None, None), (FEBRUARY, MARCH), *pairwise(edges), (edges[3], None)]

    async def check_all(unit):
        for since, until in periods(unit):
            by = random.sample(["user", "queue", "class"], random.randint(1, 3))
            filters = {"users": random.sample(USERS, 2), "queues": ["gone", "a"]} if random.random() < 0.3 else {}
            await check(rig, history, by=by, since=since, until=until, **filters)

    await check_all(timedelta(milliseconds=1))
    for before in FEBRUARY + timedelta(days=9, hours=5), moment(rig.now_ms):
        kept = await rig.connection.fetchval("SELECT count(*) FROM allocations")
        await expire(rig, before)
        assert await rig.connection.fetchval("SELECT count(*) FROM allocations") < kept
        await check_all(timedelta(days=1))


async def test_a_period_that_cuts_a_day_of_expired_allocations_gets_a_warning(rig):
    rig.now_ms = round(FEBRUARY.timestamp() * 1000) - 3_600_000
    job = {"name": "j", "queue": "q", "resources": {"gpu": 2}}
    await rig.batch(rig.apply(queues=[{"name": "q"}], jobs=[job]), rig.node("n", resources={"gpu": 2}))
    await rig.batch(rig.plan())
    [allocation] = rig.ledger.allocations.rows
    await rig.batch(rig.report(allocation, "started"))
    rig.now_ms += 4 * 3_600_000
    await rig.batch(rig.report(allocation, "exited", 0))

    async def answer():
        found = await usage(rig, since="2027-01-30 12:00", until="2027-02-01T02:00+01:00")
        return [it.gpu_hours for it in found.items], [it.partition(" is ")[0] for it in found.warnings]

    assert await answer() == ([4], [])
    await expire(rig, MARCH)
    assert await answer() == ([8], ["2027-02-01T01:00:00Z"])
