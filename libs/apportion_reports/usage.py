"""The answer of `apportion usage` as a table and as CSV."""

import csv
import io
from collections.abc import Sequence
from datetime import datetime

from apportion.messages import Usage, UsageKey
from apportion.views import UsageView
from apportion_reports.terminal import table

_FIGURES = {
    "gpuHours": "GPU HOURS",
    "cpuHours": "CPU HOURS",
    "lostGpuHours": "LOST HOURS",
    "idleGpuHours": "IDLE HOURS",
    "measuredGpuHours": "MEASURED HOURS",
}
_STARTS_A_FORMULA = tuple("=+-@\t\r\uff1d\uff0b\uff0d\uff20")  # The last four are the full-width forms of the first.


def lines(usage: Usage, by: Sequence[UsageKey], since: datetime | None, until: datetime | None) -> list[str]:
    start = f"from {_in_utc(since)} " if since else ""
    period = f"{start}until {_in_utc(until or usage.at)}"
    if not usage.items:
        return [f"no usage {period}"]
    rows = [([key or "(none)" for key in keys], figures) for keys, figures in (_cells(it, by) for it in usage.items)]
    rows.sort(key=lambda row: row[1], reverse=True)
    if len(rows) > 1:
        totals = [sum(column) for column in zip(*(figures for _, figures in rows), strict=True)]
        rows.append((["(total)", *[""] * (len(by) - 1)], totals))
    cells = [
        [*keys, *(f"{hours:,.2f}".rjust(len(name)) for hours, name in zip(figures, _FIGURES.values(), strict=True))]
        for keys, figures in rows
    ]
    return [
        *table([*map(str.upper, by), *_FIGURES.values()], cells),
        "",
        f"Allocated {period}.",
        "LOST is the GPU hours that evictions threw away, and IDLE the unused part of those that were MEASURED.",
    ]


def as_csv(usage: Usage, by: Sequence[UsageKey]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*by, *_FIGURES])
    for keys, figures in (_cells(it, by) for it in usage.items):
        writer.writerow([*map(_as_text, keys), *(f"{hours:.6f}" for hours in figures)])
    return text.getvalue()


def _cells(view: UsageView, by: Sequence[UsageKey]) -> tuple[list[str], list[float]]:
    fields = view.model_dump()
    return [fields[key] or "" for key in by], [fields[name] for name in _FIGURES]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. Some also start a new cell after a semicolon."""
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_STARTS_A_FORMULA) else part for part in cell.split(";"))


def _in_utc(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"
