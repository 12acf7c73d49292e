"""`apportion plan`: run the scheduler on a cluster file until nothing changes, with victims that stop at once."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import count

from apportion.cluster import Cluster
from apportion.views import Eviction, JobView, NodeView, PlanView, QueueView
from apportion_engine.actions.evict import make_room
from apportion_engine.applier.applier import Lifecycle, Observer
from apportion_engine.model.decisions import Decision
from apportion_engine.model.jobs import Job
from apportion_engine.model.state import State
from apportion_engine.offline.loading import load
from apportion_engine.policy.fairshare import update_shares
from apportion_engine.reporting.reasons import Reasons
from apportion_engine.reporting.views import node_view, queue_views, replica_view
from apportion_engine.scheduler import placement_round
from apportion_engine.scoring import Scoring
from apportion_engine.scoring.crossover import Clock
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.session import Trial

_Places = Counter[tuple[str, tuple[int, ...]]]
_Picture = tuple[Hashable, ...]
_MOST_UNDAMPED_CYCLES = 32


def plan(
    cluster: Cluster,
    scoring: Scoring = "auto",
    warn: Callable[[str], None] = lambda _: None,
    clock: Clock | None = None,
) -> PlanView:
    """Raises BadInputError if the file's parts do not fit together. `warn` hears of a GPU that failed."""
    ids = count(1)
    jobs, queues, nodes = dict[str, JobView](), dict[str, QueueView](), dict[str, NodeView]()
    evictions: list[Eviction] = []
    for shard, state in load(cluster, ids).items():
        before = {job: _places(job) for job in state.jobs.values() if job.held}
        scorer = Scorer(state, scoring, clock=clock)
        evictions += settle(state, scorer, ids)
        if scorer.problem:
            warn(f"shard {shard}: scored on the CPU: {scorer.problem}")
        reasons = Reasons(state)
        jobs |= {job.name: _job_view(job, before.get(job), reasons) for job in state.jobs.values()}
        queues |= {view.name: view for view in queue_views(shard, state)}
        nodes |= {node.name: node_view(shard, node) for node in state.nodes.values()}
    return PlanView(
        jobs=[jobs[job.name] for job in cluster.jobs],
        queues=[queues[queue.name] for queue in cluster.queues],
        nodes=[nodes[node.name] for node in cluster.nodes],
        evictions=evictions,
    )


def settle(
    state: State, scorer: Scorer, ids: Iterator[int], watch: Callable[[list[Decision]], None] = lambda _: None
) -> list[Eviction]:
    """Run cycles until one starts as an earlier one did. `watch` sees each plan before it is committed.

    A lap of a circle changes nothing, so its evictions are left out. Settling again only goes round once more.
    """
    life, evictions = Lifecycle(state, ids, Observer()), list[Eviction]()
    evicted_before: dict[_Picture, int] = {}
    while True:
        while decisions := placement_round(state, scorer, life.now_ms):
            watch(decisions)
            for decision in decisions:
                life.commit(decision)
        picture = _picture(state)
        if picture in evicted_before:
            return evictions[: evicted_before[picture]]
        evicted_before[picture] = len(evictions)
        # The services' damping remembers what no file can say, so here it is kept for circles too long to follow.
        if len(evicted_before) < _MOST_UNDAMPED_CYCLES:
            state.forget_rebounds()
        update_shares(state)
        with Trial(state, life.now_ms) as trial:
            decisions = list(make_room(trial, scorer))
        if not decisions:
            return evictions
        watch(decisions)
        for decision in decisions:
            evictions += life.commit(decision)
            for victim in [each for stopping in state.stopping.values() for each in stopping]:
                life.exited(victim, None)
            life.advance()


def _picture(state: State) -> _Picture:
    """All that the next cycle depends on."""
    return tuple(
        (job.id, each.node.name, each.gpus, each.footprint.holding, -each.since_ms < job.queue.min_runtime_ms)
        for job in state.jobs.values()
        for each in job.oldest_first()
    )


def _places(job: Job) -> _Places:
    return Counter((each.node.name, each.gpus) for each in job.held.values())


def _job_view(job: Job, before: _Places | None, reasons: Reasons) -> JobView:
    evicted = max(before.total() - len(job.held), 0) if before else 0
    return JobView(
        name=job.name,
        queue=job.queue.name,
        state="running" if job.held else "pending" if job.wanted else "succeeded",
        replicas=job.replicas,
        running=[replica_view(each) for each in job.oldest_first()],
        evicted=evicted,
        moved=(before - _places(job)).total() - evicted if before else 0,
        reason=reasons.of(job) if job.wanted and not job.held else None,
    )
