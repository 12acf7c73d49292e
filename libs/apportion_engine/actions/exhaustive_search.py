"""Searching a small shard by trial and error, where scoring's one best place for each replica is not enough.

The best place for the step may be the only place for a victim that has to move. So here the victims are chosen first,
and seats for the step and for the moved ones are then found by backtracking. A budget bounds the work.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from itertools import combinations, islice

from apportion.amounts import MILLI
from apportion_engine.actions.fit_check import Clearing
from apportion_engine.model.columns import GPU, Footprint, total
from apportion_engine.model.jobs import Allocation, Job
from apportion_engine.model.layout import Layout
from apportion_engine.model.nodes import Node
from apportion_engine.model.state import State
from apportion_engine.policy.admission import breach
from apportion_engine.policy.preemptor import Claim, Outcome, Unit
from apportion_engine.policy.victim_order import victim_order
from apportion_engine.session import Trial

_MOST_NODES = 16
_MOST_REPLICAS = 64
_MOST_CANDIDATES = 12
_MOST_MOVES = 2

_Option = tuple[Node, Footprint]


def is_small(state: State) -> bool:
    return len(state.nodes) <= _MOST_NODES and len(state.allocations) <= _MOST_REPLICAS


class Puzzle:
    """`budget` counts the victim sets and the seats that it may still try. It leaves what it finds in the trial."""

    def __init__(self, trial: Trial, budget: int) -> None:
        self._trial, self._budget = trial, budget

    def search(self, claim: Claim) -> Outcome | None:
        """The fewest losses, and then the fewest moves, among the first candidates in victim order."""
        state = self._trial.state
        if self._budget <= 0:
            return None
        self._budget -= len(state.nodes)
        state.backlog.sync()
        units = list(victim_order(state, claim, claim.reached()))
        clearing = Clearing.counted(claim.job, state.layout)
        if not clearing.would_fit(units):
            return None
        losable = [unit for unit in units if claim.grounds(claim.price, [unit]) is not None]
        units = _not_walled_in(state.layout, claim, units, losable)[:_MOST_CANDIDATES]
        losable = [unit for unit in losable if unit in units]
        if not clearing.would_fit(units):
            return None
        for lost in _subsets(losable, len(losable)):
            for moved in _subsets([unit for unit in units if unit not in lost], _MOST_MOVES):
                self._budget -= 1
                if self._budget <= 0:
                    return None
                victims = [unit for unit in units if unit in lost or unit in moved]
                if clearing.would_fit(victims) and (outcome := self.solve(claim, victims, moved)):
                    return outcome
        return None

    def solve(self, claim: Claim, victims: list[Unit], moved: Collection[Unit]) -> Outcome | None:
        """Any seats with which the claim allows just these victims. Those that are not `moved` are lost."""
        trial, job, mark = self._trial, claim.job, self._trial.mark()
        lost = [unit for unit in victims if unit not in moved]
        if job.step > _MOST_REPLICAS or _breaks_a_gang(lost):
            return None
        for unit in victims:
            trial.stop_all(unit.allocations)
        movers: dict[Job, list[Allocation]] = {}
        for unit in sorted(moved, key=lambda unit: -unit.allocations[0].footprint.gpu):
            movers.setdefault(unit.job, []).extend(unit.allocations)
        replicas = list(islice(job.idle_replicas(), job.step))
        for _ in self._seatings(job, replicas, self._options(job, ())):
            started = [job.held[replica] for replica in replicas]
            step = total(each.footprint.charge for each in started)
            if claim.permits(step, lost, moved) and self._reseat(list(movers.items())):
                new = {unit: [unit.job.held[each.replica] for each in unit.allocations] for unit in moved}
                return Outcome(started, {unit: new.get(unit, []) for unit in victims})
        trial.roll_back(mark)
        return None

    def _reseat(self, movers: list[tuple[Job, list[Allocation]]]) -> bool:
        if not movers:
            return True
        (job, old), *others = movers
        options = self._options(job, {each.node for each in old})
        return any(self._reseat(others) for _ in self._seatings(job, [each.replica for each in old], options))

    def _options(self, job: Job, homes: Collection[Node]) -> list[_Option]:
        """The nodes that it ran on come first, then those that it prefers, then the fullest."""
        layout = self._trial.state.layout
        fit = layout.fit(job.shape)
        nodes = sorted(layout.nodes, key=lambda node: (node not in homes, fit.match.ranks[node.row], node.free[GPU]))
        return [(node, footprint) for node in nodes for footprint in fit.options_on(node)]

    def _seatings(self, job: Job, replicas: list[int], options: list[_Option]) -> Iterator[None]:
        """Puts each way to seat the replicas in the trial in turn. They are alike, so none goes before the last."""
        if not replicas:
            yield
            return
        trial = self._trial
        for index, (node, footprint) in enumerate(options):
            if not node.has_room(footprint, ()) or breach(job.queue, job.preemptible, footprint.charge):
                continue
            for gpus in _device_choices(node, footprint):
                if self._budget <= 0:
                    return
                self._budget -= 1
                mark = trial.mark()
                trial.seat(trial.charge(job, footprint, replicas[0]), node, gpus)
                yield from self._seatings(job, replicas[1:], options[index:])
                trial.roll_back(mark)


def _not_walled_in(layout: Layout, claim: Claim, units: list[Unit], losable: list[Unit]) -> list[Unit]:
    """Leaves out those that must move, and can use only nodes where no GPU can come free."""
    helps_by_swapping = GPU not in dict(claim.price)
    free = {unit for unit in units if GPU not in dict(unit.charge) or (helps_by_swapping and unit.charge[1:])}
    free.update(losable)
    loose = {node for node in layout.nodes if node.free[GPU] > 0}
    while True:
        loose.update(each.node for unit in free for each in unit.allocations)
        freed = [unit for unit in units if unit not in free and any(map(layout.fit(unit.job.shape).options_on, loose))]
        if not freed:
            return [unit for unit in units if unit in free]
        free.update(freed)


def _device_choices(node: Node, footprint: Footprint) -> list[tuple[int, ...]]:
    """Devices with as much left are alike, so one of each is tried, the fullest first."""
    if 0 < footprint.share < MILLI:
        return [(node.devices.index(left),) for left in sorted(set(node.devices)) if left >= footprint.share]
    idle = tuple(islice((device for device, left in enumerate(node.devices) if left == MILLI), footprint.devices))
    return [idle] if len(idle) == footprint.devices else []


def _breaks_a_gang(lost: list[Unit]) -> bool:
    gone = Counter(each.job for unit in lost for each in unit.allocations)
    return any(0 < len(job.held) - count < job.least for job, count in gone.items())


def _subsets(units: list[Unit], most: int) -> Iterator[tuple[Unit, ...]]:
    return (subset for size in range(most + 1) for subset in combinations(units, size))
