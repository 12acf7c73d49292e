"""Applies each committed batch to the model, change by change, and checks each change against the model before it.

From a change it takes only the job, the node and the time. What an attempt is charged and how it ended come from the
stored rows. The rules over time are those of tests/support/timed/log_rules. The model is of the first shard, and
promises.py checks them all.
"""

from msgspec import json

from apportion import subjects
from apportion_engine import changes
from tests.fault_simulation.checkers import reservations
from tests.fault_simulation.checkers.hooks import CommandBegins, DecisionBegins, PlanBegins
from tests.fault_simulation.checkers.model import Attempt, Model, TrackedJob
from tests.fault_simulation.checkers.promises import PromiseChecker
from tests.fault_simulation.checkers.runs import FAR
from tests.support.checker import search
from tests.support.checker.gpu_classes import rules_of
from tests.support.checker.plan_checker import is_within_every_quota
from tests.support.checker.shard_model import RESOURCES, SCALES, charge_of
from tests.support.timed.log_rules.checker import LogChecker
from tests.support.timed.log_rules.history import History, LoggedJob
from tests.support.timed.log_rules.victims import HEALTHY_RUN_MS

_ONLY_OF_JOBS = subjects.CANCEL, subjects.UPDATE, subjects.PAUSE, subjects.RESUME, subjects.REQUEUE, subjects.RERUN


class _ChangingHistory(History):
    """A job's spec is that of its run, which commands can change."""

    def add_job(self, id, _name):
        self.jobs[id] = LoggedJob(self._specs[id].spec, self.clock(), set(self._specs[id].done))

    def apply(self, change):
        super().apply(change)
        if isinstance(change, changes.JobChanged):
            self.jobs[change.job].spec = self._specs[change.job].spec
            self._source = None  # So that every job is modelled anew.
        elif isinstance(change, changes.Restarted):
            self.jobs[change.job].done.clear()


class CommitChecker:
    def __init__(self, workload, tables, check, tally):
        self.model, self._workload, self._tables, self._check = Model(), workload, tables, check
        self.on_placed = lambda attempt: None
        self._first_specs = {node["name"]: node for node in workload.nodes}
        self._shares, self._decision, self._tally = None, None, tally
        self._far_queues = {}
        self.promises = PromiseChecker(lambda: self.model.queues | self._far_queues, tables, check, tally)
        history = _ChangingHistory(lambda: self.model.model, self.promises.by_id, lambda: self.model.now_ms)
        self._log_checker = LogChecker(history, check, tally)

    def restart(self, epoch):
        """Drop what a new ledger does not restore, as docs/architecture.md lists it."""
        model = self.model
        self.promises.restart(epoch)
        for attempt in model.attempts_in("overdue"):
            attempt.phase = "stopping"
        self._log_checker.restart()

    def check_batch(self, batch, log, now_ms):
        """`log` has the batch's changes, each after the command, plan or decision that caused it."""
        model = self.model
        model.now_ms = now_ms
        # A job may lose its nomination, or start below its minimum, only if something else in the batch excuses it.
        self._launched, self._withdrawn, self._excused = {}, {}, set()
        self._cluster_changed = bool(batch.nodes or batch.queues or batch.shards)
        for shard, item in log:
            self.promises.follow(shard, item, batch)
            if shard != FAR:
                self._apply(item)
                self._check_over_time(item)
        self.promises.at_rest(batch)
        if log:
            self._log_checker.at_rest()
        for tracked in self._withdrawn:
            is_excused = self._cluster_changed or tracked in self._excused or tracked.is_closed
            self._check(is_excused, "loop", f"{tracked.name} loses the resources that were freed for it")
        for tracked in self._launched:
            runs = len(model.attempts_in("live", "stopping", "overdue", of=tracked))
            is_whole = tracked in self._excused or self._cluster_changed or runs >= model.remaining(tracked).minimum
            self._check(is_whole, "gang", f"{tracked.name} starts with less than its minimum")
        for attempt in model.attempts_in("nominated", "live") if batch.nodes else ():
            is_there = model.replica(attempt).gpus == attempt.gpus
            self._check(is_there, "node", f"{attempt.job.name} keeps a GPU that {attempt.node} no longer offers")
        if batch.queues or batch.new_jobs:
            self._check_stored_tree()

    def _apply(self, item):
        model = self.model
        match item:
            case PlanBegins():
                self._shares = model.judge().shares() if any(it.victims for it in item.decisions) else None
            case DecisionBegins():
                self._check_decision(item.decision)
            case CommandBegins():
                self._check_command(item.command, item.is_accepted)
            case changes.JobAdded():
                self._add(item.id)
            case changes.JobChanged():
                model.change(model.jobs[item.job], self.promises.by_id[item.job].spec)
            case changes.Gated():
                for job in item.jobs:
                    model.jobs[job].is_gated = bool(item.reason)
            case changes.Restarted():
                model.jobs[item.job].done.clear()
            case changes.JobClosed():
                model.jobs[item.job].is_closed = True
            case changes.JobRemoved():
                self._finish(item.job)
            case changes.Backoff():
                model.jobs[item.job].in_backoff = item.until_ms is not None
            case changes.Placed():
                self._place(item)
            case changes.Launched():
                self._launch(model.attempts[item.allocation])
            case changes.Stopping():
                attempt = model.attempts[item.allocation]
                self._check(attempt.phase == "live", "loop", f"{attempt.job.name} is stopped, but is not live")
                attempt.phase = "stopping"
                self._excused.add(attempt.job)
            case changes.Overdue():
                model.attempts[item.allocation].phase, self._cluster_changed = "overdue", True
            case changes.Released():
                self._release(model.attempts.pop(item.allocation))
            case changes.HoldSet():
                tracked = model.jobs[item.job]
                model.last_holds[tracked] = item
                model.holds[tracked] = [self._attempt(0, tracked, None, *place) for place in item.placements]
            case changes.HoldLifted():
                model.holds.pop(model.jobs[item.job], None)
            case changes.UsageSet():
                model.past_usage = item.by_queue
            case changes.NodeSet():
                sizes = {name: size // SCALES[RESOURCES.index(name)] for name, size in item.hardware.resources}
                found = {"resources": sizes, "cordoned": item.state != "ready", "state": item.state}
                model.nodes[item.name] = self._first_specs[item.name] | found
                model.invalidate()
            case changes.NodeRemoved():
                del model.nodes[item.name]
                model.invalidate()

    def _check_over_time(self, item):
        log_checker, rows = self._log_checker, self._tables.allocations
        match item:
            case PlanBegins() | CommandBegins():
                pass
            case DecisionBegins():
                log_checker.decided(item.decision, is_up_to_date=False)
            case changes.Stopping():
                log_checker.changed(item)
                log_checker.stopped(item.allocation, rows[item.allocation].rule)
                self._tally[f"stopped: {rows[item.allocation].rule}"] += 1
            case changes.Released():
                tracked = self.model.jobs[rows[item.allocation].job_id]
                log_checker.changed(item)
                log_checker.ended(rows[item.allocation].outcome)
                self._excused |= {tracked} if log_checker.may_withdraw() else set()
            case _:
                log_checker.changed(item)

    def _add(self, job):
        """One that comes from another queue keeps its past, and its place among the jobs."""
        model, run = self.model, self.promises.by_id[job]
        setbacks = sum(it.outcome in ("failed", "lost") for it in self._tables.launched(job))
        model.jobs[job] = TrackedJob(run.spec, set(run.done), run.failures, setbacks)
        model.jobs = dict(sorted(model.jobs.items()))

    def _attempt(self, id, tracked, number, node, gpus, resources):
        cost = self.model.remaining(tracked).footprint_on(self.model.model.nodes[node], resources.pool is not None)
        return Attempt(id, tracked, number, node, gpus, cost, "nominated", self.model.now_ms)

    def _place(self, placed):
        model, check, tracked = self.model, self._check, self.model.jobs[placed.job]
        attempt = self._attempt(placed.id, tracked, placed.replica, placed.node, placed.gpus, placed.resources)
        job, node, cost, name = model.remaining(tracked), model.model.nodes[placed.node], attempt.cost, tracked.name
        check(node.usable, "node", f"{name} is placed on {node.name}, which takes no work")
        check((node, cost) in job.options, "futile eviction", f"{name} may not run on {node.name}")
        charged = tuple(self._tables.allocations[placed.id].resources.get(it, 0) for it in RESOURCES)
        check(charged == cost.charge, "arithmetic", f"{name} is charged {charged}, not {cost.charge}")
        room = model.room("nominated", "live")
        check(room.admits(job, node, cost), "quota", f"{name} exceeds a bound of its queues")
        room = model.room("nominated", "live", "overdue") if model.attempts_in("overdue") else room
        check(_fits(room, node, attempt), "capacity", f"{name} is placed on resources that are taken")
        others = [it.number for it in model.attempts_in("nominated", "live", of=tracked)]
        is_new = not tracked.is_closed and placed.replica not in (*others, *tracked.done)
        check(is_new, "duplicate run", f"replica {placed.replica} of {name} is placed again")
        if tracked.failed_in_a_row and self._decision.job == placed.job and self._decision.rule != "rebind":
            check(model.now_ms >= tracked.backs_off_until_ms, "poison job", f"{name} does not back off")
        model.attempts[placed.id] = attempt
        self.on_placed(attempt)
        if not placed.nominated:
            self._launch(attempt)

    def _launch(self, attempt):
        model, name, occupying = self.model, attempt.job.name, ("live", "stopping", "overdue")
        fits = _fits(model.room(*occupying), model.model.nodes[attempt.node], attempt)
        self._check(fits, "capacity", f"{name} is launched on resources that are in use")
        duplicates = [it for it in model.attempts_in(*occupying, of=attempt.job) if it.number == attempt.number]
        self._check(not duplicates, "duplicate run", f"a replica of {name} has two current attempts")
        attempt.phase, attempt.since_ms = "live", model.now_ms
        self._launched[attempt.job] = None

    def _release(self, attempt):
        tracked, row, now_ms = attempt.job, self._tables.allocations[attempt.id], self.model.now_ms
        if attempt.phase == "nominated":
            self._withdrawn[tracked] = None
            return
        self._excused.add(tracked)
        if row.outcome == "succeeded":
            tracked.done.add(attempt.number)
        tracked.setbacks += row.outcome in ("failed", "lost")
        if now_ms - attempt.since_ms >= HEALTHY_RUN_MS:
            tracked.failed_in_a_row = 0
        if row.outcome == "failed":
            tracked.failures += 1
            if now_ms >= tracked.backs_off_until_ms:
                tracked.failed_ms, tracked.failed_in_a_row = now_ms, tracked.failed_in_a_row + 1

    def _finish(self, job):
        model = self.model
        tracked, outcome = model.jobs.pop(job), self.promises.by_id[job].outcome  # None if it only moves.
        has_resources = tracked in model.holds or any(it.job is tracked for it in model.attempts.values())
        self._check(not has_resources, "books", f"{tracked.name} ends while it has resources")
        if outcome == "succeeded":
            self._check(not model.remaining(tracked).replicas, "gang", f"{tracked.name} succeeds with work left")
        if tracked.failures and outcome in ("succeeded", "failed"):
            spent = tracked.failures - tracked.spec["retries"]
            self._check(spent == 1 if outcome == "failed" else spent < 1, "poison job", f"{tracked.name}'s retries")
        self._launched.pop(tracked, None)

    def _check_decision(self, decision):
        """Its placements are judged one by one. Only a plan that is up to date must have no needless victim."""
        model, tracked, self._decision = self.model, self.model.jobs[decision.job], decision
        if decision.rule in ("rebind", "brokenGang"):
            self._excused.add(tracked)
        if decision.rule == "brokenGang":
            self._check(model.is_broken(tracked), "gang", f"{tracked.name} is stopped as broken, and is whole")
        elif decision.victims:
            is_whole = len(decision.placements) == model.increment_of(tracked) > 0
            self._check(is_whole, "futile eviction", f"{tracked.name} evicts for less than a whole increment")
            self._check_victims(model.remaining(tracked), decision)

    def _check_victims(self, job, decision):
        model, world, lost, moved = self.model, self.model.model, [], []
        world.running = list(map(model.replica, model.attempts_in("nominated", "live")))
        for victim in decision.victims:
            own = world.replicas_of(model.remaining(model.jobs[victim.job]))
            unit = tuple(it for it in own if (it.number, it.node.name) in victim.replicas)
            (moved if victim.moves_to else lost).append(unit)
        self._check(not search.breaks_a_gang(world, lost), "gang", f"{job.name} leaves a gang below its minimum")
        costs = (job.footprint_on(world.nodes[placement.node], placement.pooled) for placement in decision.placements)
        increment = charge_of(world.replica(job, None, None, (), cost) for cost in costs)
        rules = rules_of(world, self._shares, job, decision.rule, decision.gpu_class)
        objection = rules.objection(increment, lost, moved)
        self._check(not objection, "entitlement", f"{decision.rule} for {job.name}: {objection}")
        for unit in lost:
            if world.mode == "disabled" and (pair := rules.subtrees(unit[0].job)):
                is_safe = is_within_every_quota(rules.occupancy, pair[1], unit)
                self._check(not is_safe, "entitlement", f"{pair[1].name} loses work within its quota")

    def _check_command(self, command, is_accepted):
        """A command must be accepted exactly if it leaves a valid tree, and what it asks of jobs can be done."""
        model, body, promises = self.model, command.body, self.promises
        if command.subject in _ONLY_OF_JOBS or promises.objection:
            self._check(is_accepted or promises.objection, "command", f"{command} is refused")
            self._excused.update(
                it for job, it in model.jobs.items() if promises.by_id[job] in promises.changed_by_command
            )
            return
        if "reservations" in body:
            self._check_reservation_command(command, is_accepted)
            return
        if command.subject == subjects.DELETE:
            edited, deleted, submitted = (), body.get("queues", ()), ()
        else:
            edited, deleted, submitted = body.get("queues", ()), (), body.get("jobs", ())
        queues = {name: it for name, it in (model.queues | self._far_queues).items() if name not in deleted}
        queues |= {it["name"]: it for it in edited}
        jobs = [*submitted, *(it.spec for it in promises.runs.live)]
        is_legal = model.queues.keys() >= set(deleted) and is_valid_tree(queues, [it["queue"] for it in jobs])
        named = (it["queues"] for it in model.reservations.values() if it["until"] > model.now_ms / 1000)
        is_legal = is_legal and all(set(deleted).isdisjoint(queues) for queues in named)
        for name in deleted if is_accepted else ():
            self._log_checker.usage.forget(name)
        self._check(is_legal == is_accepted, "tree", f"{command} is answered wrongly")
        if is_accepted and (body.get("shards") or edited or deleted):
            self._far_queues = {FAR: queues.pop(FAR)} if FAR in queues else {}
            model.shard, model.queues = (body.get("shards") or [model.shard])[0], queues
            model.invalidate()

    def _check_reservation_command(self, command, is_accepted):
        model = self.model
        is_legal, after = reservations.after_command(model, self._workload.reservations, command)
        self._check(is_legal == is_accepted, "reservation", f"{command} is answered wrongly")
        if is_accepted:
            model.reservations = after
            model.invalidate()

    def _check_stored_tree(self):
        tables = self._tables
        stored = {name: json.decode(row.spec) for name, row in tables.queues.items()}
        busy = [job.queue for job in tables.live_jobs()]
        parents = [
            {name: it.get("parent") for name, it in tree.items()}
            for tree in (stored, self.model.queues | self._far_queues)
        ]
        self._check(is_valid_tree(stored, busy) and parents[0] == parents[1], "tree", f"the tables have {stored}")


def is_valid_tree(queues, busy):
    """Whether they form a forest, in which the busy ones are leaves."""
    rooted = {None}
    for _ in queues:
        rooted |= {name for name, it in queues.items() if it.get("parent") in rooted}
    leaves = queues.keys() - {it.get("parent") for it in queues.values()}
    return rooted >= queues.keys() and leaves >= set(busy)


def _fits(room, node, attempt):
    return room.has_amounts(node, attempt.cost) and room.has_devices(node, attempt.cost, attempt.gpus)
