"""Arrays, dependencies and pauses: which jobs may not start, and which never can.

It works each answer out anew from what has ended, where the engine keeps lists and counts up to date.
"""

VERBS = {"after": "succeed", "afterAny": "end", "afterFailure": "fail"}
_PAST = {"succeeded": "has succeeded", "failed": "has failed", "cancelled": "was cancelled"}
_ALLOWS = {"after": {"succeeded"}, "afterAny": set(_PAST), "afterFailure": {"failed", "cancelled"}}


def flattened(cluster):
    """A copy in which each array is its members that have not ended. Indices must be written as lists."""
    return cluster | {"jobs": [each for job in cluster["jobs"] for each in _members(job)]}


def _members(job):
    if not (array := job.get("array")):
        return [dict(job)]
    own = {it["index"]: it for it in array.get("members", ())}
    indices = sorted(set(array["indices"]) - set(array.get("ended", ())))
    return [job | own.get(n, {}) | {"name": f"{job['name']}.{n}", "array": None, "of": job["name"]} for n in indices]


def _outcomes_of(job):
    array = job.get("array") or {}
    for n in array.get("ended", ()):
        yield f"{job['name']}.{n}", "failed" if n in array.get("failed", ()) else "succeeded"
    if job.get("succeeded") == job.get("replicas", 1):
        yield job["name"], "succeeded"


class Pipelines:
    """`outcomes` has the jobs that have ended, and `paused_by` who has paused each of the others."""

    def __init__(self, cluster):
        self.specs = {job["name"]: job for job in flattened(cluster)["jobs"]}
        arrays = {job["name"]: job["array"] for job in cluster["jobs"] if job.get("array")}
        self.members = {name: [f"{name}.{n}" for n in sorted(it["indices"])] for name, it in arrays.items()}
        self.parallel = {name: it["parallel"] for name, it in arrays.items() if it.get("parallel")}
        self.outcomes = dict(pair for job in cluster["jobs"] for pair in _outcomes_of(job))
        self.paused_by = {name: job.get("user", "owner") for name, job in self.specs.items() if job.get("paused")}

    def outcome(self, name):
        """An array ends with its last member, and as its worst one."""
        outcomes = {self.outcomes.get(it) for it in self.members.get(name, [name])}
        return next(it for it in (None, "failed", "cancelled", "succeeded") if it in outcomes)

    def waits(self, name):
        """Each true reason that its dependencies give it to wait."""
        unended = ((key, other) for key, other, outcome in self._dependencies(name) if not outcome)
        return {f"waiting for job {other} to {VERBS[key]}" for key, other in unended}

    def dooms(self, name):
        """Each true reason for which it can never start."""
        unmet = (it for it in self._dependencies(name) if it[2] and it[2] not in _ALLOWS[it[0]])
        return {f"it waited for job {other} to {VERBS[key]}, which {_PAST[outcome]}" for key, other, outcome in unmet}

    def why_paused(self, name):
        by = self.paused_by.get(name)
        return by and f"paused by {by}. It starts nothing until `apportion resume`"

    def why_not_its_turn(self, name):
        parallel = self.parallel.get(self.specs[name].get("of"))
        return parallel and f"its array runs {parallel} job{'s' * (parallel > 1)} at a time"

    def _dependencies(self, name):
        """A job that runs in the file is past them."""
        spec = {} if self.specs[name].get("running") else self.specs[name]
        return [(key, other, self.outcome(other)) for key in VERBS for other in spec.get(key, ())]


def as_planned(cluster):
    """The flattened cluster of a plan. Each job that may not start has `gate`: the reasons that it may be given.

    One that is over, or never can start, also has its `outcome`.
    """
    model = Pipelines(cluster)
    while doomed := [name for name in model.specs if name not in model.outcomes and model.dooms(name)]:
        model.outcomes |= dict.fromkeys(doomed, "cancelled")
    without_a_turn = set()
    for array, parallel in model.parallel.items():
        left = [it for it in model.members[array] if it not in model.outcomes]
        idle = [it for it in left if not model.specs[it].get("running")]
        turns = max(parallel - (len(left) - len(idle)), 0)
        without_a_turn.update([it for it in idle if it not in model.paused_by][turns:])
    for name, spec in model.specs.items():
        if name in model.outcomes:
            spec |= {"outcome": model.outcomes[name], "gate": model.dooms(name) or {None}}
        elif paused := model.why_paused(name):
            spec["gate"] = {paused}
        else:
            spec["gate"] = model.waits(name) or ({model.why_not_its_turn(name)} if name in without_a_turn else set())
    return cluster | {"jobs": list(model.specs.values())}
