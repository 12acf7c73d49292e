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
_LOOK_EVERY_S = 1
_PATIENCE_S = 120  # Outlasts a failover or a restart.
_CANCEL_WITHIN_S = 5


class _Stream(NamedTuple):
    """Jobs of one kind, which are replaced as they end. With a rest, they all end first."""

    name: str
    queue: str
    jobs: int
    gpus: int
    usage: float
    duration_s: float | None = None
    rest_s: float = 0
    more: Mapping[str, object] = {}


def _queue(name: str, quota: int, **more: str) -> dict[str, object]:
    return {"name": name, "shard": _SHARD, "resources": {"gpu": {"quota": quota}}, **more}


_SCENE = build(
    Cluster,
    shards=[{"name": _SHARD}],
    queues=[
        _queue("demo-research", 32),
        _queue("demo-vision", 8, parent="demo-research"),
        _queue("demo-speech", 24, parent="demo-research"),
        _queue("demo-render", 8, minRuntime="365d"),
        _queue("demo-archive", 8),
        _queue("demo-batch", 6),
    ],
)
_FIRST = (
    _Stream("demo-frames", "demo-render", jobs=5, gpus=8, usage=0.95),
    _Stream("demo-notebook", "demo-archive", jobs=1, gpus=8, usage=0.03),
    _Stream("demo-sweep", "demo-batch", jobs=6, gpus=3, usage=0.7, duration_s=30),
)
_THEN = (
    _Stream("demo-finetune", "demo-vision", jobs=2, gpus=4, usage=0.85, duration_s=30, rest_s=45),
    _Stream("demo-pretrain", "demo-speech", jobs=1, gpus=8, usage=0.9, duration_s=60, more={"replicas": 3}),
    _Stream("demo-urgent", "demo-batch", jobs=1, gpus=3, usage=0.6, duration_s=15, rest_s=60, more={"priority": 90}),
)


async def keep_busy() -> None:
    """Until a signal. It carries on with whatever jobs an earlier run has left."""
    signals.cancel_on_stop()
    async with Client.connect(retry_s=_PATIENCE_S) as client:
        await client.apply(_SCENE)
        note(f"waiting for the nodes of the shard {_SHARD}: apportion agent --simulate infra/examples/demo.yaml")
        try:
            for stream in _FIRST:
                while not any(job.state == "running" for job in await _replenish(client, stream)):
                    await asyncio.sleep(_LOOK_EVERY_S / 4)
            note("the load is running; Ctrl-C cancels its jobs")
            await asyncio.gather(*(_keep_up(client, stream) for stream in (*_FIRST, *_THEN)))
        except asyncio.CancelledError:
            with suppress(TimeoutError):
                await asyncio.wait_for(_cancel(client), _CANCEL_WITHIN_S)


async def _keep_up(client: Client, stream: _Stream) -> None:
    while True:
        await _replenish(client, stream)
        while stream.rest_s and await _live(client, stream):
            await asyncio.sleep(_LOOK_EVERY_S)
        await asyncio.sleep(_varied(stream.rest_s) or _LOOK_EVERY_S)


async def _replenish(client: Client, stream: _Stream) -> list[LiveJobView]:
    """Returns the jobs that were there already."""
    live = await _live(client, stream)
    if missing := [_job(stream) for _ in range(stream.jobs - len(live))]:
        await client.submit(missing)
    return live


async def _live(client: Client, stream: _Stream) -> list[LiveJobView]:
    """Those that have ended are deleted, or they would pile up."""
    jobs = [job for job in await client.jobs(queue=stream.queue) if job.name.startswith(f"{stream.name}-")]
    if ended := [job.name for job in jobs if job.ended_at]:
        await client.delete(jobs=ended)
    return [job for job in jobs if not job.ended_at]


async def _cancel(client: Client) -> None:
    if names := [job.name for stream in (*_FIRST, *_THEN) for job in await _live(client, stream)]:
        await client.cancel(names)


def _job(stream: _Stream) -> Job:
    return build(
        Job,
        name=f"{stream.name}-{secrets.token_hex(4)}",
        queue=stream.queue,
        resources={"gpu": stream.gpus},
        gpuUsage=stream.usage,
        duration=stream.duration_s and round(_varied(stream.duration_s)),
        **stream.more,
    )


def _varied(length_s: float) -> float:
    return length_s * random.uniform(0.5, 1.5)
