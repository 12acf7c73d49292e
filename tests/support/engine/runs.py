"""Running the engine on a cluster file with the checker following."""

from itertools import count

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import Applier, Mode, Observer, PendingReasons, Scheduler, load, settle, views
from tests.support.checker.judge import Judge, require
from tests.support.checker.reasons import check_reason
from tests.support.engine.clusters import written
from tests.support.engine.states import contents, rebuilt

MOST_PLANS = 200


def state_of(cluster, ids=None):
    return load(build(Cluster, **cluster), ids or count(1))["default"]


class Run:
    def __init__(self, cluster):
        self.cluster, self.ids, self.plans, self.before_first_eviction = cluster, count(1), [], None
        self.state = state_of(cluster, self.ids)
        self.scheduler, self.judge = Scheduler(self.state, Mode.SIMULATED), Judge(cluster)

    def as_plan(self):
        self.evictions = settle(Scheduler(self.state, Mode.INSTANT), self.ids, self._follow)
        return self._conclude()

    def as_services(self):
        """Each proposer's plan is committed whole, and only then do its victims stop."""
        state, life = self.state, Applier(self.state, self.ids, Observer())
        while decisions := self._propose():
            self._follow(decisions)
            require(life.commit_plan(decisions) == len(decisions), "futile eviction", "a fresh plan was refused")
            if state.stopping:
                require(
                    contents(rebuilt(state)) == contents(state), "books", "a snapshot taken in mid-eviction differs"
                )
            for victim in [each for stopping in state.stopping.values() for each in stopping]:
                life.exited(victim, None)
            life.advance()
        return self._conclude()

    def as_file(self):
        """The cluster file of the present state, as the judge knows it."""
        world = self.judge.world
        jobs = [
            spec
            | {"running": [written(each) for each in sorted(world.replicas_of(job), key=lambda e: (e.since, e.serial))]}
            for spec, job in zip(self.cluster["jobs"], world.jobs, strict=True)
        ]
        return self.cluster | {"jobs": jobs}

    def _propose(self):
        before, copy = contents(self.state), rebuilt(self.state)
        require(contents(copy) == before, "books", "the state differs from the one that its snapshot builds")
        decisions = _round(self.scheduler)
        require(contents(self.state) == before, "books", "a round did not leave the state as it was")
        alike = decisions == _round(Scheduler(copy, Mode.SIMULATED))
        require(alike, "explanation", "the same state gave another answer")
        return decisions

    @property
    def went_round(self):
        """Whether the last plan had victims that `settle` left out, as a lap of a circle."""
        return len(self.evictions) < sum(len(decision.victims) for plan in self.plans for decision in plan)

    @property
    def places(self):
        jobs = self.state.jobs.values()
        return {job.name: {n: (each.node.name, each.gpus) for n, each in job.active.items()} for job in jobs}

    def check_reasons(self):
        reasons = PendingReasons(self.state)
        waiting = [job for job in self.state.jobs.values() if not job.active]
        return [check_reason(self.judge, self.judge.world.jobs[job.id], reasons.of(job)) for job in waiting]

    def _follow(self, decisions):
        self.plans.append(decisions)
        require(len(self.plans) < MOST_PLANS, "loop", "evictions do not end")
        if not self.before_first_eviction and any(each.placements and each.victims for each in decisions):
            self.before_first_eviction = self.as_file()
        self.judge.follow(decisions)

    def _conclude(self):
        state = self.state
        require(not state.nominated and not state.stopping, "futile eviction", "a job never got the room made for it")
        shares = views.current_shares(state)
        books = {
            queue.name: [
                dict(zip(state.columns.names, v, strict=True)) for v in (queue.allocated, shares[queue].fair_share)
            ]
            for queue in state.tree.top_down
        }
        self.judge.conclude(self.places, books)
        return self


def _round(scheduler):
    return scheduler.placement_round(0) or scheduler.preemption_round(0)
