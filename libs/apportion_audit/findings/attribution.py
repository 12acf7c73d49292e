"""Crediting the GPUs that changed hands in a dry run to the pairs, so that each GPU counts once.

The scheduler knows nothing of pairs, so this looks only at each queue's usage before and after the run. A pair's GPU
has *returned* if the starved queue gained one and the borrower lost one, as did the queues between each of them and
its subtree's top. The largest pair is credited first, and what it takes is gone for the next.

Suppose that vision and batch are paired for 12 GPUs, and that vision gained 10 while batch lost 11. Then 10 have
returned, and 1 was *diverted* to some other queue. Had batch lost only 8, then 8 would have returned, and 2 would have
come from *elsewhere*: free GPUs, or another queue.

The pairs of a GPU class go by the queues' usage in that class, and are credited first. GPUs of another class count as
from elsewhere only as far as the starved queue then no longer waits for this one.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from apportion_audit.demand import waiting_groups
from apportion_audit.findings.pairing import Match, Shortfall
from apportion_engine import Allocation, Job, Queue, State


class VictimLoss(NamedTuple):
    """`gpus` go to one pair, out of the `total` that the job loses."""

    job: Job
    gpus: int
    total: int


class Attribution:
    """The result of a run. `gained` is each queue's change in usage, and is used up as it is credited.

    `obtained` is what each queue with a shortfall gained beyond its pairs, up to what it is short of.
    """

    def __init__(
        self, state: State, gained: Counter[Queue], matches: Sequence[Match], shortfalls: Sequence[Shortfall]
    ) -> None:
        self._state, self._queues, self._gained = state, state.tree.by_name, gained
        self._waiting: dict[Queue, int] = {}  # By a class's copy of a queue: what `_take_other` has not yet counted.
        self.returned = {it: self._credit_returned(it) for it in _classes_first(matches)}
        self.elsewhere = {
            it: self._take_other(self._starved_path(it), it.gpu_class, it.gpus - returned)
            for it, returned in self.returned.items()
        }
        self._unattributed_gain = Counter[str | None]()
        for gpu_class in (None, *state.classes.trees):
            leaves = (it.in_class(gpu_class) for it in state.tree.top_down if not it.children)
            self._unattributed_gain[gpu_class] = sum(max(gained[it], 0) for it in leaves)
        self._lost = Counter({queue: -gpus for queue, gpus in gained.items()})
        deepest_first = sorted(shortfalls, key=lambda it: (not it.gpu_class, -len(self._queues[it.queue].path)))
        self.obtained = {
            it: self._take_other(self._queues[it.queue].path, it.gpu_class, it.gpus, 1) for it in deepest_first
        }

    def covered(self, match: Match) -> int:
        return self.returned[match] + self.elsewhere[match]

    def diverted(self, match: Match, max_gpus: int) -> int:
        """What the borrower lost to queues that it is not paired with. A later call does not count these again."""
        borrower = self._queues[match.borrower].in_class(match.gpu_class)
        gpus = max(min(max_gpus, self._lost[borrower], self._unattributed_gain[match.gpu_class]), 0)
        self._lost[borrower] -= gpus
        self._unattributed_gain[match.gpu_class] -= gpus
        return gpus

    def _credit_returned(self, match: Match) -> int:
        gpu_class, borrower_path = match.gpu_class, self._path(match.borrower, match.borrower_subtree)
        lost = min(-self._gained[queue.in_class(gpu_class)] for queue in borrower_path)
        gpus = self._take_gain(self._starved_path(match), gpu_class, min(match.gpus, lost))
        self._count(borrower_path, gpu_class, gpus)
        return gpus

    def _take_other(self, path: Sequence[Queue], gpu_class: str | None, max_gpus: int, depth: int | None = None) -> int:
        gpus = self._take_gain(path, gpu_class, max_gpus, depth)
        if not gpu_class or gpus == max_gpus:
            return gpus
        if (terms := path[0].in_class(gpu_class)) not in self._waiting:
            self._waiting[terms] = sum(it.gpus for it in waiting_groups(self._state, path[0], gpu_class))
        self._waiting[terms] -= (still := min(self._waiting[terms], max_gpus - gpus))
        return gpus + self._take_gain(path, None, max_gpus - gpus - still, depth)

    def _take_gain(self, path: Sequence[Queue], gpu_class: str | None, max_gpus: int, depth: int | None = None) -> int:
        """What the first `depth` queues of the path, or else all of them, have gained."""
        gpus = max(min(max_gpus, *(self._gained[queue.in_class(gpu_class)] for queue in path[:depth])), 0)
        self._count(path, gpu_class, -gpus)
        return gpus

    def _count(self, path: Sequence[Queue], gpu_class: str | None, gpus: int) -> None:
        self._gained.update({queue.in_class(each): gpus for queue in path for each in (None, gpu_class)})

    def _starved_path(self, match: Match) -> tuple[Queue, ...]:
        return self._path(match.starved, match.starved_subtree)

    def _path(self, name: str, subtree: str) -> tuple[Queue, ...]:
        return self._queues[name].up_to(self._queues[subtree])


class Baseline:
    """Each queue's usage and allocations before the dry run. Its methods compare the state with that."""

    def __init__(self, state: State) -> None:
        self._state, self._queues = state, state.tree.by_name
        self._before = {it: it.gpus_in_use for queue in state.tree.top_down for it in (queue, *queue.by_class.values())}
        self._allocations = defaultdict[Queue, list[Allocation]](list)
        for allocation in state.allocations.values():
            if not allocation.stop:
                self._allocations[allocation.job.queue].append(allocation)

    def allocations_in(self, names: Iterable[str], gpu_class: str | None = None) -> Iterator[Allocation]:
        leaves = (leaf for name in names for leaf in self._queues[name].leaves())
        return _in_class((each for leaf in leaves for each in self._allocations[leaf]), gpu_class)

    def attribute(self, matches: Sequence[Match], shortfalls: Sequence[Shortfall] = ()) -> Attribution:
        gained = Counter({queue: queue.gpus_in_use - gpus for queue, gpus in self._before.items()})
        return Attribution(self._state, gained, matches, shortfalls)

    def victims(self, returned: Mapping[Match, int]) -> dict[Match, list[VictimLoss]]:
        victims, named = {match: list[VictimLoss]() for match in returned}, Counter[tuple[Job, str | None]]()
        losses = {it: self._net_losses(*it) for it in {(match.borrower, match.gpu_class) for match in returned}}
        # The deepest borrowers go first, because a parent can name any of its children's jobs.
        for match in _classes_first(sorted(returned, key=lambda it: -len(self._queues[it.borrower].path))):
            gpus = returned[match]
            for job, lost in losses[match.borrower, match.gpu_class].most_common():
                if (taken := min(lost - named[job, match.gpu_class], gpus)) > 0:
                    victims[match].append(VictimLoss(job, taken, lost))
                    named.update({(job, each): taken for each in (None, match.gpu_class)})
                    gpus -= taken
        return victims

    def _net_losses(self, queue: str, gpu_class: str | None) -> Counter[Job]:
        """The drop in each job's GPUs. A moved job can have one too, if it asks by memory and gets larger GPUs."""
        losses = Counter[Job]()
        for each in self.allocations_in([queue], gpu_class):
            losses[each.job] += each.footprint.gpu
        kept = {job: sum(each.footprint.gpu for each in _in_class(job.active.values(), gpu_class)) for job in losses}
        return losses - Counter(kept)


def _classes_first(matches: Iterable[Match]) -> list[Match]:
    return sorted(matches, key=lambda it: not it.gpu_class)


def _in_class(allocations: Iterable[Allocation], gpu_class: str | None) -> Iterator[Allocation]:
    return (each for each in allocations if gpu_class in (None, each.node.gpu_class))
