"""Replaying a timeline in one regime, with its faults injected and the checker following."""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import NEVER, Mode
from apportion_simulator.replay import replays
from tests.support.checker.plan_checker import require
from tests.support.engine.regimes import EXHAUSTIVE
from tests.support.timed.checker import ReplayChecker
from tests.support.timed.timelines import MODES

MAX_MOMENTS, MAX_DECISIONS_PER_JOB = 5000, 50


class CheckedReplay:
    def __init__(self, timeline, regime=EXHAUSTIVE):
        self.cluster, delays, self._regime = timeline.cluster, timeline.stop_delays, regime
        self.replay = replays(build(Cluster, **self.cluster), lambda it: 1000 * delays.get(it.job.name, 0))["default"]
        self.state = self.replay.state
        self.scheduler = self.replay.scheduler = regime.scheduler(self.state, Mode.SIMULATED)
        self.checker = ReplayChecker(self.cluster, self.state, lambda: self.replay.now_ms)
        self.replay.commit, self._decisions_at = partial(self._commit, self.replay.commit), Counter()
        for second, kind, number in timeline.faults:
            self.replay.at(1000 * second, partial(self._inject, kind, number))

    def moments(self, until_ms=NEVER):
        """Yields the time of each moment, once it has been checked. Ticks at which nothing changed are left out."""
        state, count, change_count, last_ms, tick_ms = self.state, 0, None, 0, None
        for now_ms in self.replay.moments(self.checker, until_ms):
            if now_ms != tick_ms or change_count != self.checker.change_count:
                count, change_count, last_ms = count + 1, self.checker.change_count, now_ms
                require(count < MAX_MOMENTS, "loop", "the replay does not end")
                names = state.columns.names
                self.checker.at_rest({q.name: dict(zip(names, q.allocated, strict=True)) for q in state.tree.top_down})
                yield now_ms
            # The live hold windows move on each second. So tick, as the service does, until each group has had a turn.
            if self._regime.is_live and now_ms - last_ms < 1000 * sum(1 for _ in state.backlog.groups()):
                tick_ms = now_ms // 1000 * 1000 + 1000
                if tick_ms < self.replay.next_moment_ms():
                    self.replay.at(tick_ms)
                else:
                    tick_ms = None

    def play(self, until_ms=NEVER):
        for _ in self.moments(until_ms):
            pass
        return self

    def seconds(self, event, job):
        """When a replica of the job was "launched", "stopping" or "overdue"."""
        return [at_ms / 1000 for at_ms, *what in self.checker.trace if what[:2] == [event, job]]

    @property
    def holds(self):
        """Each time that a hold was "set", "lifted" or "expired", as (second, that word, job)."""
        return [(at_ms / 1000, how, job) for at_ms, how, job in self.checker.hold_log]

    def forge(self, decision):
        """Between moments, send a decision that the scheduler has not made. Returns whether it is committed."""
        self.checker.is_forged = True
        is_committed = self.replay.commit_plan([decision])
        self.checker.is_forged = False
        if is_committed:
            self.replay.at(self.replay.now_ms)
        return is_committed

    def _commit(self, commit, decision, shares=None):
        self._decisions_at[self.replay.now_ms] += 1
        is_few = self._decisions_at[self.replay.now_ms] < MAX_DECISIONS_PER_JOB * len(self.cluster["jobs"])
        require(is_few, "loop", "the decisions of one moment do not end")
        self.checker.decision = decision
        try:
            return commit(decision, shares)
        finally:
            self.checker.decision = None

    def _inject(self, kind, number):
        replay, state = self.replay, self.replay.state

        def one_of(things):
            return list(things)[number % len(things) :][:1] if things else []

        self.checker.counts[f"fault: {kind}"] += 1
        if kind == "mode":
            self._edit("shards", "default", inQuotaReclaim=MODES[number % 3])
            replay.configure(replace(state.settings, in_quota_reclaim=MODES[number % 3]))
        elif kind == "cancel":
            for job in one_of(state.jobs.values()):
                replay.cancel(job)
        elif kind == "process lost":
            for allocation in one_of([each for each in state.allocations.values() if not each.is_nominated]):
                replay.lost(allocation, "its agent lost it")
        elif kind == "finish first":
            self.checker.excuse()
            for allocation in one_of([each for each in state.allocations.values() if each.stop]):
                replay.exited(allocation, 0, was_told=False)
        else:
            for node in one_of(state.nodes.values()):
                self._set_node(node, kind)

    def _set_node(self, node, presence):
        self.checker.excuse()
        self._edit("nodes", node.name, cordoned=presence != "ready")
        if presence == "lost":
            self.checker.lost_node = node.name
            self.replay.lose_node(node, f"node {node.name} is lost")
            self.checker.lost_node = None
        self.replay.set_node(replace(node.spec, state=presence))

    def _edit(self, section, name, **fields):
        edited = [each | fields if each["name"] == name else each for each in self.cluster[section]]
        self.cluster = self.cluster | {section: edited}
        self.checker.reconfigure(self.cluster)
