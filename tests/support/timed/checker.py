"""Checks a replay as it runs, and raises ViolationError at the first broken invariant.

It is the applier's observer, and keeps its own record of every attempt. From the engine's objects it reads only names,
placements and causes. Amounts and bounds come from tests/support/checker, and log_rules/ has the rules over time.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf

from apportion_engine import Observer, changes
from tests.support.checker.occupancy import Occupancy
from tests.support.checker.plan_checker import is_within_every_quota, require
from tests.support.checker.shard_model import RESOURCES, Replica, ShardModel
from tests.support.checker.times import seconds
from tests.support.timed.log_rules.checker import LogChecker
from tests.support.timed.log_rules.history import History
from tests.support.timed.log_rules.victims import HEALTHY_RUN_MS

OVERDUE_AFTER_GRACE_MS = 60_000
LONGEST_BACKOFF_MS = 600_000
_NEEDS = "queue user resources replicas minReplicas preemptible require cpuMode timeLimit gracePeriod checkpointEvery"


@dataclass
class Attempt:
    """Its phase is nominated, live or stopping. In a hold it stands for a placement, and has no number."""

    job: str
    number: int | None
    node: str
    gpus: tuple
    pooled: bool
    phase: str = "nominated"
    since_ms: float = 0
    stopped_ms: int | None = None


class ReplayChecker(Observer):
    """Of one shard, which is all that `cluster` has. The others share `specs`, `gates` and `counts` with it."""

    def __init__(self, cluster, state, clock, specs, gates, counts):
        self.clock, self.specs, self.gates, self.counts, self.trace = clock, specs, gates, counts, []
        self.change_count, self.hold_log = 0, []
        gates.checkers.append(self)
        self.reconfigure(cluster)
        self.names = {job.id: job.name for job in state.jobs.values()}
        self.open = set(self.names.values())
        self.attempts = {each.id: _attempt(each) for each in state.allocations.values()}
        history = History(lambda: self.model, self.specs, clock)
        for id, name in self.names.items():
            history.add_job(id, name)
            gates.added(name)
        for id, it in self.attempts.items():
            logged = history.add_attempt(id, state.allocations[id].job.id, it.number, it.node, it.gpus, it.pooled)
            it.phase = logged.phase = "live"
            it.since_ms = logged.since_ms = -1000 * seconds(self.specs[it.job]["running"][it.number].get("age", inf))
        self.log_checker = LogChecker(history, require, self.counts)
        self.decision = None  # The one that the applier has been given, until its first change shows it accepted.
        self.is_forged = False  # Then that decision has to be allowed, but need not be a good one.
        self.holds, self.done, self.failures = {}, defaultdict(set), Counter()
        self.done.update({name: set(range(specs[name].get("succeeded", 0))) for name in self.open})
        self.requeued_job = None  # The job that a user is requeueing.
        self.backoffs = {}  # For each job: when its last pause ends, and how many times in a row it has failed.
        self.excused_at = None  # The last time that something happened which may cost a job its nomination.
        self.lost_node = None  # The node whose loss is being reported. Its jobs do not back off.
        self.launching = set()  # The jobs that have been launched since the last check of gangs.
        self.evicting = None  # Within one decision: the occupancy less the victims so far, and the last eviction.
        self.overdue = set()
        self.time_to_stop_ms = {}  # For the jobs that have been overdue before.
        self.rebinding = set()  # Replicas that have given up a nomination, and so must start at once.
        self.just_withdrawn = set()  # Replicas whose nominations were the last thing to end, for whatever cause.

    def reconfigure(self, cluster):
        """A node or a setting has changed."""
        self.model = ShardModel(cluster | {"jobs": [job | {"running": []} for job in cluster["jobs"]]})
        self.jobs = {job.name: job for job in self.model.jobs}

    def excuse(self):
        """A fault is being injected that may cost a job its nomination."""
        self.excused_at = self.clock()

    def take_over(self, name, source):
        """The job has been moved here, or within this shard. It is no longer known to be slow to exit."""
        self.done[name], self.failures[name] = source.done[name], source.failures[name]
        self.backoffs[name] = source.backoffs.get(name, (-inf, 0))
        source.time_to_stop_ms.pop(name, None)

    def changed(self, change):
        self.change_count += 1
        if self.decision:
            self.log_checker.decided(self.decision, is_up_to_date=not self.is_forged)
            self._check_order(self.decision)
            self.decision = None
        self.log_checker.changed(change)
        if not isinstance(change, changes.Released | changes.Placed):
            self.just_withdrawn.clear()
        match change:
            case changes.JobAdded():
                self.names[change.id] = change.name
                self.open.add(change.name)
                self.gates.added(change.name)
            case changes.JobRemoved():
                self.open.discard(self.names[change.job])
            case changes.Gated():
                for id in change.jobs:
                    self.gates.gated(self.names[id], change.reason)
            case changes.Restarted():
                self._restart(self.names[change.job])
            case changes.Overdue():
                is_due = self.clock() == self._overdue_at(self.attempts[change.allocation])
                require(is_due, "loop", "a victim is given up on at the wrong time")
                self.overdue.add(change.allocation)
                self.trace.append((self.clock(), "overdue", self.attempts[change.allocation].job))
            case changes.HoldSet():
                job = self.names[change.job]
                require(not self._of(job), "starvation", f"{job} gets a hold, though it has allocations")
                self.gates.starts(job, "gets a hold")
                is_new = job not in self.holds
                self.holds[job] = [
                    Attempt(job, None, n, gpus, it.pool is not None) for n, gpus, it in change.placements
                ]
                self.counts["holds"] += is_new
                self.hold_log += [(self.clock(), "set", job)] * is_new
            case changes.HoldLifted():
                self.holds.pop(self.names[change.job], None)
                self.counts["expired holds"] += change.expired_at_ms is not None
                how = "lifted" if change.expired_at_ms is None else "expired"
                self.hold_log.append((self.clock(), how, self.names[change.job]))

    def placed(self, allocation):
        attempt, self.evicting = _attempt(allocation), None
        job, replica = self.jobs[attempt.job], self._replica(attempt)
        require(job.name in self.open, "gang", f"{job.name} is placed though it is closed")
        require(replica.node.usable and job.matches(replica.node), "capacity", f"{job.name} may not go there")
        require(attempt.number not in self.done[job.name], "gang", f"{job.name} repeats a replica that succeeded")
        occupancy = self._occupancy("nominated", "live")
        require(occupancy.fits(replica), "capacity", f"{job.name} is nominated for resources that are taken")
        require(occupancy.admits(job, replica.node, replica.footprint), "quota", f"{job.name} exceeds a limit or quota")
        moves = any(each.number == attempt.number for each in self._of(job.name, "stopping"))
        # At the moment of a fault `rebinding` is not kept, so a rebind is known only by its changes.
        rebinds = (job.name, attempt.number) in self.just_withdrawn and not allocation.is_nominated
        is_restart = moves or rebinds or (job.name, attempt.number) in self.rebinding
        require(
            is_restart or self.clock() >= self._backoff_ends(job.name), "poison job", f"{job.name} does not back off"
        )
        self.gates.starts(job.name, "is placed")
        attempt.since_ms = self.clock()
        self.attempts[allocation.id] = attempt

    def launched(self, allocation):
        attempt = self.attempts[allocation.id]
        replica = self._replica(attempt)
        fits = self._occupancy("live", "stopping").fits(replica)
        require(fits, "capacity", f"{attempt.job} starts on resources in use")
        require(replica.node.usable, "capacity", f"{attempt.job} starts on an unusable node")
        duplicates = [each for each in self._of(attempt.job, "live", "stopping") if each.number == attempt.number]
        require(not duplicates, "gang", f"a replica of {attempt.job} runs twice")
        if self.specs[attempt.job].get("restartAll"):
            older = [it for it in self._of(attempt.job, "live", "stopping") if it.since_ms < self.clock()]
            require(not older and not self.done[attempt.job], "restart", f"only some of {attempt.job} starts again")
        self.counts["starts after a wait for victims"] += attempt.since_ms < self.clock()
        attempt.phase, attempt.since_ms = "live", self.clock()
        self.launching.add(attempt.job)
        self.rebinding.discard((attempt.job, attempt.number))
        self.trace.append((self.clock(), "launched", attempt.job, attempt.number, attempt.node, attempt.gpus))

    def stopping(self, allocation, why):
        attempt = self.attempts[allocation.id]
        require(attempt.phase == "live", "loop", f"{attempt.job} is stopped while it is nominated")
        rule = "brokenGang" if isinstance(why, str) else why.rule
        if attempt.job not in self.open:
            rule = "closed"
        elif rule == "brokenGang":
            self._check_broken(attempt.job)
        elif rule == "requeue":
            require(attempt.job == self.requeued_job, "entitlement", f"nobody has requeued {attempt.job}")
        elif rule in ("backfill", "reservation"):
            self.log_checker.stopped(allocation.id, rule)
        else:
            self._check_victim(attempt, why)
        attempt.phase, attempt.stopped_ms = "stopping", self.clock()
        self.counts[rule] += 1
        self.trace.append((self.clock(), "stopping", attempt.job, attempt.number))

    def ended(self, allocation, outcome, exit_code, reason):
        self._check_launches()
        attempt, now = self.attempts[allocation.id], self.clock()
        self.log_checker.ended(outcome)
        if outcome == "released" and attempt.job in self.open and not self._is_broken(attempt.job):
            overdue = any(self._overdue_at(each) == now for each in self._all("stopping"))
            if not overdue and self.excused_at != now and not self.log_checker.may_withdraw():
                self.rebinding.add((attempt.job, attempt.number))
                self.counts["nominations given up for a start"] += 1
        if outcome == "released":
            self.just_withdrawn.add((attempt.job, attempt.number))
        else:
            self.just_withdrawn.clear()
        del self.attempts[allocation.id]
        if allocation.id in self.overdue:
            self.time_to_stop_ms[attempt.job] = max(
                self.time_to_stop_ms.get(attempt.job, 0), 2 * (now - attempt.stopped_ms)
            )
        if outcome == "succeeded":
            self.done[attempt.job].add(attempt.number)
        if outcome in ("failed", "lost") and attempt.node != self.lost_node:
            self._start_backoff(attempt)
        elif outcome not in ("lost", "released") and now - attempt.since_ms >= HEALTHY_RUN_MS:
            self.backoffs[attempt.job] = self._backoff_ends(attempt.job), 0
        self.failures[attempt.job] += outcome == "failed"
        self.counts[outcome] += 1

    def closed(self, job, ending):
        self.open.remove(job.name)

    def finished(self, job, ending):
        name, spec = job.name, self.specs[job.name]
        require(not self._of(name) and name not in self.holds, "books", f"{name} ends with allocations or a hold")
        if ending.outcome == "succeeded":
            require(len(self.done[name]) == self.jobs[name].replicas, "gang", f"{name} succeeds with work left")
        if ending.outcome != "cancelled":
            spent = self.failures[name] - spec.get("retries", 0)
            require(spent == 1 if ending.outcome == "failed" else spent < 1, "poison job", f"{name} miscounts retries")
        self.gates.finished(name, ending)

    def at_rest(self, usage):
        """Everything at this moment has been done. `usage` has what the engine charges to each queue."""
        self._check_launches()
        self.just_withdrawn.clear()
        require(not self.rebinding, "loop", f"{self.rebinding} lose their nominations")
        occupancy, now = self._occupancy("nominated", "live"), self.clock()
        for queue in self.model.queues.values():
            charged = [usage[queue.name].get(name, 0) for name in RESOURCES]
            require(charged == occupancy.usage[queue], "books", f"{queue.name} is charged {charged}")
        awaited = [each for each in self._all("stopping") if now < self._overdue_at(each)]
        for name in {each.job for each in self._all()} & self.open:  # A repair may wait for victims to exit.
            require(awaited or not self._is_broken(name), "gang", f"{name} is neither repaired nor stopped")
        for attempt in self._all("nominated"):
            require(awaited, "loop", f"{attempt.job} is nominated, but has no victim to wait for")
        for name in {each.job for each in self._all("live") if self.specs[each.job].get("restartAll")}:
            is_whole = len(self._of(name, "live")) + len(self.done[name]) == self.jobs[name].replicas
            require(is_whole, "restart", f"{name} runs on without all its ranks")
        self.gates.at_rest()
        require(not any(map(self.gates.is_gated, self.holds)), "pause", "a gated job keeps its hold")
        self._check_nothing_fits()
        self.log_checker.at_rest()
        self.counts["moments with overdue victims"] += len(awaited) < len(self._all("stopping"))

    def _restart(self, name):
        has = len(self._of(name, "live", "stopping")) + len(self.done[name])
        is_due = self.specs[name].get("restartAll") and has < self.jobs[name].replicas
        require(is_due, "restart", f"{name} repeats the replicas that have succeeded")
        self.done[name].clear()
        self.counts["restarts of ranks that had succeeded"] += 1

    def _check_order(self, decision):
        """Of jobs that differ only in name and priority, such as those of an array, the highest starts first."""
        name = self.names[decision.job]
        if decision.rule != "allocate" or self.is_forged or self.holds or self._of(name) or self.done[name]:
            return
        for other in self.open:
            if self.jobs[other].priority > self.jobs[name].priority and self._needs(other) == self._needs(name):
                is_idle = not (self._of(other) or self.done[other]) and self.clock() >= self._backoff_ends(other)
                require(not is_idle or self.gates.is_gated(other), "priority", f"{name} passes {other}")

    def _needs(self, name):
        return [self.specs[name].get(key) for key in _NEEDS.split()]

    def _check_launches(self):
        while self.launching:
            name = self.launching.pop()
            runs = len(self._of(name, "live", "stopping")) + len(self.done[name])
            require(runs >= self.jobs[name].minimum, "gang", f"{name} starts with less than its minimum")

    def _check_nothing_fits(self):
        self.model.now = self.clock() / 1000
        held = [self._replica(place) for placements in self.holds.values() for place in placements]
        occupancy = Occupancy(self.model, held + [self._replica(each) for each in self.attempts.values()])
        active = Counter(each.job for each in self._all("nominated", "live"))
        stopping = {each.job for each in self._all("stopping")}
        for name in (it for it in self.open if not self.gates.is_gated(it)):
            job, has = self.jobs[name], active[name] + len(self.done[name])
            if has < job.replicas and self.clock() >= self._backoff_ends(name) and name not in stopping:
                increment = max(job.minimum - has, 1)
                fits = occupancy.count(job, increment) == increment and occupancy.can_place([job] * increment)
                require(not fits, "starvation", f"{name} waits, though it fits")

    def _check_broken(self, name):
        already = any(each.stopped_ms == self.clock() for each in self._of(name, "stopping"))
        require(already or self._is_broken(name), "gang", f"{name} is stopped as broken, and is whole")

    def _check_victim(self, attempt, why):
        victim, preemptor = self.jobs[attempt.job], self.jobs[why.for_job]
        require(victim.preemptible, "entitlement", f"{victim.name} is not preemptible")
        has_run = self.clock() - attempt.since_ms >= 1000 * victim.queue.min_runtime
        require(has_run, "entitlement", f"{victim.name} has not had its minRuntime")
        occupancy, last = self.evicting or (self._occupancy("nominated", "live"), None)
        if not why.moved:
            if why is not last:
                group = [self._replica(it) for it in self._of(victim.name, "live") if it.number in why.replicas]
                self._check_eviction(victim, preemptor, occupancy, group)
            occupancy.remove(self._replica(attempt))
        self.evicting = occupancy, why

    def _check_eviction(self, victim, preemptor, occupancy, group):
        if victim.queue is preemptor.queue:
            outranks = victim.priority < preemptor.priority + victim.queue.shrinks
            require(outranks, "entitlement", f"{preemptor.name} does not outrank {victim.name}")
            return
        paths = zip(reversed(preemptor.queue.path), reversed(victim.queue.path), strict=False)
        ours, theirs = next(pair for pair in paths if pair[0] is not pair[1])
        if self.model.mode == "strictPriority":
            require(ours.priority >= theirs.priority, "entitlement", f"{ours.name} takes from a higher priority")
        if is_within_every_quota(occupancy, theirs, group):
            outranks = self.model.mode != "disabled" and ours.priority > theirs.priority
            require(outranks, "entitlement", f"{theirs.name} loses a job within its quota")

    def _start_backoff(self, attempt):
        now = self.clock()
        in_a_row = self.backoffs.get(attempt.job, (0, 0))[1]
        if now >= self._backoff_ends(attempt.job):
            in_a_row = 1 if now - attempt.since_ms >= HEALTHY_RUN_MS else in_a_row + 1
            self.backoffs[attempt.job] = now + min(1000 * 2 ** (in_a_row - 1), LONGEST_BACKOFF_MS), in_a_row

    def _backoff_ends(self, name):
        return self.backoffs.get(name, (-inf, 0))[0]

    def _is_broken(self, name):
        has = len(self._of(name, "nominated", "live"))
        return has > 0 and has + len(self.done[name]) < self.jobs[name].minimum

    def _overdue_at(self, attempt):
        at_first = 1000 * self.jobs[attempt.job].grace + OVERDUE_AFTER_GRACE_MS
        return attempt.stopped_ms + self.time_to_stop_ms.get(attempt.job, at_first)

    def _all(self, *phases):
        return [each for each in self.attempts.values() if each.phase in phases or not phases]

    def _of(self, name, *phases):
        return [it for it in self.attempts.values() if it.job == name and (it.phase in phases or not phases)]

    def _occupancy(self, *phases):
        return Occupancy(self.model, map(self._replica, self._all(*phases)))

    def _replica(self, attempt):
        job, node = self.jobs[attempt.job], self.model.nodes[attempt.node]
        return Replica(job, attempt.number, node, attempt.gpus, job.footprint_on(node, attempt.pooled), 0, None)


def _attempt(allocation):
    pooled = allocation.footprint.resources.pool is not None
    return Attempt(allocation.job.name, allocation.replica, allocation.node.name, allocation.gpus, pooled)
