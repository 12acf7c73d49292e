"""A simulation as lines of text."""

from apportion.words import counted
from apportion_reports.simulation import layout
from apportion_reports.terminal import table
from apportion_simulator.report import Simulation

_MAX_INDENT = 8


def lines(simulation: Simulation) -> list[str]:
    runs, columns = simulation.runs, layout.columns(simulation)
    marked = len(runs) > 1 and any(run.as_written for run in runs)
    labels = [run.label + ("*" if marked and run.as_written else "") for run in runs]
    rows = []
    for group in layout.groups(simulation):
        name = f"shard {group.name}" if group.is_shard else "  " * min(group.depth, _MAX_INDENT) + group.name
        head = [name, "-" if group.bound is None else layout.number(group.bound)]
        for label, figures in zip(labels, group.results, strict=True):
            rows.append([*head, label if runs[1:] else "", *(column.text(figures) for column in columns)])
            head = ["", ""]
    header = ["QUEUE", "QUOTA", "SETTING", *(column.heading.upper() for column in columns)]
    return [
        *([*table(header, rows), ""] if rows else []),
        f"{counted(len(runs[0].jobs), 'job')} over {layout.span(simulation.seconds)}."
        + (" * marks the setting that the files have." if marked else ""),
        "H is GPU hours: used (GPU H), asked for within quota but not given (STARVED H), lost to evictions (LOST H).",
        *layout.remarks(simulation),
    ]
