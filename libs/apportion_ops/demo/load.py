"""The endless load of `apportion demo --load`, for the 64 GPUs of infra/examples/demo.yaml.

`render` borrows GPUs that cannot be taken back, so `speech` stays starved. `archive` leaves its own idle. `batch`
fills what is left, and is evicted whenever `vision` returns.
"""

import asyncio
import random
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from apportion.client import Client
from apportion.cluster import Cluster, Job
from apportion.model import build
from apportion.views import LiveJobView
from apportion_ops import signals
from apportion_reports.terminal import note

_SHARD = "demo"
_POLL_S = 1
_RETRY_FOR_S = 120  # Outlasts a failover or a restart.
_CANCEL_WITHIN_S = 5


class _JobSeries(NamedTuple):
    """Jobs of one kind, each replaced when it ends. With `pause_s`, all end, and are replaced after that pause."""

    name: str
    queue: str
    user: str
    jobs: int
    gpus: int
    usage: float
    duration_s: float | None = None
    pause_s: float = 0
    more: Mapping[str, object] = {}


def _queue(name: str, quota: int, **more: object) -> dict[str, object]:
    return {"name": name, "shard": _SHARD, "resources": {"gpu": {"quota": quota}}, **more}


_QUEUES = build(
    Cluster,
    shards=[{"name": _SHARD, "usageHalfLife": "1h"}],
    queues=[
        _queue("demo-research", 32),
        _queue("demo-vision", 8, parent="demo-research"),
        _queue("demo-speech", 24, parent="demo-research"),
        _queue("demo-render", 8, minRuntime="365d", gpuClasses={"h100": {"quota": 4}, "a100": {"quota": 4}}),
        _queue("demo-archive", 8),
        _queue("demo-batch", 6),
    ],
)
_STARTED_FIRST = (
    _JobSeries("demo-frames", "demo-render", "ann", jobs=5, gpus=8, usage=0.95),
    _JobSeries("demo-notebook", "demo-archive", "bob", jobs=1, gpus=8, usage=0.03),
    _JobSeries("demo-sweep", "demo-batch", "cat", jobs=6, gpus=3, usage=0.7, duration_s=30),
)
_STARTED_LATER = (
    _JobSeries("demo-finetune", "demo-vision", "dan", jobs=2, gpus=4, usage=0.85, duration_s=30, pause_s=45),
    _JobSeries("demo-pretrain", "demo-speech", "eve", jobs=1, gpus=8, usage=0.9, duration_s=60, more={"replicas": 3}),
    _JobSeries(
        "demo-urgent", "demo-batch", "cat", jobs=1, gpus=3, usage=0.6, duration_s=15, pause_s=60, more={"priority": 90}
    ),
)


async def keep_busy() -> None:
    """Submit jobs until a signal arrives. Any jobs that an earlier run left are counted in."""
    signals.cancel_on_stop()
    async with Client.connect(retry_s=_RETRY_FOR_S) as client:
        await client.apply(_QUEUES)
        note(f"waiting for the nodes of the shard {_SHARD}: apportion agent --simulate infra/examples/demo.yaml")
        try:
            for series in _STARTED_FIRST:
                while not any(job.state == "running" for job in await _replenish(client, series)):
                    await asyncio.sleep(_POLL_S / 4)
            note("the load is running; Ctrl-C cancels its jobs")
            await asyncio.gather(*(_keep_up(client, series) for series in (*_STARTED_FIRST, *_STARTED_LATER)))
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                await asyncio.wait_for(_cancel(client), _CANCEL_WITHIN_S)


async def _keep_up(client: Client, series: _JobSeries) -> None:
    while True:
        await _replenish(client, series)
        while series.pause_s and await _live(client, series):
            await asyncio.sleep(_POLL_S)
        await asyncio.sleep(_varied(series.pause_s) or _POLL_S)


async def _replenish(client: Client, series: _JobSeries) -> list[LiveJobView]:
    """Submit the jobs that are missing, and return those that were there already."""
    live = await _live(client, series)
    if missing := [_job(series) for _ in range(series.jobs - len(live))]:
        await client.submit(missing)
    return live


async def _live(client: Client, series: _JobSeries) -> list[LiveJobView]:
    """The series' jobs that have not ended. The others are deleted, or they would pile up."""
    jobs = [job for job in await client.jobs(queue=series.queue) if job.name.startswith(f"{series.name}-")]
    if ended := [job.name for job in jobs if job.ended_at]:
        await client.delete(jobs=ended)
    return [job for job in jobs if not job.ended_at]


async def _cancel(client: Client) -> None:
    if names := [job.name for series in (*_STARTED_FIRST, *_STARTED_LATER) for job in await _live(client, series)]:
        await client.cancel(names)


def _job(series: _JobSeries) -> Job:
    return build(
        Job,
        name=f"{series.name}-{secrets.token_hex(4)}",
        queue=series.queue,
        user=series.user,
        resources={"gpu": series.gpus},
        gpuUsage=series.usage,
        duration=series.duration_s and round(_varied(series.duration_s)),
        **series.more,
    )


def _varied(length_s: float) -> float:
    return length_s * random.uniform(0.5, 1.5)
