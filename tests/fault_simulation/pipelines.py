"""Adds arrays, dependencies and `restartAll` gangs to a workload, and the commands that change jobs or run them again.

The commands come at random times, so some must be refused: their job does not exist yet, has ended, or has not.
"""

from random import Random

from apportion import subjects
from tests.fault_simulation.checkers.runs import CONDITIONS, FAR, member_names
from tests.fault_simulation.machines import Behaviour
from tests.support.engine.clusters import GIB

FAR_NODE = {"name": FAR, "shard": FAR, "resources": {"gpu": 4, "cpu": 8, "memory": 32 * GIB}}
_REPLACED = ["work", "again"]


class Pipelines:
    """`drawn` is the workload's generator. With a second shard, its queue and its node are also named `FAR`."""

    def __init__(self, seed, drawn, faulty_s):
        self._drawn, self._random, self._faulty_s = drawn, Random(f"pipelines {seed}"), faulty_s
        self._pick, self._others = self._random.choice, list(drawn.jobs)
        self._leaves = sorted({it["queue"] for it in drawn.jobs.values()})
        self._far = [FAR] * self._chance(0.5)
        self._specs, self._submitted_s = [], {}

    def add(self):
        drawn, random = self._drawn, self._random
        if self._far:
            drawn.far_nodes.append(FAR_NODE)
            first = drawn.first_file
            first["shards"] = [*first["shards"], {"name": FAR}]
            first["queues"] = [*first["queues"], {"name": FAR, "shard": FAR}]
        at_s = random.uniform(10, 60)
        for _ in range(random.randint(1, 3)):
            jobs = [self._new_job(at_s) for _ in range(random.randint(1, 4))]
            drawn.add(subjects.SUBMIT, {"jobs": random.sample(jobs, len(jobs))}, at_s)
            at_s += self._pick([0.001, 20, 70])
        kinds = [self._update, self._move, self._pause, self._requeue, self._rerun, self._replace, self._cancel]
        kinds = random.sample([*kinds, self._update, self._pause], 5)
        for _ in range(random.randint(3, 12)):
            spec = self._pick(self._specs)
            at_s = self._submitted_s[spec["name"]] + random.uniform(0, self._pick([0.01, 30, 60, 200]))
            for kind in random.choices(kinds, k=self._pick([1, 1, 3])):  # Some meet in one batch.
                for subject, body in kind(spec):
                    drawn.add(subject, body, min(at_s, self._faulty_s))
                    at_s += self._pick([0.001, 0.001, 0.001, 5, 30])

    def _chance(self, probability):
        return self._random.random() < probability

    def _new_job(self, at_s):
        """It waits only for jobs that were drawn before it, so there is no cycle."""
        pick, name = self._pick, f"p{len(self._specs)}"
        spec = {"name": name, "queue": pick([*self._leaves, *self._far]), "command": ["work"]}
        spec |= {"resources": {"gpu": pick([0, 0.5, 1, 1]), "cpu": 0.5, "memory": GIB}, "priority": pick([25, 50, 75])}
        spec |= {"gracePeriod": pick([0, 30]), "retries": pick([0, 0, 1, 3])}
        if self._chance(0.45):
            spec["array"] = self._array()
        if self._chance(0.35):
            spec |= {"replicas": pick([2, 3]), "restartAll": self._chance(0.8), "retries": pick([1, 3])}
        if self._chance(0.1):
            spec["paused"] = True
        names = dict.fromkeys(self._name_in(pick(self._specs)) for _ in range(pick([0, 1, 1, 2]) if self._specs else 0))
        for other in [*names, *[pick(self._others)] * self._chance(0.1)]:
            spec.setdefault(pick([*CONDITIONS, "after", "afterAny"]), []).append(other)
        self._specs.append(spec)
        self._submitted_s[name], self._drawn.jobs[name] = at_s, spec
        for each in (name, *(f"{name}.{index}" for index in range(6))):
            self._drawn.behaviours[each] = self._behaviour(spec)
        return spec

    def _array(self):
        indices = {"indices": f"{self._pick([0, 0, 1])}-{self._pick([1, 2, 3, 5])}"}
        return indices | self._pick([{}, {"parallel": 1}, {"parallel": 2}, {"parallel": 2}])

    def _behaviour(self, spec):
        pick = self._pick
        return Behaviour(
            duration_s=pick([1, 5, 20, 40]),
            stops_after_s=pick([0.1, 0.1, 10]),
            stops_cleanly=pick([True, False]),
            stagger_s=pick([0, 10, 30]),
            failing_share=pick([0, 0.3] if "replicas" in spec else [0, 0, 0, 0.5, 1]),
        )

    def _name_in(self, spec):
        return self._pick(member_names(spec)) if "array" in spec and self._chance(0.4) else spec["name"]

    def _selection(self, spec):
        pick, own = self._pick, {"jobs": [self._name_in(spec)]}
        state = {"state": pick(["pending", "running"])}
        patterns = [{"jobs": [it]} for it in ("p*", "r*", "w?", f"{spec['name']}.?")]
        filters = [own | state, {"queues": [pick([spec["queue"], "q0"])]} | state]
        return pick([*[own] * 5, *[{"jobs": [pick(self._others)]}] * 2, *patterns, *filters])

    def _settings(self):
        return self._pick([{"priority": self._pick([10, 60, 90])}, {"timeLimit": self._pick([10, 100, 2000])}])

    def _update(self, spec):
        yield subjects.UPDATE, self._selection(spec) | self._settings() | self._settings()

    def _move(self, spec):
        """Only a pipeline's jobs go to the other shard, since they all fit its node."""
        own, queue = {"jobs": [self._name_in(spec)]}, {"queue": self._pick([*self._leaves, *self._far * 2])}
        if queue["queue"] != FAR and self._chance(0.4):
            own = self._selection(spec)
        if stops_it := self._chance(0.5):
            yield from [(subjects.PAUSE, own), (subjects.REQUEUE, own)]
        yield subjects.UPDATE, own | queue
        if stops_it:
            yield subjects.RESUME, own

    def _pause(self, spec):
        selection = self._selection(spec)
        yield subjects.PAUSE, selection
        if self._chance(0.4):
            yield subjects.REQUEUE, selection
        if self._chance(0.7):
            yield subjects.RESUME, self._pick([selection, {"jobs": [spec["name"]]}])

    def _requeue(self, spec):
        yield subjects.REQUEUE, self._selection(spec)

    def _rerun(self, spec):
        names = list(
            dict.fromkeys([self._name_in(spec), *[self._name_in(self._pick(self._specs))] * self._chance(0.4)])
        )
        if self._chance(0.4):
            yield subjects.CANCEL, {"jobs": names}
        more = self._pick([{}, {}, {"all": True}, self._settings(), {"queue": self._pick([*self._leaves, *self._far])}])
        yield subjects.RERUN, {"jobs": names} | more

    def _replace(self, spec):
        again = spec | {"command": _REPLACED}
        if self._chance(0.3):
            again.pop("array", None)
        if self._chance(0.4):
            again["array"] = self._array()
        if self._chance(0.5):
            yield self._pick([subjects.CANCEL, subjects.CANCEL, subjects.DELETE]), {"jobs": [spec["name"]]}
        yield subjects.SUBMIT, {"jobs": [again], "replace": True}

    def _cancel(self, spec):
        users = {"users": [self._drawn.jobs[self._pick(self._others)].get("user", "owner")]}
        by_filter = [{"queues": [spec["queue"]]} | users, users | {"state": "pending"}]
        yield subjects.CANCEL, self._pick([self._selection(spec), self._selection(spec), *by_filter])
