"""Checks what can be seen from outside the services: the machines' processes, the tables, and the client's answers."""

from collections import Counter

from apportion import subjects
from tests.support.checker.occupancy import Occupancy
from tests.support.checker.shard_model import Job, Replica, ShardModel


class OutsideChecker:
    """A replica may run twice in one case: it was asked to keep running, and its node's lease has run out."""

    def __init__(self, workload, tables, model, promises, check, tally):
        self.allows_interruptions, self._tally, self._promises = True, tally, promises
        self._workload, self._tables, self._model, self._check = workload, tables, model, check
        self._runs, self._acknowledged, self._deleted = {}, set(), set()
        self._cordoned, self._uncordoned = set(), set()
        # A node can shrink under a running job, so the job is checked against the node's first size.
        self._first_sizes = ShardModel(
            {"shards": [{}], "queues": [{"name": "any"}], "nodes": workload.nodes + workload.far_nodes, "jobs": ()}
        )
        self._any_job = self._first_sizes.add_job({"name": "any", "queue": "any"})

    def process_starts(self, run):
        check, launch, machine = self._check, run.launch, run.machine
        who, row = f"replica {launch.replica} of {launch.job}", self._tables.allocations.get(run.allocation)
        check(run.allocation not in self._runs, "duplicate run", f"an attempt of {who} is started twice")
        is_current = row and row.launched_ms is not None and row.ended_ms is None and row.node == machine.name
        check(is_current, "duplicate run", f"{who} starts on {machine.name}, with no current attempt there")
        alive = [it for it in self._runs.values() if it.is_alive and not it.is_given_up]
        duplicates = [it for it in alive if (it.launch.job, it.launch.replica) == (launch.job, launch.replica)]
        check(not duplicates, "duplicate run", f"{who} runs twice")
        self._promises.process_starts(row.job_id, [it.launch.job_id for it in alive])
        spec, node = self._promises.by_id[row.job_id].spec, self._first_sizes.nodes[machine.name]
        attempt = self._model.attempts.get(run.allocation)  # The model has none of the second shard.
        run.cost = attempt.cost if attempt else Job(spec, None, ()).footprint_on(node, False)
        there = (Replica(self._any_job, 0, node, it.launch.gpus, it.cost, 0, 0) for it in machine.runs.values())
        room = Occupancy(self._first_sizes, there)
        fits = room.has_amounts(node, run.cost) and room.has_devices(node, run.cost, launch.gpus)
        check(fits, "capacity", f"{who} overbooks the machine {machine.name}")
        self._runs[run.allocation] = run
        asked = spec.get("onDisconnect") or self._model.shard.get("onDisconnect")
        check(asked == "keepRunning" or not run.keeps_running, "duplicate run", f"{who} ignores its lease unasked")

    def process_is_fenced(self, run):
        self._check(self.allows_interruptions, "outage", f"{run.launch.job} is stopped by its node")

    def count_survivors(self, machines):
        self._tally["outlasted a lease"] += sum(len(machine.data_dir.attempts) for machine in machines)

    def check_given_up_attempts_have_stopped(self, machines):
        left = [run.launch.job for it in machines if not it.is_gone for run in it.runs.values() if run.is_given_up]
        self._check(not left, "duplicate run", f"{left} were given up, and run on though their node is back")

    def committed(self, batch):
        for allocation in batch.allocations:
            row, run = self._tables.allocations[allocation], self._runs.get(allocation)
            who = f"replica {row.replica} of {row.job}"
            self._check(self.allows_interruptions or row.outcome != "lost", "outage", f"{who} is lost: {row.reason}")
            if run and run.is_alive and row.ended_ms is not None:
                run.is_given_up = run.keeps_running and run.machine.clock.now >= run.data_dir.kill_by_s
                self._tally["ran on after it was given up"] += run.is_given_up
                self._check(run.is_given_up, "duplicate run", f"{who} is {row.outcome}, and still runs")
            if row.outcome == "succeeded":
                self._check(run and run.has_finished, "duplicate run", f"{who} succeeds, and has not done its work")
            elif run and run.has_finished and row.exit_code == 0 and row.outcome != "cancelled":
                is_closed = self._promises.by_id[row.job_id].fate  # It was cancelled while it was being evicted.
                self._check(is_closed, "duplicate run", f"{who} has reported its work done, and must do it again")

    def placed(self, attempt):
        if self._cordoned:
            self._check(attempt.node not in self._cordoned, "node", f"work is placed on cordoned {attempt.node}")

    def sent(self, command):
        """From now on, a copy of the command may arrive at any time."""
        if command.subject in (subjects.UNCORDON, subjects.DELETE_NODES):
            self._uncordoned.update(command.body["nodes"])
            self._cordoned -= self._uncordoned
        elif command.subject == subjects.DELETE:
            self._deleted.update(command.body.get("jobs", ()))

    def answered(self, command, is_refused):
        if command.subject in (subjects.CORDON, subjects.DRAIN) and not is_refused:
            self._cordoned |= set(command.body["nodes"]) - self._uncordoned
        elif command.subject in (subjects.APPLY, subjects.SUBMIT):
            names = {job["name"] for job in command.body.get("jobs", ())}
            if names & self._workload.bad_jobs:
                self._check(is_refused, "arithmetic", f"{command.body} is accepted")
            elif names and not is_refused:
                self._acknowledged |= names
                self.check_no_job_is_lost()

    def check_no_job_is_lost(self):
        lost = self._acknowledged - self._deleted - {job.name for job in self._tables.jobs.values()}
        self._check(not lost, "duplicate run", f"{sorted(lost)} were acknowledged, and are not stored")

    def outcomes(self):
        jobs = Counter(f"job {it.outcome}" for it in self._tables.jobs.values())
        attempts = Counter(f"attempt {it.outcome}" for it in self._tables.allocations.values())
        return jobs + attempts + Counter({"processes": len(self._runs)})
