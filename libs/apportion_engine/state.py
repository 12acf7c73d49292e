"""One shard: its queues, nodes, jobs and allocations. The ledger, the replicas and `plan` all keep one of these."""

from collections.abc import Iterable, Iterator
from typing import assert_never

from apportion_engine import changes
from apportion_engine.backlog import Backlog
from apportion_engine.changes import Change, Holding, Request
from apportion_engine.columns import Columns, Footprint
from apportion_engine.jobs import Allocation, Job, Shape
from apportion_engine.layout import Layout
from apportion_engine.nodes import Node, shift
from apportion_engine.queues import Tree


class State:
    """`apply` trusts its change: whoever makes one has checked it."""

    def __init__(self) -> None:
        self.settings = changes.Configured("disabled", "defrag", 0, [])
        self.columns = Columns()
        self.tree = Tree(self.columns)
        self.nodes: dict[str, Node] = {}
        self.shapes: dict[Request, Shape] = {}
        self.jobs: dict[int, Job] = {}
        self.allocations: dict[int, Allocation] = {}
        self.reserved: dict[Job, set[Allocation]] = {}
        self.stopping: dict[Job, set[Allocation]] = {}
        self.backlog = Backlog()
        self.changed_nodes: set[Node] = set()  # Emptied by the scorer.
        self.jobs_added = 0
        self.shares_are_current = False
        # For each job that was a victim since the last change from outside: how often it has had victims of its own.
        self.rebounds: dict[int, int] = {}
        self._layout: Layout | None = None

    @property
    def layout(self) -> Layout:
        """Reading it also brings the queues' bounds up to date."""
        if self._layout is None:
            self._layout = Layout(self.nodes.values(), self.columns)
            self.tree.resolve(self._layout.capacity)
            self.backlog.demand.clear()
        return self._layout

    def apply(self, change: Change) -> None:
        self.shares_are_current = False
        match change:
            case changes.Placed():
                self._place(change)
            case changes.JobAdded():
                self._add_job(change)
            case changes.Released():
                self._release(self.allocations.pop(change.allocation), change.succeeded)
            case changes.Stopping():
                self._stop(self.allocations[change.allocation], change)
            case changes.Launched():
                allocation = self.allocations[change.allocation]
                allocation.reserved, allocation.since_ms = False, change.at_ms
                _discard(self.reserved, allocation)
                self.changed_nodes.add(allocation.node)
            case changes.JobClosed():
                self.jobs[change.job].wanted = 0
                self.backlog.touched.add(self.jobs[change.job])
            case changes.JobRemoved():
                self._remove_job(self.jobs.pop(change.job))
            case changes.NodeSet():
                self._set_node(change)
            case changes.NodeRemoved():
                self.changed_nodes.discard(self.nodes.pop(change.name))
                self._layout = None
                self.rebounds.clear()
            case changes.Configured():
                self._configure(change)
            case _:
                assert_never(change)

    def snapshot(self) -> Iterator[Change]:
        """The changes that build this state from nothing."""
        yield self.settings
        yield from (node.spec for node in self.nodes.values())
        for job in self.jobs.values():
            request, done = job.shape.request, tuple(sorted(job.done))
            fixed = job.priority, job.preemptible, job.replicas, job.minimum
            yield changes.JobAdded(job.id, job.name, job.queue.name, *fixed, request, job.grace_ms, done)
            if not job.wanted:
                yield changes.JobClosed(job.id)
        for (
            each
        ) in self.allocations.values():  # Oldest first, so a replica's old attempt stops before its next is placed.
            place = each.node.name, each.gpus, each.footprint.holding
            yield changes.Placed(each.id, each.job.id, each.replica, *place, each.since_ms, each.reserved)
            if each.stop:
                yield each.stop

    def charge(self, allocation: Allocation, sign: int) -> None:
        """Enter an allocation in the books of its job and queues (1), or strike it (-1)."""
        job, charge = allocation.job, allocation.footprint.charge
        if sign > 0:
            job.held[allocation.replica] = allocation
        else:
            job.let_go(allocation.replica)
        self.backlog.touched.add(job)
        for queue in job.queue.path:
            for column, amount in charge:
                queue.allocated[column] += sign * amount
            if not job.preemptible:
                for column, amount in charge:
                    queue.protected[column] += sign * amount

    def seat(self, allocation: Allocation, sign: int) -> None:
        """Enter an allocation in the books of its node (1), or strike it (-1)."""
        node = allocation.node
        if sign > 0:
            node.allocations.add(allocation)
        else:
            node.allocations.remove(allocation)
        shift(node.free, node.devices, allocation.footprint, allocation.gpus, -sign)
        self.changed_nodes.add(node)

    def _place(self, placed: changes.Placed) -> None:
        job, footprint = self.jobs[placed.job], self._footprint(placed.holding)
        allocation = Allocation(placed.id, job, placed.replica, footprint, placed.at_ms, placed.reserved)
        allocation.node, allocation.gpus = self.nodes[placed.node], placed.gpus
        if placed.gpus:  # The node may have lost a device since.
            allocation.node.devices += [0] * (placed.gpus[-1] + 1 - len(allocation.node.devices))
        self.allocations[placed.id] = allocation
        self.charge(allocation, 1)
        self.seat(allocation, 1)
        if placed.reserved:
            self.reserved.setdefault(job, set()).add(allocation)

    def _stop(self, allocation: Allocation, stop: changes.Stopping) -> None:
        self.charge(allocation, -1)
        self.seat(allocation, -1)
        allocation.stop = stop
        allocation.node.stopping.add(allocation)
        self.stopping.setdefault(allocation.job, set()).add(allocation)
        self.rebounds.setdefault(allocation.job.id, 0)
        if stop.for_job in self.rebounds:
            self.rebounds[stop.for_job] += 1

    def _release(self, allocation: Allocation, succeeded: bool) -> None:
        if allocation.stop:
            allocation.node.stopping.remove(allocation)
            self.changed_nodes.add(allocation.node)
            _discard(self.stopping, allocation)
            return
        self.charge(allocation, -1)
        self.seat(allocation, -1)
        if allocation.reserved:
            _discard(self.reserved, allocation)
        if succeeded:
            allocation.job.succeed(allocation.replica)

    def _add_job(self, added: changes.JobAdded) -> None:
        shape = self.shapes.get(added.request) or self.shapes.setdefault(added.request, Shape(added.request))
        shape.jobs += 1
        job = self.jobs[added.id] = Job(added, self.tree.by_name[added.queue], shape)
        self.backlog.touched.add(job)
        self.jobs_added += 1
        self.rebounds.clear()

    def _remove_job(self, job: Job) -> None:
        self.backlog.forget(job)
        job.shape.jobs -= 1
        if not job.shape.jobs:
            del self.shapes[job.shape.request]
        self.rebounds.clear()

    def _set_node(self, spec: changes.NodeSet) -> None:
        self._add_columns(name for name, _ in spec.hardware.resources)
        if spec.name in self.nodes:
            self.nodes[spec.name].update(spec, self.columns)
        else:
            self.nodes[spec.name] = Node(spec, self.columns)
        self._layout = None
        self.rebounds.clear()

    def _configure(self, settings: changes.Configured) -> None:
        self._add_columns(name for queue in settings.queues for name in queue.terms)
        self.settings = settings
        self.tree.configure(settings.queues, settings.min_runtime_ms)
        if self._layout:
            self.tree.resolve(self._layout.capacity)
        self.rebounds.clear()

    def _footprint(self, holding: Holding) -> Footprint:
        while (footprint := self.columns.footprint(holding)) is None:
            self._add_columns(name for name, _ in holding.amounts)
        return footprint

    def _add_columns(self, names: Iterable[str]) -> None:
        if zeros := [0] * self.columns.add(names):
            for node in self.nodes.values():
                node.free += zeros
            for queue in self.tree.top_down:
                queue.allocated += zeros
                queue.protected += zeros
            self._layout = None


def _discard(by_job: dict[Job, set[Allocation]], allocation: Allocation) -> None:
    by_job[allocation.job].remove(allocation)
    if not by_job[allocation.job]:
        del by_job[allocation.job]
