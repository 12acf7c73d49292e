"""`apportion top`: the live cluster's queues, GPU classes and users, redrawn at an interval."""

import asyncio
import os
import shutil
from collections.abc import Callable
from datetime import datetime
from functools import partial
from heapq import nlargest
from typing import NoReturn

from nats.aio.client import Client as Connection

from apportion import home
from apportion.amounts import GPU, from_plain
from apportion.client import Client
from apportion.errors import UnavailableError
from apportion.views import GpuClassView, QueueView
from apportion.wire import transport
from apportion.words import counted
from apportion_audit.fairness import equal_part
from apportion_audit.overview import overview
from apportion_audit.report import QueueRow, Report
from apportion_audit.sources.engine_states import add_readings
from apportion_audit.sources.live import ask_utilisation
from apportion_audit.survey import ClassInfo, QueueInfo, Survey
from apportion_cli import screen
from apportion_ops import signals
from apportion_reports.audit import layout, text

_BAR, _WIDE = 20, 100  # In a terminal of fewer columns, bars are half as long.
_MAX_USERS = 50
_LINES_AROUND_A_TABLE = 3
_LEGEND = "# within quota   + borrowed   ! starved   . unused quota"


async def fetch_once() -> Report:
    async with transport.connected(home.nats_url()) as connection:
        return await _fetch(connection)


async def watch(interval_s: float) -> None:
    """Returns when q is pressed. A signal to stop cancels it, so that the terminal is restored then too."""
    signals.cancel_on_stop()
    async with transport.connected(home.nats_url()) as connection:
        quit_asked = asyncio.Event()
        with screen.taken_over(on_quit=quit_asked.set) as draw:
            drawing = asyncio.create_task(_keep_drawing(connection, draw, interval_s))
            tasks = drawing, asyncio.create_task(quit_asked.wait())
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()


async def _keep_drawing(connection: Connection, draw: Callable[[list[str]], None], interval_s: float) -> NoReturn:
    while True:
        size = shutil.get_terminal_size()
        try:
            shown = lines(await _fetch(connection), size)
        except UnavailableError as error:
            shown = [f"{error}; trying again"]
        draw([f"{shown[0]}   (q quits)", *shown[1 : size.lines - 1]])
        await asyncio.sleep(interval_s)


def lines(report: Report, size: os.terminal_size | None = None) -> list[str]:
    """If not all fits the terminal, each table shows those that are most starved, or borrow or hold most."""
    trees, users = [it for it in layout.trees(report) if it.rows], layout.users_of(report)
    if not trees:
        return ["There are no queues."]
    most_queues, most_users, left_out = len(report.queues), _MAX_USERS, 0
    if size:
        room = size.lines - 2 - _LINES_AROUND_A_TABLE * bool(users.rows)
        fitting = nlargest(max((room - 1) // (_LINES_AROUND_A_TABLE + 2), 1), trees, _urgency)
        trees, left_out = [it for it in trees if it in fitting], len(trees) - len(fitting)
        room -= _LINES_AROUND_A_TABLE * len(trees) + bool(left_out)
        most_queues = most_users = max(equal_part(room, [len(users.rows), *(len(it.rows) for it in trees)]), 1)
    result, width = [f"{datetime.now():%H:%M:%S}   {_LEGEND}"], _BAR // 2 if size and size.columns < _WIDE else _BAR
    for heading, queues in trees:
        shown = text.notable(queues, most_queues)
        scale = max(max(it.quota or 0, (it.allocated or 0) + (it.starved or 0)) for it in shown) or 1
        heading += f" ({len(shown):,} of {len(queues):,} queues)" * (len(shown) < len(queues))
        result += ["", heading, *text.tree(shown, partial(_bar, scale, width))]
    result += [f"({counted(left_out, 'more table')} of shards and classes)"] * bool(left_out)
    return result + ["", *text.users(users, most_users)] * bool(users.rows)


def _urgency(tree: layout.Tree) -> float:
    return sum(it.starved or 0 for it in tree.rows)


def _bar(scale: float, width: int, it: QueueRow) -> str:
    allocated, borrowed, starved = it.allocated or 0, it.borrowed or 0, it.starved or 0
    ends = {"#": allocated - borrowed, "+": allocated, "!": allocated + starved, ".": it.quota or 0}
    bar = ""
    for mark, end in ends.items():
        bar = bar.ljust(round(width * end / scale), mark)
    return bar.ljust(width)


async def _fetch(connection: Connection) -> Report:
    client = Client(connection)
    queues, nodes, measured = await asyncio.gather(client.queues(), client.nodes(), ask_utilisation(connection, None))
    survey = Survey("the live cluster", list(map(_queue_info, queues)), gpus={queue.shard: 0 for queue in queues})
    for queue in queues:
        for name, view in queue.gpu_classes.items():
            part = survey.classes.setdefault(name, ClassInfo())
            part.queues.append(_class_info(queue, view))
            part.gpus[queue.shard] = 0
    for node in (it for it in nodes if it.state == "ready"):
        for sizes in (survey.gpus, survey.classes.get(node.labels.get("class", ""), ClassInfo()).gpus):
            if node.shard in sizes:
                sizes[node.shard] += from_plain(GPU, node.resources.get(GPU, 0))
    add_readings(survey, ((it.queue, it.job, it.gpus, it.utilisation) for it in (measured.now if measured else ())))
    return overview(survey)


def _queue_info(it: QueueView) -> QueueInfo:
    figures = it.quota, it.allocated, it.requested, it.fair_share, it.limit
    quota, allocated, requested, share, limit = (_milli(each.get(GPU)) for each in figures)
    capped = from_plain(GPU, it.capped_gpus)
    within_caps = requested and requested - capped
    return QueueInfo(
        it.name, quota, allocated, within_caps, share, limit, it.parent, it.shard, capped=capped, users=it.users
    )


def _class_info(queue: QueueView, it: GpuClassView) -> QueueInfo:
    quota, allocated, requested, share, limit = map(
        _milli, (it.quota, it.allocated, it.requested, it.fair_share, it.limit)
    )
    return QueueInfo(queue.name, quota, allocated, requested, share, limit, queue.parent, queue.shard)


def _milli(gpus: float | None) -> int | None:
    return None if gpus is None else from_plain(GPU, gpus)
