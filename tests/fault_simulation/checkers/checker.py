"""Passes what happens in a run to the checkers, and checks how the run ends."""

from random import Random

from apportion_engine import changes
from tests.fault_simulation.checkers.commits import CommitChecker
from tests.fault_simulation.checkers.outside import OutsideChecker
from tests.fault_simulation.checkers.runs import FAR
from tests.fault_simulation.checkers.states import StateChecker
from tests.support.checker.plan_checker import require
from tests.support.engine.states import rebuilt

# How often the slow checks run: the first two as shares of the commits, and the third of the rounds.
_COMPARE_LEDGER, _CHECK_THOROUGHLY, _COMPARE_FOLLOWER = 0.25, 0.03, 0.1
_REPAIR_WITHIN_S = 90


class Checker:
    def __init__(self, cluster, workload):
        self._cluster, self._clock, self._tally = cluster, cluster.clock, cluster.tally
        self._tables, self._random = cluster.ledger_tables, Random(f"checker {cluster.seed}")
        self._commits = CommitChecker(workload, self._tables, self.check, self._tally)
        self.model, self.promises = self._commits.model, self._commits.promises
        self.outside = OutsideChecker(workload, self._tables, self.model, self.promises, self.check, self._tally)
        self._commits.on_placed = self.outside.placed
        self._states = StateChecker(self.model, self.check, self._tally)
        self._uncommitted, self._checked_at, self._leader, self._changed_s = {}, {}, None, 0

    def check(self, condition, invariant, what):
        self._tally[f"judged: {invariant}"] += 1
        require(condition, invariant, what)

    def took_over(self):
        self._commits.restart(self._tables.epoch)

    def loaded(self, ledger):
        if ledger.epoch == self._tables.epoch:
            self._leader = ledger
            self._clock.guarded(self._compare_ledger, ledger, "a loaded ledger")

    def _compare_ledger(self, ledger, whose):
        for shard, applier in ledger.catalog.appliers.items():
            self._compare(shard, applier.state, whose)

    def _compare(self, shard, state, whose):
        self.promises.compare(shard, state, whose)
        if shard != FAR:
            self._states.compare(state, whose)

    def batch_finished(self, ledger, batch, log):
        """A batch without rows changes only what is not stored, so it takes effect without a commit."""
        if batch.has_rows:
            self._uncommitted[id(batch)] = ledger, batch, log, ledger.builder.now_ms
        elif log and ledger.epoch == self._tables.epoch:
            self._clock.guarded(self._check_batch, ledger, batch, log, ledger.builder.now_ms)

    def committed(self, batch):
        self.outside.committed(batch)
        self._check_batch(*self._uncommitted.pop(id(batch)))

    def _check_batch(self, ledger, batch, log, now_ms):
        self._commits.check_batch(batch, log, now_ms)
        if batch.changes:
            state, drawn = ledger.shard("default").state, self._random.random()
            if not all(isinstance(it, changes.UsageSet) for _, it in log):
                self._changed_s = self._clock.now
            if drawn < _COMPARE_LEDGER:
                self._compare_ledger(ledger, "the ledger")
            if drawn < _CHECK_THOROUGHLY:
                self._states.check_thoroughly(state)

    def planned(self, role, follower, decisions):
        """A plan is checked only if its follower is up to date. An empty one is checked once for each head."""
        shard, head = follower.shard, follower.head
        if head == self.promises.head(shard) and (decisions or self._checked_at.get((role, shard)) != head):
            self._checked_at[role, shard] = head
            self._clock.guarded(self._check_plan, role, shard, follower.state, decisions)

    def _check_plan(self, role, shard, state, decisions):
        self.model.now_ms = self._clock.now_ms()
        self.promises.compare(shard, state, f"{role}'s follower")
        if shard == FAR:
            return
        if self._random.random() < _COMPARE_FOLLOWER:
            self._states.compare(state, f"{role}'s follower")
        if role == "placement":
            self._states.after_placement(decisions)
        else:
            self._states.after_preemption(state, decisions)

    def check_progress(self, faults_ended_s):
        """Once the faults have stopped, the services must soon repair whatever they can."""
        model = self.model
        if self._clock.now - faults_ended_s > _REPAIR_WITHIN_S:
            self.outside.check_given_up_attempts_have_stopped(self._cluster.machines)
        if self._clock.now - max(self._changed_s, faults_ended_s) > _REPAIR_WITHIN_S:
            self.check(not (fitting := model.fitting()), "starvation", f"{fitting} wait, though they fit")
            if not model.attempts_in("stopping"):
                broken = [it.name for it in model.jobs.values() if model.is_broken(it)]
                self.check(not broken, "gang", f"{broken} are neither repaired nor released")
                self.check(not model.attempts_in("nominated"), "loop", "a nomination waits for nothing")

    def wrong_nodes(self):
        """The nodes that the ledger is wrong about."""
        wrong = []
        for machine in self._cluster.machines:
            known = self.model.nodes.get(machine.name, {"state": "lost"})
            if machine.is_gone:
                wrong += [machine.name] * (known["state"] != "lost")
            elif (known["state"], known.get("resources")) != ("ready", machine.spec["resources"]):
                wrong.append(machine.name)
        return wrong

    def check_nothing_is_left(self):
        state, model = self._leader.shard("default").state, self.model
        self._compare_ledger(self._leader, "the last ledger")
        totals = [amount for queue in state.tree.top_down for amount in (*queue.allocated, *queue.non_preemptible)]
        unused = _free_resources(rebuilt(state))  # A copy works them out from the nodes' sizes.
        used = [name for name, free in _free_resources(state).items() if free != unused[name]]
        rows = [*(it for it in self._tables.jobs.values() if not it.ending), *self._tables.live_allocations()]
        runs = [run.launch.job for machine in self._cluster.machines for run in machine.runs.values()]
        left = (
            any(totals),
            used,
            rows,
            runs,
            model.jobs,
            model.attempts,
            model.holds,
            state.jobs.shapes,
            state.backoffs,
            self._leader.gates.unit_of,
            self._leader.gates.paused_by,
        )
        self.check(not any(left), "books", f"after every job, there is left {left}")
        self.outside.check_no_job_is_lost()
        self._tally.update(self.outside.outcomes())


def _free_resources(state):
    return {
        name: {resource: amount for resource, amount in zip(state.columns.names, node.free, strict=True) if amount}
        for name, node in state.nodes.items()
    }
