"""A simulation as lines of text."""

from apportion.words import counted
from apportion_reports.simulation import layout
from apportion_reports.terminal import table
from apportion_simulator.report import Simulation

_MAX_INDENT = 8
_MAX_JOBS = _MAX_USERS = 10
_MAX_NAME = 30


def lines(simulation: Simulation) -> list[str]:
    runs, columns = simulation.runs, layout.columns(simulation)
    marked = len(runs) > 1 and any(run.as_written for run in runs)
    labels = [it + "*" * (marked and run.as_written) for it, run in zip(layout.labels(simulation), runs, strict=True)]
    has_real = any(map(layout.has_real_waits, runs[0].shards))
    rows = []
    for group in layout.groups(simulation):
        name = f"shard {group.name}" if group.is_shard else "  " * min(group.depth, _MAX_INDENT) + group.name
        head = [name, "-" if group.bound is None else layout.number(group.bound)]
        if layout.has_real_waits(group.results[0]):
            rows.append([*head, "real", *(column.real_text(group.results[0]) for column in columns)])
            head = ["", ""]
        for label, figures in zip(labels, group.results, strict=True):
            rows.append([*head, label if runs[1:] or has_real else "", *(column.text(figures) for column in columns)])
            head = ["", ""]
    header = ["QUEUE", "QUOTA", "SETTING", *(column.heading.upper() for column in columns)]
    return [
        *([*table(header, rows), ""] if rows else []),
        *_users(simulation, labels),
        *(_jobs(simulation) if has_real else []),
        f"{counted(len(runs[0].jobs), 'job')} over {layout.span(simulation.seconds)}."
        + (" * marks the setting that the files have." if marked else ""),
        "H is GPU hours: used (GPU H), asked for within quota but not given (STARVED H), lost to evictions (LOST H).",
        *layout.remarks(simulation),
    ]


def _users(simulation: Simulation, labels: list[str]) -> list[str]:
    columns = layout.user_columns(simulation)
    has_shards, rows = len(simulation.runs[0].shards) > 1, []
    for shard, results in layout.busiest_users(simulation, _MAX_USERS):
        head = [results[0].name, shard * has_shards]
        for label, figures in zip(labels, results, strict=True):
            rows.append([*head, label if labels[1:] else "", *(column.text(figures) for column in columns)])
            head = ["", ""]
    header = ["USER", "SHARD", "SETTING", *(column.heading.upper() for column in columns)]
    return ["The users with the most GPU hours (--output json has all):", *table(header, rows), ""] if rows else []


def _jobs(simulation: Simulation) -> list[str]:
    rows = [
        [job.name, (job.real_name or "")[:_MAX_NAME], job.queue, layout.span(job.real_wait_seconds or 0)]
        + [layout.wait(each) for each in (job, *others)]
        for job, *others in layout.largest_changes(simulation, _MAX_JOBS)
    ]
    labels = layout.labels(simulation) if simulation.runs[1:] else ["SIMULATED WAIT"]
    heading = "The jobs whose waits differ most from the real ones (--output json has all):"
    return [heading, *table(["JOB", "NAME", "QUEUE", "REAL WAIT", *labels], rows), ""]
