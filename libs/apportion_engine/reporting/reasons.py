"""Why a job waits: the first obstacle, with the resource and the figures.

A reason starts with the cause in a few words, which is all that a table shows. Any detail follows in further sentences:

    all GPUs are busy. It asks for 2 gpu. It could use 4 nodes: 4 are short of gpu, with at most 0 free.
    It cannot reclaim, because queue batch would use 18 gpu, above its fair share of 16
"""

from collections.abc import Mapping
from functools import cached_property

from apportion.amounts import GPU_MEMORY, Amount, show, write_amount
from apportion.words import counted, some
from apportion_engine.model.columns import GPU
from apportion_engine.model.entities import Job
from apportion_engine.model.free_resources import count_in
from apportion_engine.model.layout import EXCLUDED, Fit
from apportion_engine.model.requests import amounts_with_defaults
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.model.state import State
from apportion_engine.policy.admission import (
    is_admitted_on,
)
from apportion_engine.records.values import Request
from apportion_engine.reporting.bound_reasons import count_admitted, why_not_admitted
from apportion_engine.reporting.other_shards import find_elsewhere, write_selector
from apportion_engine.reporting.outlook import Outlook, Outlooks
from apportion_engine.reporting.reclaim_reasons import ReclaimReasons
from apportion_engine.reporting.shortages import ShortageFinder, Shortages
from apportion_engine.reporting.time_reasons import TimeReasons, about_its_hold, length
from apportion_engine.session import Session


class PendingReasons:
    """Valid until the state changes. Jobs with the same scheduling key share one reason, which is worked out once.

    With `shards`, which are all those of the cluster, a job that can never fit is told of any other that could run it.
    """

    def __init__(self, state: State, now_ms: int = 0, shards: Mapping[str, State] | None = None) -> None:
        self._state, self._now_ms, self._shards = state, now_ms, shards or {}
        self._known: dict[SchedulingKey, str] = {}

    def of(self, job: Job) -> str:
        if reason := self._own_reason(job):
            return reason
        key = job.key
        if key not in self._known:
            fit = self._state.layout.fit(job.shape)
            self._known[key] = (
                self._can_never_fit(job, fit) or why_not_admitted(self._session, job, fit) or self._no_fit(job, fit)
            )
        if why := self._time.why_no_victims(job):
            return f"{why}. {self._known[key][0].upper()}{self._known[key][1:]}"
        if self._state.ends and (start_ms := self.outlook(job).start_ms or 0) > self._now_ms:
            return f"{self._known[key]}. Going by time limits, it has room in {self._time_until(start_ms)}"
        return self._known[key]

    def outlook(self, job: Job) -> Outlook:
        return self._outlooks.of(job)

    def _own_reason(self, job: Job) -> str | None:
        """The reasons that are particular to one job."""
        state = self._state
        if job in state.nominated:
            nodes = some(sorted({each.node.name for each in state.nominated[job]}))
            return f"waiting for other jobs to stop on {nodes}. It starts there as soon as they have exited"
        if job.gate:
            return job.gate
        if job.overdue:
            return "its last attempt has not stopped in time. It starts nothing until that has exited"
        if (backoff := state.backoffs.get(job)) and backoff.until_ms is not None:
            attempts = "Its last attempt" if backoff.streak == 1 else f"Its last {backoff.streak} attempts"
            return f"backing off for another {self._time_until(backoff.until_ms)}. {attempts} failed or got lost"
        if hold := state.holds.get(job):
            return about_its_hold(hold, f"{job.increment} x {self._request(job)}", self._now_ms)
        return None

    def _can_never_fit(self, job: Job, fit: Fit) -> str | None:
        if fit.could_ever_fit(job.increment):
            return None
        cause, elsewhere = self._why_it_never_fits(job, fit), find_elsewhere(job, self._state, self._shards)
        if elsewhere is None:
            return cause
        own, others = f"queue {job.queue.name} is in shard {elsewhere.own_shard}", some(elsewhere.shards)
        shards, have = ("shards", "have") if elsewhere.shards[1:] else ("shard", "has")
        advice = "A job runs only in the shard of its queue, so submit it to a queue there"
        if elsewhere.lacking:
            return f"only {shards} {others} {have} {elsewhere.lacking}, but {own}. {advice}"
        return f"{cause}. It would fit in {shards} {others}, but {own}. {advice}"

    def _why_it_never_fits(self, job: Job, fit: Fit) -> str:
        layout, request = self._state.layout, job.shape.request
        if not layout.nodes:
            states = " or ".join(sorted({node.spec.state for node in layout.unusable}))
            return f"every node of its shard is {states}" if states else "its shard has no nodes"
        if not layout.with_labels(request.require).any():
            wanted = write_selector(request.require)
            return f"no usable node has the labels that it requires: {wanted}{self._unusable_nodes()}"
        if not (usable := fit.ranks != EXCLUDED).any():
            return "it has no command. Such a job runs only on a simulated node, and none that it could use is ready"
        if count := fit.count_when_empty(job.increment):
            needs = f"It needs {job.increment} replicas of {self._request(job)} at once"
            return f"the gang is too large for the shard. {needs}, and the empty shard fits only {count}"
        most = layout.most_offered(usable, request.shared_cpu)
        for name, (value, percent) in amounts_with_defaults(most, request):
            largest = most.get(name, 0)
            asks = f"It asks for {_amount(request, name, (value, percent))}"
            if not largest:
                return f"no node has any {name}. {asks}, and no node that it could use has any{self._unusable_nodes()}"
            if not percent and largest < value:
                holder = "GPU" if name == GPU_MEMORY else "node"
                has = f"the largest {holder} that it could use has {show(name, largest)}{self._unusable_nodes()}"
                return f"no {holder} has enough {name}. {asks}, and {has}"
        nodes = counted(len(layout.nodes), "node")
        return f"no node is large enough. A replica asks for {self._request(job)}, and of {nodes}, none has all of that"

    def _no_fit(self, job: Job, fit: Fit) -> str:
        shortages, increment = self._shortages.of(fit), job.increment
        if reserved := self._session.closed_to(job).intersection(shortages.with_enough):
            shortages = shortages._replace(with_enough=[node for node in shortages.with_enough if node not in reserved])
        admitted = count_admitted(self._session, job, fit, shortages.with_enough)
        fit_now = fit_later = 0
        for node in shortages.with_enough:
            options = tuple(it for it in fit.options_on(node) if is_admitted_on(job, node, it))
            fit_later += count_in(options, *node.free_later())
            fit_now += count_in(options, *node.free_now())
            if min(fit_now, admitted) >= increment:
                return "it fits, and is about to be placed"
        if (count := min(fit_later, admitted)) >= increment:
            return "it fits once replicas that are stopping have exited"
        if reserved:
            about = self._time.reservations(job, list(reserved))
            return f"nodes with room for it are reserved. {about}. {self._reclaim.of(job)}"
        if count:
            within_bounds = " within the limits and quotas of its queue" if count < fit_later else ""
            reason = (
                f"only {count} of its {increment} replicas would fit. It needs {increment} replicas of "
                f"{self._request(job)} at once, and there is room for {count}{within_bounds}"
            )
        else:
            reason = f"{self._short_cause(shortages)}. It asks for {self._request(job)}. {self._by_node(shortages)}"
        if others := sorted(other.name for other in (*self._state.holds, *self._state.nominated)):
            reason += f". Some resources are set aside for {some(others)}"
        return ". ".join((reason, self._reclaim.of(job), *self._time.notes(job)))

    def _short_cause(self, shortages: Shortages) -> str:
        state, lacking = self._state, shortages.lacking
        if shortages.with_enough:
            classes = {state.classes.of(node) for node in shortages.with_enough}
            if len(classes) == 1 and None not in classes:
                return f"only nodes of class {classes.pop()} have room, where it would exceed a limit or quota"
            return "it would exceed a limit or quota on each node where it fits"
        where = "" if shortages.matching == len(state.layout.nodes) else " that it could use"
        if not shortages.too_small and [(it.column, it.most_free) for it in lacking] == [(GPU, 0)]:
            return f"all GPUs{where} are busy{' or set aside' if state.holds or state.nominated else ''}"
        names = " and ".join(state.columns.names[it.column] for it in lacking) or "resources"
        return f"no node{where} has enough free {names}"

    def _by_node(self, shortages: Shortages) -> str:
        columns = self._state.columns
        counts = [f"{_are(shortages.too_small)} too small for it"] if shortages.too_small else []
        for column, nodes, most_free in shortages.lacking:
            free = columns.show(column, most_free)
            counts.append(f"{_are(nodes)} short of {columns.names[column]}, with at most {free} free")
        if shortages.with_enough:
            counts.append(f"on {len(shortages.with_enough)} it would exceed a limit or quota of its queue")
        return f"It could use {counted(shortages.matching, 'node')}: {'; '.join(counts)}"

    def _request(self, job: Job) -> str:
        request = job.shape.request
        amounts = amounts_with_defaults(self._state.layout.offers.somewhere, request)
        return ", ".join(_amount(request, *each) for each in amounts) or "nothing"

    def _time_until(self, then_ms: int) -> str:
        return length(then_ms - self._now_ms)

    def _unusable_nodes(self) -> str:
        nodes = [f"{node.name} is {node.spec.state}" for node in self._state.layout.unusable]
        return f" ({some(nodes)})" if nodes else ""

    @cached_property
    def _session(self) -> Session:
        return Session(self._state, self._now_ms)

    @cached_property
    def _shortages(self) -> ShortageFinder:
        return ShortageFinder(self._state.layout)

    @cached_property
    def _outlooks(self) -> Outlooks:
        return Outlooks(self._session, self._shortages)

    @cached_property
    def _time(self) -> TimeReasons:
        return TimeReasons(self._session)

    @cached_property
    def _reclaim(self) -> ReclaimReasons:
        return ReclaimReasons(self._session)


def _amount(request: Request, name: str, amount: tuple[int, bool]) -> str:
    return f"{write_amount(name, Amount(*amount))} {name}{' (by default)' * ((name, amount) in request.defaults)}"


def _are(nodes: int) -> str:
    return f"{nodes} {'is' if nodes == 1 else 'are'}"
