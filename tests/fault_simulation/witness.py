"""Judges what can be seen from outside the services: the machines' processes, the tables, and the client's answers."""

from collections import Counter

from apportion import subjects
from tests.support.checker.room import Room
from tests.support.checker.world import Replica, World


class Witness:
    def __init__(self, workload, tables, books, hold_to):
        self._workload, self._tables, self._books, self._hold_to = workload, tables, books, hold_to
        self._runs, self._acknowledged, self._deleted = {}, set(), set()
        self._cordoned, self._uncordoned = set(), set()
        # A node can shrink under a running job, so the job is checked against the node's first size.
        self._built = World({"shards": [{}], "queues": [{"name": "any"}], "nodes": workload.nodes, "jobs": ()})
        self._any_job = self._built.add_job({"name": "any", "queue": "any"})

    def process_starts(self, run):
        hold_to, launch, machine = self._hold_to, run.launch, run.machine
        who, row = f"replica {launch.replica} of {launch.job}", self._tables.allocations.get(run.allocation)
        hold_to(run.allocation not in self._runs, "duplicate run", f"an attempt of {who} is started twice")
        is_current = row and "launched_ms" in row and "ended_ms" not in row and row["node"] == machine.name
        hold_to(is_current, "duplicate run", f"{who} starts on {machine.name}, with no current attempt there")
        alive = [it for it in self._runs.values() if it.is_alive]
        twins = [it for it in alive if (it.launch.job, it.launch.replica) == (launch.job, launch.replica)]
        hold_to(not twins, "duplicate run", f"{who} runs twice")
        run.cost, node = self._books.attempts[run.allocation].cost, self._built.nodes[machine.name]
        there = (Replica(self._any_job, 0, node, it.launch.gpus, it.cost, 0, 0) for it in machine.runs.values())
        room = Room(self._built, there)
        fits = room.has_amounts(node, run.cost) and room.has_devices(node, run.cost, launch.gpus)
        hold_to(fits, "capacity", f"{who} overbooks the machine {machine.name}")
        self._runs[run.allocation] = run

    def committed(self, batch):
        for allocation in batch.allocations:
            row, run = self._tables.allocations[allocation], self._runs.get(allocation)
            who = f"replica {row['replica']} of {row['job']}"
            if run and "ended_ms" in row:
                self._hold_to(not run.is_alive, "duplicate run", f"{who} is {row['outcome']}, and still runs")
            if row.get("outcome") == "succeeded":
                self._hold_to(run and run.has_finished, "duplicate run", f"{who} succeeds, and has not done its work")
            elif run and run.has_finished and row.get("exit_code") == 0 and row["outcome"] != "cancelled":
                is_closed = self._books.entries[row["job_id"]].is_closed  # It was cancelled while it was being evicted.
                self._hold_to(is_closed, "duplicate run", f"{who} has reported its work done, and must do it again")

    def placed(self, attempt):
        if self._cordoned:
            self._hold_to(attempt.node not in self._cordoned, "node", f"work is placed on cordoned {attempt.node}")

    def asks(self, command):
        """From now on a copy of it may arrive at any time."""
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
                self._hold_to(is_refused, "arithmetic", f"{command.body} is accepted")
            elif names and not is_refused:
                self._acknowledged |= names
                self.check_none_is_lost()

    def check_none_is_lost(self):
        lost = self._acknowledged - self._deleted - {job["name"] for job in self._tables.jobs.values()}
        self._hold_to(not lost, "duplicate run", f"{sorted(lost)} were acknowledged, and are not stored")

    def outcomes(self):
        jobs = Counter(f"job {it['outcome']}" for it in self._tables.jobs.values())
        attempts = Counter(f"attempt {it['outcome']}" for it in self._tables.allocations.values())
        return jobs + attempts + Counter({"processes": len(self._runs)})
