"""The findings about reservations, and what those take out of the other findings.

GPUs that a reservation keeps are the admin's choice. So their users are not blamed for another queue's starvation, and
neither is the size of the shard.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache

from apportion.amounts import GPU, plain
from apportion.words import some
from apportion_audit import fairness
from apportion_audit.demand import accepts
from apportion_audit.report import Reserved
from apportion_audit.survey import Survey
from apportion_audit.tree import QueueTree
from apportion_audit.wording import gpus, number, purpose, time_to
from apportion_engine import GPU_COLUMN, Fit, Job, Node, ReservationSpec, State, access_of, is_for


def reserved_findings(survey: Survey, shard: str) -> Iterator[Reserved]:
    if (state := survey.states.get(shard)) is None:
        return
    for it in state.reservations.reservations:
        if not (nodes := state.layout.reserved.nodes((it,))):
            continue
        total = sum(dict(node.spec.hardware.resources).get(GPU, 0) for node in nodes)
        names, is_active = sorted(node.name for node in nodes), it in state.reservations.begun
        idle, others = _idle(nodes) * is_active, _others_in_its_way(it, nodes)
        ends = f"ends in {time_to(survey, it.until_ms)}"
        when = f"It {ends}" if is_active else f"It begins in {time_to(survey, it.from_ms)}, and {ends}"
        details = [f"It leaves {gpus(idle)} idle."] * bool(idle)
        details += [f"It stops {some(others)}{', unless that has ended by then' * (not is_active)}."] * bool(others)
        is_underused = idle and it.queues
        yield Reserved(
            shard=shard,
            message=f"{it.name} keeps {gpus(total)} on {some(names)} for {purpose(it)}. {when}.",
            details=details,
            suggestion=f"If the other {number(idle)} are not needed, give {it.name} fewer nodes."
            if is_underused
            else "No action needed.",
            name=it.name,
            state="active" if is_active else "upcoming",
            nodes=names,
            queues=list(it.queues),
            gpus=plain(GPU, total),
            idle_gpus=plain(GPU, idle),
            starts_in_seconds=max(it.from_ms - survey.now_ms, 0) / 1000,
            ends_in_seconds=max(it.until_ms - survey.now_ms, 0) / 1000,
        )


def _idle(nodes: Iterable[Node]) -> int:
    return sum(max(node.free_but_for_holds()[0][GPU_COLUMN], 0) for node in nodes if node.spec.state == "ready")


def _others_in_its_way(reservation: ReservationSpec, nodes: Iterable[Node]) -> list[str]:
    there = (each for node in nodes for each in node.allocations if each.end_ms > reservation.from_ms)
    return sorted({each.job.name for each in there if not is_for(reservation, each.job.queue)})


def out_of_reach(state: State | None, tree: QueueTree) -> Counter[str]:
    """By queue, the GPUs that it uses under reservations that no starved leaf may use."""
    used = Counter[str]()
    if state and state.reservations.begun:
        starved = (state.tree.by_name[it.name] for it in tree.order if fairness.starved(it))
        allowed = {queue.name for leaf in starved if not leaf.children for queue in leaf.path}
        for reservation in (it for it in state.reservations.begun if allowed.isdisjoint(it.queues)):
            for each in (each for node in state.layout.reserved.nodes((reservation,)) for each in node.allocations):
                if is_for(reservation, each.job.queue) and tree.gpu_class in (None, each.node.gpu_class):
                    used.update({queue.name: each.footprint.gpu for queue in each.job.queue.path})
    return used


class ClosedNodes:
    """Finds the reservations but for which a queue would not be starved."""

    def __init__(self, state: State, tree: QueueTree, now_ms: int) -> None:
        self._state, self._tree, self._now_ms = state, tree, now_ms
        self._room = cache(self._count_room)

    def starving(self, queue: str, short: int) -> list[ReservationSpec]:
        """Those whose idle or borrowed GPUs would start one of its jobs, if the other nodes have too few free."""
        state = self._state
        for leaf in state.tree.by_name[queue].leaves() if state.reservations.reservations else ():
            for job, _ in state.first_pending_jobs(leaf):
                if accepts(job, self._tree.gpu_class) and (found := self._keeping_off(job, short)):
                    return found
        return []

    def _keeping_off(self, job: Job, short: int) -> list[ReservationSpec]:
        fit, closed = self._state.layout.fit(job.shape), access_of(self._state, job, self._now_ms).closed
        needed = fit.estimate_by_name.get(GPU, 0) * job.increment
        if not (closed and needed and fit.could_ever_fit(job.increment)):
            return []
        free, kept = self._room(fit, closed)
        return list(kept) if free < max(short, needed) and free + sum(kept.values()) >= needed else []

    def _count_room(self, fit: Fit, closed: tuple[ReservationSpec, ...]) -> tuple[int, dict[ReservationSpec, int]]:
        """On the nodes that suit a shape: the free GPUs outside these reservations, and what each keeps from it."""
        layout, kept = self._state.layout, {}
        suitable = {
            node for node in layout.nodes if self._tree.gpu_class in (None, node.gpu_class) and fit.options_on(node)
        }
        for reservation in closed:
            nodes = suitable & layout.reserved.nodes((reservation,))
            there = (each for node in nodes for each in node.allocations)
            borrowed = (each for each in there if fairness.borrowed(self._tree.by_name[each.job.queue.name]))
            if amount := _idle(nodes) + sum(each.footprint.gpu for each in borrowed):
                kept[reservation] = amount
        return _idle(suitable - layout.reserved.nodes(closed)), kept
