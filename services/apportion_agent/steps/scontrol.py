"""`scontrol show hostnames`, with which scripts find their first node."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from apportion_agent.steps.files import Job
from apportion_agent.steps.layout import Node

_MAX_HOSTS = 100_000


def expand(hostlist: str) -> list[str]:
    """The names in a list such as `a,gpu[01-03,7]`. Raises ValueError."""
    entries = re.findall(r"(?:\[[^\]]*\]|[^,\s])+", hostlist)
    names = list(islice((name for entry in entries for name in _names(entry)), _MAX_HOSTS + 1))
    if len(names) > _MAX_HOSTS:
        raise ValueError(f"a list of nodes has at most {_MAX_HOSTS:,} names")
    return names


def _names(entry: str) -> Iterator[str]:
    if not re.search(r"[\[\]]", entry):
        yield entry
        return
    if not (found := re.fullmatch(r"([^\[\]]*)\[([0-9]+(?:-[0-9]+)?(?:,[0-9]+(?:-[0-9]+)?)*)\](.*)", entry)):
        raise ValueError(f"cannot read {entry!r:.60} as a list of nodes")
    for first, _, last in (part.partition("-") for part in found[2].split(",")):
        for number in range(int(first), int(last or first) + 1):
            yield from (f"{found[1]}{number:0{len(first)}}{rest}" for rest in _names(found[3]))


def _hosts(nodes: Sequence[Node]) -> dict[str, str]:
    """By name. Of several nodes on one machine, only the first goes by its address, so that `-w` tells them apart."""
    names_by_host = {node.host: node.name for node in reversed(nodes)}
    return {name: host for host, name in names_by_host.items()}


def main(folder: str, words: list[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    verb, kind, *lists = *words, *[""] * (2 - len(words))
    if verb.lower() != "show" or len(kind) < len("hostn") or not "hostnames".startswith(kind.lower()):
        sys.exit("scontrol: error: under Apportion, only `scontrol show hostnames [LIST]` works")
    nodes = Job.load(Path(folder)).nodes
    hosts, own = _hosts(nodes), ",".join(node.name for node in nodes)
    try:
        names = expand(",".join(lists) or os.environ.get("SLURM_JOB_NODELIST", own))
    except ValueError as error:
        sys.exit(f"scontrol: error: {error}")
    print("".join(f"{hosts.get(name, name)}\n" for name in names), end="", flush=True)
