"""A backtracking search for small shards, for when the scorer's one best node for each replica is not enough.

Say nodes A and B each have 2 GPUs, one of them in use, and a job needs 2. The ordinary search stops both small jobs and
gives the job its best node, A. But A's job requires a label that only A has, so it cannot move. Here the victims are
chosen first, and every node is then tried for the job and for each victim that moves: the job gets B, and B's job A.

A budget bounds the work, so despite the name this too can miss a legal plan.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import combinations, islice

from apportion_engine.actions.fit_check import FitCheck
from apportion_engine.model.columns import GPU, Footprint, total
from apportion_engine.model.devices import device_choices
from apportion_engine.model.entities import Allocation, Job, Node
from apportion_engine.model.layout import EXCLUDED, Layout
from apportion_engine.model.queues import Queue
from apportion_engine.policy.admission import is_admitted_on
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.scenario import Scenario, VictimGroup
from apportion_engine.policy.victim_order import victim_order
from apportion_engine.session import Session

_MAX_REPLICAS = 64
_MAX_CANDIDATES = 12
_MAX_MOVES = 2

_Option = tuple[Node, Footprint]


class ExhaustiveSearch:
    """`budget` counts the sets of victims and the bindings that it may still try.

    A scenario that it returns is in effect in the session.
    """

    def __init__(self, session: Session, budget: int) -> None:
        self._session, self._budget = session, budget

    def search(self, preemptor: Preemptor, leaves: list[Queue]) -> Scenario | None:
        """The fewest evictions, and then the fewest moves, among the first candidates in victim order."""
        session = self._session
        if self._budget <= 0:
            return None
        self._budget -= len(session.state.nodes)
        preemptor.include(leaves)
        candidates = list(victim_order(session, preemptor, preemptor.victim_leaves()))
        check = FitCheck.over_all_nodes(session, preemptor.job)
        if not check.would_fit(candidates):
            return None
        evictable = list(filter(preemptor.may_evict_alone, candidates))
        candidates = _able_to_leave(session.layout, preemptor, candidates, evictable)[:_MAX_CANDIDATES]
        evictable = [victim for victim in evictable if victim in candidates]
        if not check.would_fit(candidates):
            return None
        for evicted in _subsets(evictable, len(evictable)):
            for moved in _subsets([victim for victim in candidates if victim not in evicted], _MAX_MOVES):
                self._budget -= 1
                if self._budget <= 0:
                    return None
                victims = [victim for victim in candidates if victim in evicted or victim in moved]
                if check.would_fit(victims) and (scenario := self.place(preemptor, victims, moved)):
                    return scenario
        return None

    def place(
        self, preemptor: Preemptor, victims: list[VictimGroup], moved: Collection[VictimGroup]
    ) -> Scenario | None:
        """Any nodes with which the preemptor allows exactly these victims. Those that are not `moved` are evicted."""
        session, job, savepoint = self._session, preemptor.job, self._session.savepoint()
        evicted = [victim for victim in victims if victim not in moved]
        if job.increment > _MAX_REPLICAS or _breaks_a_gang(evicted):
            return None
        for victim in victims:
            session.stop_all(victim.allocations)
        movers: dict[tuple[Job, frozenset[str | None]], list[Allocation]] = {}
        for victim in sorted(moved, key=lambda victim: -victim.allocations[0].footprint.gpu):
            movers.setdefault(
                (victim.job, frozenset(session.state.classes.of_replicas(victim.allocations))), []
            ).extend(victim.allocations)
        replicas = list(islice(job.idle_replicas(), job.increment))
        for _ in self._each_way_to_bind(job, replicas, self._options(job, ())):
            started = [job.active[replica] for replica in replicas]
            charge = total(each.footprint.charge for each in started)
            if preemptor.allows_victims(charge, evicted, moved) and self._bind_movers(list(movers.values())):
                moved_to = {it: [it.job.active[each.replica] for each in it.allocations] for it in moved}
                return Scenario(started, {victim: moved_to.get(victim, []) for victim in victims})
        session.roll_back(savepoint)
        return None

    def _bind_movers(self, movers: list[list[Allocation]]) -> bool:
        """Each list has replicas of one job, and of one class unless they cannot be moved."""
        if not movers:
            return True
        old, *others = movers
        job, replicas, classes = old[0].job, [each.replica for each in old], self._session.state.classes
        options = self._options(job, {each.node for each in old})
        if of_gpus := classes.of_replicas(old):
            options = [(node, footprint) for node, footprint in options if {classes.of(node)} == of_gpus]
        return any(self._bind_movers(others) for _ in self._each_way_to_bind(job, replicas, options))

    def _options(self, job: Job, ran_on: Collection[Node]) -> list[_Option]:
        """The nodes that it ran on come first, then those that it prefers, then the fullest."""
        layout = self._session.layout
        fit = layout.fit(job.shape)
        ranks = self._session.ranks(job).tolist()
        nodes = sorted(layout.nodes, key=lambda node: (node not in ran_on, ranks[node.row], node.free[GPU]))
        return [
            (node, footprint) for node in nodes if ranks[node.row] != EXCLUDED for footprint in fit.options_on(node)
        ]

    def _each_way_to_bind(self, job: Job, replicas: list[int], options: list[_Option]) -> Iterator[None]:
        """Yields once for each way, with it in effect. Replicas are alike, so they take options in order."""
        if not replicas:
            yield
            return
        session = self._session
        for index, (node, footprint) in enumerate(options):
            if not node.fits(footprint, ()) or not is_admitted_on(job, node, footprint):
                continue
            for gpus in device_choices(node.devices, footprint):
                if self._budget <= 0:
                    return
                self._budget -= 1
                savepoint = session.savepoint()
                session.bind(session.charge(job, footprint, replicas[0]), node, gpus)
                yield from self._each_way_to_bind(job, replicas[1:], options[index:])
                session.roll_back(savepoint)


def _able_to_leave(
    layout: Layout, preemptor: Preemptor, candidates: list[VictimGroup], evictable: list[VictimGroup]
) -> list[VictimGroup]:
    """Drop the candidates that may only be moved, and can run only on nodes where no GPU is or could become free."""
    # A job without GPUs can gain from two victims swapping their GPUs, if that frees CPU or memory.
    swaps_help = GPU not in dict(preemptor.estimate)
    able = {it for it in candidates if GPU not in dict(it.charge) or (swaps_help and it.charge[1:])}
    able.update(evictable)
    open_nodes = {node for node in layout.nodes if node.free[GPU] > 0}
    while True:
        open_nodes.update(each.node for victim in able for each in victim.allocations)
        more = [it for it in candidates if it not in able and any(map(layout.fit(it.job.shape).options_on, open_nodes))]
        if not more:
            return [victim for victim in candidates if victim in able]
        able.update(more)


def _breaks_a_gang(evicted: list[VictimGroup]) -> bool:
    replicas = Counter(each.job for victim in evicted for each in victim.allocations)
    return any(job.is_broken_without(count) for job, count in replicas.items())


def _subsets(victims: list[VictimGroup], max_size: int) -> Iterator[tuple[VictimGroup, ...]]:
    return (subset for size in range(max_size + 1) for subset in combinations(victims, size))
