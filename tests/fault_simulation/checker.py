"""Hands what happens to the three judges, and judges how the run ends."""

import asyncio
import time
from random import Random

from apportion.cluster import Queue, Shard
from apportion_engine.model.free_resources import when_empty
from tests.fault_simulation.bookkeeper import Bookkeeper
from tests.fault_simulation.inspector import Inspector
from tests.fault_simulation.witness import Witness
from tests.support.checker.judge import require

_COSTLY_CHECKS = 0.03  # The share of commits after which the costly checks run.
_ANSWERS_WITHIN_S = 90


class Checker:
    def __init__(self, cluster, workload):
        self._cluster, self._clock, self._tally = cluster, cluster.clock, cluster.tally
        self._tables, self._random = cluster.postgres.tables["ledger"], Random(f"checker {cluster.seed}")
        self._keeper = Bookkeeper(workload, self._tables, self.hold_to)
        self.books = self._keeper.books
        self.witness = Witness(workload, self._tables, self.books, self.hold_to)
        self._keeper.on_placed = self.witness.placed
        self._inspector = Inspector(self.books, self.hold_to, self._tally)
        self._made, self._judged, self._leader, self._changed_s = {}, {}, None, 0
        bodies = [workload.first_file, *(it.body for it in workload.commands if it.subject.endswith("apply"))]
        self.as_written = {
            model.model_validate(it).to_json(): it
            for body in bodies
            for model, section in ((Shard, "shards"), (Queue, "queues"))
            for it in body.get(section, ())
        }

    def hold_to(self, condition, invariant, what):
        self._tally[f"judged: {invariant}"] += 1
        require(condition, invariant, what)

    def took_over(self):
        self._keeper.restart(self._tables.epoch)

    def loaded(self, ledger):
        if ledger.epoch == self._tables.epoch:
            self._leader = ledger
            self._clock.guarded(self._inspector.compare, ledger.shard("default").state, "a loaded ledger")

    def batch_made(self, ledger, batch):
        """A batch without rows changes only what is not stored, so it takes effect without a commit."""
        if batch.has_rows:
            self._made[asyncio.get_running_loop()] = ledger, batch, ledger.builder.notes, ledger.builder.now_ms
        elif ledger.builder.notes and ledger.epoch == self._tables.epoch:
            self._clock.guarded(self._follow, ledger, batch, ledger.builder.notes, ledger.builder.now_ms)

    def committed(self, process):
        ledger, batch, *rest = self._made.pop(process)
        self.witness.committed(batch)
        self._follow(ledger, batch, *rest)

    def _follow(self, ledger, batch, notes, now_ms):
        self._keeper.follow(notes, batch, now_ms)
        if batch.changes:
            self._changed_s, state, drawn = self._clock.now, ledger.shard("default").state, self._random.random()
            if drawn < 0.25:
                self._inspector.compare(state, "the ledger")
            if drawn < _COSTLY_CHECKS:
                self._inspector.look_closely(state)

    def planned(self, role, state, decisions):
        """A plan is judged only if its follower is up to date. An empty one is judged once."""
        if state.head == self.books.head and (decisions or self._judged.get(role) != state.head):
            self._judged[role] = state.head
            self._clock.guarded(self._judge_plan, role, state, decisions)

    def _judge_plan(self, role, state, decisions):
        self.books.now_ms = time.time_ns() // 10**6
        if self._random.random() < 0.1:
            self._inspector.compare(state, f"{role}'s replica")
        if role == "placement":
            self._inspector.after_placement(decisions)
        else:
            self._inspector.after_preemption(state, decisions)

    def check_progress(self, calm_since_s):
        """Once the faults have stopped, the services must soon repair whatever they can."""
        books = self.books
        if self._clock.now - max(self._changed_s, calm_since_s) > _ANSWERS_WITHIN_S:
            self.hold_to(not (fitting := books.fitting()), "starvation", f"{fitting} wait, though they fit")
            if not books.among("stopping"):
                broken = [it.name for it in books.entries.values() if books.is_broken(it)]
                self.hold_to(not broken, "gang", f"{broken} are neither repaired nor released")
                self.hold_to(not books.among("reserved"), "loop", "a reservation waits for nothing")

    def wrong_nodes(self):
        """The nodes that the ledger is wrong about."""
        wrong = []
        for machine in self._cluster.machines:
            known = self.books.nodes.get(machine.name, {"state": "lost"})
            if machine.is_gone:
                wrong += [machine.name] * (known["state"] != "lost")
            elif (known["state"], known.get("resources")) != ("ready", machine.spec["resources"]):
                wrong.append(machine.name)
        return wrong

    def check_all_is_zero(self):
        state, books = self._leader.shard("default").state, self.books
        self._inspector.compare(state, "the last ledger")
        totals = [amount for queue in state.tree.top_down for amount in (*queue.allocated, *queue.non_preemptible)]
        used = [n.name for n in state.nodes.values() if n.free != when_empty(n.spec.hardware, state.columns)[0]]
        rows = [
            it for it in (*self._tables.jobs.values(), *self._tables.allocations.values()) if not it.get("ended_ms")
        ]
        runs = [run.launch.job for machine in self._cluster.machines for run in machine.runs.values()]
        left = (
            any(totals),
            used,
            rows,
            runs,
            books.entries,
            books.attempts,
            books.holds,
            state.jobs.shapes,
            state.backoffs,
        )
        self.hold_to(not any(left), "books", f"after every job, there is left {left}")
        self.witness.check_none_is_lost()
        self._tally.update(self.witness.outcomes())
