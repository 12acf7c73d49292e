"""The properties that need no clock, each as a check of one cluster in one regime.

The checker follows every run, and checks each decision and the final state. The properties here add what takes a second
run, or a look inside the engine's state.
"""

from collections import Counter
from copy import deepcopy
from functools import cached_property
from math import inf
from random import Random

from apportion_engine import Applier, Mode, Observer, views
from apportion_engine.model.free_resources import when_empty
from tests.support.checker import search
from tests.support.checker.plan_checker import require
from tests.support.checker.shard_model import RESOURCES, ShardModel
from tests.support.engine.clusters import JOBS_THAT_NEVER_FIT, cluster_of
from tests.support.engine.people import cluster_with_people
from tests.support.engine.pipelines import cluster_with_pipelines
from tests.support.engine.regimes import EXHAUSTIVE
from tests.support.engine.runs import Run, state_of
from tests.support.engine.time_fields import aged, aged_cluster_of, crowded_cluster


class Case:
    """`seed` is for the choices that the properties make themselves. `tally` counts what they see."""

    def __init__(self, cluster, regime=EXHAUSTIVE, seed=0, tally=None):
        self.cluster, self.regime, self.seed = cluster, regime, seed
        self.tally = Counter() if tally is None else tally

    @classmethod
    def of_seed(cls, seed, tally=None, regime=EXHAUSTIVE):
        return cls(cluster_of(seed), regime, seed, tally)

    @classmethod
    def of_aged_seed(cls, seed, tally=None, regime=EXHAUSTIVE):
        return cls(aged_cluster_of(seed), regime, seed, tally)

    @classmethod
    def of_crowded_seed(cls, seed, tally=None, regime=EXHAUSTIVE):
        return cls(crowded_cluster(Random(f"crowded {seed}")), regime, seed, tally)

    @classmethod
    def of_seed_with_people(cls, seed, tally=None, regime=EXHAUSTIVE):
        """One in three has the fields that concern time too."""
        random = Random(f"people {seed}")
        cluster = cluster_with_people(random)
        return cls(cluster if seed % 3 else aged(cluster, random), regime, seed, tally)

    @classmethod
    def of_seed_with_pipelines(cls, seed, tally=None, regime=EXHAUSTIVE):
        return cls(cluster_with_pipelines(seed), regime, seed, tally)

    @cached_property
    def planned(self):
        return self.run(self.cluster).as_plan()

    def run(self, cluster):
        return Run(cluster, self.regime)

    def with_job(self, choices):
        """The cluster with one of these jobs added, as `extra`, in any queue and at any place in the file."""
        random, jobs = Random(self.seed), self.cluster["jobs"].copy()
        extra = random.choice(choices) | {"name": "extra", "queue": random.choice(jobs)["queue"], "running": []}
        jobs.insert(random.randint(0, len(jobs)), extra)
        return self.cluster | {"jobs": jobs}


def every_decision_of_a_plan_is_sound(case):
    run = case.planned
    case.tally.update(run.checker.counts)
    case.tally.update([run.checker.model.mode, *["circles"] * run.went_in_a_circle])
    if case.regime.is_live:
        case.tally["rounds cut short"] += run.scheduler.rounds_cut_short


def every_pending_job_has_a_true_reason(case):
    case.tally.update(f"reason: {kind}" for kind in case.planned.check_reasons())


def count_missed_jobs(case):
    """A job is served if an eviction or a move started an increment of it, and missed if one still could."""
    run = case.planned
    if search.is_small(run.checker.model) and not run.went_in_a_circle:
        case.tally.update(searched=1, served=len(run.started_by_eviction), missed=len(run.checker.missed()))


def count_cheaper_victims(case):
    run = case.run(case.cluster)
    run.checker.looks_for_cheaper_victims = True
    counts = run.as_plan().checker.counts
    case.tally.update({what: counts[what] for what in ("decisions that lose work", "cheaper victims")})


def count_missed_jobs_node_by_node(case):
    """For a large cluster, in place of `count_missed_jobs`."""
    run = case.planned
    if not run.went_in_a_circle:
        missed = run.checker.missed(node_by_node=True)
        case.tally.update(searched=1, served=len(run.started_by_eviction), missed=len(missed))
        case.tally.update(f"missed: {rule}" for rule, _, _ in missed.values())


def planning_the_result_changes_nothing(case):
    if case.planned.plans:
        result = case.planned.as_file()
        again = case.run(result).as_plan()
        require(again.as_file() == result and not again.evictions, "loop", "the result is not settled")


def a_job_that_can_never_fit_changes_nothing(case):
    scale = 1 if len(case.cluster["nodes"]) <= 4 else 100  # A large cluster has room for the gangs as they are.
    too_large = [
        it | {key: scale * it[key] for key in ("replicas", "minReplicas") if key in it} for it in JOBS_THAT_NEVER_FIT
    ]
    placements = case.run(case.with_job(too_large)).as_plan().placements
    is_harmless = not placements.pop("extra") and placements == case.planned.placements
    require(is_harmless, "poison job", "another job's outcome changed")


def the_services_decide_soundly_and_a_rebuilt_state_decides_alike(case):
    run = case.run(case.cluster).as_services()
    case.tally["plans of the services"] += len(run.plans)
    if case.regime.is_live:
        case.tally["rounds cut short"] += run.scheduler.rounds_cut_short
    _end_every_job(run)


def _end_every_job(run):
    state, applier = run.state, Applier(run.state, run.ids, Observer())
    for job in list(state.jobs.values()):
        applier.cancel(job)
    for allocation in list(state.allocations.values()):
        applier.exited(allocation, None)
    shares = views.current_shares(state)
    vectors = [(q.allocated, q.non_preemptible, shares[q].demand, shares[q].fair_share) for q in state.tree.top_down]
    totals = [amount for of_queue in vectors for vector in of_queue for amount in vector]
    empty = all((n.free, n.devices) == when_empty(n.spec.hardware, state.columns) for n in state.nodes.values())
    require(
        empty and not (any(totals) or state.jobs or state.jobs.shapes), "books", "something is left after every job"
    )


def more_weight_or_demand_lowers_nothing(case):
    before, heavier = _views(case.cluster), case.cluster | {"queues": deepcopy(case.cluster["queues"])}
    random = Random(case.seed)
    queue = random.choice(heavier["queues"])
    for terms in queue["resources"].values():
        terms["weight"] += random.choice([1, 3])
    old, new = before[queue["name"]].fair_share, _views(heavier)[queue["name"]].fair_share
    require(all(new[name] >= share for name, share in old.items()), "shares", "more weight lowered a share")
    for queue, view in _views(case.with_job(case.cluster["jobs"])).items():
        totals = before[queue].requested.items()
        require(all(view.requested[name] >= total for name, total in totals), "arithmetic", "a total fell")


def past_usage_touches_no_quota(case):
    """Below the top, queue priority divides a parent's share, which past usage may have lowered."""
    shard = case.cluster["shards"][0]
    if "usageHalfLife" not in shard:
        return
    forgetful = case.cluster | {"shards": [{key: it for key, it in shard.items() if key != "usageHalfLife"}]}
    model = ShardModel(case.cluster)
    with_usage, without = (_fair_shares(it) for it in (case.cluster, forgetful))
    case.tally["shares that past usage changes"] += with_usage != without
    for queue in model.queues.values():
        if queue in model.roots or model.mode == "disabled":
            quotas = {name: quota for name, quota in zip(RESOURCES, queue.quota, strict=True) if quota < inf}
            is_kept = all(with_usage[queue.name][it] >= min(without[queue.name][it], quotas[it]) for it in quotas)
            require(is_kept, "past usage", f"{queue.name} gets less of its quota")


def _fair_shares(cluster):
    state = state_of(cluster)
    shares, names = views.current_shares(state), state.columns.names
    return {q.name: Counter(dict(zip(names, shares[q].fair_share, strict=True))) for q in state.tree.top_down}


def _views(cluster):
    return {view.name: view for view in views.queue_views("default", state_of(cluster))}


def a_protected_queue_on_another_node_blocks_nobody(case):
    """The added queue fills a node of its own, within its quota. It counts only if every share stays as it was."""
    if not (before := case.planned.before_first_eviction):
        return
    node = {"name": "far", "resources": {"gpu": 8}, "labels": {"zone": "far"}, "gpuMemory": 1 << 40}
    jobs = [
        {
            "name": f"p{n}",
            "queue": "safe",
            "resources": {"gpu": 1},
            "require": {"zone": ["far"]},
            "running": [{"node": "far"}],
        }
        for n in range(8)
    ]
    queue = {
        "name": "safe",
        "priority": max(q["priority"] for q in before["queues"]),
        "resources": {"gpu": {"quota": 8}},
    }
    more = {"nodes": [node], "queues": [queue], "jobs": jobs}
    state = state_of(before | {section: before[section] + added for section, added in more.items()})
    if _shares_and_estimates(state_of(before)).items() <= _shares_and_estimates(state).items():
        served = any(decision.placements for decision in case.regime.scheduler(state, Mode.INSTANT).preemption_round(0))
        require(served, "missed reclaim", "a protected queue turned a success into a failure")
        case.tally["beside a protected queue"] += 1


def _shares_and_estimates(state):
    """Each queue's bounds and shares, and each job's estimate."""
    shares = views.current_shares(state)
    queues = {
        q.name: (q.quota, q.limit, q.floor, shares[q].deserved, shares[q].fair_share, shares[q].full_load)
        for q in state.tree.top_down
    }
    return queues | {job.id: state.layout.fit(job.shape).estimate for job in state.jobs.values()}


PROPERTIES = [
    every_decision_of_a_plan_is_sound,
    every_pending_job_has_a_true_reason,
    count_missed_jobs,
    planning_the_result_changes_nothing,
    a_job_that_can_never_fit_changes_nothing,
    the_services_decide_soundly_and_a_rebuilt_state_decides_alike,
    more_weight_or_demand_lowers_nothing,
    past_usage_touches_no_quota,
    a_protected_queue_on_another_node_blocks_nobody,
]
