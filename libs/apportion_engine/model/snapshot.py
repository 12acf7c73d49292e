"""The changes that build a state from nothing."""

from collections import defaultdict
from collections.abc import Iterator

from apportion_engine.model.entities import BY_ID
from apportion_engine.model.state import State
from apportion_engine.records import changes
from apportion_engine.records.changes import Change


def snapshot(state: State) -> Iterator[Change]:
    yield state.settings
    yield state.reservations
    yield state.past_usage
    yield from (changes.HoldsPaused(*paused) for paused in sorted(state.holds_paused_until_ms.items()))
    yield from (node.spec for node in state.nodes.values())
    yield state.jobs.as_batch()
    yield from (changes.JobClosed(job.id) for job in state.jobs.objects.values() if not job.remaining)
    gated = defaultdict[str, list[int]](list)
    for job in state.jobs.objects.values():
        if job.gate:
            gated[job.gate].append(job.id)
    yield from (changes.Gated(tuple(sorted(jobs)), reason) for reason, jobs in sorted(gated.items()))
    # Oldest first, so that a replica's old allocation is stopping before its next one is placed.
    for each in state.allocations.values():
        end_ms = each.end_ms if each.is_nominated else None
        where = each.node.name, each.gpus, each.footprint.resources
        yield changes.Placed(each.id, each.job.id, each.replica, *where, each.since_ms, each.is_nominated, end_ms)
        if each.stop:
            yield each.stop
        if each.phase == "overdue":
            yield changes.Overdue(each.id)
    yield from state.backoffs.values()
    yield from (changes.HoldLifted(job.id, at_ms) for job, at_ms in state.hold_expired_ms.items())
    yield from (state.holds[job].as_change(job) for job in sorted(state.holds, key=BY_ID))  # A rollback reorders them.
    leaves = (queue for queue in state.tree.top_down if queue.last_starts)
    yield changes.LastStartsRestored({leaf.name: dict(sorted(leaf.last_starts.items())) for leaf in leaves})
    if state.ends.recent:
        yield changes.EndsRestored(state.ends.recent)
    if state.damping.by_job or state.stopping:
        yield state.damping.as_change()
