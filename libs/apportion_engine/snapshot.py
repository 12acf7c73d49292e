"""The changes that build a state from nothing."""

from collections.abc import Iterator

from apportion_engine import changes
from apportion_engine.changes import Change
from apportion_engine.jobs import Job
from apportion_engine.state import State


def as_added(job: Job) -> changes.JobAdded:
    fixed = job.priority, job.preemptible, job.replicas, job.minimum, job.shape.request, job.grace_ms, job.retries
    return changes.JobAdded(job.id, job.name, job.queue.name, *fixed, job.waiting_since_ms, tuple(sorted(job.done)))


def _all_added(state: State) -> changes.JobsAdded:
    kinds: dict[tuple[object, ...], int] = {}
    examples, kind_of, jobs = list[changes.JobAdded](), [], state.jobs.values()
    for job in jobs:
        key = job.shape, job.priority, job.preemptible, job.replicas, job.minimum, job.grace_ms, job.retries, *job.done
        if key not in kinds:
            kinds[key] = len(examples)
            examples.append(as_added(job))
        kind_of.append(kinds[key])
    names, queue_of = [job.name for job in jobs], [job.queue.index for job in jobs]
    return changes.JobsAdded(
        examples, list(state.jobs), names, kind_of, queue_of, [job.waiting_since_ms for job in jobs]
    )


def snapshot(state: State) -> Iterator[Change]:
    yield state.settings
    yield from (node.spec for node in state.nodes.values())
    yield _all_added(state)
    yield from (changes.JobClosed(job.id) for job in state.jobs.values() if not job.wanted)
    # Oldest first, so that a replica's old attempt is stopping before its next is placed.
    for each in state.allocations.values():
        place = each.node.name, each.gpus, each.footprint.holding
        yield changes.Placed(each.id, each.job.id, each.replica, *place, each.since_ms, each.reserved)
        if each.stop:
            yield each.stop
        if each in each.node.overdue:
            yield changes.Overdue(each.id)
    yield from state.setbacks.values()
    yield from (changes.Lifted(job.id, at_ms) for job, at_ms in state.lapsed.items())
    for job, hold in sorted(state.holds.items(), key=lambda held: held[0].id):  # A rollback reorders them.
        places = tuple((node.name, gpus, footprint.holding) for node, footprint, gpus in hold.places)
        yield changes.Held(job.id, places, hold.until_ms)
    if state.ousted or state.rebounds or state.stopping:
        yield changes.Rebounded(tuple(sorted(state.ousted)), tuple(sorted(state.rebounds.items())))
