"""The lists of victims that a search's passes go through on a small shard. `walks.py` has those for a large one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee

from apportion_engine.model.entities import Job, Node
from apportion_engine.model.queues import Queue
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import VictimGroup
from apportion_engine.policy.victim_order import victim_order
from apportion_engine.session import Session

Candidates = Iterable[VictimGroup]


def in_victim_order(
    session: Session, preemptor: Preemptor, leaves: list[Queue], could_fit: Callable[[list[VictimGroup]], bool]
) -> Iterator[Candidates]:
    """All. Candidates that may be moved but not evicted can hide a legal set from a pass over those, so next come those
    of each node by itself, and then only those that may be evicted.
    """
    first, again = tee(filter(partial(_may_lose_its_work, preemptor), victim_order(session, preemptor, leaves)))
    yield first
    if not could_fit(victims := list(again)):
        return
    yield from by_node(victims) if preemptor.job.increment == 1 else ()
    if preemptor.reclaims:
        yield evictable(preemptor, victims)


def _may_lose_its_work(preemptor: Preemptor, victim: VictimGroup) -> bool:
    if victim.may_start_again and not preemptor.loss(victim):
        return True
    return preemptor.may_move(preemptor.estimate, [victim]) or preemptor.may_evict_alone(victim)


def evictable(preemptor: Preemptor, candidates: Candidates) -> Iterator[VictimGroup]:
    """Those that could be evicted as the only victim. For a job's minimum, so must its elastic replicas."""
    unevictable: set[Job] = set()
    for victim in candidates:
        if not preemptor.may_evict_alone(victim):
            unevictable.add(victim.job)
        elif not (victim.is_minimum and victim.job in unevictable):
            yield victim


def by_node(candidates: list[VictimGroup]) -> Iterator[list[VictimGroup]]:
    """For each node, in victim order: the candidates on it, and the elastic replicas that must go before those can."""
    on_node: defaultdict[Node, set[int]] = defaultdict(set)
    of_job: defaultdict[Job, list[int]] = defaultdict(list)
    for index, victim in enumerate(candidates):
        of_job[victim.job].append(index)
        for node in dict.fromkeys(allocation.node for allocation in victim.allocations):
            on_node[node].update(of_job[victim.job] if victim.is_minimum else (index,))
    return ([candidates[index] for index in sorted(indexes)] for indexes in on_node.values())
