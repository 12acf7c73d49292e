"""The candidates for a search on a large shard.

In plain victim order, a job of 8 GPUs would take a thousand victims from as many nodes before one is empty. So the
sieve walks that order, and the search gets only the victims on the nodes that do get room. If those would lose work,
the nodes that lose less go before them (`sieve/cheapest.py`). If none of these lead to anything:

1. The walk goes on to more nodes.
2. For a reclaim, it is repeated with only those that may be evicted, and not just moved.
3. For an in-quota reclaim, it is repeated with those that could move only once another has been evicted for them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import chain, islice

from apportion_engine.actions.candidates import Candidates, evictable
from apportion_engine.actions.fit_check import FitCheck
from apportion_engine.model.columns import GPU
from apportion_engine.model.entities import Allocation, Job, Node
from apportion_engine.model.layout import Cost
from apportion_engine.model.queues import Queue
from apportion_engine.model.shapes import Shape
from apportion_engine.policy.admission import excess_over_limits
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import VictimGroup
from apportion_engine.policy.victim_order import victim_order, victims_of_job
from apportion_engine.records.values import PART_SHIFT
from apportion_engine.session import Session
from apportion_engine.sieve import Moves, Sieve, Thrift, Way

_FEW_NODES, _MANY_NODES = 4, 24
_CHEAPEST_NODES, _WALKS_BY_LOSS = 4, 3
_SPARE_FOR_A_LIMIT, _MAX_MOVED_SHAPES = 32, 4
_REPLICAS_PER_STEP = 8  # Sorting so many takes as long as one step of `Session.work`.

_Taken = list[tuple[Allocation, bool]]


def for_limits(session: Session, preemptor: Preemptor, cost: Cost) -> tuple[list[VictimGroup], bool]:
    """The first victims that would bring the job within its limits, with a few to spare, and whether they suffice."""
    job, found, suffice = preemptor.job, dict[VictimGroup, None](), True
    for (queue, column), excess in excess_over_limits(job, cost, session.gpu_class, with_holds=True).items():
        spare = _SPARE_FOR_A_LIMIT
        for victim in _charged_to(session, preemptor, queue, column):
            found[victim], amount = None, dict(victim.charge)[column]
            extra_parts = sum(each.footprint.extra_parts for each in victim.allocations)
            excess -= (amount << PART_SHIFT) + extra_parts if column == GPU else amount
            session.work += 4
            if excess <= 0 and (spare := spare - 1) < 0:
                break
        suffice &= excess <= 0
    return list(found), suffice


def _charged_to(session: Session, preemptor: Preemptor, queue: Queue, column: int) -> Iterator[VictimGroup]:
    leaves = [preemptor.job.queue] if preemptor.rule == "preempt" else queue.leaves()
    preemptor.include(leaves := [leaf for leaf in leaves if leaf in session.backlog.running])
    victims = victim_order(session, preemptor, list(filter(preemptor.may_take_from, leaves)))
    return evictable(preemptor, (victim for victim in victims if column in dict(victim.charge)))


class Walks:
    def __init__(self, session: Session, sieve: Sieve, preemptor: Preemptor, check: FitCheck) -> None:
        self._session, self._preemptor, self._check = session, preemptor, check
        thrift = Thrift(preemptor.most_loss, preemptor.patience)
        self._walk = partial(sieve.take_in_order, session, preemptor.job, _way(preemptor), thrift=thrift)
        self._walk_by_loss = partial(sieve.take_by_loss, session, preemptor.job, _way(preemptor), thrift=thrift)
        self._minimum_of, self._group_of = cache(self._find_minimum), cache(self._find_group)
        self._refused = defaultdict[Moves, list[Allocation]](list)
        self._may_evict = cache(preemptor.may_evict_alone)
        self._fits_in_free = cache(lambda shape: sieve.may_fit([shape], counts_stopping_as_free=True)[0])

    def lists(self, missing: int) -> Iterator[Candidates]:
        """`missing` replicas lack a node. For one, each node is a list by itself."""
        preemptor = self._preemptor
        if taken := self._walk(1, Moves.TO_WHAT_IS_FREE):
            usual = self._groups(each for each, _ in taken)
            if any(map(preemptor.loss, usual)):
                trimmed = map(self._without_the_dearest, (usual, *self._by_loss(missing, taken)))
                yield from sorted(trimmed, key=lambda victims: sum(map(preemptor.loss, victims)))
            yield usual
            more_nodes = (_FEW_NODES, _MANY_NODES) if missing == 1 else [len(_on_each_node(taken)) + _MANY_NODES]
            yield from self._on_more_nodes(missing, more_nodes, Moves.TO_WHAT_IS_FREE)
            yield from self._on_more_nodes(missing, more_nodes, Moves.NONE) if preemptor.reclaims else ()
        if preemptor.reclaims and preemptor.moves_anyone:
            yield from map(self._with_room_for_moves, self._on_more_nodes(missing, [_FEW_NODES], Moves.ANYWHERE))

    def _without_the_dearest(self, victims: list[VictimGroup]) -> list[VictimGroup]:
        """Those that are needed, if the dearest are spared first. A minimum goes after its elastic ones."""
        check, needed = self._check, dict.fromkeys(victims)
        if not victims[1:]:
            return victims
        check.take_all(victims)
        for victim in sorted(victims, key=self._preemptor.loss, reverse=True) if check.fits else ():
            is_bound = not victim.is_minimum and any(it.is_minimum and it.job is victim.job for it in needed)
            if len(needed) > 1 and not is_bound and check.put_back_if_spare(victim):
                del needed[victim]
        check.put_back_all(needed)
        self._session.work += 3 * len(victims)
        return list(needed)

    def _by_loss(self, missing: int, usual: _Taken) -> list[list[VictimGroup]]:
        refused, nodes = self._refused[Moves.TO_WHAT_IS_FREE], _CHEAPEST_NODES if missing == 1 else 1
        for _ in range(_WALKS_BY_LOSS):
            taken = self._walk_by_loss(nodes, [each for each, _ in usual], refused)
            more = self._refused_among(taken, Moves.TO_WHAT_IS_FREE)
            refused += more
            spoilt = {each.node for each in more}
            by_node = [there for there in _on_each_node(taken) if there[0].node not in spoilt]
            if by_node if missing == 1 else not more:
                return list(map(self._groups, by_node if missing == 1 else [[each for each, _ in taken]]))
        return []

    def _on_more_nodes(self, missing: int, numbers: Iterable[int], moves: Moves) -> Iterator[list[VictimGroup]]:
        for nodes in numbers:
            by_node = _on_each_node(self._take(nodes, moves))
            yield from map(self._groups, by_node if missing == 1 else [list(chain.from_iterable(by_node))])
            if len(by_node) < nodes:
                return

    def _with_room_for_moves(self, victims: list[VictimGroup]) -> Candidates:
        """Before these come others, whose eviction would make a place for those that may only be moved."""
        to_move = [each for it in victims if not self._may_evict(it) for each in it.allocations]
        shapes = islice(dict.fromkeys(each.job.shape for each in to_move), _MAX_MOVED_SHAPES)
        in_the_way = (each for shape in shapes for each, _ in self._take(len(to_move) + 1, Moves.NONE, shape))
        return dict.fromkeys((*self._groups(in_the_way), *victims))

    def _take(self, nodes: int, moves: Moves, instead: Shape | None = None) -> _Taken:
        """The sieve judges each replica alone, so it offers some that the preemptor refuses, such as those of a gang
        with one protected member. They must not hide the rest, so it walks again without them.
        """
        refused = self._refused[moves]
        while True:
            taken = self._walk(nodes, moves, refused, instead)
            if not (more := self._refused_among(taken, moves)):
                return taken
            if len(refused) > nodes:  # Look further ahead, so that a thousand take ten walks.
                more = self._refused_among(self._walk(nodes + len(refused), moves, refused, instead), moves)
            refused += more

    def _refused_among(self, taken: _Taken, moves: Moves) -> list[Allocation]:
        self._session.work += 3 * len(taken)
        return [each for each, _ in taken if self._is_refused(each, moves)]

    def _is_refused(self, allocation: Allocation, moves: Moves) -> bool:
        group = self._group_of(allocation)
        if group is None or self._may_evict(group):
            return group is None
        if not group.may_start_again:
            return True
        has_a_place = moves is Moves.ANYWHERE or (moves is not Moves.NONE and self._fits_in_free(group.job.shape))
        loses_work = has_a_place and self._preemptor.loss(group)
        return not has_a_place or bool(loses_work and not self._preemptor.may_move(self._preemptor.estimate, [group]))

    def _groups(self, allocations: Iterable[Allocation]) -> list[VictimGroup]:
        """The groups that these are in. Before a job's minimum, its elastic replicas must go."""
        groups: dict[VictimGroup, None] = {}
        for group in filter(None, map(self._group_of, allocations)):
            if group not in groups:
                groups |= dict.fromkeys(victims_of_job(self._preemptor, group.job) if group.is_minimum else (group,))
        return list(groups)

    def _find_group(self, allocation: Allocation) -> VictimGroup | None:
        """None if it cannot be a victim."""
        job, preemptor = allocation.job, self._preemptor
        preemptor.include((job.queue,))
        if not (preemptor.may_take_from(job.queue) and preemptor.may_disturb(job) and preemptor.may_stop(allocation)):
            return None
        members, group = self._minimum_of(job)
        return group if allocation in members else preemptor.group([allocation], is_minimum=False)

    def _find_minimum(self, job: Job) -> tuple[set[Allocation], VictimGroup | None]:
        self._session.work += len(job.active) // _REPLICAS_PER_STEP
        minimum, may_stop = job.oldest_first()[: job.min_remaining], self._preemptor.may_stop
        is_victim = minimum and self._preemptor.may_stop_whole(job) and all(map(may_stop, job.active.values()))
        return set(minimum), self._preemptor.group(minimum, True) if is_victim else None


def _way(preemptor: Preemptor) -> Way:
    if preemptor.rule == "inQuotaReclaim":
        return Way.IN_QUOTA_MOVING_ANYONE if preemptor.moves_anyone else Way.IN_QUOTA
    return Way[preemptor.rule.upper()]


def _on_each_node(taken: _Taken) -> list[list[Allocation]]:
    """The nodes are in the order in which they got room."""
    by_node: dict[Node, list[Allocation]] = {each.node: [] for each, has_made_room in taken if has_made_room}
    for allocation, _ in taken:
        by_node[allocation.node].append(allocation)
    return list(by_node.values())
