"""The times of repeated runs, as a table."""

from apportion.model import Output
from apportion_cli.terminal import table


class Row(Output):
    name: str
    median: float
    best: float
    unit: str


def lines(rows: list[Row]) -> list[str]:
    cells = ([row.name, f"{row.median:,.1f} {row.unit}", f"{row.best:,.1f} {row.unit}"] for row in rows)
    return table(["CASE", "MEDIAN", "BEST"], cells)
