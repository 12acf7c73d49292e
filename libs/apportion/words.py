"""Wording that the command line, the audit and the services share."""

from collections.abc import Mapping


def counted(count: float, noun: str) -> str:
    whole = round(count)
    return f"{whole:,} {noun}{'' if whole == 1 else 's'}"


def enforcement(enforces: Mapping[str, str]) -> str:
    """Such as "cpu, memory (cgroup v2), disk (polling)"."""
    by_means = {how: [what for what in enforces if enforces[what] == how] for how in enforces.values()}
    return ", ".join(f"{', '.join(what)} ({how})" for how, what in by_means.items())
