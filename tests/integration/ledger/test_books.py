"""Random batches of commands, stale plans and reports: the memory, the followers and the tables must agree."""

import json
import os
from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from apportion.messages import HistoryQuery, JobsQuery, Query
from apportion.views import AllocationView, LiveJobView, QueueView
from apportion_engine import JobProgress, as_added, changes, job_state, snapshot, views
from tests.support.ledger_rig import Rig, copy_of

SEEDS = range(int(os.environ.get("LEDGER_SEEDS", "6")))
SHARDS, QUEUES, NODES = ["default", "other"], list("abcde"), ["n0", "n1", "n2"]
JOBS = [f"j{n}" for n in range(25)]
NOT_STORED = (
    *(changes.Overdue, changes.ReservationsSet),
    *(changes.DampingRestored, changes.EndsRestored, changes.LastStartsRestored),
)
IN_ANY_ORDER = changes.Backoff, changes.HoldLifted, changes.HoldsPaused


def random_queue(random):
    where = random.choices([{}, {"parent": random.choice(QUEUES)}, {"shard": "other"}], [6, 3, 1])[0]
    terms = {"priority": random.choice([1, 2]), "resources": {"gpu": {"quota": random.randint(0, 6)}}}
    return {"name": random.choice(QUEUES), **terms, **where}


def random_child(random):
    return {"name": random.choice(QUEUES), "parent": random.choice(QUEUES)}


def random_job(random):
    replicas = random.randint(1, 3)
    return {
        "name": random.choice(JOBS),
        "queue": random.choice(QUEUES),
        "priority": random.randint(1, 3),
        "user": random.choice([None, "ann", "bob"]),
        "replicas": replicas,
        "minReplicas": random.randint(1, replicas),
        "retries": random.randint(0, 2),
        "resources": {"gpu": random.choice([0.5, 1, 1, 2, 4]), "cpu": 1},
        "timeLimit": random.choice([None, "20s", "1h"]),
        "cpuMode": random.choice(["dedicated", "shared"]),
    }


def random_node(rig, random):
    spec = {
        "shard": random.choices(SHARDS, [9, 1])[0],
        "resources": {"gpu": random.choice([2, 4, 4, 4]), "cpu": 8},
        "sharedCpu": {"cores": 2, "overcommit": 2},
        "cordoned": random.random() < 0.1,
    }
    presence = random.choices(["ready", "silent", "lost"], [8, 1, 1])[0]
    return rig.node(random.choice(NODES), presence, **(spec if random.random() < 0.9 else {}))


def random_reservation(random):
    start = random.choice([0, 2, 30])
    where = {"nodes": [random.choice(NODES)], "queues": random.sample(QUEUES, random.randint(0, 1))}
    return {"name": random.choice("xy"), "from": start, "until": start + random.choice([3, 20]), **where}


def random_act(rig, random):
    mode = random.choice(["disabled", "withinQuota", "strictPriority"])
    attempt, shard = random.choice([*rig.ledger.allocations.rows, 0]), random.choices(SHARDS, [5, 1])[0]
    half_life = random.choice([None, "1m", "1m"])
    weighted = [
        (
            1,
            lambda: rig.apply(
                shards=[{"name": shard, "inQuotaReclaim": mode, "holdAfter": 5, "usageHalfLife": half_life}]
            ),
        ),
        (1, lambda: rig.apply(reservations=[random_reservation(random)])),
        (0.3, lambda: rig.delete(reservations=[random.choice("xy")])),
        (3, lambda: rig.apply(queues=[random_queue(random)])),
        (1, lambda: rig.apply(queues=[random_queue(random)], jobs=[random_job(random)])),
        (1, lambda: rig.apply(queues=[child := random_child(random)], moveJobsTo=[child["name"]])),
        (10, lambda: rig.apply(jobs=[random_job(random)])),
        (1, lambda: rig.cancel(random.choice(JOBS))),
        (4, lambda: rig.delete([random.choice(JOBS)])),
        (1, lambda: rig.delete(queues=[random.choice(QUEUES)])),
        (2, lambda: random_node(rig, random)),
        (8, lambda: rig.plan(shard)),
        (8, lambda: rig.plan(shard, evicting=True)),
        (3, lambda: rig.report(attempt, "started")),
        (8, lambda: rig.report(attempt, "exited", random.choice([0, 0, 1, None]))),
        (1, lambda: rig.report(attempt, "lost")),
    ]
    return random.choices([make for _, make in weighted], [weight for weight, _ in weighted])[0]()


def spelled_out(state):
    """Its snapshot, with a change for each job, since equal jobs can be packed in different ways."""
    rest = [change for change in snapshot(state) if not isinstance(change, changes.JobsAdded | changes.JobClosed)]
    return [*rest, *((as_added(job), job.remaining) for job in copy_of(state).jobs.values())]


def stored(change):
    """A nominated replica's latest end is worked out again, from what is stopping after the restart."""
    return replace(change, end_ms=None) if isinstance(change, changes.Placed) else change


def durable(rig):
    """All that a restart must keep."""
    shards = {
        shard: (
            [stored(change) for change in spelled_out(state) if not isinstance(change, NOT_STORED + IN_ANY_ORDER)],
            sorted(repr(change) for change in spelled_out(state) if isinstance(change, IN_ANY_ORDER)),
        )
        for shard, state in rig.states.items()
    }
    endings = {
        job.id: ending for applier in rig.ledger.catalog.appliers.values() for job, ending in applier.endings.items()
    }
    catalog, fleet = rig.ledger.catalog, rig.ledger.fleet
    defined = list(catalog.definitions.queues.values()), rig.ledger.reservations.by_name
    return shards, endings, defined, fleet.nodes, rig.ledger.allocations.rows


async def check_queries(rig):
    queues = {queue.name: queue for queue in await rig.query("queues", QueueView, Query())}
    used = Counter()
    for attempt in await rig.query("history", AllocationView, HistoryQuery(limit=10_000)):
        name = attempt.queue if attempt.state in ("reserved", "starting", "running") else None
        while name:
            used[name] += attempt.resources["gpu"]
            name = queues[name].parent
    assert +Counter({name: queue.allocated.get("gpu", 0) for name, queue in queues.items()}) == used
    parents = {queue.parent for queue in queues.values()}
    assert parents <= {None, *queues}
    jobs = await rig.query("jobs", LiveJobView, JobsQuery())
    for job in jobs:
        assert job.ended_at or (job.queue in queues and job.queue not in parents)
        assert job.state != "pending" or job.reason not in (None, "its wait is about to end")
    assert {it.name: (it.state, it.running) for it in jobs if not it.ended_at} == dict(states_in_memory(rig))
    is_open = sorted(
        (job.id, job.name) for state in rig.states.values() for job in state.jobs.values() if job.remaining
    )
    assert [it["name"] for it in json.loads(await rig.snapshot())["jobs"]] == [name for _, name in is_open]


def states_in_memory(rig):
    """`get jobs` derives them from the tables."""
    for state in rig.states.values():
        for job in state.jobs.values():
            live = [it for it in job.in_replica_order() if not it.is_nominated]
            started = sum(rig.ledger.allocations.rows[it.id].started_ms is not None for it in live)
            progress = JobProgress(len(live), started, job.min_remaining, len(state.stopping.get(job, ())))
            yield job.name, (job_state(progress), list(map(views.replica_view, live)))


@pytest.fixture
async def rig(database_url, seed):
    async with Rig.open(forks=seed % 2 == 1) as rig:
        yield rig


@pytest.mark.parametrize("seed", SEEDS)
async def test_memory_followers_and_tables_agree(rig, seed):
    random = Random(seed)
    start = rig.apply(shards=[{"name": "other"}], queues=[{"name": name} for name in QUEUES[:3]])
    await rig.batch(start, *(random_node(rig, random) for _ in range(6)))
    for _ in range(150):
        rig.now_ms += random.choices([0, 700, 100_000], [5, 20, 1])[0]
        await rig.batch(*(random_act(rig, random) for _ in range(random.randint(1, 6))))
        for shard, state in rig.states.items():
            assert spelled_out(rig.followers[shard]) == spelled_out(state)
            assert {it.name for it in state.reservations.reservations} == rig.ledger.reservations.by_name.keys()
        if random.random() < 0.15:
            await check_queries(rig)
            before = durable(rig)
            await rig.restart()
            assert durable(rig) == before

    await rig.batch(*(rig.cancel(name) for name in JOBS))
    await rig.batch(*(rig.report(attempt, "exited", 0) for attempt in rig.ledger.allocations.rows))
    assert not await rig.connection.fetch("SELECT FROM jobs WHERE ended_ms IS NULL")
    assert not await rig.connection.fetch("SELECT FROM allocations WHERE ended_ms IS NULL")
    for state in rig.states.values():
        assert not any(amount for queue in state.tree.top_down for amount in queue.allocated + queue.non_preemptible)
