"""The order in which victims are chosen: the order of service, backwards.

So the first victim comes from the queue that would be served last. Within a queue, the lowest priority goes first, then
elastic replicas before any job's minimum, and then the job that was submitted last.
"""

from collections.abc import Iterator
from heapq import heappop, heappush
from operator import neg

from sortedcontainers import SortedList

from apportion_engine.model.columns import plus
from apportion_engine.model.entities import Job
from apportion_engine.model.job_table import JobTable
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import AT_MINIMUM, ID_MASK
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.queue_order import OrderKey, Tournament, order_key
from apportion_engine.policy.scenario import VictimGroup
from apportion_engine.session import Session


def victim_order(session: Session, preemptor: Preemptor, leaves: list[Queue]) -> Iterator[VictimGroup]:
    """The candidates in these leaves, lazily. Each counts as gone once it is given, so queues take turns to lose.

    It walks the backlog's own lists. Tentative changes leave those alone for as long as nobody reads `session.backlog`.
    """
    running, jobs = session.backlog.running, session.state.jobs
    by_leaf = {leaf: _victims_in_leaf(preemptor, jobs, running[leaf]) for leaf in leaves}
    return by_leaf[leaves[0]] if len(leaves) == 1 else _in_queue_order(preemptor, by_leaf)


def _in_queue_order(preemptor: Preemptor, by_leaf: dict[Queue, Iterator[VictimGroup]]) -> Iterator[VictimGroup]:
    usage, shares, strict = preemptor.usage.copy(), preemptor.shares, preemptor.strict_priority

    def last_first(queue: Queue, victim: VictimGroup) -> OrderKey:
        key = order_key(
            preemptor.terms(queue), shares[queue], usage[queue], plus(usage[queue], victim.charge, -1), strict
        )
        return tuple(map(neg, key))

    tournament = Tournament({leaf: next(victims, None) for leaf, victims in by_leaf.items()}, last_first)
    while victim := tournament.winner:
        yield victim
        leaf = victim.job.queue
        for queue in leaf.path:
            usage[queue] = plus(usage[queue], victim.charge, -1)
        tournament.enter(leaf, next(by_leaf[leaf], None))


def _victims_in_leaf(preemptor: Preemptor, jobs: JobTable, ranks: "SortedList[int]") -> Iterator[VictimGroup]:
    # Once a job's elastic replicas are gone it ranks as being at its minimum, so the rest waits here for its turn.
    deferred: list[tuple[int, VictimGroup]] = []
    for rank in reversed(ranks):
        while deferred and -deferred[0][0] > rank:
            yield heappop(deferred)[1]
        job = jobs[rank & ID_MASK]
        if not preemptor.may_disturb(job):
            continue
        for victim in victims_of_job(preemptor, job):
            if victim.is_minimum and len(job.active) > job.min_remaining:
                heappush(deferred, (-(job.base_rank | AT_MINIMUM), victim))
            else:
                yield victim
    while deferred:
        yield heappop(deferred)[1]


def victims_of_job(preemptor: Preemptor, job: Job) -> list[VictimGroup]:
    """Its elastic replicas, newest first, and then its minimum if every one of its replicas may be stopped."""
    is_whole = preemptor.may_stop_whole(job)
    if len(job.active) == 1:
        (only,) = job.active.values()
        return [preemptor.group((only,), True)] if is_whole and preemptor.may_stop(only) else []
    oldest_first, minimum = job.oldest_first(), job.min_remaining
    elastic = [preemptor.group([each], False) for each in reversed(oldest_first[minimum:]) if preemptor.may_stop(each)]
    if is_whole and all(map(preemptor.may_stop, oldest_first)):
        return [*elastic, preemptor.group(oldest_first[:minimum], True)]
    return elastic
