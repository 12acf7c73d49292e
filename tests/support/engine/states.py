"""Comparing and copying the engine's states."""

from msgspec import msgpack

from apportion_engine import NEVER, Change, State, snapshot

_DECODER = msgpack.Decoder(list[Change])


def rebuilt(state):
    """A copy that is built from its snapshot, after that has been encoded and decoded."""
    copy = State()
    for change in _DECODER.decode(msgpack.encode(list(snapshot(state)))):
        copy.apply(change)
    return copy


def contents(state):
    """Plain values of all that is in a state, its totals and indexes included. It does not use `snapshot`."""
    backlog, names = state.backlog, state.columns.names

    def named(vector):
        return {name: amount for name, amount in zip(names, vector, strict=True) if amount}

    return {
        "settings": state.settings,
        "reservations": state.reservations,
        "past usage": (state.past_usage, [(q.past_usage, q.weight_factor) for q in state.tree.top_down]),
        "inherited": [(q.smallest_first, q.shrinks_for_waiting) for q in state.tree.top_down],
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
        "queues": [
            (q.name, *map(named, (q.allocated, q.non_preemptible, q.held, q.held_non_preemptible)))
            for tree in (state.tree, *state.classes.trees.values())
            for q in tree.top_down
        ],
        "users": {
            (q.name, user): (it.jobs, {c: n for c, n in it.allocated.items() if n}, it.holds.copy())
            for q in state.tree.top_down
            for user, it in q.users.items()
        },
        "last starts": {q.name: q.last_starts.copy() for q in state.tree.top_down},
        "jobs": [_job(state.jobs[id]) for id in _ids(state.jobs.values())],
        "allocations": {
            a.id: (a.job.id, a.replica, a.node.name, a.gpus, a.footprint.resources, a.since_ms, a.is_nominated, a.stop)
            for a in state.allocations.values()
        },
        "ends": [(a.id, a.end_ms) for a in state.ends.soonest_first(-NEVER)],
        "recent ends": state.ends.recent,
        "shapes": {request: (shape.jobs, shape.gangs.copy()) for request, shape in state.jobs.shapes.items()},
        "nominated": {job.id: _ids(them) for job, them in state.nominated.items()},
        "stopping": {job.id: _ids(them) for job, them in state.stopping.items()},
        "backoffs": {job.id: backoff for job, backoff in state.backoffs.items()},
        "holds": {
            job.id: (*hold[1:], [(n.name, f.resources, g) for n, f, g in hold.bindings])
            for job, hold in state.holds.items()
        },
        "expired holds": {job.id: at_ms for job, at_ms in state.hold_expired_ms.items()},
        "paused holds": state.holds_paused_until_ms.copy(),
        "damping": state.damping.as_change(),
        "waiting": sorted(
            (list(g.ranks), g.replicas) for of_leaf in backlog.by_leaf.values() for g in of_leaf.values()
        ),
        "allocations by leaf": {leaf.name: _ids(them) for leaf, them in state.running.items() if them},
        "running": {leaf.name: list(ranks) for leaf, ranks in backlog.running.items()},
        "broken": _ids(backlog.broken),
    }


def _job(job):
    active = {replica: allocation.id for replica, allocation in job.active.items()}
    fixed = job.id, job.name, job.queue.name, job.record, job.shape.request, job.submitted_ms, job.base_rank
    return (
        *fixed,
        active,
        list(job.idle_replicas()),
        job.remaining,
        job.min_remaining,
        job.in_backoff,
        job.overdue,
        job.gate,
        job.waiting_since_ms,
    )


def _ids(things):
    return sorted(each.id for each in things)
