"""What is asked of the cluster: its nodes, its first file, and the commands of its users and its admin over time."""

from collections import namedtuple
from datetime import UTC, datetime
from math import ceil
from random import Random
from typing import NamedTuple

import yaml

from apportion import subjects
from tests.fault_simulation.clock import UNIX_START_S
from tests.fault_simulation.machines import Behaviour
from tests.fault_simulation.pipelines import Pipelines
from tests.support.engine.clusters import GIB, JOBS_THAT_NEVER_FIT, cluster_of
from tests.support.engine.people import with_people
from tests.support.engine.time_fields import with_settings
from tests.support.timed.timelines import LIMITS, MODES

FAULTY_S = 300  # Commands are sent, and faults begin, within this time from the start.
_DEFAULTS = {"command": ["work"], "gracePeriod": 30, "retries": 0}
_LOST_AFTER_S = [60, 180, 180, 180, 300]
BAD_AMOUNTS = [{"gpu": "NaN"}, {"cpu": "inf"}, {"gpu": -2}, {"memory": 0.5}, {"memory": 10**30}]

Command = namedtuple("Command", "at_s subject body")


class Workload(NamedTuple):
    """Specs are written as in a cluster file. `jobs` and `behaviours` are by name, and `bad_jobs` must be refused.

    `reservations` are those of the commands, by name, with their times in Unix seconds. `far_nodes` are those of a
    second shard, and `nodes` those of the first.
    """

    nodes: list
    first_file: dict
    commands: list
    jobs: dict
    behaviours: dict
    bad_jobs: set
    reservations: dict
    far_nodes: list

    @property
    def has_pipelines(self):
        return "p0" in self.jobs

    @classmethod
    def random(cls, seed, shard=None):
        """With `shard`, those settings hold throughout, and for every job."""
        drawn = _Generator(seed, shard)
        return cls(*(getattr(drawn, field) for field in cls._fields))

    @classmethod
    def from_file(cls, path):
        """A cluster file, in which each job has an `arrival` and a `duration` in seconds.

        The services take some seconds to start, and a job that arrives before its queue exists is refused.
        """
        file = yaml.safe_load(path.read_text())
        jobs = {job["name"]: _DEFAULTS | job for job in file["jobs"]}
        behaviours = {name: Behaviour(job.pop("duration")) for name, job in jobs.items()}
        commands = [Command(job.pop("arrival"), subjects.SUBMIT, {"jobs": [job]}) for job in jobs.values()]
        first_file = {"shards": file["shards"], "queues": file["queues"]}
        return cls(file["nodes"], first_file, commands, jobs, behaviours, set(), {}, [])


def _with_held_room(shard, random):
    """One node is held for long enough that its idle GPUs are backfilled and lent."""
    one = {"queue": "q0", "resources": {"gpu": 1}}
    jobs = [
        {"name": "long", **one, "duration": 850, "timeLimit": 1001, "running": []},
        {"name": "wide", "queue": "q0", "resources": {"gpu": 4}, "running": []},
        {"name": "short", **one, "timeLimit": 200},
        {"name": "borrower", **one, "duration": 1300},
        {"name": "another", **one, "duration": random.choice([0, 900])},
    ]
    queues = [{"name": "q0", "priority": 100, "minRuntime": 0, "resources": {}}]
    nodes = [{"name": "n0", "resources": {"gpu": 4, "cpu": 8, "memory": 32 * GIB}}]
    return {"shards": [shard | {"holdAfter": 0}], "queues": queues, "nodes": nodes, "jobs": jobs}


class _Generator:
    def __init__(self, seed, fixed):
        self._pick_for_leases, self._has_fixed_leases = Random(f"leases {seed}").choice, bool(fixed)
        self._random = random = Random(f"workload {seed}")
        self._pick = pick = random.choice
        cluster, self._limits = cluster_of(seed), LIMITS["absent"]
        if (people := Random(f"people {seed}")).random() < 0.4:
            with_people(cluster, people)
        if holds_room := random.random() < 0.08:
            cluster = _with_held_room(cluster["shards"][0], random)
        elif random.random() < 0.6:
            cluster["nodes"], self._limits = cluster["nodes"][:3], LIMITS[pick(list(LIMITS))]
            with_settings(cluster, random, span_s=FAULTY_S)
            for queue in cluster["queues"]:
                queue.pop("usedGpuHours", None)  # A live cluster measures it.
        self.shard, self.queues = {"holdAfter": pick([0, 10, 60])} | cluster["shards"][0], cluster["queues"]
        self.shard |= {"lostAfter": self._pick_for_leases(_LOST_AFTER_S)}
        self.shard |= fixed or {"onDisconnect": self._pick_for_leases(["stop", "stop", "stop", "keepRunning"])}
        self.nodes = cluster["nodes"][:3] or [{"name": "n0", "resources": {"gpu": 2, "cpu": 8, "memory": 32 * GIB}}]
        self.nodes = [node | {"cordoned": False} for node in self.nodes]
        self._has = {kind for kind in ("slow", "stuck", "failing", "admin", "edits") if random.random() < 0.5}
        self._has -= {"admin"} if holds_room else set()  # A drain would end the loans before they are taken back.
        self.jobs, self.behaviours, self.commands, self.bad_jobs = {}, {}, [], set()
        self._templates = cluster["jobs"]
        first = [self._job(job) for job in self._templates if "running" in job]
        self.first_file = {"shards": [self.shard], "queues": self.queues, "jobs": first}
        later = [job for job in self._templates if "running" not in job]
        brief = [job for job in self._templates if "duration" not in job]
        later += [pick(brief) | {"name": f"a{n}", "queue": self._leaf()} for n in range(random.randint(1, 4))]
        for job in later:
            self.add(subjects.SUBMIT, {"jobs": [self._job(job)]}, random.uniform(0, pick([40, FAULTY_S])))
        self._add_extras()
        self.reservations = {}
        self._add_reservations(cluster.get("reservations", []))
        for _ in range(random.randint(1, 3) * ("admin" in self._has)):
            self._add_node_command()
        for _ in range(random.randint(1, 3) * ("edits" in self._has)):
            at_s = random.uniform(0, FAULTY_S)
            for subject, body in self._racing_edits():
                self.add(subject, body, at_s + random.uniform(0, 0.01))
        for _ in range(self._pick_for_leases([0, 0, 1, 3])):
            changed = self.shard | {"lostAfter": self._pick_for_leases(_LOST_AFTER_S)}
            self.add(subjects.APPLY, {"shards": [changed]}, self._pick_for_leases(range(FAULTY_S)))
        self.far_nodes = []
        if not holds_room and Random(f"has pipelines {seed}").random() < 0.6:
            Pipelines(seed, self, FAULTY_S).add()

    def add(self, subject, body, at_s=None):
        self.commands.append(Command(self._random.uniform(0, FAULTY_S) if at_s is None else at_s, subject, body))

    def _leaf(self):
        return self._pick(self._templates)["queue"]

    def _job(self, template):
        """Its CPU and memory are always given, since the checkers do not know the defaults for a job with a command."""
        pick, has = self._pick, self._has
        job = {field: value for field, value in template.items() if field not in ("running", "duration")}
        job |= {"command": ["work"], "gracePeriod": pick([0, 30, 30, 60]), "retries": pick([0, 1, 3])}
        if job.get("replicas", 1) >= 64:  # It is meant never to fit. One replica at a time, it would outlast the run.
            job.pop("minReplicas", None)
        job["resources"] = {"cpu": 0.5, "memory": GIB} | job["resources"]
        if not self._has_fixed_leases and (own := self._pick_for_leases([*[None] * 8, "stop", "keepRunning"])):
            job["onDisconnect"] = own
        keeps_running = job.get("onDisconnect", self.shard["onDisconnect"]) == "keepRunning"
        longer_s = template.get("duration") or keeps_running * self._pick_for_leases([0, 300])  # To outlast a lease.
        fails = "failing" in has and "duration" not in template and self._random.random() < 0.25
        self.jobs[job["name"]] = job
        self.behaviours[job["name"]] = Behaviour(
            duration_s=pick([0, 5, 20] if fails else [1, 20, 60, 100, 100, 150]) + longer_s * (not fails),
            exit_code=int(fails),
            stops_after_s=pick([0, 10, 45, 1000]) if "slow" in has else 0.1,
            stops_cleanly=pick([True, False]),
            reports_after_s=pick([0, 0, 150]) if "stuck" in has else 0,
        )
        if factor := pick(self._limits):
            job["timeLimit"] = ceil(factor * self.behaviours[job["name"]].duration_s) + 1
        return job

    def _add_reservations(self, drawn):
        """Each is applied before or after its start, and some are deleted. A rival may overlap one, or be mistaken."""
        random, pick = self._random, self._pick
        if drawn and random.random() < 0.4:
            mistake = pick([{}, {}, {"queues": ["none"]}])
            drawn = [*drawn, pick(drawn) | {"name": "rival"} | mistake]
        for spec in drawn:
            start_s, until_s = 40 + spec["from"], 40 + spec["until"]  # By then the nodes have joined.
            self.reservations[spec["name"]] = spec | {"from": UNIX_START_S + start_s, "until": UNIX_START_S + until_s}
            times = {it: datetime.fromtimestamp(self.reservations[spec["name"]][it], UTC) for it in ("from", "until")}
            self.add(subjects.APPLY, {"reservations": [spec | times]}, random.uniform(20, min(start_s + 10, FAULTY_S)))
            if random.random() < 0.3:
                self.add(subjects.DELETE, {"reservations": [spec["name"]]})

    def _add_extras(self):
        pick, random = self._pick, self._random
        if random.random() < 0.3:
            self.add(
                subjects.SUBMIT,
                {"jobs": [self._job({"name": "huge", "queue": self._leaf(), **pick(JOBS_THAT_NEVER_FIT)})]},
            )
        if random.random() < 0.3:
            self.bad_jobs.add("bad")
            job = {"name": "bad", "queue": self._leaf(), "command": ["work"], "resources": pick(BAD_AMOUNTS)}
            self.add(subjects.SUBMIT, {"jobs": [job]})
        for _ in range(pick([0, 0, 1, 2])):
            self.add(pick([subjects.CANCEL, subjects.CANCEL, subjects.DELETE]), {"jobs": [pick(list(self.jobs))]})

    def _add_node_command(self):
        nodes, at_s = {"nodes": [self._pick(self.nodes)["name"]]}, self._random.uniform(0, FAULTY_S)
        subject = self._pick([subjects.CORDON, subjects.DRAIN, subjects.DRAIN, subjects.DELETE_NODES])
        self.add(subject, nodes, at_s)
        if subject != subjects.DELETE_NODES:
            self.add(subjects.UNCORDON, nodes, min(at_s + self._pick([5, 60, 120]), FAULTY_S))

    def _racing_edits(self):
        pick = self._pick
        one, other, new = pick(self.queues), pick(self.queues), f"x{len(self.commands)}"

        def apply(*queues):
            return subjects.APPLY, {"queues": list(queues)}

        def submit(queue):
            return subjects.SUBMIT, {"jobs": [self._job(pick(self._templates) | {"name": f"{new}j", "queue": queue})]}

        match pick(["cycle", "child", "delete", "terms", "mode"]):
            case "cycle":
                return apply(one | {"parent": other["name"]}), apply(other | {"parent": one["name"]})
            case "child":
                return apply({"name": new, "parent": one["name"]}), submit(pick([one["name"], new]))
            case "delete":
                rival = pick([submit(one["name"]), apply({"name": new, "parent": one["name"]})])
                return (subjects.DELETE, {"queues": [one["name"]]}), rival
            case "terms":
                return apply(one | {"resources": other["resources"]}), apply(other | {"priority": pick([50, 200])})
        return [(subjects.APPLY, {"shards": [self.shard | {"inQuotaReclaim": pick(MODES)}]})]
