"""The times of repeated runs, as a table, and the machine that they are from."""

import os
import platform

from apportion.model import Output
from apportion.words import counted
from apportion_reports.terminal import table


class Row(Output):
    name: str
    median: float
    best: float
    unit: str


def lines(rows: list[Row]) -> list[str]:
    cells = ([row.name, f"{row.median:,.1f} {row.unit}", f"{row.best:,.1f} {row.unit}"] for row in rows)
    return [*table(["CASE", "MEDIAN", "BEST"], cells), f"Machine: {machine()}."]


def machine() -> str:
    cores = counted(os.cpu_count() or 1, "core")
    return f"{platform.system()} {platform.machine()}, {cores}, Python {platform.python_version()}"
