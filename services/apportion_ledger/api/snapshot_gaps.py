"""What a cluster file cannot say about a live shard, and so where `plan` on a snapshot may differ from the cluster."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from apportion.cluster import Reservation
from apportion.reservations import overlaps
from apportion.words import some
from apportion_engine import Job, State, views
from apportion_ledger.machine.reservations import Reservations


def gaps(state: State) -> Iterator[str]:
    """One sentence for each kind of difference that there is, with the names of the jobs or nodes."""
    listed = {each: views.footprint_in_a_file(state, each) for each in state.allocations.values() if not each.stop}
    by_cause = {
        "listed as waiting, though it runs, since its request no longer fits what it has on that node": (
            f"{each.job.name} on {each.node.name}" for each, footprint in listed.items() if footprint is None
        ),
        "counted with other amounts than it was given, since its node has changed": (
            f"{each.job.name} on {each.node.name}"
            for each, footprint in listed.items()
            if footprint and footprint.resources != each.footprint.resources
        ),
        "listed as if the replicas that are stopping had exited": _names(state.stopping),
        "listed as running, though it still waits for other jobs to stop": _names(state.nominated),
        "listed without the backoff that keeps it waiting": _names(job for job in state.backoffs if job.in_backoff),
        "listed without its failures in a row, which can keep it from evicting others": _names(
            job for job, backoff in state.backoffs.items() if backoff.streak > 1 and not (job.in_backoff or job.active)
        ),
        "listed without the resources that are held for it": _names(state.holds),
        "able to start offline, though a real node takes no job without a command": _names(_without_a_command(state)),
    }
    for cause, jobs in by_cause.items():
        yield from _sentence("job", jobs, cause)
    for out_of_service in ("pressured", "silent", "lost"):
        nodes = (node.name for node in state.nodes.values() if node.spec.state == out_of_service)
        yield from _sentence("node", nodes, f"listed as cordoned, though it is {out_of_service}")


def reservations_in_a_file(stored: Reservations, now: datetime) -> tuple[list[Reservation], list[str]]:
    """The reservations as `plan` accepts them, and a sentence for each that differs.

    Since one was applied, a node that it names may have gone, and one that has joined may have the labels of two.
    """
    if not stored.by_name:
        return [], []
    coverage, listed, differences = stored.coverage(), [], []
    left_out = {name: set(it.nodes).difference(coverage.nodes) for name, it in stored.by_name.items()}
    for _, later, nodes in overlaps(stored.by_name.values(), coverage, now):
        left_out[later.name] |= nodes
    for name, it in stored.by_name.items():
        if not left_out[name]:
            listed.append(it)
            continue
        if nodes_left := sorted(coverage.of(it) - left_out[name]):
            listed.append(it.model_copy(update={"nodes": nodes_left, "require": {}}))
        what = f"listed without {some(sorted(left_out[name]))}" if nodes_left else "left out"
        differences.append(f"reservation {name} is {what}, since a file cannot reserve an absent node, or one twice")
    return listed, differences


def _without_a_command(state: State) -> Iterator[Job]:
    """Only the first waiting job of each scheduling key, since there may be a million."""
    if not all(node.spec.simulated for node in state.nodes.values()):
        waiting = (job for leaf in state.backlog.by_leaf for job, _ in state.first_pending_jobs(leaf))
        yield from (job for job in waiting if not job.shape.request.has_command)


def _names(jobs: Iterable[Job]) -> Iterator[str]:
    return (job.name for job in jobs)


def _sentence(kind: str, names: Iterable[str], cause: str) -> Iterator[str]:
    if ordered := sorted(set(names)):
        first, *others = ordered
        likewise = f"; likewise {some(others, most=5)}" if others else ""
        yield f"{kind} {first} is {cause}{likewise}"
