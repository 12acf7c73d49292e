"""Running the engine on a cluster file until it is at rest, while the checker follows every plan."""

from itertools import count

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import Applier, Mode, Observer, PendingReasons, load, settle, views
from tests.support.checker.gates import as_planned, flattened
from tests.support.checker.plan_checker import PlanChecker, require
from tests.support.checker.reasons import check_reason
from tests.support.engine.clusters import running_entry
from tests.support.engine.regimes import EXHAUSTIVE
from tests.support.engine.states import contents, rebuilt

MAX_PLANS = 200


def state_of(cluster, ids=None):
    return load(build(Cluster, **cluster), ids or count(1))["default"]


class Run:
    def __init__(self, cluster, regime=EXHAUSTIVE):
        self.cluster, self.regime, self.ids = cluster, regime, count(1)
        self.state = state_of(cluster, self.ids)
        self.checker = PlanChecker(as_planned(cluster), regime.allows_needless_victims)
        self.plans, self.before_first_eviction = [], None

    def as_plan(self):
        """As `apportion plan` does it: victims stop at once."""
        self.scheduler = self.regime.scheduler(self.state, Mode.INSTANT)
        self.evictions = settle(self.scheduler, self.ids, self._follow)
        return self._check_at_rest()

    def as_services(self, max_plans=None):
        """Each proposer's plan is committed whole, and only then do its victims stop. `max_plans` ends it early."""
        state, applier = self.state, Applier(self.state, self.ids, Observer())
        self.scheduler = self.regime.scheduler(state, Mode.SIMULATED)
        applier.reserve(state.reservations.reservations)
        _let_victims_exit(applier)
        while decisions := self._propose():
            self._follow(decisions)
            require(applier.commit_plan(decisions) == len(decisions), "futile eviction", "a fresh plan is refused")
            if state.stopping:
                require(contents(rebuilt(state)) == contents(state), "books", "a snapshot in mid-eviction differs")
            _let_victims_exit(applier)
            if len(self.plans) == max_plans:
                return self
        return self._check_at_rest()

    def as_file(self):
        """The cluster file of the present state, as the checker knows it. Only for a cluster without arrays."""
        model, running = self.checker.model, {job: [] for job in self.checker.model.jobs}
        for replica in sorted(model.running, key=lambda each: (each.since, each.serial)):
            running[replica.job].append(running_entry(replica))
        specs = flattened(self.cluster)["jobs"]
        jobs = [spec | {"running": running[job]} for spec, job in zip(specs, model.jobs, strict=True)]
        return self.cluster | {"jobs": jobs}

    @property
    def went_in_a_circle(self):
        """Whether `settle` left out some evictions, because together they changed nothing."""
        decided = sum(len(decision.victims) for plan in self.plans for decision in plan)
        return sum(eviction.rule != "reservation" for eviction in self.evictions) < decided

    @property
    def started_by_eviction(self):
        return {decision.job for plan in self.plans for decision in plan if decision.placements and decision.victims}

    @property
    def placements(self):
        jobs = self.state.jobs.values()
        return {job.name: {n: (each.node.name, each.gpus) for n, each in job.active.items()} for job in jobs}

    def check_reasons(self):
        """Returns the kind of each pending job's reason."""
        reasons = PendingReasons(self.state)
        pending = [job for job in self.state.jobs.values() if job.increment and not job.active]
        return [check_reason(self.checker, self.checker.model.jobs[job.id], reasons.of(job)) for job in pending]

    def _propose(self):
        before, copy = contents(self.state), rebuilt(self.state)
        require(contents(copy) == before, "books", "the state differs from the one that its snapshot builds")
        is_in_mid_sweep = self.scheduler.has_unsearched_jobs  # A new scheduler would begin with other jobs.
        decisions = _round(self.scheduler)
        require(contents(self.state) == before, "books", "a round did not leave the state as it was")
        alike = is_in_mid_sweep or decisions == _round(self.regime.scheduler(copy, Mode.SIMULATED))
        require(alike, "explanation", "the same state gives other decisions")
        return decisions

    def _follow(self, decisions):
        self.plans.append(decisions)
        require(len(self.plans) < MAX_PLANS, "loop", "evictions do not end")
        if not self.before_first_eviction and any(each.placements and each.victims for each in decisions):
            self.before_first_eviction = self.as_file()
        self.checker.follow(decisions)

    def _check_at_rest(self):
        state = self.state
        require(not state.nominated and not state.stopping, "futile eviction", "a nominated job never starts")
        shares = views.current_shares(state)
        queues = {
            queue.name: [
                dict(zip(state.columns.names, v, strict=True)) for v in (queue.allocated, shares[queue].fair_share)
            ]
            for queue in state.tree.top_down
        }
        for name in state.classes.trees:
            queues |= {
                (it.queue.name, name): (it.queue.allocated[0], it.fair_share) for it in views.queue_gpus(state, name)
            }
        self.checker.check_at_rest(self.placements, queues)
        return self


def _let_victims_exit(applier):
    for victim in [each for stopping in applier.state.stopping.values() for each in stopping]:
        applier.exited(victim, None)
    applier.advance()


def _round(scheduler):
    return scheduler.placement_round(0) or scheduler.preemption_round(0)
