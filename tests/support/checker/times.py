"""Lengths of time, when a running replica ends at the latest, and what stopping it loses. All are in seconds."""

import re
from math import inf

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def seconds(written):
    """A length as a cluster file writes it. None stays None."""
    if not isinstance(written, str):
        return written
    parts = re.findall(r"([\d.]+)(ms|[smhd])", written)
    return inf if written == "unlimited" else sum(float(number) * _UNITS[unit] for number, unit in parts)


def latest_end(replica):
    """From the present. It is unknown without a time limit. A replica without an age has only just begun, at worst."""
    job = replica.job
    since = 0 if replica.since == -inf else replica.since
    return inf if job.time_limit is None else since + job.time_limit + job.grace


def loss_of(*groups):
    """In thousandths of a GPU times seconds. A replica without a GPU counts as one thousandth."""
    return sum(
        (each.footprint.charge[0] or 1) * min(-each.since, each.job.checkpoint_every)
        for group in groups
        for each in group
        if -inf < each.since < 0
    )
