"""The invariants that need no clock, each as a check of one generated cluster.

The judge follows every run, and checks capacity, quota, books, shares, futile eviction, over-eviction, entitlement,
gangs and that nothing waits in free room. The checks here add what takes a second run, or a look at the engine's state.
"""

from copy import deepcopy
from functools import cached_property
from random import Random

from apportion_engine import Applier, Mode, Observer, Scheduler, views
from apportion_engine.model.free_resources import when_empty
from tests.support.checker import search
from tests.support.checker.judge import require
from tests.support.engine.clusters import POISONS, cluster_of
from tests.support.engine.runs import Run, state_of


class Case:
    def __init__(self, seed, tally):
        self.cluster, self.random, self.tally = cluster_of(seed), Random(seed), tally

    @cached_property
    def planned(self):
        return Run(self.cluster).as_plan()

    def with_job(self, job):
        jobs = self.cluster["jobs"].copy()
        jobs.insert(
            self.random.randint(0, len(jobs)), job | {"name": "extra", "queue": self.random.choice(jobs)["queue"]}
        )
        return self.cluster | {"jobs": jobs}


def every_decision_of_a_plan_is_sound(case):
    run = case.planned
    case.tally.update(run.judge.counts)
    case.tally.update([run.judge.world.mode, *["circles"] * run.went_round])


def every_pending_job_has_a_true_reason(case):
    case.tally.update(f"reason: {kind}" for kind in case.planned.check_reasons())


def exhaustive_search_counts_what_was_missed(case):
    """A job is served if an eviction started a step of it, and missed if one still could. The test bounds the rate."""
    run = case.planned
    if search.is_small(run.judge.world) and not run.went_round:
        served = {decision.job for plan in run.plans for decision in plan if decision.placements and decision.victims}
        case.tally.update({"searched": 1, "served": len(served), "missed": len(run.judge.missed())})


def planning_the_result_changes_nothing(case):
    if case.planned.plans:
        result = case.planned.as_file()
        again = Run(result).as_plan()
        require(again.as_file() == result and not again.evictions, "loop", "the result is not settled")


def a_job_that_can_never_fit_changes_nothing(case):
    places = Run(case.with_job(case.random.choice(POISONS))).as_plan().places
    require(not places.pop("extra") and places == case.planned.places, "poison job", "another job's outcome changed")


def the_services_decide_soundly_and_a_rebuilt_state_decides_alike(case):
    run = Run(case.cluster).as_services()
    case.tally["plans of the services"] += len(run.plans)
    _end_every_job(run)


def _end_every_job(run):
    state, life = run.state, Applier(run.state, run.ids, Observer())
    for job in list(state.jobs.values()):
        life.cancel(job)
    for allocation in list(state.allocations.values()):
        life.exited(allocation, None)
    shares = views.current_shares(state)
    vectors = [(q.allocated, q.non_preemptible, shares[q].demand, shares[q].fair_share) for q in state.tree.top_down]
    totals = [amount for of_queue in vectors for vector in of_queue for amount in vector]
    empty = all((n.free, n.devices) == when_empty(n.spec.hardware, state.columns) for n in state.nodes.values())
    require(
        empty and not (any(totals) or state.jobs or state.jobs.shapes), "books", "something is left after every job"
    )


def more_weight_or_demand_lowers_nothing(case):
    before, heavier = _views(case.cluster), case.cluster | {"queues": deepcopy(case.cluster["queues"])}
    queue = case.random.choice(heavier["queues"])
    for terms in queue["resources"].values():
        terms["weight"] += case.random.choice([1, 3])
    old, new = before[queue["name"]].fair_share, _views(heavier)[queue["name"]].fair_share
    require(all(new[name] >= share for name, share in old.items()), "shares", "more weight lowered a share")
    for queue, view in _views(case.with_job(case.random.choice(case.cluster["jobs"]) | {"running": []})).items():
        totals = before[queue].requested.items()
        require(all(view.requested[name] >= total for name, total in totals), "arithmetic", "a total fell")


def _views(cluster):
    return {view.name: view for view in views.queue_views("default", state_of(cluster))}


def a_protected_queue_on_another_node_blocks_nobody(case):
    """The newcomer fills a node of its own and is within its quota. It counts only if every share stays as it was."""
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
    if _terms(state_of(before)).items() <= _terms(state).items():
        served = any(decision.placements for decision in Scheduler(state, Mode.INSTANT).preemption_round(0))
        require(served, "missed reclaim", "a protected queue turned a success into a failure")
        case.tally["beside a protected queue"] += 1


def _terms(state):
    """Each queue's bounds and shares, and each job's price."""
    shares = views.current_shares(state)
    queues = {
        q.name: (q.quota, q.limit, q.floor, shares[q].deserved, shares[q].fair_share, shares[q].full_load)
        for q in state.tree.top_down
    }
    return queues | {job.id: state.layout.fit(job.shape).estimate for job in state.jobs.values()}


PROPERTIES = [
    every_decision_of_a_plan_is_sound,
    every_pending_job_has_a_true_reason,
    exhaustive_search_counts_what_was_missed,
    planning_the_result_changes_nothing,
    a_job_that_can_never_fit_changes_nothing,
    the_services_decide_soundly_and_a_rebuilt_state_decides_alike,
    more_weight_or_demand_lowers_nothing,
    a_protected_queue_on_another_node_blocks_nobody,
]
