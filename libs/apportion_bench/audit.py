"""How long the audit takes on a large cluster, and on a long history.

The first is timed from a shard's encoded snapshot, as the ledger sends it, to the JSON of the report. That includes
building the state and the dry runs, and leaves out starting Python and loading kernels. The second is the whole audit
of a private cluster whose tables have been filled with a week.
"""

import asyncio
import gc
from datetime import timedelta
from itertools import count
from random import Random
from statistics import median
from time import perf_counter

import asyncpg
import msgspec

from apportion import home
from apportion.amounts import CPU, GPU, MILLI, UNLIMITED
from apportion.cluster import Cluster
from apportion.model import build
from apportion_audit.audit import audit
from apportion_audit.sources.engine_states import survey_states
from apportion_audit.sources.live import state_of, survey_live
from apportion_bench.timings import Row
from apportion_engine import (
    JOB_RECORD_VERSION,
    AllocatedResources,
    Hardware,
    JobRecord,
    QueueBounds,
    QueueSpec,
    Request,
    changes,
    warm_up_preemption,
)
from apportion_ops import signals
from apportion_ops.temporary_cluster import temporary_cluster
from apportion_runtime import gc_control

_TEAMS_PER_DEPARTMENT = 49
_GPUS_PER_NODE = 8
_WEEK = timedelta(days=7)
_NOW = "(extract(epoch FROM now()) * 1000)::bigint"
_HOURS = (
    f"ledger.queues, generate_series(1, 168) ago, LATERAL (SELECT ({_NOW} / 3600000 - ago) * 3600000) at (start_ms)"
)
_FILL_ALLOCATIONS = f"""
    INSERT INTO ledger.allocations (id, job_id, job, queue, shard, replica, node, gpus, resources, placed_ms,
                                    launched_ms, stopping_ms, rule, lost_gpu_seconds, outcome, ended_ms)
    SELECT n, n, 'job-' || n, ($2::text[])[1 + n % cardinality($2)], 'default', 0, 'node', '{{0}}', '{{"gpu": 1000}}',
           at_ms - 600000, at_ms - 600000, CASE WHEN evicted THEN at_ms END, CASE WHEN evicted THEN 'reclaim' END,
           CASE WHEN evicted THEN 600 END, CASE WHEN evicted THEN 'evicted' ELSE 'succeeded' END, at_ms
    FROM generate_series(1, $1::bigint) n,
         LATERAL (SELECT {_NOW} - 600000000 + n * 600000000 / $1, n % 10 = 0) it (at_ms, evicted)
"""
_FILL_HOURS = f"""
    INSERT INTO ledger.levels
    SELECT 3600000, start_ms, name, 36e5, 36e8 * random(), 72e8, 36e7 * random(), 0, 72e8, 2000
    FROM {_HOURS} ORDER BY start_ms;
    INSERT INTO registry.usage SELECT 3600000, start_ms, name, 18e8, 18e8 * random() FROM {_HOURS} ORDER BY start_ms;
    ANALYZE
"""


def measure(queues: int, jobs: int, allocations: int, runs: int, seed: int) -> list[Row]:
    warm_up_preemption()
    specs = _tree(queues, jobs, Random(seed))
    snapshot = msgspec.msgpack.encode(_shard(specs, jobs, Random(seed)))
    now = [_time_audit(snapshot) for _ in range(runs)]
    week = asyncio.run(_time_weeks(specs, allocations, runs))
    return [
        Row(name=f"{name}: {times[0][1]}", median=median(it for it, _ in times), best=min(times)[0], unit="ms")
        for name, times in (
            (f"{queues:,} queues, {jobs:,} jobs", now),
            (f"a week of {allocations:,} allocations", week),
        )
    ]


def _tree(queues: int, jobs: int, random: Random) -> list[QueueSpec]:
    """The quotas add up to about the shard, which has room for half the jobs."""
    specs, mean = [], max(jobs * MILLI // 2 // queues, MILLI)

    def spec(name: str, parent: str | None, quota: int) -> QueueSpec:
        bounds = QueueBounds((quota, False), UNLIMITED[:], (0, False), 1)
        return QueueSpec(name, parent, 100, None, {GPU: bounds})

    for first in range(0, queues, _TEAMS_PER_DEPARTMENT + 1):
        numbers = range(first + 1, min(first + _TEAMS_PER_DEPARTMENT + 1, queues))
        quotas = {f"team-{n}": random.randint(mean // 2, mean * 3 // 2) // MILLI * MILLI for n in numbers}
        specs.append(spec(f"department-{first}", None, sum(quotas.values())))
        specs += [spec(name, f"department-{first}", quota) for name, quota in quotas.items()]
    return specs


def _shard(specs: list[QueueSpec], jobs: int, random: Random) -> list[changes.Change]:
    """Jobs of one GPU in random teams. The first half run, whatever the quotas say. A tenth are not preemptible."""
    hardware = Hardware(((CPU, 64 * MILLI), (GPU, _GPUS_PER_NODE * MILLI)), 0, 0, MILLI)
    nodes, leaves, ids = max(jobs // 2 // _GPUS_PER_NODE, 1), _leaves(specs), count(jobs)
    made: list[changes.Change] = [changes.Configured("disabled", "defrag", 0, 0, specs)]
    made += [changes.NodeSet(f"node-{n}", hardware, {}, "ready", True) for n in range(nodes)]
    for job in range(jobs):
        amounts = (CPU, random.choice((2, 4, 8)) * MILLI), (GPU, MILLI)
        request = Request(tuple((name, (value, False)) for name, value in amounts), False, (), (), False)
        record = JobRecord(JOB_RECORD_VERSION, 50, job % 10 > 0, 1, 1, request, 0, 0)
        made.append(changes.JobAdded(job, f"job-{job}", random.choice(leaves), record, 0))
        if job < nodes * _GPUS_PER_NODE:
            place = f"node-{job // _GPUS_PER_NODE}", (job % _GPUS_PER_NODE,), AllocatedResources(amounts)
            made.append(changes.Placed(next(ids), job, 0, *place, 0))
    return made


def _leaves(specs: list[QueueSpec]) -> list[str]:
    parents = {spec.parent for spec in specs}
    return [spec.name for spec in specs if spec.name not in parents]


def _time_audit(snapshot: bytes) -> tuple[float, str]:
    gc.collect()  # So that the garbage of earlier runs is not collected during this one.
    started_s = perf_counter()
    with gc_control.paused():
        report = audit(survey_states({"default": state_of([snapshot])}, "generated", 0))
    report.model_dump_json()
    took_ms, tried = (perf_counter() - started_s) * 1000, sum(it.reclaimable is not None for it in report.pairs)
    return took_ms, f"{len(report.pairs):,} pairs, {tried:,} with a dry run"


async def _time_weeks(specs: list[QueueSpec], allocations: int, runs: int) -> list[tuple[float, str]]:
    signals.cancel_on_stop()
    tree = [{"name": it.name, "parent": it.parent, "resources": {GPU: {"quota": 2}}} for it in specs]
    async with temporary_cluster(build(Cluster, nodes=[{"name": "node"}]).nodes, scoring="cpu") as client:
        await client.apply(build(Cluster, queues=tree))
        connection = await asyncpg.connect(home.database_url())
        try:
            await connection.execute(_FILL_ALLOCATIONS, allocations, _leaves(specs))
            await connection.execute(_FILL_HOURS)
        finally:
            await connection.close()
        return [await _time_week() for _ in range(runs)]


async def _time_week() -> tuple[float, str]:
    started_s = perf_counter()
    report = audit(await survey_live(_WEEK))
    report.model_dump_json()
    return (perf_counter() - started_s) * 1000, f"{sum(it.replicas for it in report.activity):,} evictions"
