"""The properties of a plan with arrays, dependencies and pauses."""

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import plan
from tests.support.checker.gates import VERBS, as_planned
from tests.support.checker.plan_checker import require
from tests.support.engine import properties

_OF_PIPELINES = {"array", "of", "index", "gate", "paused", *VERBS}


def each_job_is_shown_with_its_true_gate_or_ending(case):
    views = {it.name: it for it in _planned(case.cluster).jobs}
    for spec in as_planned(case.cluster)["jobs"]:
        view = views[spec["name"]]
        outcome = view.state if view.state not in ("pending", "running") else None
        require(outcome == spec.get("outcome"), "dependency", f"{view.name} is {view.state}")
        if spec["gate"] and not view.running:
            require(view.reason in spec["gate"], "explanation", f"{view.name} is said to be {view.reason!r}")
            require(not view.jobs_ahead and not view.expected_start, "explanation", f"{view.name} has an outlook")
            case.tally[f"gate: {' '.join((view.reason or 'ended').split()[:2])}"] += 1


def a_plan_is_as_if_gated_jobs_were_absent(case):
    """A paused job that runs cannot be left out. `defrag` keeps room for every request that it knows of."""
    jobs = as_planned(case.cluster)["jobs"]
    if any(it["gate"] and it.get("running") for it in jobs) or not any(it["gate"] for it in jobs):
        return
    cluster = case.cluster | {"shards": [it | _without_defrag(it) for it in case.cluster["shards"]]}
    plain = [{key: it for key, it in job.items() if key not in _OF_PIPELINES} for job in jobs if not job["gate"]]
    whole, without = _planned(cluster), _planned(cluster | {"jobs": plain})
    names = {it["name"] for it in plain}
    others = [it.model_copy(update={"member_of": None}) for it in whole.jobs if it.name in names]
    require(others == without.jobs, "demand", "another job's outcome changed")
    require(whole.evictions == without.evictions, "demand", "the evictions changed")
    shares = [[(it.requested, it.fair_share, it.gpu_classes) for it in each.queues] for each in (whole, without)]
    require(shares[0] == shares[1], "demand", "the shares changed")
    case.tally["plans beside gated jobs"] += 1


def _without_defrag(shard):
    return {"placement": "binpack"} if shard.get("placement", "defrag") == "defrag" else {}


def _planned(cluster):
    return plan(build(Cluster, **cluster), "cpu")


PROPERTIES = [
    properties.every_decision_of_a_plan_is_sound,
    properties.every_pending_job_has_a_true_reason,
    properties.the_services_decide_soundly_and_a_rebuilt_state_decides_alike,
    each_job_is_shown_with_its_true_gate_or_ending,
    a_plan_is_as_if_gated_jobs_were_absent,
]
