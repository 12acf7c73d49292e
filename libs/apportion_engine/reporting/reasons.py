"""Why a job waits: the first obstacle, with the resource and the numbers."""

from datetime import timedelta
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from apportion.amounts import GPU_MEMORY, MILLI, Amount, show, write_amount
from apportion.durations import write_duration
from apportion_engine.model.backlog import Need, need_of
from apportion_engine.model.changes import Request
from apportion_engine.model.columns import CPU, GPU, POOL, Charge, Footprint, plus, total
from apportion_engine.model.jobs import Job
from apportion_engine.model.layout import EXCLUDED, Fit, count_in
from apportion_engine.model.nodes import shift
from apportion_engine.model.requests import asked_of
from apportion_engine.model.state import State
from apportion_engine.policy.admission import Breach, breach, cheapest_first, with_holds
from apportion_engine.policy.fairshare import update_shares
from apportion_engine.policy.preemptor import fair_bound, step_price
from apportion_engine.policy.queue_order import within
from apportion_engine.reporting.evictions import figure
from apportion_engine.reporting.reclaimable import Debts

_MOST_NAMES = 3


class Reasons:
    """Valid until the state changes. Jobs with the same need share one reason, which is worked out once."""

    def __init__(self, state: State, now_ms: int = 0) -> None:
        self._state, self._now_ms = state, now_ms
        self._known: dict[Need, str] = {}
        self._lacking: dict[Fit, tuple[NDArray[np.bool_], list[str]]] = {}

    def of(self, job: Job) -> str:
        if job in self._state.reserved:
            nodes = _some(sorted({each.node.name for each in self._state.reserved[job]}))
            return f"room is held for it on {nodes}; it starts when the replicas that make way have stopped"
        if job.overdue:
            return "an earlier attempt has not stopped in time, and it starts nothing until that has ended"
        if (setback := self._state.setbacks.get(job)) and setback.until_ms is not None:
            ends = "its last attempt" if setback.strikes == 1 else f"{setback.strikes} attempts in a row"
            return f"it backs off for another {self._time_until(setback.until_ms)}, as {ends} failed or got lost"
        if hold := self._state.holds.get(job):
            nodes = _some(sorted({node.name for node, _, _ in hold.places}))
            return (
                f"room for {job.step} x {self._asks(job)} is held for it on {nodes}, for up to "
                f"{self._time_until(hold.until_ms)}; it starts when the jobs that overtook it have ended"
            )
        need = need_of(job)
        if need not in self._known:
            fit = self._state.layout.fit(job.shape)
            self._known[need] = self._never(job, fit) or self._bounded(job, fit) or self._no_room(job, fit)
        return self._known[need]

    def _asks(self, job: Job) -> str:
        request = job.shape.request
        return ", ".join(_ask(request, *each) for each in asked_of(self._state.layout.kinds, request)) or "nothing"

    def _time_until(self, then_ms: int) -> str:
        return write_duration(timedelta(seconds=max(-((self._now_ms - then_ms) // 1000), 1)), most_parts=2)

    def _never(self, job: Job, fit: Fit) -> str | None:
        state, layout, request = self._state, self._state.layout, job.shape.request
        if fit.holds(job.step):
            return None
        if not layout.nodes:
            states = _some(sorted({node.spec.state for node in layout.unusable}))
            return f"every node of its shard is {states}" if states else "its shard has no nodes"
        if not layout.match(request.require, (), True).nodes_of_kind:
            wanted = " and ".join(f"{key}={'|'.join(values)}" for key, values in request.require)
            return f"no usable node has the labels that it requires: {wanted}{self._unusable()}"
        if not fit.match.nodes_of_kind:
            return "it has no command, so it runs only on a simulated node, and none that it could use is ready"
        if room := fit.count_when_empty(job.step):
            return f"it needs {job.step} replicas of {self._asks(job)} at once, and the empty shard holds only {room}"
        for name, (value, percent) in asked_of([layout.kinds[kind] for kind in fit.match.nodes_of_kind], request):
            most = max(self._most_of(name, kind, job) for kind in fit.match.nodes_of_kind)
            asked = f"it asks for {_ask(request, name, (value, percent))}"
            if not most:
                return f"{asked}, and no node that it could use has any{self._unusable()}"
            if not percent and most < value:
                holder = "device" if name == GPU_MEMORY else "node"
                return f"{asked}, and the largest {holder} that it could use has {show(name, most)}{self._unusable()}"
        return f"no one node of the {len(state.layout.nodes)} has all that a replica asks for: {self._asks(job)}"

    def _unusable(self) -> str:
        nodes = [f"{node.name} is {node.spec.state}" for node in self._state.layout.unusable]
        return f" ({_some(nodes)})" if nodes else ""

    def _most_of(self, name: str, kind: int, job: Job) -> int:
        layout = self._state.layout
        hardware, (free, _) = layout.kinds[kind], layout.empty_rooms[kind]
        if name == GPU_MEMORY:
            return hardware.gpu_memory if free[GPU] else 0
        column = layout.columns.index.get(name)
        if column == CPU and job.shape.request.shared_cpu:
            return max(free[CPU], hardware.pool_cores)
        return 0 if column is None else free[column]

    def _bounded(self, job: Job, fit: Fit) -> str | None:
        breaches = [(breach(job.queue, job.preemptible, each.charge, job.step), each) for each in fit.footprints]
        if not all(found for found, _ in breaches):
            return None
        found, footprint = min(breaches, key=lambda pair: pair[1].charge)
        assert found
        return self._describe(found, footprint, job.step)

    def _describe(self, found: Breach, footprint: Footprint, replicas: int) -> str:
        state, (bound, queue, column) = self._state, found
        more = (
            f"it needs {figure(state, column, dict(footprint.charge)[column] * replicas)} {state.columns.names[column]}"
        )
        allocated, protected = with_holds(queue)
        counting = ", counting room that is held for a job" if queue.promised else ""
        if bound == "limit":
            held, limit = figure(state, column, allocated[column]), figure(state, column, queue.limit[column])
            return f"{more}, and queue {queue.name} already holds {held} of its limit of {limit}{counting}"
        held, quota = figure(state, column, protected[column]), figure(state, column, queue.quota[column])
        return (
            f"{more}, and non-preemptible jobs must stay within the quota of queue {queue.name}, "
            f"where they already hold {held} of {quota}{counting}"
        )

    def _no_room(self, job: Job, fit: Fit) -> str:
        layout = self._state.layout
        matching = fit.match.ranks != EXCLUDED
        if fit not in self._lacking:
            self._lacking[fit] = self._shortages(fit, matching)
        hopeful, shortages = self._lacking[fit]
        room_now = room_to_come = 0
        dear = cheapest_first(job, fit.footprints, job.step)
        most = self._admitted(job, fit, dear, hopeful) if dear else job.step
        for row in np.flatnonzero(hopeful).tolist():
            node = layout.nodes[row]
            options = tuple(
                each for each in fit.options_on(node) if not breach(job.queue, job.preemptible, each.charge)
            )
            room_to_come += count_in(options, node.free, node.devices)
            room_now += count_in(options, *node.room_now())
            if min(room_now, most) >= job.step:
                return "it fits, and has yet to be placed"
        if (room := min(room_to_come, most)) >= job.step:
            return "it fits once replicas that are stopping have gone"
        if room:
            lack = f"it needs {job.step} replicas of {self._asks(job)} at once, and there is room for {room}"
            lack += " within the limits and quotas of its queue" if room < room_to_come else ""
        else:
            if hopeful.any():
                shortages = [*shortages, f"{hopeful.sum()} where it would pass a limit or quota of its queue"]
            counts = f"of {matching.sum()} that it could use: {'; '.join(shortages)}"
            lack = f"no node has room for {self._asks(job)} ({counts})"
        if holders := sorted(holder.name for holder in (*self._state.holds, *self._state.reserved)):
            lack += f". Some room is held for {_some(holders)}"
        return f"{lack}. {self._why_no_reclaim(job)}"

    def _admitted(self, job: Job, fit: Fit, footprints: list[Footprint], hopeful: NDArray[np.bool_]) -> int:
        """How many replicas the queue's bounds let into the free room, if they take these footprints in turn."""
        nodes = [self._state.layout.nodes[row] for row in np.flatnonzero(hopeful).tolist()]
        rooms = {node: (node.free.copy(), node.devices) for node in nodes}
        charge: Charge = ()
        count = 0
        for footprint, (node, (free, devices)) in product(footprints, rooms.items()):
            room = footprint.count_in(free, devices) if footprint in fit.options_on(node) else 0
            for _ in range(min(room, job.step - count)):
                if breach(job.queue, job.preemptible, more := total((charge, footprint.charge))):
                    break
                shift(free, devices, footprint, (), -1)
                charge, count = more, count + 1
        return count

    def _shortages(self, fit: Fit, matching: NDArray[np.bool_]) -> tuple[NDArray[np.bool_], list[str]]:
        """The nodes with room for a replica, and what the others lack first."""
        state, (free, kinds) = self._state, self._free
        demand = np.zeros((len(state.layout.kinds), 2, free.shape[1]), np.int64)
        possible = np.zeros(len(demand), np.bool_)
        for kind in [0] if fit.uniform else fit.match.nodes_of_kind:
            options = fit.options(kind)
            for row, footprint in zip(demand[kind], (*options[:1], *options[-1:]), strict=False):
                possible[kind] = True
                for column, amount in footprint.take:
                    row[column] = amount
        kinds = kinds * (not fit.uniform)
        short = (demand[kinds] > 0) & (demand[kinds] > free[:, None, :])
        hopeful = matching & possible[kinds] & ~np.all(np.any(short, axis=2), axis=1)
        left, shortages = matching & possible[kinds] & ~hopeful, []
        if too_small := (matching & ~possible[kinds]).sum():
            shortages.append(f"{too_small} too small for it")
        for column in range(free.shape[1]):
            lacking = left & short[:, 1, column]
            if column != POOL and lacking.any():
                most = figure(state, column, max(int(free[lacking, column].max()), 0))
                shortages.append(f"{lacking.sum()} short of {state.columns.names[column]}, with at most {most} free")
                left &= ~lacking
        return hopeful, shortages

    @cached_property
    def _free(self) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        layout = self._state.layout
        free = np.array([[_most_gpu(node.devices), *node.free[1:]] for node in layout.nodes], np.int64)
        return free, np.array(layout.kind_of, np.intp)

    def _why_no_reclaim(self, job: Job) -> str:
        state, leaf = self._state, job.queue
        update_shares(state)
        then, bound = plus(leaf.allocated, step_price(state, job)), fair_bound(leaf)
        for column, (amount, most) in enumerate(zip(then, bound, strict=True)):
            if amount > most:
                holds = f"{figure(state, column, amount)} {state.columns.names[column]}"
                return (
                    f"It cannot reclaim, because queue {leaf.name} would hold {holds}, "
                    f"above its fair share of {figure(state, column, most)}"
                )
        bound_name = "fair share" if within(then, leaf.fair_share) else "quota or fair share"
        return f"Queue {leaf.name} is within its {bound_name}, {self._what_others_owe(job)}"

    def _what_others_owe(self, job: Job) -> str:
        owed = self._debts.to(job.queue, step_price(self._state, job))
        if not owed.total:
            return "but no other branch of the tree has borrowed anything that it may take back"
        safe = [f"{owed.fixed} not preemptible"] if owed.fixed else []
        if owed.young:
            safe.append(f"{owed.young} inside minRuntime for up to another {self._time_until(owed.until_ms)}")
        counts = f"the branches that have borrowed run {owed.total} {'replica' if owed.total == 1 else 'replicas'}"
        counts += f" ({', '.join(safe)})" if safe else ""
        return f"and {counts}; it reclaims if stopping others makes room" if owed.loose else f"but {counts}"

    @cached_property
    def _debts(self) -> Debts:
        return Debts(self._state, self._now_ms)


def _most_gpu(devices: list[int]) -> int:
    """The most that one replica could get: the idle devices, or else the largest remainder of one."""
    return devices.count(MILLI) * MILLI or max(devices, default=0)


def _ask(request: Request, name: str, amount: tuple[int, bool]) -> str:
    return f"{write_amount(name, Amount(*amount))} {name}{' (by default)' * ((name, amount) in request.defaults)}"


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
