"""Replaying a timeline in one regime, with its faults injected and the checker following."""

from collections import Counter
from functools import partial

from msgspec.structs import replace

from apportion.cluster import Cluster
from apportion.model import build
from apportion_engine import NEVER, Mode
from apportion_simulator.replay import moments_of_all, replays
from tests.support.checker.gates import flattened
from tests.support.checker.plan_checker import require
from tests.support.engine.regimes import EXHAUSTIVE
from tests.support.timed.checker import ReplayChecker
from tests.support.timed.edits import EDITS, Editor
from tests.support.timed.gate_checker import GateChecker
from tests.support.timed.timelines import MODES

MAX_MOMENTS, MAX_DECISIONS_PER_JOB = 5000, 50


class CheckedShard:
    def __init__(self, name, replay, run, regime):
        self.name, self.replay, self.state, self._is_live = name, replay, replay.state, regime.is_live
        replay.scheduler = regime.scheduler(self.state, Mode.SIMULATED)
        shared = run.specs, run.gates, run.counts
        self.checker = ReplayChecker(self.part_of(run.cluster), self.state, lambda: replay.now_ms, *shared)
        replay.commit, self._decisions_at = partial(self._commit, replay.commit), Counter()
        self._most_decisions = MAX_DECISIONS_PER_JOB * len(run.specs)
        self._change_count, self._last_ms, self._tick_ms = None, 0, None

    def part_of(self, cluster):
        """Only the default shard has reservations."""
        queues = [it for it in cluster["queues"] if it["name"] in self.state.tree.by_name]
        return cluster | {
            "shards": [it for it in cluster["shards"] if it["name"] == self.name],
            "nodes": [it for it in cluster["nodes"] if it.get("shard", "default") == self.name],
            "queues": queues,
            "jobs": [it for it in cluster["jobs"] if it["queue"] in self.state.tree.by_name],
            "reservations": cluster.get("reservations", []) if self.name == "default" else [],
        }

    def check_moment(self):
        """False for a tick at which nothing has changed."""
        state, now_ms = self.state, self.replay.now_ms
        if is_news := now_ms != self._tick_ms or self._change_count != self.checker.change_count:
            self._change_count, names = self.checker.change_count, state.columns.names
            # Past usage that only a tick has added up is no reason for more ticks, or they would never end.
            if now_ms != self._tick_ms or now_ms == self.replay._last_news_ms:
                self._last_ms = now_ms
            self.checker.at_rest({q.name: dict(zip(names, q.allocated, strict=True)) for q in state.tree.top_down})
        return is_news

    def tick(self):
        """The live hold windows move on each second. So tick, as the service does, until each group has had a turn."""
        now_ms = self.replay.now_ms
        if self._is_live and now_ms - self._last_ms < 1000 * sum(1 for _ in self.state.backlog.groups()):
            self._tick_ms = now_ms // 1000 * 1000 + 1000
            if self._tick_ms < self.replay.next_moment_ms():
                self.replay.at(self._tick_ms)
            else:
                self._tick_ms = None

    def wake(self, now_ms):
        self.replay.now_ms = now_ms
        self.replay.at(now_ms)

    def _commit(self, commit, decision, shares=None):
        self._decisions_at[self.replay.now_ms] += 1
        is_few = self._decisions_at[self.replay.now_ms] < self._most_decisions
        require(is_few, "loop", "the decisions of one moment do not end")
        self.checker.decision = decision
        try:
            return commit(decision, shares)
        finally:
            self.checker.decision = None


class CheckedReplay:
    """`replay`, `state`, `scheduler` and `checker` are those of the default shard, in which the faults happen."""

    def __init__(self, timeline, regime=EXHAUSTIVE):
        self.cluster, self.counts, delays = flattened(timeline.cluster), Counter(), timeline.stop_delays
        self.specs = {job["name"]: job for job in self.cluster["jobs"]}
        self.gates = GateChecker(timeline.cluster, self.counts)
        by_shard = replays(build(Cluster, **timeline.cluster), lambda it: 1000 * delays.get(_unit(it.job), 0))
        self.shards = [CheckedShard(name, replay, self, regime) for name, replay in by_shard.items()]
        self.replay, self.state, self.checker = self.shards[0].replay, self.shards[0].state, self.shards[0].checker
        self.scheduler = self.replay.scheduler
        for second, kind, number in timeline.faults:
            self.replay.gates.joins_shards |= kind in EDITS
            self.replay.at(1000 * second, partial(Editor(self).edit if kind in EDITS else self._inject, kind, number))

    def moments(self, until_ms=NEVER):
        """Yields the time of each moment, once it has been checked. Ticks at which nothing changed are left out."""
        shards, count = {it.replay: it for it in self.shards}, 0
        for replay in moments_of_all({it.replay: it.checker for it in self.shards}, until_ms):
            if shards[replay].check_moment():
                count += 1
                require(count < MAX_MOMENTS, "loop", "the replay does not end")
                yield replay.now_ms
            shards[replay].tick()

    def reconfigure(self):
        for shard in self.shards:
            shard.checker.reconfigure(shard.part_of(self.cluster))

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
                self.gates.cancelled_by_users.add(job.name)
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
        self.reconfigure()


def _unit(job):
    return job.name.partition(".")[0]
