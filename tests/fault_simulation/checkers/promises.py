"""Checks the log of every shard against `Runs`: dependencies, arrays, pauses, restarts of gangs, endings and events."""

from collections import Counter, defaultdict

from apportion_engine import changes
from tests.fault_simulation.checkers.hooks import CommandBegins
from tests.fault_simulation.checkers.runs import CONDITIONS, FAR, Array, RefusalError, Runs

_FIRST_AND_LAST = "submitted", *CONDITIONS["afterAny"]


class PromiseChecker:
    """`by_id` keeps the runs that have ended too. `in_shard` has the ids of the jobs that each shard's log has left."""

    def __init__(self, queues, tables, check, tally):
        self._tables, self._check, self._tally = tables, check, tally
        self.runs, self.by_id, self.in_shard = Runs(queues, tally), {}, defaultdict(set)
        self.objection, self.changed_by_command = None, ()  # Of the latest command.
        self._of_allocation, self._epoch, self._entries = {}, None, Counter()

    def restart(self, epoch):
        self._epoch, self._entries = epoch, Counter()

    def head(self, shard):
        return self._epoch, self._entries[shard]

    def follow(self, shard, item, batch):
        match item:
            case CommandBegins():
                self._command(item)
            case changes.JobAdded():
                self._added(shard, item)
            case changes.JobChanged():
                self._check_settings(run := self.by_id[item.job], run.spec["queue"], item.record)
                self._tally["running jobs updated"] += bool(run.processes)
            case changes.Gated():
                for job in item.jobs:
                    self.by_id[job].gate = item.reason
            case changes.Placed():
                run = self._of_allocation[item.id] = self.by_id[item.job]
                run.nominations[item.id] = item.replica
                self._check_may_start(run, item.replica)
                if not item.nominated:
                    self._launched(item.id)
            case changes.Launched():
                self._launched(item.allocation)
            case changes.Released():
                self._released(item.allocation)
            case changes.Restarted():
                self._restarted(self.by_id[item.job])
            case changes.JobClosed():
                run = self.by_id[item.job]
                self._check(run.fate, "dependency", f"{run.name} is cancelled or fails without a cause")
            case changes.JobRemoved():
                self.in_shard[shard].remove(item.job)
                run, end = self.by_id[item.job], batch.job_ends.get(item.job)
                if run.outcome or item.job not in batch.moved_jobs:
                    is_right = end and end.outcome == run.outcome
                    self._check(is_right, "ending", f"{run.name} should be {run.outcome}, and has {end}")

    def at_rest(self, batch):
        self._entries.update(shard for shard, logged in batch.changes.items() if logged)
        live = self.runs.live
        logged = {self.by_id[job]: shard for shard, jobs in self.in_shard.items() for job in jobs}
        for run in logged.keys() - set(live):
            self._check(False, "dependency" if run.unmet else "ending", f"{run.name} should be {run.outcome} by now")
        for run in live:
            shard = FAR if run.spec["queue"] == FAR else "default"
            self._check(logged.get(run) == shard, "ending", f"{run.name} is missing from the shard {shard}")
            self._check_gate(run)
        for array in self.runs.live_arrays:
            self._check_turns(array)
        self._check_events(batch)
        if batch.new_jobs or batch.job_ends or batch.deleted_jobs:
            stored = {it.name: it.ending and it.outcome for it in self._tables.jobs.values()}
            expected = {name: it.outcome for name, it in self.runs.by_name.items()}
            self._check(stored == expected, "ending", f"the tables differ in {stored.items() ^ expected.items()}")

    def compare(self, shard, state, whose):
        """A ledger or a follower has each job with the gate that the log gave it, and the settings that were asked."""
        theirs = {job.id: job.gate for job in state.jobs.values()}
        ours = {job: self.by_id[job].gate for job in self.in_shard[shard]}
        self._check(theirs == ours, "gates", f"{whose} differs in {theirs.items() ^ ours.items()}")
        for job in state.jobs.values():
            self._check_settings(run := self.by_id[job.id], job.queue.name, job.record)
            self._check(set(job.succeeded) == run.done, "restartAll", f"{whose} has other successes of {run.name}")

    def process_starts(self, job, others):
        """`others` has the job of each process that is alive on any machine, unless the cluster has given it up."""
        if (array := self.by_id[job].array) and array.parallel:
            members = {it for it in (job, *others) if self.by_id[it].array is array}
            self._check(len(members) <= array.parallel, "parallel", f"{len(members)} jobs of {array.name} run")

    def _command(self, begun):
        """The tree may be a reason to refuse it too, so commits.py judges the answer."""
        self.objection, self.changed_by_command = None, ()
        try:
            carry_out = self.runs.plan(begun.command)
        except RefusalError as objection:
            self.objection = str(objection)
            self._check(not begun.is_accepted, "command", f"{begun.command} is accepted, though {objection}")
            return
        if begun.is_accepted:
            self.changed_by_command = carry_out()
            self.runs.settle()

    def _added(self, shard, added):
        if added.id in self.by_id:
            self._tally["jobs moved to a queue"] += 1
        else:
            run = next((it for it in self.runs.created if it.name == added.name), None)
            self._check(run, "ending", f"{added.name} gets a run that nobody asked for")
            self.runs.created.remove(run)
            self.by_id[added.id] = run
            awaited = (it.spec["queue"] == FAR for _, it in (run.array or run).awaits)
            self._tally["waits across shards"] += any(is_far != (shard == FAR) for is_far in awaited)
        run = self.by_id[added.id]
        run.gate = None
        self.in_shard[shard].add(added.id)
        self._check_settings(run, added.queue, added.record)

    def _check_settings(self, run, queue, record):
        limit_s = run.spec.get("timeLimit")
        asked = run.spec["queue"], run.spec.get("priority", 50), limit_s and 1000 * limit_s
        given = queue, record.priority, record.time_limit_ms
        self._check(given == asked, "command", f"{run.name} has the settings {given}, not {asked}")

    def _check_may_start(self, run, replica):
        check, name = self._check, run.name
        check(not run.unmet, "dependency", f"{name} is placed before {[it.name for _, it in run.unmet]} allow it")
        check(not run.is_paused, "pause", f"{name} is paused, and gets a new start")
        check(not (run.fate or run.outcome or replica in run.done), "duplicate run", f"{name} has had its run")
        if run.array and run.array.parallel:
            placed = [it.name for it in run.array.live if it.processes or it.nominations]
            check(len(placed) <= run.array.parallel, "parallel", f"{placed} are placed at once")
            self._tally["starts that fill an array's turns"] += len(placed) == run.array.parallel
        for when, it in (run.array or run).awaits:
            kind = "an array" if isinstance(it, Array) else "a member" if it.array else "a job"
            self._tally.update([f"starts {when}", f"starts after {kind}"])

    def _launched(self, allocation):
        run = self._of_allocation[allocation]
        replica = run.nominations[allocation]
        self._check_may_start(run, replica)
        if run.spec.get("restartAll") and replica in run.launched:
            carried = sorted({*run.done, *run.processes.values()})
            self._check(not carried, "restartAll", f"{run.name} starts again without its replicas {carried}")
            run.launched.clear()
        run.launched.add(replica)
        run.processes[allocation] = run.nominations.pop(allocation)

    def _released(self, allocation):
        run, row = self._of_allocation.pop(allocation), self._tables.allocations[allocation]
        run.nominations.pop(allocation, None)
        run.processes.pop(allocation, None)
        run.done |= {row.replica} if row.outcome == "succeeded" else set()
        run.failures += row.outcome == "failed"
        if run.failures > run.spec["retries"]:
            run.fate = run.fate or "failed"
        self.runs.settle()

    def _restarted(self, run):
        must_run_again = run.launched - run.done - set(run.processes.values())
        self._check(run.spec.get("restartAll") and must_run_again, "restartAll", f"{run.name} loses its successes")
        self._tally["gangs restarted after a success"] += 1
        run.done.clear()

    def _check_gate(self, run):
        """A member that is neither paused nor waiting for other jobs may still have to wait for its turn."""
        if run.is_paused or run.unmet:
            self._check(run.gate, "pause" if run.is_paused else "dependency", f"{run.name} may start, and should not")
            words = "paused" if run.is_paused else f"waiting for job {run.unmet[0][1].name} "
            self._check(run.gate.startswith(words), "explanation", f"{run.name}: {run.gate}")
        elif not (run.array and run.array.parallel):
            self._check(not run.gate, "blocked", f"{run.name} stays blocked: {run.gate}")

    def _check_turns(self, array):
        """A paused member keeps its turn only while it has processes."""
        if array.parallel:
            turns = [it.name for it in array.live if it.processes or not it.gate]
            waiting = [it.name for it in array.live if it.gate and not (it.is_paused or it.unmet)]
            self._check(len(turns) <= array.parallel, "parallel", f"{turns} have a turn at once")
            self._check(not waiting or len(turns) == array.parallel, "blocked", f"{waiting} wait beside {turns}")

    def _check_events(self, batch):
        sent = defaultdict(list)
        for event in (it.body for it in batch.events):
            if (kind := event.type.rpartition(".")[2]) in _FIRST_AND_LAST:
                sent[event.subject].append(kind)
        self._check(sent == self.runs.events, "events", f"it sends {dict(sent)}, not {dict(self.runs.events)}")
        self.runs.events.clear()

    def free_to_start(self):
        return [it.name for it in self.runs.live if not it.gate]

    def is_far_busy(self):
        """Every job that is sent to the other shard fits its node."""
        return any(it.spec["queue"] == FAR and (it.processes or not it.gate) for it in self.runs.live)
