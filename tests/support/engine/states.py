"""Comparing and copying the engine's states."""

from msgspec import msgpack

from apportion_engine.model.changes import Change
from apportion_engine.model.snapshot import snapshot
from apportion_engine.model.state import State

_DECODER = msgpack.Decoder(list[Change])


def rebuilt(state):
    """From its snapshot, as that travels."""
    copy = State()
    for change in _DECODER.decode(msgpack.encode(list(snapshot(state)))):
        copy.apply(change)
    return copy


def contents(state):
    """Plain values of all that a state holds, its books and indexes included. It does not use `snapshot`."""
    state.backlog.sync()
    backlog, names = state.backlog, state.columns.names

    def named(vector):
        return {name: amount for name, amount in zip(names, vector, strict=True) if amount}

    return {
        "settings": state.settings,
        "nodes": [
            (
                n.spec,
                named(n.free),
                n.devices.copy(),
                _ids(n.allocations),
                _ids(n.stopping),
                _ids(n.overdue),
                _ids(n.holds),
            )
            for n in state.nodes.values()
        ],
        "queues": [(q.name, named(q.allocated), named(q.protected), _ids(q.promised)) for q in state.tree.top_down],
        "jobs": [_job(job) for job in state.jobs.values()],
        "allocations": {
            a.id: (a.job.id, a.replica, a.node.name, a.gpus, a.footprint.holding, a.since_ms, a.reserved, a.stop)
            for a in state.allocations.values()
        },
        "shapes": {request: (shape.jobs, shape.gangs.copy()) for request, shape in state.shapes.items()},
        "reserved": {job.id: _ids(them) for job, them in state.reserved.items()},
        "stopping": {job.id: _ids(them) for job, them in state.stopping.items()},
        "setbacks": {job.id: setback for job, setback in state.setbacks.items()},
        "holds": {
            job.id: (hold.until_ms, [(n.name, f.holding, g) for n, f, g in hold.places])
            for job, hold in state.holds.items()
        },
        "lapsed": {job.id: at_ms for job, at_ms in state.lapsed.items()},
        "damping": (set(state.ousted), dict(state.rebounds), set(state.made_way)),
        "waiting": sorted((list(g.ranks), g.replicas) for needs in backlog.by_leaf.values() for g in needs.values()),
        "running": {leaf.name: list(ranks) for leaf, ranks in backlog.running.items()},
        "broken": _ids(backlog.broken),
    }


def _job(job):
    held = {replica: allocation.id for replica, allocation in job.held.items()}
    fixed = (
        job.id,
        job.name,
        job.queue.name,
        job.priority,
        job.preemptible,
        job.shape.request,
        job.grace_ms,
        job.retries,
    )
    return *fixed, held, list(job.idle_replicas()), job.wanted, job.least, job.paused, job.overdue, job.waiting_since_ms


def _ids(things):
    return sorted(each.id for each in things)
