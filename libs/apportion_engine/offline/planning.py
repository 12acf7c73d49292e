"""`apportion plan`: run the scheduler on a cluster file until nothing changes, with victims that stop at once."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import count

from apportion.cluster import Cluster
from apportion.pipelines.arrays import Member, array_views, expanded
from apportion.views import Eviction, JobView, NodeView, PlanView, QueueView
from apportion_engine.applier.applier import Applier
from apportion_engine.applier.observer import Ending, Observer
from apportion_engine.model.entities import Allocation, Job
from apportion_engine.model.life_cycle import JobProgress, job_state
from apportion_engine.model.state import State
from apportion_engine.offline.file_gates import close_gates
from apportion_engine.offline.loading import load_without_gates
from apportion_engine.records.decisions import Decision
from apportion_engine.reporting.reasons import PendingReasons
from apportion_engine.reporting.views import current_shares, node_view, queue_views, replica_view
from apportion_engine.scheduler import Mode, Scheduler
from apportion_engine.scoring.backends import Scoring
from apportion_engine.scoring.crossover import Clock

_Placements = Counter[tuple[str, tuple[int, ...]]]
_Fingerprint = tuple[Hashable, ...]
_MAX_UNDAMPED_CYCLES = 32


def plan(
    cluster: Cluster,
    scoring: Scoring = "auto",
    warn: Callable[[str], None] = lambda _: None,
    clock: Clock | None = None,
    unix_ms: int = 0,
) -> PlanView:
    """Raises BadInputError if the file's parts do not fit together. `warn` is told if scoring on a GPU fails."""
    ids = count(1)
    jobs, queues, nodes = dict[str, JobView](), dict[str, QueueView](), dict[str, NodeView]()
    evictions: list[Eviction] = []
    cluster = expanded(cluster)
    states = load_without_gates(cluster, ids, unix_ms)
    array_of = {job.name: job.of.name for job in cluster.jobs if isinstance(job, Member)}
    for job, ending in close_gates(cluster, states.values()):
        jobs[job.name] = _cancelled_view(job, ending, array_of.get(job.name))
    for shard, state in states.items():
        before = {job: _placements(job) for job in state.jobs.values() if job.active}
        scheduler = Scheduler(state, Mode.INSTANT, scoring, clock)
        evictions += settle(scheduler, ids)
        if scheduler.scorer.problem:
            warn(f"shard {shard}: scored on the CPU: {scheduler.scorer.problem}")
        reasons = PendingReasons(state, 0, states)
        for job in state.jobs.values():
            jobs[job.name] = _job_view(job, before.get(job), reasons, array_of.get(job.name))
        queues |= {view.name: view for view in queue_views(shard, state)}
        nodes |= {node.name: node_view(shard, node) for node in state.nodes.values()}
        for each in state.reservations.begun:
            for node in state.layout.reserved.nodes((each,)):
                nodes[node.name] = nodes[node.name].model_copy(update={"reservation": each.name})
    return PlanView(
        jobs=[jobs[job.name] for job in cluster.jobs],
        queues=[queues[queue.name] for queue in cluster.queues],
        nodes=[nodes[node.name] for node in cluster.nodes],
        evictions=evictions,
        arrays=array_views(cluster, ((array, jobs[name].state) for name, array in array_of.items())),
    )


def settle(
    scheduler: Scheduler, ids: Iterator[int], watch: Callable[[list[Decision]], None] = lambda _: None
) -> list[Eviction]:
    """Run placement and preemption in turns until they rest. `watch` sees each plan before it is committed.

    The rules can go round in a circle. So it also stops when a cycle starts as an earlier one did, and leaves out the
    evictions in between, which together changed nothing.
    """
    state, evictions = scheduler.state, list[Eviction]()
    applier = Applier(state, ids, _Stops(evictions))
    applier.reserve(state.reservations.reservations)
    _let_victims_exit(applier)
    evictions_before: dict[_Fingerprint, int] = {}
    while True:
        while decisions := scheduler.placement_round(applier.now_ms):
            watch(decisions)
            for decision in decisions:
                applier.commit(decision)
        fingerprint = _fingerprint(state)
        if fingerprint in evictions_before:
            return evictions[: evictions_before[fingerprint]]
        evictions_before[fingerprint] = len(evictions)
        # A file cannot record damping, so with it, planning the result again could differ. Only long circles get it.
        if len(evictions_before) < _MAX_UNDAMPED_CYCLES:
            state.damping.clear()
        has_decided = _make_room(scheduler, applier, watch, evictions)
        while scheduler.has_unsearched_jobs:
            has_decided |= _make_room(scheduler, applier, watch, evictions)
        if not has_decided:
            return evictions


def _make_room(
    scheduler: Scheduler, applier: Applier, watch: Callable[[list[Decision]], None], evictions: list[Eviction]
) -> bool:
    """One round of preemption. Returns whether it decided anything."""
    state = scheduler.state
    decisions, shares = scheduler.preemption_round(applier.now_ms), current_shares(state)
    if decisions:
        watch(decisions)
    for decision in decisions:
        evictions += applier.commit(decision, shares)
        _let_victims_exit(applier)
    return bool(decisions)


def _let_victims_exit(applier: Applier) -> None:
    for victim in [each for stopping in applier.state.stopping.values() for each in stopping]:
        applier.exited(victim, None)
    applier.advance()


class _Stops(Observer):
    """Collects the evictions that the applier makes by itself."""

    def __init__(self, evictions: list[Eviction]) -> None:
        self._evictions = evictions

    def stopping(self, allocation: Allocation, why: Eviction | str) -> None:
        if not isinstance(why, str) and why.rule == "reservation" and why not in self._evictions[-1:]:
            self._evictions.append(why)


def _fingerprint(state: State) -> _Fingerprint:
    """Everything that the next cycle depends on."""
    return tuple(
        (job.id, each.node.name, each.gpus, each.footprint.resources, each.protected_until_ms > 0)
        for job in state.jobs.values()
        for each in job.oldest_first()
    )


def _placements(job: Job) -> _Placements:
    return Counter((each.node.name, each.gpus) for each in job.active.values())


def _cancelled_view(job: Job, ending: Ending, array: str | None) -> JobView:
    return JobView(
        name=job.name,
        queue=job.queue.name,
        state=ending.outcome,
        replicas=job.record.replicas,
        running=[],
        evicted=0,
        moved=0,
        reason=ending.reason,
        user=job.record.user,
        member_of=array,
    )


def _job_view(job: Job, before: _Placements | None, reasons: PendingReasons, array: str | None) -> JobView:
    running = len(job.active)
    evicted = max(before.total() - running, 0) if before else 0
    state = job_state(JobProgress(running, running, outcome=None if job.remaining else "succeeded"))
    start_ms, ahead = reasons.outlook(job) if state == "pending" else (None, None)
    return JobView(
        name=job.name,
        queue=job.queue.name,
        state=state,
        replicas=job.record.replicas,
        running=[replica_view(each) for each in job.oldest_first()],
        evicted=evicted,
        moved=(before - _placements(job)).total() - evicted if before else 0,
        reason=reasons.of(job) if state == "pending" else None,
        expected_start=None if start_ms is None else start_ms / 1000,
        jobs_ahead=ahead,
        user=job.record.user,
        member_of=array,
    )
