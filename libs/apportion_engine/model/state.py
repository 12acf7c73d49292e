"""One shard: its queues, nodes, jobs and allocations.

The ledger, placement, preemption, `plan` and the audit each keep a `State`, and change it only by `apply`. The same
changes in the same order give the same state, which is how placement follows the ledger:

    state.apply(JobAdded(7, "train", "vision", record, now_ms))
    state.apply(Placed(8, job=7, replica=0, node="n1", gpus=(0, 1), ...))
    state.jobs[7].active[0].node.name  # "n1"

A `Session` also makes tentative changes, through `charge`, `bind` and `set_hold`, and undoes them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeVar, assert_never

from msgspec.structs import astuple, replace

from apportion.views import Rule
from apportion_engine.model.backlog import Backlog
from apportion_engine.model.columns import GPU, Charge, Columns, Footprint
from apportion_engine.model.damping import Damping
from apportion_engine.model.ends import MOST_PATIENCE_TO_PREEMPT_MS, Ends, latest_end_ms
from apportion_engine.model.entities import NEVER, Allocation, Hold, Job, Node
from apportion_engine.model.feed import Feed
from apportion_engine.model.free_resources import shift
from apportion_engine.model.gpu_classes import GpuClasses
from apportion_engine.model.job_table import JobTable
from apportion_engine.model.layout import Layout
from apportion_engine.model.life_cycle import NEXT_PHASE
from apportion_engine.model.queues import Division, Queue, Shares, Tree
from apportion_engine.records import changes
from apportion_engine.records.changes import Change
from apportion_engine.records.values import AllocatedResources

T = TypeVar("T")
_ByJob = dict[Job, dict[Allocation, None]]  # The inner dicts are sets that keep their order.


class State:
    def __init__(self) -> None:
        self._backlog = Backlog()
        self.settings = changes.Configured("disabled", "defrag", 0, 0, [])
        self.columns = Columns()
        self.tree = Tree(self.columns)
        self.classes = GpuClasses(self.tree, self.columns)
        self.nodes: dict[str, Node] = {}
        self.jobs = JobTable(self._backlog)
        self.allocations: dict[int, Allocation] = {}
        self.running = defaultdict[Queue, dict[Allocation, None]](dict)  # By leaf: the nominated and the live.
        self.nominated: _ByJob = {}
        self.stopping: _ByJob = {}
        self.backoffs: dict[Job, changes.Backoff] = {}
        self.holds: dict[Job, Hold] = {}
        self.hold_expired_ms: dict[Job, int] = {}  # When each job's last hold ran out of time.
        self.holds_paused_until_ms: dict[str, int] = {}  # By leaf.
        self.damping, self.ends = Damping(), Ends()
        self.reservations = changes.ReservationsSet((), 0)
        self.past_usage = changes.UsageSet({}, 0)
        # Until when an allocation is safe from a job under a rule. Only the audit sets it, for a KAI cluster, whose
        # minimum runtimes depend on who asks.
        self.protected_until_ms: Callable[[Allocation, Job, Rule], int] | None = None
        self._all_vacated_ms: int | None = None  # Dropped whenever what is stopping changes.
        self.jobs_ever_added = 0
        self.cached_shares: Shares | None = None  # A `Session` computes them, and every change drops them.
        self.last_division: Division | None = None
        self.version = 0  # How many changes have been applied.
        self._varying = Counter[str]()  # For each resource, the allocations that could be charged less of it elsewhere.
        self.changed_nodes = Feed[Node]()
        self.changed_users = Feed[str]()  # Those who have caps.
        self.changed_leaves = self._backlog.changed_leaves
        self._layout: Layout | None = None
        self._nodes_to_lay_out: dict[Node, bool] = {}  # With whether each is still there.

    @property
    def layout(self) -> Layout:
        """Up to date at the moment that it is read. So are the queues' bounds then, which may be percentages."""
        if self._layout is None or (self._nodes_to_lay_out and self._layout.is_mostly_unused):
            self._layout = Layout(self.nodes.values(), self.columns)
            self._backlog.clear_estimates()
        elif self._nodes_to_lay_out:
            self._backlog.estimate_again(self._layout.update(self._nodes_to_lay_out))
        else:
            return self._layout
        self._nodes_to_lay_out, self.last_division = {}, None
        self._resolve_bounds(self._layout)
        return self._layout

    @property
    def backlog(self) -> Backlog:
        """Up to date at the moment that it is read."""
        if self._backlog.dirty:
            self._backlog.reindex()
        return self._backlog

    @property
    def may_have_pending_jobs(self) -> bool:
        """False only if no job waits. Unlike reading `backlog`, it takes no time."""
        return bool(self._backlog.dirty or self._backlog.by_shape)

    @property
    def varying_columns(self) -> list[bool]:
        """By column: whether some allocation could be charged less of it on another node."""
        not_everywhere = self.layout.offers.not_everywhere
        return [self._varying[name] > 0 or name in not_everywhere for name in self.columns.names]

    def first_pending_jobs(self, leaf: Queue) -> Iterator[tuple[Job, int]]:
        """For each scheduling key that waits in the leaf: its first job, and the replicas that all its jobs lack."""
        groups = self.backlog.by_leaf.get(leaf, {}).values()
        return ((self.jobs.by_rank(group.first_rank), group.replicas) for group in groups)

    def waiting_jobs(self, queue: str, user: str) -> int:
        """Those without a replica, in a leaf or below a queue that has `perUser`."""
        load = self.tree.by_name[queue].users.get(user)
        return load.waiting if load else 0

    def offered_by(self, node: Node) -> Charge:
        return tuple((self.columns.index[name], amount) for name, amount in node.spec.hardware.resources)

    def grace_ms(self, job: Job) -> int:
        return min(job.record.grace_ms, self.settings.max_grace_ms)

    def are_jobs_patient(self, now_ms: int) -> bool:
        """Whether so many jobs end that a victim would first wait for room, and not stop another job at once."""
        return self.ends.quiet_ms(now_ms) < min(self.settings.max_patience_ms, MOST_PATIENCE_TO_PREEMPT_MS)

    def vacated_ms(self, stopping: Iterable[Allocation]) -> int:
        """When the grace of all of these is over."""
        return max((each.stop.at_ms + self.grace_ms(each.job) for each in stopping if each.stop), default=-NEVER)

    def set_end(self, allocation: Allocation) -> None:
        """Call it while the allocation is not bound. A nominated one may have to wait for any replica that stops."""
        if (limit_ms := allocation.job.record.time_limit_ms) is not None:
            begin_ms = allocation.since_ms
            if allocation.is_nominated:
                if self._all_vacated_ms is None:
                    self._all_vacated_ms = self.vacated_ms(chain.from_iterable(self.stopping.values()))
                begin_ms = max(begin_ms, self._all_vacated_ms)
            allocation.end_ms = latest_end_ms(begin_ms, limit_ms, self.grace_ms(allocation.job))

    def waits_since_ms(self, job: Job) -> int:
        """As its owner sees it: an evicted job waits from when it is told to stop, not from when it has exited."""
        return max([job.waiting_since_ms, *(it.stop.at_ms for it in self.stopping.get(job, ()) if it.stop)])

    def apply(self, change: Change) -> None:
        """It trusts the change. Whoever makes one, which is nearly always the `Applier`, has checked it."""
        self.cached_shares = None
        self.version += 1
        match change:
            case changes.Placed():
                self._place(change)
            case changes.JobAdded():
                self.jobs.add(change, self.tree.by_name[change.queue])
                self.jobs_ever_added += 1
            case changes.JobsAdded():
                before = len(self.jobs)
                self.jobs.add_batch(change, list(self.tree.by_name.values()))
                self.jobs_ever_added += len(self.jobs) - before
            case changes.Released():
                self._release(self.allocations.pop(change.allocation), change)
            case changes.Stopping():
                self._stop(self.allocations[change.allocation], change)
            case changes.Launched():
                allocation = self.allocations[change.allocation]
                allocation.phase, allocation.since_ms = NEXT_PHASE[allocation.phase, "launch"], change.at_ms
                _discard(self.nominated, allocation)
                self._update_end(allocation)
            case changes.Overdue():
                allocation = self.allocations[change.allocation]
                allocation.phase = NEXT_PHASE[allocation.phase, "miss deadline"]
                self._count_as_overdue(allocation, 1)
            case changes.Backoff():
                job = self.jobs[change.job]
                self.backoffs[job], job.in_backoff = change, change.until_ms is not None
                self._backlog.dirty.add(job)
            case changes.HoldSet():
                bindings = [(self.nodes[node], self._footprint(it), gpus) for node, gpus, it in change.placements]
                self.set_hold(self.jobs[change.job], Hold(bindings, *astuple(change)[2:]))
            case changes.HoldLifted():
                self.set_hold(self.jobs[change.job], None)
                if change.expired_at_ms is not None:
                    self.hold_expired_ms[self.jobs[change.job]] = change.expired_at_ms
                    self._backlog.mark_changed(self.jobs[change.job])
            case changes.ArrayAdded():
                self.jobs.add_array(change, self.tree.by_name[change.queue])
                self.jobs_ever_added += len(change.indices)
            case changes.Gated():
                self.jobs.set_gates(change)
            case changes.JobChanged():
                self.jobs.change(job := self.jobs[change.job], change.record)
                for allocation in job.in_replica_order():
                    self._update_end(allocation)
            case changes.Restarted():
                self.jobs[change.job].forget_successes()
                self._backlog.dirty.add(self.jobs[change.job])
            case changes.JobClosed():
                self.jobs[change.job].remaining = 0
                self._backlog.dirty.add(self.jobs[change.job])
            case changes.JobRemoved():
                self._remove_job(self.jobs[change.job])
            case changes.NodeSet():
                self._set_node(change)
            case changes.NodeRemoved():
                self._node_changed(self.nodes.pop(change.name), is_there=False)
            case changes.Configured():
                self._configure(change)
            case changes.LeafRenamed():
                self._rename_leaf(change.old, change.new)
            case changes.ReservationsSet():
                self.reservations = change
            case changes.HoldsPaused():
                self.holds_paused_until_ms[change.queue] = change.until_ms
            case changes.UsageSet():
                self.past_usage = change
                self._weigh_past_usage()
            case changes.DampingRestored():
                self.damping.restore(change)
            case changes.EndsRestored():
                self.ends.recent = change.recent
            case changes.LastStartsRestored():
                for leaf, starts in change.by_leaf.items():
                    self.tree.by_name[leaf].last_starts = starts.copy()
            case _:
                assert_never(change)

    def charge(self, allocation: Allocation, sign: int) -> None:
        """Count an allocation against its job and its queues (1), or stop counting it (-1)."""
        job, charge = allocation.job, allocation.footprint.charge
        if sign > 0:
            job.active[allocation.replica], self.running[job.queue][allocation] = allocation, None
        else:
            job.deactivate(allocation.replica)
            del self.running[job.queue][allocation]
        self._backlog.dirty.add(job)
        self.changed_leaves.add(job.queue)
        for name in job.shape.varying:
            self._varying[name] += sign
        job.queue.charge(allocation.footprint, job.record.preemptible, sign)
        for load in job.loads:
            load.count(charge, sign, is_its_only_replica=len(job.active) == (sign > 0))
        if job.queue.user_caps:
            self.changed_users.add(job.record.user)

    def bind(self, allocation: Allocation, sign: int) -> None:
        """Count an allocation against its node and that node's class (1), or stop counting it (-1)."""
        node = allocation.node
        if sign > 0:
            node.allocations.add(allocation)
        else:
            node.allocations.remove(allocation)
        shift(node.free, node.devices, allocation.footprint, allocation.gpus, -sign)
        self.changed_nodes.add(node)
        if self.classes.trees:
            self.classes.count(allocation, sign)
        if allocation.end_ms < NEVER:
            self.ends.count(allocation, sign)

    def set_hold(self, job: Job, hold: Hold | None) -> None:
        if old := self.holds.pop(job, None):
            self._count_hold(job, old, -1)
            for node, _, _ in old.bindings:
                node.holds.pop(job, None)
        if hold:
            self.holds[job] = hold
            self._count_hold(job, hold, 1)
            for node, footprint, gpus in hold.bindings:
                node.holds.setdefault(job, []).append((footprint, gpus))

    def _count_hold(self, job: Job, hold: Hold, sign: int) -> None:
        for node, footprint, gpus in hold.bindings:
            shift(node.free, node.devices, footprint, gpus, -sign)
            self.changed_nodes.add(node)
        charge = hold.charge
        job.queue.hold(charge, job.record.preemptible, sign)
        self.classes.count_hold(job, hold, sign)
        for load in job.loads:
            load.count_hold(job.id, charge, sign)
        self.changed_leaves.add(job.queue)

    def _place(self, placed: changes.Placed) -> None:
        job, footprint = self.jobs[placed.job], self._footprint(placed.resources)
        allocation = Allocation(placed.id, job, placed.replica, footprint, placed.at_ms, placed.nominated)
        allocation.node, allocation.gpus = self.nodes[placed.node], placed.gpus
        if placed.gpus:  # In a snapshot, the node may have lost a GPU since this was placed.
            allocation.node.devices += [0] * (placed.gpus[-1] + 1 - len(allocation.node.devices))
        self.allocations[placed.id] = allocation
        job.queue.last_starts[job.record.user] = placed.id, placed.at_ms
        self.set_end(allocation)
        allocation.end_ms = placed.end_ms or allocation.end_ms
        self.charge(allocation, 1)
        self.bind(allocation, 1)
        if placed.nominated:
            self.nominated.setdefault(job, {})[allocation] = None

    def _update_end(self, allocation: Allocation) -> None:
        self.bind(allocation, -1)
        self.set_end(allocation)
        self.bind(allocation, 1)

    def _stop(self, allocation: Allocation, stop: changes.Stopping) -> None:
        allocation.phase, allocation.stop = NEXT_PHASE[allocation.phase, "stop"], stop
        self.charge(allocation, -1)
        self.bind(allocation, -1)
        allocation.node.stopping.add(allocation)
        job, self._all_vacated_ms = allocation.job, None
        self.stopping.setdefault(job, {})[allocation] = None
        self.damping.record(job.id, stop, job.queue.min_runtime_ms + self.grace_ms(job))

    def _count_as_overdue(self, allocation: Allocation, sign: int) -> None:
        node = allocation.node
        node.overdue ^= {allocation}
        allocation.job.overdue += sign
        self._backlog.dirty.add(allocation.job)
        shift(node.free, node.devices, allocation.footprint, allocation.gpus, -sign)
        self.changed_nodes.add(node)

    def _release(self, allocation: Allocation, released: changes.Released) -> None:
        job, node = allocation.job, allocation.node
        if allocation.stop:
            if allocation.phase == "overdue":
                self._count_as_overdue(allocation, -1)
            node.stopping.remove(allocation)
            self.changed_nodes.add(node)
            _discard(self.stopping, allocation)
            self._all_vacated_ms = None
        else:
            self.charge(allocation, -1)
            self.bind(allocation, -1)
        self.ends.note_end(allocation, released.at_ms)
        if released.succeeded:
            job.mark_succeeded(allocation.replica)
            self._backlog.dirty.add(job)
        if allocation.is_nominated:
            _discard(self.nominated, allocation)
        else:
            job.waiting_since_ms = released.at_ms
            self.hold_expired_ms.pop(job, None)
            self._backlog.mark_changed(job)

    def _remove_job(self, job: Job) -> None:
        self.jobs.remove(job)
        self.backoffs.pop(job, None)
        self.hold_expired_ms.pop(job, None)
        self.damping.forget(job.id)
        if self._layout:
            self._layout.forget_unused_shapes()

    def _set_node(self, spec: changes.NodeSet) -> None:
        self._add_columns(name for name, _ in spec.hardware.resources)
        if node := self.nodes.get(spec.name):
            gpu_class = self.classes.of(node)
            node.update(spec, self.columns)
            if self.classes.of(node) != gpu_class:
                self._rebuild_classes()
        else:
            self.nodes[spec.name] = Node(spec, self.columns)
        self._node_changed(self.nodes[spec.name], is_there=True)

    def _node_changed(self, node: Node, is_there: bool) -> None:
        if self._layout:
            self._nodes_to_lay_out[node] = is_there
        self.changed_nodes.add(node)

    def _configure(self, settings: changes.Configured) -> None:
        self._add_columns(name for queue in settings.queues for name in queue.bounds)
        old, self.settings, self._all_vacated_ms = self.settings, settings, None
        orders = {queue: queue.smallest_first for queue in self.tree.top_down}
        if _orders(old) != _orders(settings):
            self.jobs.make_all_objects()  # A row is indexed by the rank that it has under the old order.
        holds = self.holds.copy()  # Each counts against its queue's ancestors, which may change.
        for job in holds:
            self.set_hold(job, None)
        self.tree.configure(settings.queues, settings.min_runtime_ms, settings.order)
        self._rebuild_classes()
        if reordered := {queue for queue, before in orders.items() if queue.smallest_first != before}:
            self.jobs.update_ranks(reordered)
            self._layout = None  # The sieve's copies of the ranks go with it.
        for allocation in self.allocations.values() if old.max_grace_ms != settings.max_grace_ms else ():
            if not allocation.stop:
                self._update_end(allocation)
        for job, hold in holds.items():
            self.set_hold(job, hold)
        if self._layout:
            self._resolve_bounds(self._layout)
        self.damping.clear()  # The admin may have just given a victim the right to its GPUs.

    def _rename_leaf(self, old: str, new: str) -> None:
        def renamed(by_name: dict[str, T]) -> dict[str, T]:
            return {new if name == old else name: value for name, value in by_name.items()}

        usage, self.tree.by_name[old].name = self.past_usage, new
        self.tree.by_name, self.holds_paused_until_ms = renamed(self.tree.by_name), renamed(self.holds_paused_until_ms)
        self.past_usage = replace(usage, by_queue=renamed(usage.by_queue), by_user=renamed(usage.by_user))

    def _weigh_past_usage(self) -> None:
        for tree in (self.tree, *self.classes.trees.values()):
            tree.weigh_past_usage(self.past_usage.by_queue if self.settings.usage_half_life_ms else {})
        self.last_division = None

    def _rebuild_classes(self) -> None:
        self.classes.rebuild(self.allocations.values(), self.holds)
        self._weigh_past_usage()

    def _resolve_bounds(self, layout: Layout) -> None:
        self.tree.resolve(layout.capacity)
        self.classes.resolve(layout.nodes if self.classes else (), layout.capacity[GPU])

    def _footprint(self, resources: AllocatedResources) -> Footprint:
        while (footprint := self.columns.footprint(resources)) is None:
            self._add_columns(name for name, _ in resources.amounts)
        return footprint

    def _add_columns(self, names: Iterable[str]) -> None:
        if zeros := [0] * self.columns.add(names):
            for node in self.nodes.values():
                node.free += zeros
            for queue in (it for tree in (self.tree, *self.classes.trees.values()) for it in tree.top_down):
                queue.allocated += zeros
                queue.non_preemptible += zeros
                queue.held += zeros
                queue.held_non_preemptible += zeros
            self._layout = None


def _orders(settings: changes.Configured) -> object:
    """Equal for two settings only if every queue that both have is ordered alike."""
    own = [(it.name, it.parent, it.order) for it in settings.queues]
    return settings.order, own if any(order for _, _, order in own) else None


def _discard(by_job: _ByJob, allocation: Allocation) -> None:
    del by_job[allocation.job][allocation]
    if not by_job[allocation.job]:
        del by_job[allocation.job]
