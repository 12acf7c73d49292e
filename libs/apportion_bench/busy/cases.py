"""The cases of `apportion bench busy`, by name."""

from collections.abc import Sequence
from typing import NamedTuple

from apportion.errors import ApportionError
from apportion.model import Output
from apportion_bench.busy import live, node_changes, planning, simulation, users
from apportion_bench.busy.workloads import Size
from apportion_ops.signals import run_interruptibly


class Measured(NamedTuple):
    """Each result is one line of text, as `str` gives it."""

    method: str
    results: Sequence[Output]


def measure(case: str, percent: int, seed: int, probes: int) -> Measured:
    size = Size(percent)
    try:
        match case:
            case "plan":
                return Measured(planning.PLAN_METHOD, planning.full_clusters(size, seed))
            case "shapes":
                return Measured(planning.SHAPES_METHOD, planning.many_shapes(size, seed))
            case "nodes":
                return Measured(node_changes.METHOD, node_changes.measure(size, seed))
            case "simulate":
                return Measured(simulation.METHOD, simulation.measure(size, seed))
            case "reclaim":
                return Measured(live.RECLAIM_METHOD, run_interruptibly(live.reclaim(size, seed, probes)))
            case "flood":
                return Measured(live.FLOOD_METHOD, run_interruptibly(live.flood(size, seed, probes)))
            case "users":
                return Measured(users.METHOD, run_interruptibly(users.measure(size, seed, probes)))
    except ApportionError as error:
        error.args = (f"case {case}: {error}",)
        raise
    raise ValueError(f"unknown case {case!r}")
