"""One shard: its queues, nodes, jobs and allocations. The ledger, the replicas and `plan` all keep one of these."""

from collections.abc import Iterable
from typing import assert_never

from apportion_engine.model import changes
from apportion_engine.model.backlog import Backlog
from apportion_engine.model.changes import Change, Holding, Request
from apportion_engine.model.columns import Columns, Footprint
from apportion_engine.model.job_table import JobTable
from apportion_engine.model.jobs import Allocation, Hold, Job, Shape
from apportion_engine.model.layout import Layout
from apportion_engine.model.nodes import Node, shift
from apportion_engine.model.queues import Tree

_ByJob = dict[Job, dict[Allocation, None]]  # The inner ones are sets that keep their order.


class State:
    """`apply` trusts its change: whoever makes one has checked it."""

    def __init__(self) -> None:
        self.settings = changes.Configured("disabled", "defrag", 0, 0, [])
        self.columns = Columns()
        self.tree = Tree(self.columns)
        self.nodes: dict[str, Node] = {}
        self.shapes: dict[Request, Shape] = {}
        self.backlog = Backlog()
        self.jobs = JobTable(self.backlog)
        self.allocations: dict[int, Allocation] = {}
        self.reserved: _ByJob = {}
        self.stopping: _ByJob = {}
        self.setbacks: dict[Job, changes.Setback] = {}
        self.holds: dict[Job, Hold] = {}
        self.lapsed: dict[Job, int] = {}  # When the job's last hold ran out.
        self.changed_nodes: set[Node] = set()  # Emptied by the scorer.
        self.jobs_added = 0
        self.shares_are_current = False
        # Since the last change from outside, by job id: who has been evicted and has had no victims since, and how
        # often each job has answered an eviction with victims of its own. `made_way` pairs each victim with its taker.
        self.made_way: set[tuple[int, int]] = set()
        self.ousted: set[int] = set()
        self.rebounds: dict[int, int] = {}
        self._layout: Layout | None = None

    @property
    def layout(self) -> Layout:
        """Reading it also brings the queues' bounds up to date."""
        if self._layout is None:
            self._layout = Layout(self.nodes.values(), self.columns)
            self.tree.resolve(self._layout.capacity)
            self.backlog.forget_prices()
        return self._layout

    def apply(self, change: Change) -> None:
        self.shares_are_current = False
        match change:
            case changes.Placed():
                self._place(change)
            case changes.JobAdded():
                self._add_job(change)
            case changes.JobsAdded():
                self._add_jobs(change)
            case changes.Released():
                self._release(self.allocations.pop(change.allocation), change)
            case changes.Stopping():
                self._stop(self.allocations[change.allocation], change)
            case changes.Launched():
                allocation = self.allocations[change.allocation]
                allocation.reserved, allocation.since_ms = False, change.at_ms
                _discard(self.reserved, allocation)
                self.changed_nodes.add(allocation.node)
            case changes.Overdue():
                self._count_as_overdue(self.allocations[change.allocation], 1)
            case changes.Setback():
                job = self.jobs[change.job]
                self.setbacks[job], job.paused = change, change.until_ms is not None
                self.backlog.touched.add(job)
            case changes.Held():
                places = [(self.nodes[node], self._footprint(holding), gpus) for node, gpus, holding in change.places]
                self.set_hold(self.jobs[change.job], Hold(places, change.until_ms))
            case changes.Lifted():
                self.set_hold(self.jobs[change.job], None)
                if change.lapsed_at_ms is not None:
                    self.lapsed[self.jobs[change.job]] = change.lapsed_at_ms
            case changes.JobClosed():
                self.jobs[change.job].wanted = 0
                self.backlog.touched.add(self.jobs[change.job])
            case changes.JobRemoved():
                self._remove_job(self.jobs[change.job])
            case changes.NodeSet():
                self._set_node(change)
            case changes.NodeRemoved():
                self.changed_nodes.discard(self.nodes.pop(change.name))
                self._layout = None
                self.forget_rebounds()
            case changes.Configured():
                self._configure(change)
            case changes.Rebounded():
                self.ousted, self.rebounds = set(change.ousted), dict(change.rebounds)
                self.made_way = set(change.made_way)
            case _:
                assert_never(change)

    def grace_ms(self, job: Job) -> int:
        return min(job.grace_ms, self.settings.max_grace_ms)

    def forget_rebounds(self) -> None:
        self.made_way.clear()
        self.ousted.clear()
        self.rebounds.clear()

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

    def set_hold(self, job: Job, hold: Hold | None) -> None:
        if old := self.holds.pop(job, None):
            for node, footprint, gpus in old.places:
                node.holds.pop(job, None)
                shift(node.free, node.devices, footprint, gpus, 1)
                self.changed_nodes.add(node)
            for queue in job.queue.path:
                del queue.promised[job]
        if hold:
            self.holds[job] = hold
            for node, footprint, gpus in hold.places:
                node.holds.setdefault(job, []).append((footprint, gpus))
                shift(node.free, node.devices, footprint, gpus, -1)
                self.changed_nodes.add(node)
            for queue in job.queue.path:
                queue.promised[job] = hold.charge, job.preemptible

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
            self.reserved.setdefault(job, {})[allocation] = None

    def _stop(self, allocation: Allocation, stop: changes.Stopping) -> None:
        self.charge(allocation, -1)
        self.seat(allocation, -1)
        allocation.stop = stop
        allocation.node.stopping.add(allocation)
        self.stopping.setdefault(allocation.job, {})[allocation] = None
        if stop.for_job in self.ousted:
            self.ousted.remove(stop.for_job)
            self.rebounds[stop.for_job] = self.rebounds.get(stop.for_job, 0) + 1
        if stop.cause == "evicted" and stop.for_job is not None:
            self.ousted.add(allocation.job.id)
            self.made_way.add((allocation.job.id, stop.for_job))

    def waits_since_ms(self, job: Job) -> int:
        """To its owner, a job waits from when it is told to stop, and not only once it has."""
        return max([job.waiting_since_ms, *(it.stop.at_ms for it in self.stopping.get(job, ()) if it.stop)])

    def _count_as_overdue(self, allocation: Allocation, sign: int) -> None:
        node = allocation.node
        node.overdue ^= {allocation}
        allocation.job.overdue += sign
        self.backlog.touched.add(allocation.job)
        shift(node.free, node.devices, allocation.footprint, allocation.gpus, -sign)
        self.changed_nodes.add(node)

    def _release(self, allocation: Allocation, released: changes.Released) -> None:
        job, node = allocation.job, allocation.node
        if allocation.stop:
            if allocation in node.overdue:
                self._count_as_overdue(allocation, -1)
            node.stopping.remove(allocation)
            self.changed_nodes.add(node)
            _discard(self.stopping, allocation)
        else:
            self.charge(allocation, -1)
            self.seat(allocation, -1)
            if allocation.reserved:
                _discard(self.reserved, allocation)
        if released.succeeded:
            job.succeed(allocation.replica)
            self.backlog.touched.add(job)
        if not allocation.reserved:
            job.waiting_since_ms = released.at_ms
            self.lapsed.pop(job, None)

    def _add_job(self, added: changes.JobAdded) -> None:
        shape, queue = self._shape(added.request), self.tree.by_name[added.queue]
        shape.count(added.minimum, 1)
        job = self.jobs.made[added.id] = Job(added, shape, added.id, added.name, queue, added.waiting_since_ms)
        self.backlog.touched.add(job)
        self.jobs_added += 1
        self.forget_rebounds()

    def _add_jobs(self, added: changes.JobsAdded) -> None:
        before, shapes = len(self.jobs), [self._shape(kind.request) for kind in added.kinds]
        self.jobs.add_bulk(added, shapes, list(self.tree.by_name.values()))
        self.jobs_added += len(self.jobs) - before
        self.forget_rebounds()

    def _shape(self, request: Request) -> Shape:
        return self.shapes.get(request) or self.shapes.setdefault(request, Shape(request))

    def _remove_job(self, job: Job) -> None:
        del self.jobs.made[job.id]
        self.backlog.forget(job)
        self.setbacks.pop(job, None)
        self.lapsed.pop(job, None)
        job.shape.count(job.minimum, -1)
        if not job.shape.jobs:
            del self.shapes[job.shape.request]
        self.forget_rebounds()

    def _set_node(self, spec: changes.NodeSet) -> None:
        self._add_columns(name for name, _ in spec.hardware.resources)
        if spec.name in self.nodes:
            self.nodes[spec.name].update(spec, self.columns)
        else:
            self.nodes[spec.name] = Node(spec, self.columns)
        self._layout = None
        self.forget_rebounds()

    def _configure(self, settings: changes.Configured) -> None:
        self._add_columns(name for queue in settings.queues for name in queue.terms)
        self.settings = settings
        holds = self.holds.copy()  # They are entered along paths that may change.
        for job in holds:
            self.set_hold(job, None)
        self.tree.configure(settings.queues, settings.min_runtime_ms)
        for job, hold in holds.items():
            self.set_hold(job, hold)
        self.backlog.admitted.clear()
        if self._layout:
            self.tree.resolve(self._layout.capacity)
        self.forget_rebounds()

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


def _discard(by_job: _ByJob, allocation: Allocation) -> None:
    del by_job[allocation.job][allocation]
    if not by_job[allocation.job]:
        del by_job[allocation.job]
