"""Compares the services' states with the model, and checks the plans of proposers that are up to date."""

import re
from itertools import takewhile

from msgspec.structs import replace

from apportion.cluster import Job
from apportion_audit.audit import audit
from apportion_audit.sources.engine_states import survey_states
from apportion_engine import Mode, PendingReasons, Scheduler, translate, views
from tests.fault_simulation.checkers.model import can_start
from tests.support.checker import search
from tests.support.checker.reasons import check_reason
from tests.support.checker.shard_model import RESOURCES, SCALES, within
from tests.support.engine.clusters import JOBS_THAT_NEVER_FIT
from tests.support.engine.states import rebuilt

_NEVER_FITS = JOBS_THAT_NEVER_FIT[0]


class StateChecker:
    def __init__(self, model, check, tally):
        self._model, self._check, self._tally, self._missed = model, check, tally, set()

    def compare(self, state, whose):
        model, names = self._model, state.columns.names
        theirs = {
            it.id: (it.job.name, it.replica, it.node.name, it.gpus, it.is_nominated, bool(it.stop))
            for it in state.allocations.values()
        }
        ours = {
            it.id: (it.job.name, it.number, it.node, it.gpus, it.phase == "nominated", it.phase in _STOPPING)
            for it in model.attempts.values()
        }
        self._check(theirs == ours, "books", f"{whose} has the attempts {theirs}, not {ours}")
        failures = {job.id: it.failures for job, it in state.backoffs.items()}
        theirs = {
            job.id: (set(job.succeeded), not job.remaining, failures.get(job.id, 0)) for job in state.jobs.values()
        }
        ours = {
            job: (it.done, it.is_closed, it.failures - (it.failures > it.spec["retries"]))
            for job, it in model.jobs.items()
        }
        for job, tracked in model.jobs.items():  # A loaded ledger also counts the failure that closed a job.
            if tracked.is_closed and job in theirs:
                theirs[job], ours[job] = theirs[job][:2], ours[job][:2]
        self._check(theirs == ours, "books", f"{whose} has the jobs {theirs}, not {ours}")
        theirs = {it.name: _vector(dict(zip(names, it.allocated, strict=True))) for it in state.tree.top_down}
        ours = {queue.name: usage for queue, usage in model.room("nominated", "live").usage.items()}
        self._check(theirs == ours, "books", f"{whose} charges {theirs}, not {ours}")
        theirs = {name: node.spec.state for name, node in state.nodes.items()}
        self._check(theirs == {name: it["state"] for name, it in model.nodes.items()}, "books", f"{whose}'s nodes")
        theirs = {job.name: [(node.name, gpus) for node, _, gpus in it.bindings] for job, it in state.holds.items()}
        ours = {job.name: [(it.node, it.gpus) for it in places] for job, places in model.holds.items()}
        self._check(theirs == ours, "books", f"{whose} has the holds {theirs}, not {ours}")
        theirs = {job.name: (it.start_ms, it.lent_to) for job, it in state.holds.items()}
        self._check(theirs == model.hold_terms(), "backfill", f"{whose} has other start times or loans: {theirs}")
        theirs = {job.name for job in state.backoffs if job.in_backoff and job.remaining}
        ours = {it.name for it in model.jobs.values() if it.in_backoff and not it.is_closed}
        self._check(theirs == ours, "books", f"{whose} has {theirs} backing off, not {ours}")
        theirs = state.past_usage.by_queue
        self._check(theirs == model.past_usage, "past usage", f"{whose} has {theirs}, not {model.past_usage}")

    def after_placement(self, decisions):
        if not decisions and self._model.jobs:
            # A hold counts towards its user's caps, which can refuse a like job ahead. Preemption starts that holder.
            capped = {it.name for it in self._model.holds if self._has_user_caps(it.spec["queue"])}
            fitting = [name for name in self._model.fitting() if name not in capped]
            self._check(not fitting, "starvation", f"{fitting} fit, and are not placed")

    def _has_user_caps(self, queue):
        spec = self._model.queues[queue]
        return "perUser" in spec or ("parent" in spec and self._has_user_caps(spec["parent"]))

    def after_preemption(self, state, decisions):
        """A round assumes that what fits is placed, and the checker of plans knows of no holds or stuck victims."""
        model, evicting = self._model, [it for it in decisions if it.victims]
        if (
            model.holds
            or model.attempts_in("overdue")
            or not (evicting or any(map(model.increment_of, model.jobs.values())))
        ):
            return
        room = model.room("nominated", "live")
        if any(can_start(room, model.remaining(it), model.increment_of(it)) for it in model.jobs.values()):
            return
        judge, index = model.judge(), {job: number for number, job in enumerate(model.jobs)}
        if evicting:
            until_a_hold = takewhile(lambda it: it.rule not in ("hold", "timedHold"), decisions)
            judge.follow([_renumbered(it, index) for it in until_a_hold])
            served = sum(bool(it.placements) for it in evicting)
            self._tally.update({"judged: over-eviction": served, "served by an eviction": served})
        elif search.is_small(judge.model) and not (state.damping.by_job or state.are_jobs_patient(model.now_ms)):
            # A job whose own replica is still stopping waits for that, and one that keeps failing has no victims.
            waiting = {it.job.name for it in model.attempts_in("stopping")}
            waiting |= {job.name for job, backoff in state.backoffs.items() if backoff.streak >= 3}
            missed = judge.missed().keys() - waiting - self._missed  # One that is missed counts once.
            self._missed |= missed
            self._tally.update({"judged: missed reclaim": 1, "missed": len(missed)})

    def check_thoroughly(self, state):
        """It works on copies, so that the check changes nothing."""
        copy, judge = rebuilt(state), self._model.judge()
        self._check_shares(copy, judge)
        self._check_reasons(copy, judge)
        self._check_audit(copy)
        if state.tree.top_down:
            self._check_poison(state)

    def _check_shares(self, state, judge):
        shares, queues = judge.shares(), judge.model.queues
        for view in views.queue_views("default", state):
            fair = [round(view.fair_share.get(name, 0) * scale) for name, scale in zip(RESOURCES, SCALES, strict=True)]
            queue = queues[view.name]
            is_right = fair == shares.fair[queue] and min(fair) >= 0 and within(fair, shares.demand[queue])
            self._check(is_right, "shares", f"{view.name} has {fair}, not {shares.fair[queue]}")

    def _check_reasons(self, state, judge):
        model, reasons = self._model, PendingReasons(state, self._model.now_ms)
        for job, tracked in model.jobs.items():
            if tracked.is_closed or model.attempts_in("live", *_STOPPING, of=tracked):
                continue
            reason = reasons.of(state.jobs[job])
            if tracked.is_gated:
                self._check(reason == state.jobs[job].gate, "explanation", f"{tracked.name}: {reason}")
                continue
            timed = {
                "^waiting for other jobs to stop": model.attempts_in("nominated", of=tracked),
                "^backing off": tracked.in_backoff,
                "^waiting for free room, since its last": tracked.setbacks >= 3,
                "^waiting for free room, since it and other": state.damping.by_job,
                "^resources are held for it": tracked in model.holds,
                "^it fits": model.room("nominated", "live").count(
                    model.remaining(tracked), model.remaining(tracked).minimum
                ),
                "^every node of its shard is": not any(node.usable for node in judge.model.nodes.values()),
            }
            if facts := [is_so for pattern, is_so in timed.items() if re.search(pattern, reason)]:
                self._check(facts[0], "explanation", f"{tracked.name}: {reason}")
            elif not model.holds and not model.attempts_in("nominated", "overdue"):
                check_reason(judge, model.remaining(tracked), reason)
                self._tally["judged: explanation"] += 1

    def _check_audit(self, state):
        report = audit(survey_states({"default": state}, "the simulation", self._model.now_ms))
        for line in report.queues:
            owed_in_all = sum(it.gpus for it in report.pairs if it.starved == line.name)
            for gpu_class, row in {None: line, **line.gpu_classes}.items():
                pairs = [it for it in report.pairs if it.gpu_class == gpu_class]
                owed = sum(it.gpus for it in pairs if it.starved == line.name) if gpu_class else owed_in_all
                taken = sum(it.gpus for it in pairs if it.borrower == line.name)
                if owed or taken:
                    is_within_bounds = taken <= row.borrowed + 1e-9 and owed <= row.requested - row.allocated + 1e-9
                    self._check(is_within_bounds, "explanation", f"the audit offers too much of, or to, {line.name}")
        self._check(not report.idle, "explanation", "jobs without readings are shown as idle")

    def _check_poison(self, state):
        plain, poisoned = rebuilt(state), rebuilt(state)
        leaf = next(queue for queue in state.tree.top_down if not queue.children)
        poison = Job.model_validate({"name": "poison", "queue": leaf.name, "command": ["work"], **_NEVER_FITS})
        poisoned.apply(translate.job_added(poison, 1 << 62, self._model.now_ms))
        before, after = (
            {it.name: it.requested for it in views.queue_views("default", each)} for each in (plain, poisoned)
        )
        has_grown = all(after[queue][name] >= total for queue in before for name, total in before[queue].items())
        self._check(has_grown, "arithmetic", "more demand lowers a total")
        if state.settings.placement != "defrag":  # Where `defrag` places a job depends on the other jobs.
            is_alike = self._plans(plain) == self._plans(poisoned)
            self._check(is_alike, "poison job", "a job that can never fit changes the plans")

    def _plans(self, state):
        scheduler, now_ms = Scheduler(state, Mode.LIVE), self._model.now_ms
        return scheduler.placement_round(now_ms), scheduler.preemption_round(now_ms)


_STOPPING = "stopping", "overdue"


def _vector(named):
    return [named.get(name, 0) for name in RESOURCES]


def _renumbered(decision, index):
    victims = tuple(replace(victim, job=index[victim.job]) for victim in decision.victims)
    return replace(decision, job=index[decision.job], victims=victims)
