"""How much a job may hold, and on which nodes it may not."""

from apportion_engine.model.columns import GPU, UNBOUNDED, plus
from apportion_engine.model.entities import NEVER, Allocation, Job, Node
from apportion_engine.model.layout import ClassNodes
from apportion_engine.model.queues import FACTOR_ONE
from apportion_engine.model.reservations import access_of, is_for
from apportion_engine.model.state import State
from apportion_engine.session import Session
from apportion_engine.turns import take_turns


def overtook(state: State, allocation: Allocation, job: Job) -> bool:
    """Whether it started after the job began to wait, though it was not ahead of the job in their own queue.

    Between users no job stays ahead, since their turns change.
    """
    other = allocation.job
    is_ahead = other.queue is job.queue and other.base_rank < job.base_rank and len(other.active) <= other.min_remaining
    is_ahead = is_ahead and not take_turns(job, other)
    return not is_ahead and allocation.since_ms > state.hold_expired_ms.get(job, job.waiting_since_ms)


def share_for_holds(session: Session, job: Job) -> list[int]:
    """Its queue's fair share, or more where that would keep a large job from ever starting.

    - Shares leave out reserved nodes. So there is no bound while some are reserved for the queue, and those that are
      in maintenance are added.
    - Past usage never gives one queue everything. So one that has used less than its part may hold all that no other
      queue's quota claims, for a job that smaller ones pass. One that has used more may not hold every GPU, even if
      rounding gives it them all.
    """
    state, shares, path = session.state, session.shares, job.queue.path
    share = shares[job.queue].fair_share
    whole_shard, factors = shares[state.tree.root].fair_share, [queue.weight_factor for queue in path]
    if min(factors) >= FACTOR_ONE < max(factors) and _is_passed_by_smaller_jobs(session, job):
        claims = [shares[other].deserved for queue in path for other in queue.parent.children if other is not queue]
        columns = zip(share, whole_shard, *claims, strict=True)
        share = [max(own, whole - sum(claimed)) for own, whole, *claimed in columns]
    elif min(factors) < FACTOR_ONE:
        share = list(map(min, share, plus(whole_shard, ((GPU, -1),))))
    if not (begun := state.reservations.begun):
        return share
    if session.access(job).own:
        return [UNBOUNDED] * len(share)
    for node in session.layout.reserved.nodes(tuple(each for each in begun if not each.queues)):
        share = plus(share, state.offered_by(node))
    return share


def _is_passed_by_smaller_jobs(session: Session, job: Job) -> bool:
    """If it is larger than its queue's fair share, and so has no other way to get its turn."""
    gpus = session.layout.estimated_gpus(job)
    if gpus <= session.shares[job.queue].fair_share[GPU]:
        return False
    later = (each for each in session.state.allocations.values() if each.since_ms >= job.waiting_since_ms)
    return job in session.state.holds or any(each.footprint.gpu * len(each.job.active) < gpus for each in later)


def closed_to_a_hold(session: Session, job: Job, start_ms: int) -> frozenset[Node]:
    """The nodes that are closed to the job at that time, and those where a reservation makes the hold do harm.

    One for other queues before its start would have its jobs kept out. One that the job's own limit runs into would
    stop it, with nothing saved. Closed too are the GPU classes of which it may not hold so much.
    """
    state, record = session.state, job.record
    beyond = frozenset(it for it in state.classes.accepted_by(job) if not _may_hold_in_class(session, job, it))
    if not (current := state.reservations.reservations) and not beyond:
        return frozenset()
    access = access_of(state, job, start_ms)
    for_others = tuple(it for it in current if it.queues and it.from_ms <= start_ms and not is_for(it, job.queue))
    in_vain = access.last_resort if record.time_limit_ms and not record.checkpoint_ms else ()
    return session.layout.reserved.nodes((*access.closed, *for_others, *in_vain, ClassNodes(beyond)))


def _may_hold_in_class(session: Session, job: Job, gpu_class: str) -> bool:
    """Up to its queue's fair share of the class, but for its overtakers and for what has a known end.

    It may hold all that no other queue's quota of the class claims: within its quota of `gpu`, once its start is
    promised, or while reservations lower the shares.
    """
    state, leaf, shares = session.state, job.queue, session.shares_in(gpu_class)
    gpus, most = session.layout.estimated_gpus(job), shares[leaf].fair_share[GPU]
    is_promised = job in state.holds and state.holds[job].start_ms is not None
    if leaf.allocated[GPU] + gpus <= leaf.quota[GPU] < UNBOUNDED or is_promised or state.reservations.begun:
        others = (other for queue in leaf.path for other in queue.parent.children if other is not queue)
        most = max(most, state.classes.capacity[gpu_class][GPU] - sum(shares[it].deserved[GPU] for it in others))
    if (excess := leaf.by_class[gpu_class].allocated[GPU] + gpus - most) <= 0:
        return True
    there = (each for each in state.running[leaf] if each.node.gpu_class == gpu_class)
    return excess <= sum(each.footprint.gpu for each in there if each.end_ms < NEVER or overtook(state, each, job))
