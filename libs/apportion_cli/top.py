"""`apportion top`: the live cluster's queues, GPU classes and users, redrawn at an interval."""

import asyncio
import shutil
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import NoReturn

from nats.aio.client import Client as Connection

from apportion import home
from apportion.amounts import GPU, from_plain
from apportion.client import Client
from apportion.errors import UnavailableError
from apportion.views import GpuClassView, QueueView
from apportion.wire import transport
from apportion_audit.fairness import equal_part
from apportion_audit.overview import overview
from apportion_audit.report import QueueRow, Report
from apportion_audit.sources.engine_states import add_readings
from apportion_audit.sources.live import ask_utilisation
from apportion_audit.survey import ClassInfo, QueueInfo, Survey
from apportion_cli import screen
from apportion_ops import signals
from apportion_reports.audit import layout, text

_BAR, _MAX_USERS = 20, 50
_LINES_AROUND_A_TABLE = 4  # A blank one, two headings, and the count of the rows that are left out.
_LEGEND = "# used within quota   + borrowed   ! starved   . unused quota"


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
        height = shutil.get_terminal_size().lines
        try:
            shown = lines(await _fetch(connection), height - 1)
        except UnavailableError as error:
            shown = [f"{error}; trying again"]
        draw([f"{shown[0]}   (q quits)", *shown[1 : height - 1]])
        await asyncio.sleep(interval_s)


def lines(report: Report, height: int | None = None) -> list[str]:
    """If not all fits in `height` lines, each table shows those that are most starved, or borrow or hold most."""
    trees, users = [it for it in layout.trees(report) if it.rows], layout.users_of(report)
    *most_queues, most_users = *(len(it.rows) for it in trees), min(len(users.rows), _MAX_USERS)
    if height is not None:
        room = height - 1 - _LINES_AROUND_A_TABLE * len(trees) - (_LINES_AROUND_A_TABLE - 1) * bool(users.rows)
        most = max(equal_part(room, [*most_queues, len(users.rows)]), 1)
        most_queues, most_users = [most] * len(trees), most
    result = [f"{datetime.now():%H:%M:%S}   {_LEGEND}"]
    for (heading, queues), most in zip(trees, most_queues, strict=True):
        shown = text.notable(queues, most)
        scale = max(max(it.quota or 0, (it.allocated or 0) + (it.starved or 0)) for it in shown) or 1
        result += ["", heading, *text.tree(shown, partial(_bar, scale))]
        result += [f"({len(queues) - len(shown):,} more queues)"] * (len(shown) < len(queues))
    result += ["", *text.users(users, most_users)] * bool(users.rows)
    return result if trees else ["There are no queues."]


def _bar(scale: float, it: QueueRow) -> str:
    allocated, borrowed, starved = it.allocated or 0, it.borrowed or 0, it.starved or 0
    ends = {"#": allocated - borrowed, "+": allocated, "!": allocated + starved, ".": it.quota or 0}
    bar = ""
    for mark, end in ends.items():
        bar = bar.ljust(round(_BAR * end / scale), mark)
    return bar.ljust(_BAR)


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
        _milli, (it.quota or 0, it.allocated, it.requested, it.fair_share, it.limit)
    )
    return QueueInfo(queue.name, quota, allocated, requested, share, limit, queue.parent, queue.shard)


def _milli(gpus: float | None) -> int | None:
    return None if gpus is None else from_plain(GPU, gpus)
