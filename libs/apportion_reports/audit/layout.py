"""The columns and wording that every form of the report shares."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion_audit import wording
from apportion_audit.report import QueueLine, Report, ShardLine

DEEPEST_INDENT = 12


def number(gpus: float | None, unknown: str = "?") -> str:
    return unknown if gpus is None else wording.number(gpus * MILLI)


def _if_any(gpus: float | None) -> str:
    return number(gpus) if gpus else ""


def _usage(line: QueueLine) -> str:
    """Says how many GPUs it is of, unless that is all."""
    if line.usage is None or (line.allocated and not line.measured):
        return "?" if line.allocated else ""
    return wording.percent(line.usage) + f" of {number(line.measured)}" * (line.measured < (line.allocated or 0))


def _hours(field: str) -> Callable[[QueueLine], str]:
    def cell(line: QueueLine) -> str:
        hours = getattr(line.gpu_hours, field) if line.gpu_hours else None
        return "" if not hours else "<0.1" if hours < 0.05 else f"{hours:,.{0 if hours >= 100 else 1}f}"

    return cell


class Column(NamedTuple):
    heading: str
    cell: Callable[[QueueLine], str]


_COLUMNS = (
    Column("Quota", lambda line: number(line.quota, "-")),
    Column("Limit", lambda line: number(line.limit, "")),
    Column("Fair share", lambda line: number(line.fair_share)),
    Column("Allocated", lambda line: number(line.allocated)),
    Column("Requested", lambda line: number(line.requested)),
    Column("Starved", lambda line: _if_any(line.starved)),
    Column("Borrowed", lambda line: _if_any(line.borrowed)),
    Column("Unused", lambda line: _if_any(line.unused_quota)),
    Column("Utilisation", _usage),
    *(
        Column(f"{field.capitalize()} h", _hours(field))
        for field in ("allocated", "starved", "borrowed", "idle", "lost")
    ),
)


def columns(lines: Sequence[QueueLine]) -> list[Column]:
    """Those with something to tell."""
    return [column for column in _COLUMNS if any(column.cell(line) not in ("", "?") for line in lines)]


def shards(report: Report) -> list[tuple[ShardLine, list[QueueLine]]]:
    lines: dict[str, list[QueueLine]] = {shard.name: [] for shard in report.shards}
    for line in report.queues:
        lines[line.shard].append(line)
    return [(shard, lines[shard.name]) for shard in report.shards]


def shard_heading(shard: ShardLine) -> str:
    if shard.allocated is None:
        return f"Shard {shard.name}"
    size = "" if shard.gpus is None else f" of {number(shard.gpus)}"
    return f"Shard {shard.name}: {number(shard.allocated)}{size} GPUs allocated"


def origin(report: Report) -> str:
    at = f" at {report.at.astimezone():%Y-%m-%d %H:%M %Z}" if report.at else ""
    since = f", looking back to {report.since.astimezone():%Y-%m-%d %H:%M}" if report.since else ""
    return f"From {report.source}{at}{since}."


def name_of(line: QueueLine) -> str:
    return line.name if line.display_name in (None, "", line.name) else f"{line.name} ({line.display_name:.60})"
