"""The changes that build a state from nothing."""

from collections.abc import Iterator

from apportion_engine.model import changes
from apportion_engine.model.changes import Change
from apportion_engine.model.state import State


def snapshot(state: State) -> Iterator[Change]:
    yield state.settings
    yield from (node.spec for node in state.nodes.values())
    yield state.jobs.as_bulk()
    yield from (changes.JobClosed(job.id) for job in state.jobs.made.values() if not job.wanted)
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
        yield changes.Rebounded(
            tuple(sorted(state.ousted)), tuple(sorted(state.rebounds.items())), tuple(sorted(state.made_way))
        )
