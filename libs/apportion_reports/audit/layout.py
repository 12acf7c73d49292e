"""The columns and wording that every form of the report shares."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion_audit import wording
from apportion_audit.report import QueueRow, Report, ShardRow

MAX_INDENT = 12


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


def shards(report: Report) -> list[tuple[ShardRow, list[QueueRow]]]:
    rows: dict[str, list[QueueRow]] = {shard.name: [] for shard in report.shards}
    for row in report.queues:
        rows[row.shard].append(row)
    return [(shard, rows[shard.name]) for shard in report.shards]


def shard_heading(shard: ShardRow) -> str:
    if shard.allocated is None:
        return f"Shard {shard.name}"
    size = "" if shard.gpus is None else f" of {number(shard.gpus)}"
    return f"Shard {shard.name}: {number(shard.allocated)}{size} GPUs allocated"


def origin(report: Report) -> str:
    at = f" at {report.at.astimezone():%Y-%m-%d %H:%M %Z}" if report.at else ""
    since = f", looking back to {report.since.astimezone():%Y-%m-%d %H:%M}" if report.since else ""
    return f"From {report.source}{at}{since}."


def name_of(row: QueueRow) -> str:
    return row.name if row.display_name in (None, "", row.name) else f"{row.name} ({row.display_name:.60})"
