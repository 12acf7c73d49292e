"""The columns and wording that every form of the report shares."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from apportion.amounts import GPU, MILLI
from apportion.callers import OWNER
from apportion.views import UserView
from apportion_audit import wording
from apportion_audit.report import ClassSize, QueueRow, Report, ShardRow

MAX_INDENT = 12
_NOT_BY_CLASS = {"usage": None, "measured": 0, "gpu_hours": None, "capped": 0}


def number(gpus: float | None, unknown: str = "?") -> str:
    return unknown if gpus is None else wording.number(gpus * MILLI)


def _if_any(gpus: float | None) -> str:
    return number(gpus) if gpus else ""


def _utilisation(row: QueueRow) -> str:
    """Such as "80%", or "80% of 2" if only 2 of the queue's GPUs were measured."""
    if row.usage is None or (row.allocated and not row.measured):
        return "?" if row.allocated else ""
    return wording.percent(row.usage) + f" of {number(row.measured)}" * (row.measured < (row.allocated or 0))


def _hours(field: str) -> Callable[[QueueRow], str]:
    def cell(row: QueueRow) -> str:
        hours = getattr(row.gpu_hours, field) if row.gpu_hours else None
        return "" if not hours else "<0.1" if hours < 0.05 else f"{hours:,.{0 if hours >= 100 else 1}f}"

    return cell


class Column(NamedTuple):
    heading: str
    cell: Callable[[QueueRow], str]


_COLUMNS = (
    Column("Quota", lambda row: number(row.quota, "-")),
    Column("Limit", lambda row: number(row.limit, "")),
    Column("Fair share", lambda row: number(row.fair_share)),
    Column("Allocated", lambda row: number(row.allocated)),
    Column("Requested", lambda row: number(row.requested)),
    Column("Capped", lambda row: _if_any(row.capped)),
    Column("Starved", lambda row: _if_any(row.starved)),
    Column("Borrowed", lambda row: _if_any(row.borrowed)),
    Column("Unused", lambda row: _if_any(row.unused_quota)),
    Column("Utilisation", _utilisation),
    *(
        Column(f"{field.capitalize()} h", _hours(field))
        for field in ("allocated", "starved", "borrowed", "idle", "lost")
    ),
)


def columns(rows: Sequence[QueueRow]) -> list[Column]:
    """The columns in which some queue has a known value."""
    return [column for column in _COLUMNS if any(column.cell(row) not in ("", "?") for row in rows)]


class Tree(NamedTuple):
    heading: str
    rows: list[QueueRow]


def trees(report: Report) -> Iterator[Tree]:
    """Each shard's queues, and then for each of its classes those that have a quota of it, use it or ask for it."""
    rows: dict[str, list[QueueRow]] = {shard.name: [] for shard in report.shards}
    for row in report.queues:
        rows[row.shard].append(row)
    for shard in report.shards:
        yield Tree(_heading(f"Shard {shard.name}", shard), rows[shard.name])
        for name, size in shard.gpu_classes.items():
            yield Tree(_heading(f"Class {name} in shard {shard.name}", size), _in_class(rows[shard.name], name))


def _heading(title: str, it: ShardRow | ClassSize) -> str:
    if it.allocated is None:
        return title
    size = "" if it.gpus is None else f" of {number(it.gpus)}"
    return f"{title}: {number(it.allocated)}{size} GPUs allocated"


def _in_class(rows: Sequence[QueueRow], name: str) -> list[QueueRow]:
    shown, parents = [], set[str | None]()
    for row in reversed(rows):
        it = row.gpu_classes[name]
        if row.name in parents or it.quota != 0 or it.limit is not None or it.requested:
            parents.add(row.parent)
            shown.append(row.model_copy(update=dict(it) | _NOT_BY_CLASS))
    return shown[::-1]


class Table(NamedTuple):
    """Its first `names` columns are text, and the others figures."""

    headings: list[str]
    rows: list[list[str]]
    names: int


def user_order(it: UserView) -> tuple[float, int, str]:
    """Those who hold most are first, and then those who have most waiting."""
    return -it.allocated.get(GPU, 0), -it.waiting, it.name


def users(of_leaves: Iterable[tuple[str, UserView]]) -> Table:
    """Each user's jobs in each leaf."""
    ordered = sorted(of_leaves, key=lambda each: user_order(each[1]))
    has_past = any(it.used_gpu_hours is not None for _, it in ordered)
    rows = [
        [it.name, leaf, number(it.allocated.get(GPU, 0)), f"{it.running:,}", f"{it.waiting:,}"]
        + ["" if it.used_gpu_hours is None else f"{it.used_gpu_hours:,.1f}"] * has_past
        for leaf, it in ordered
    ]
    return Table(["User", "Queue", "GPUs", "Running", "Waiting", *["Past GPU h"] * has_past], rows, 2)


def users_of(report: Report) -> Table:
    """It has no rows if all jobs are the cluster's owner's, as in a file that names no users."""
    found = [(row.name, it) for row in report.queues for it in row.users]
    return users(found if any(it.name != OWNER.name for _, it in found) else ())


def origin(report: Report) -> str:
    at = f" at {report.at.astimezone():%Y-%m-%d %H:%M %Z}" if report.at else ""
    since = f", looking back to {report.since.astimezone():%Y-%m-%d %H:%M}" if report.since else ""
    return f"From {report.source}{at}{since}."


def name_of(row: QueueRow) -> str:
    return row.name if row.display_name in (None, "", row.name) else f"{row.name} ({row.display_name:.60})"
