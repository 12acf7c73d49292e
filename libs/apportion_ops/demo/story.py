"""The story of `apportion demo`. It submits jobs to a real cluster, and prints what the cluster reports."""

import asyncio
import textwrap
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import aclosing
from datetime import timedelta
from typing import TypeVar

from apportion.amounts import GPU
from apportion.client import Client
from apportion.cluster import Cluster
from apportion.errors import ApportionError
from apportion.model import build
from apportion.views import JobState, LiveJobView
from apportion.words import counted
from apportion_audit.audit import audit
from apportion_audit.report import Report
from apportion_audit.sources.live import survey_live
from apportion_ops import signals
from apportion_ops.temporary_cluster import temporary_cluster
from apportion_reports import tables
from apportion_reports.audit import text
from apportion_reports.terminal import say

T = TypeVar("T")
_OWNER, _BORROWER = "research", "batch"
_STOP_DELAY = "2s"
_STEP_TIMEOUT_S = 60
_POLL_S = 0.05
_WIDTH = 118
_READING_PAUSE_S = 1.5

_NODES = build(Cluster, nodes=[{"name": f"node-{n}", "resources": {"gpu": 8, "cpu": 64}} for n in range(1, 5)])
_QUEUES = build(
    Cluster,
    queues=[
        {"name": _OWNER, "resources": {"gpu": {"quota": 24}}},
        {"name": _BORROWER, "resources": {"gpu": {"quota": 8}}},
    ],
)
_SWEEP = build(
    Cluster,
    jobs=[{"name": f"sweep-{n}", "queue": _BORROWER, "resources": {"gpu": 4}, "gpuUsage": 0.9} for n in range(1, 9)],
)
_TRAINING = build(
    Cluster, jobs=[{"name": "train", "queue": _OWNER, "replicas": 2, "resources": {"gpu": 8}, "duration": "6s"}]
)
_NOTEBOOK = build(
    Cluster,
    queues=[{"name": "archive", "resources": {"gpu": {"quota": 8}}}],
    jobs=[{"name": "notebook", "queue": "archive", "resources": {"gpu": 8}, "gpuUsage": 0.03}],
)
_SECOND_TRAINING = build(
    Cluster,
    shards=[{"name": "default", "minRuntime": "30m"}],
    jobs=[{"name": "train-again", "queue": _OWNER, "resources": {"gpu": 8}}],
)


async def tell_the_story() -> None:
    signals.cancel_on_stop()
    async with temporary_cluster(_NODES.nodes, stop_delay=_STOP_DELAY) as client:
        for chapter in (_set_the_scene, _borrow, _reclaim, _resume, _audit):
            await chapter(client)
            await asyncio.sleep(_READING_PAUSE_S)
    say("", "The demo's cluster has been removed. Start your own with `apportion up`.")


async def _set_the_scene(client: Client) -> None:
    await client.apply(_QUEUES)
    nodes = await _until("the nodes to join", client.nodes, lambda nodes: len(nodes) == len(_NODES.nodes))
    gpus = sum(node.resources[GPU] for node in nodes)
    _heading(
        f"1. Two teams share {gpus} GPUs on {counted(len(nodes), 'simulated node')}. Each is guaranteed its quota."
    )
    _show(tables.queues(await client.queues()))


async def _borrow(client: Client) -> None:
    await client.apply(_SWEEP)
    jobs = await _until_all(client, _SWEEP, ["running"])
    queues = await client.queues()
    borrower = next(queue for queue in queues if queue.name == _BORROWER)
    used, quota = borrower.allocated[GPU], borrower.quota[GPU]
    _heading(
        f"2. While {_OWNER} is idle, {_BORROWER} runs {counted(len(jobs), 'job')} on {used} GPUs: "
        f"its own {quota}, and {used - quota} borrowed."
    )
    _show(tables.queues(queues))


async def _reclaim(client: Client) -> None:
    await client.apply(_TRAINING)
    [job] = await client.jobs(queue=_OWNER)
    _heading(f"3. {_OWNER} returns with a gang of {job.replicas} x {job.resources[GPU]} GPUs, and no GPU is free.")
    await _until_all(client, _TRAINING, ["running", "succeeded"])
    queues, jobs = await client.queues(), await client.jobs()
    async with aclosing(client.events(queue=_BORROWER)) as events:
        evictions = [event.data async for event in events if event.kind == "evicted"]
    _show(_wrapped(f"{eviction.job}: {eviction.message}" for eviction in evictions))
    history = await client.history()
    freed = max(it.ended_at for it in history if it.outcome == "evicted" and it.ended_at)
    started = min(it.started_at for it in history if it.queue == _OWNER and it.started_at)
    _heading(
        f"4. The evicted jobs got time to stop, and their GPUs went to {job.name}. "
        f"It started {(started - job.submitted_at).total_seconds():.1f} s after it was submitted, "
        f"and {(started - freed).total_seconds():.2f} s after the last of them had exited."
    )
    _show(tables.queues(queues))
    _show(tables.jobs(jobs))


async def _resume(client: Client) -> None:
    [job] = await _until_all(client, _TRAINING, ["succeeded"])
    await _until_all(client, _SWEEP, ["running"])
    history = await client.history()
    evicted = {it.job for it in history if it.outcome == "evicted"}
    _heading(f"5. {job.name} has {job.state}, and the {counted(len(evicted), 'evicted job')} run again by themselves.")
    _show(tables.queues(await client.queues()))
    _show(tables.history(it.model_copy(update={"reason": None}) for it in history if it.job in {job.name, *evicted}))


async def _audit(client: Client) -> None:
    await client.apply(_NOTEBOOK)
    await _until_all(client, _NOTEBOOK, ["running"])
    await client.apply(_SECOND_TRAINING)
    _heading(
        f"6. A third team leaves a notebook idle. The admin sets a minimum runtime, and {_OWNER} asks again. "
        "This is what `apportion audit` says."
    )

    async def audited() -> Report:
        return audit(await survey_live(), idle_after=timedelta(0))

    report = await _until("the notebook's usage to be measured", audited, lambda report: bool(report.idle))
    _show(_wrapped(text.audit(report)[:-2]))


async def _until_all(client: Client, submitted: Cluster, states: Collection[JobState]) -> list[LiveJobView]:
    names = [job.name for job in submitted.jobs]
    return await _until(
        f"{', '.join(names)} to be {' or '.join(states)}",
        lambda: client.jobs(names),
        lambda jobs: all(job.state in states for job in jobs),
    )


async def _until(what: str, read: Callable[[], Awaitable[T]], is_done: Callable[[T], bool]) -> T:
    try:
        async with asyncio.timeout(_STEP_TIMEOUT_S):
            while not is_done(value := await read()):
                await asyncio.sleep(_POLL_S)
    except TimeoutError:
        raise ApportionError(f"the demo timed out after {_STEP_TIMEOUT_S} s, waiting for {what}") from None
    return value


def _heading(sentence: str) -> None:
    say("", *textwrap.wrap(sentence, _WIDTH, subsequent_indent="   "))


def _wrapped(lines: Iterable[str]) -> list[str]:
    return [part for line in lines for part in textwrap.wrap(line, _WIDTH, subsequent_indent="    ") or [""]]


def _show(lines: Sequence[str]) -> None:
    say("", *(f"   {line}".rstrip() for line in lines))
