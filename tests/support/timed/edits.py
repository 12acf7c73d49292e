"""What users do to the jobs of a running replay. The engine gets the calls that the ledger would make."""

import heapq
from datetime import timedelta

from msgspec.structs import replace

from apportion_engine import edits
from tests.support.checker.plan_checker import require

EDITS = ["priority", "limit", "move", "requeue", "pause", "resume", "finish early"]


class Editor:
    """Each method picks its job, and its new value, by the number."""

    def __init__(self, run):
        self._run, self._gates, self._model = run, run.replay.gates, run.gates.model

    def edit(self, kind, number):
        run = self._run
        jobs = [(it, job) for it in run.shards for job in it.state.jobs.values() if job not in it.replay.endings]
        if suited := [pair for pair in jobs if self._suits(kind, *pair)]:
            shard, job = suited[number % len(suited)]
            if shard.state.holds and number % 3 == 0:  # Few jobs have a hold, or are in the way of one.
                near = {*shard.state.holds, *(it.job for it in shard.state.allocations.values() if it.node.holds)}
                shard, job = next((pair for pair in suited if pair[1] in near), (shard, job))
            for each in run.shards:
                each.wake(run.replay.now_ms)
            runs = edits.has_processes(shard.replay, job)
            run.checker.counts[f"edit: {kind}, {'running' if runs else 'waiting'}"] += 1
            getattr(self, f"_{kind.replace(' ', '_')}")(shard, job, number // 7)

    def _suits(self, kind, shard, job):
        live = any(not each.is_nominated for each in job.active.values())
        return {
            "move": not edits.has_processes(shard.replay, job),
            "requeue": bool(job.active),
            "resume": job.name in self._model.paused_by,
            "finish early": live and job.record.replicas > 1,
        }.get(kind, True)

    def _priority(self, shard, job, number):
        self._describe(job, priority=(priority := [10, 25, 50, 75, 90][number % 5]))
        edits.change_record(shard.replay, job, replace(job.record, priority=priority))

    def _limit(self, shard, job, number):
        """The replay stands in for the agent, which stops a replica at its new limit."""
        replay, old_s = shard.replay, self._run.specs[job.name].get("timeLimit") or 600
        limit_s = [old_s // 4 + 1, old_s // 2 + 1, old_s + 60, 3 * old_s][number % 4]
        shard.checker.excuse()
        self._describe(job, timeLimit=limit_s)
        edits.change_record(replay, job, replace(job.record, time_limit_ms=round(1000 * limit_s)))
        replay._specs[job.id] = replay._specs[job.id].model_copy(update={"time_limit": timedelta(seconds=limit_s)})
        live = [each for each in job.in_replica_order() if not each.is_nominated]
        replay._events = [it for it in replay._events if getattr(it.action, "args", [None])[0] not in live]
        heapq.heapify(replay._events)
        for allocation in live:
            replay._schedule_end(allocation)

    def _move(self, shard, job, number):
        queues = [(it, queue) for it in self._run.shards for queue in it.state.tree.top_down]
        if leaves := [(it, queue.name) for it, queue in queues if not queue.children and queue is not job.queue]:
            target, queue = leaves[number % len(leaves)]
            shard.checker.excuse()
            self._run.specs[job.name]["queue"] = queue
            edits.move(shard.replay, job, target.replay, queue, job.record)
            self._run.reconfigure()
            self._gates.moved(job.id, target.replay)
            target.checker.take_over(job.name, shard.checker)
            target.replay._schedule_hold_check(target.state.jobs[job.id])
            self._run.checker.counts["moves to another shard"] += target is not shard

    def _requeue(self, shard, job, _):
        shard.checker.excuse()
        shard.checker.requeued_job = job.name
        edits.requeue(shard.replay, job, "ann")
        shard.checker.requeued_job = None
        require(all(it.is_nominated for it in job.active.values()), "books", f"{job.name} runs on after a requeue")

    def _pause(self, shard, job, _):
        shard.checker.excuse()
        self._model.paused_by.setdefault(job.name, "ann")
        self._gates.pause(shard.replay, job, "ann")

    def _resume(self, shard, job, _):
        del self._model.paused_by[job.name]
        self._gates.resume(shard.replay, job)

    def _finish_early(self, shard, job, _):
        shard.replay.exited(next(each for each in job.in_replica_order() if not each.is_nominated), 0)

    def _describe(self, job, **fields):
        self._run.specs[job.name].update(fields)
        self._run.reconfigure()
