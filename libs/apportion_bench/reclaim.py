"""How long a first reclaim decision takes, on nodes of 8 GPUs that are full of one-GPU jobs.

The timed span is one call of `preemption_round`, as the preemption service makes it, on a state that has only had its
changes applied and with a new scorer. So it includes indexing every job, the fair shares, the score table, the search,
the decision and the rollback, with the garbage collector on. It leaves out building the state and compiling kernels.
"""

import gc
from itertools import count
from statistics import median
from time import perf_counter
from typing import NamedTuple

from apportion.cluster import Cluster
from apportion.model import build
from apportion_bench.timings import Row
from apportion_engine import Applier, Decision, Mode, Observer, Scheduler, State, load, views

GPUS_PER_NODE = 8


class Case(NamedTuple):
    """A gang of whole nodes, within its quota, against a borrower. If `blocked`, each node has a protected job."""

    nodes: int
    gang: int
    blocked: bool = False


def measure(runs: int) -> list[Row]:
    """The cases take turns, so that a busy spell of the machine slows them all alike."""
    _time_once(Case(2, 1), cluster_of(Case(2, 1)))  # Compiles the kernels.
    clusters = {case: cluster_of(case) for case in (Case(1000, 500), Case(100, 50), Case(100, 10, blocked=True))}
    large, small, blocked = zip(*([_time_once(*each) for each in clusters.items()] for _ in range(runs)), strict=True)
    times = {
        "a gang of 500 x 8 GPUs takes half of 1,000 nodes": large,
        "a gang of 50 x 8 GPUs takes half of 100 nodes": small,
        "a gang of 10 x 8 GPUs is turned down on 100 nodes": blocked,
    }
    return [
        *(Row(name=name, median=median(each), best=min(each), unit="ms") for name, each in times.items()),
        Row(
            name="ten times the nodes", median=median(large) / median(small), best=min(large) / min(small), unit="times"
        ),
    ]


def cluster_of(case: Case) -> Cluster:
    owned, protected = case.gang * GPUS_PER_NODE, case.nodes * case.blocked
    quotas = {"owner": owned, "borrower": 0, "protected": protected}
    queues = [{"name": name, "resources": {"gpu": {"quota": quota}}} for name, quota in quotas.items()]
    node = {"gpu": GPUS_PER_NODE, "cpu": 64, "memory": "512Gi"}
    jobs: list[dict[str, object]] = [
        {
            "name": f"job-{number}-{device}",
            "queue": "protected" if case.blocked and not device else "borrower",
            "resources": {"gpu": 1, "cpu": 4, "memory": "32Gi"},
            "running": [{"node": f"node-{number}", "gpus": [device]}],
        }
        for number in range(case.nodes)
        for device in range(GPUS_PER_NODE)
    ]
    replica = {"gpu": GPUS_PER_NODE, "cpu": 32, "memory": "256Gi"}
    jobs.append({"name": "gang", "queue": "owner", "replicas": case.gang, "resources": replica})
    nodes = [{"name": f"node-{number}", "resources": node} for number in range(case.nodes)]
    return build(Cluster, queues=queues, nodes=nodes, jobs=jobs)


def _time_once(case: Case, cluster: Cluster) -> float:
    """In milliseconds. Raises AssertionError if the decision is wrong."""
    (state,) = load(cluster, count(1)).values()
    gc.collect()  # So that the garbage of earlier runs is not collected during this one.
    started = perf_counter()
    decisions = Scheduler(state, Mode.LIVE).preemption_round(0)
    elapsed_ms = (perf_counter() - started) * 1000
    if not _is_right(case, state, decisions):
        raise AssertionError(f"the scheduler decided wrongly on {case}")
    return elapsed_ms


def _is_right(case: Case, state: State, decisions: list[Decision]) -> bool:
    owner, borrower = state.tree.by_name["owner"], state.tree.by_name["borrower"]
    shares = views.current_shares(state)
    if shares[owner].fair_share != shares[owner].demand or borrower.allocated <= shares[borrower].entitlement:
        return False
    if case.blocked or len(decisions) != 1:
        return case.blocked and not decisions
    (decision,) = decisions
    evictions = Applier(state, count(len(state.allocations) + 1), Observer()).commit(decision)
    cleared = {node for victim in decision.victims for _, node in victim.replicas}
    return len(evictions) == case.gang * GPUS_PER_NODE and cleared == {it.node for it in decision.placements}
