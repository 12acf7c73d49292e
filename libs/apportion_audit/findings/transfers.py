"""What queues and jobs have gained and lost in a trial, shared out among the pairs so that each GPU counts once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from apportion_audit.findings.pairing import Match
from apportion_engine import GPU_COLUMN, Allocation, Job, Queue, State


class Loss(NamedTuple):
    """A job's GPUs that go to one pair, and all that it loses."""

    job: Job
    gpus: int
    in_all: int


class Shares:
    """`returned` is what a pair's starved queue gained and its borrower lost. `elsewhere` is its further gain."""

    def __init__(self, queues: Mapping[str, Queue], gained: Counter[Queue], matches: Sequence[Match]) -> None:
        self._queues, self._gained = queues, gained
        self.returned = {it: self._settle(it) for it in matches}
        self.elsewhere = {it: self._take(self._ours(it), it.gpus - self.returned[it]) for it in matches}
        self._to_others = sum(max(gpus, 0) for queue, gpus in gained.items() if not queue.children)

    def covered(self, match: Match) -> int:
        return self.returned[match] + self.elsewhere[match]

    def give(self, lacking: Mapping[str, int]) -> dict[str, int]:
        """What these queues have gained beyond their pairs."""
        gained, given = self._gained.copy(), dict[str, int]()
        for queue in sorted((self._queues[name] for name in lacking), key=lambda it: -len(it.path)):
            given[queue.name] = max(min(lacking[queue.name], gained[queue]), 0)
            gained.subtract(dict.fromkeys(queue.path, given[queue.name]))
        return given

    def diverted(self, match: Match, most: int) -> int:
        """What its borrower has lost to queues that it is not paired with."""
        borrower = self._queues[match.borrower]
        gpus = max(min(most, -self._gained[borrower], self._to_others), 0)
        self._gained[borrower] += gpus
        self._to_others -= gpus
        return gpus

    def _settle(self, match: Match) -> int:
        theirs = self._path(match.borrower, match.theirs)
        gpus = self._take(self._ours(match), min(match.gpus, *(-self._gained[queue] for queue in theirs)))
        self._gained.update(dict.fromkeys(theirs, gpus))
        return gpus

    def _take(self, path: Sequence[Queue], most: int) -> int:
        gpus = max(min(most, *(self._gained[queue] for queue in path)), 0)
        self._gained.subtract(dict.fromkeys(path, gpus))
        return gpus

    def _ours(self, match: Match) -> tuple[Queue, ...]:
        return self._path(match.starved, match.ours)

    def _path(self, name: str, branch: str) -> tuple[Queue, ...]:
        return self._queues[name].up_to(self._queues[branch])


class Transfers:
    """Make it before the trial."""

    def __init__(self, state: State) -> None:
        self._queues = state.tree.by_name
        self._before = {queue: queue.allocated[GPU_COLUMN] for queue in state.tree.top_down}
        self._ran = defaultdict[Queue, list[Allocation]](list)
        for allocation in state.allocations.values():
            if not allocation.stop:
                self._ran[allocation.job.queue].append(allocation)

    def ran_in(self, names: Iterable[str]) -> Iterator[Allocation]:
        return (each for name in names for leaf in self._queues[name].leaves() for each in self._ran[leaf])

    def shared_among(self, matches: Sequence[Match]) -> Shares:
        gained = Counter({queue: queue.allocated[GPU_COLUMN] - gpus for queue, gpus in self._before.items()})
        return Shares(self._queues, gained, matches)

    def victims(self, returned: Mapping[Match, int]) -> dict[Match, list[Loss]]:
        victims, named = {match: list[Loss]() for match in returned}, Counter[Job]()
        losses = {name: _net_losses(self.ran_in([name])) for name in {it.borrower for it in returned}}
        # A parent could name any of its children's jobs, so they choose first.
        for match in sorted(returned, key=lambda it: -len(self._queues[it.borrower].path)):
            gpus = returned[match]
            for job, lost in losses[match.borrower].most_common():
                if taken := min(lost - named[job], gpus):
                    victims[match].append(Loss(job, taken, lost))
                    named[job] += taken
                    gpus -= taken
        return victims


def _net_losses(ran: Iterable[Allocation]) -> Counter[Job]:
    """A job that moves to larger devices, and asks by memory, loses GPUs too."""
    losses = Counter[Job]()
    for each in ran:
        losses[each.job] += each.footprint.gpu
    return losses - Counter({job: sum(each.footprint.gpu for each in job.active.values()) for job in losses})
