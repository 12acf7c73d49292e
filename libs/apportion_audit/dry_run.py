"""What the real scheduler would do about each pair, tried in a journal that is rolled back.

Normally the whole shard is run until it rests. A pair then gets what its starved queue has gained and its borrower has
lost. Every step of that looks at every queue, so in a large shard each pair is tried by itself, largest first, until a
budget is spent. The same rules decide, but the live scheduler may pick its victims from other borrowers.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion_audit.blockers import Block, Blockers
from apportion_audit.pairing import Match
from apportion_engine.allocate import allocate
from apportion_engine.columns import GPU, UNBOUNDED
from apportion_engine.evict import make_room, reclaim_between
from apportion_engine.fairshare import update_shares
from apportion_engine.holds import lift_stale_holds
from apportion_engine.jobs import Allocation, Job
from apportion_engine.queues import Queue
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.state import State
from apportion_engine.trial import Trial

_MOST_WORK_FOR_A_WHOLE_RUN = 1_000_000  # Steps, times what each may look at.
_MOST_CYCLES = 4
_STEPS_FOR_SINGLE_PAIRS = 1000


class DryRun(NamedTuple):
    reclaimable: int
    victims: Counter[Job]
    blocks: list[Block]


def runs_whole(state: State, matches: Sequence[Match]) -> bool:
    steps = sum(map(len, state.backlog.by_leaf.values())) + sum(match.gpus for match in matches) // MILLI
    return steps * (len(state.allocations) + 2 * len(state.backlog.running)) <= _MOST_WORK_FOR_A_WHOLE_RUN


def dry_run(state: State, matches: Sequence[Match], now_ms: int, whole: bool) -> list[DryRun | None]:
    """One for each match, or None if it was not tried. The state is left as it was."""
    update_shares(state)
    before = {queue: queue.allocated[GPU] for queue in state.tree.top_down}
    with Trial(state, now_ms) as trial:
        scorer = Scorer(state, "cpu", wait_for_room=True)
        tried = _run_shard(trial, scorer, matches) if whole else _run_pairs(trial, scorer, matches)
        results = _Outcome(state, before, now_ms).of(matches[:tried])
    return [*results, *[None] * (len(matches) - tried)]


def _run_shard(trial: Trial, scorer: Scorer, matches: Sequence[Match]) -> int:
    list(lift_stale_holds(trial))
    for _ in range(_MOST_CYCLES):
        allocate(trial, scorer, UNBOUNDED)
        if not list(make_room(trial, scorer)):
            break
    return len(matches)


def _run_pairs(trial: Trial, scorer: Scorer, matches: Sequence[Match]) -> int:
    """Returns how many were tried. The pair that spends the last of the budget is still finished."""
    queues, steps_left = trial.state.tree.by_name, _STEPS_FOR_SINGLE_PAIRS
    trial.reserving = True
    for number, match in enumerate(matches):
        if steps_left <= 0:
            return number
        starved = queues[match.starved]
        takers, givers, goal = starved.leaves(), queues[match.borrower].leaves(), starved.allocated[GPU] + match.gpus
        steps_left -= len(takers) + len(givers)
        for _ in islice(reclaim_between(trial, scorer, takers, givers), match.gpus):
            steps_left -= 1
            if starved.allocated[GPU] >= goal:
                break
    return len(matches)


class _Outcome:
    """Shares out the gains and losses of a trial among the pairs."""

    def __init__(self, state: State, before: dict[Queue, int], now_ms: int) -> None:
        self._queues = state.tree.by_name
        self._gained = Counter({queue: queue.allocated[GPU] - gpus for queue, gpus in before.items()})
        self._ran = defaultdict[Queue, list[Allocation]](list)
        for allocation in state.allocations.values():
            if allocation.footprint.gpu and not allocation.stop:
                self._ran[allocation.job.queue].append(allocation)
        self._lost: dict[Queue, Counter[Job]] = {}
        self._blockers = Blockers(state, self._ran, now_ms)

    def of(self, matches: Sequence[Match]) -> list[DryRun]:
        returned = {match: self._settle(match) for match in matches}
        # A parent could name any of its children's jobs, so they choose first.
        deepest_first = sorted(matches, key=lambda it: -len(self._queues[it.borrower].path))
        victims = {it: self._victims(self._queues[it.borrower], returned[it]) for it in deepest_first}
        return [DryRun(returned[it], victims[it], self._blocks(it, returned[it])) for it in matches]

    def _settle(self, match: Match) -> int:
        ours, theirs = self._path(match.starved, match.ours), self._path(match.borrower, match.theirs)
        gained, lost = (self._gained[queue] for queue in ours), (-self._gained[queue] for queue in theirs)
        gpus = max(min(match.gpus, *gained, *lost), 0)
        self._gained.subtract(dict.fromkeys(ours, gpus))
        self._gained.update(dict.fromkeys(theirs, gpus))
        return gpus

    def _path(self, name: str, branch: str) -> tuple[Queue, ...]:
        path = self._queues[name].path
        return path[: path.index(self._queues[branch]) + 1]

    def _blocks(self, match: Match, returned: int) -> list[Block]:
        starved, borrower = self._queues[match.starved], self._queues[match.borrower]
        elsewhere = max(min(match.gpus - returned, self._gained[starved]), 0)
        self._gained.subtract(dict.fromkeys(self._path(match.starved, match.ours), elsewhere))
        blocks = [Block("otherRoom", elsewhere)] if elsewhere else []
        return [*blocks, *self._blockers.of(starved, borrower, match.gpus - returned - elsewhere)]

    def _victims(self, borrower: Queue, gpus: int) -> Counter[Job]:
        victims = Counter[Job]()
        for leaf in borrower.leaves():
            if leaf not in self._lost:
                self._lost[leaf] = _net_losses(self._ran[leaf])
            for job, lost in self._lost[leaf].most_common():
                if taken := min(lost, gpus):
                    victims[job] = taken
                    self._lost[leaf][job] -= taken
                    gpus -= taken
        return victims


def _net_losses(ran: list[Allocation]) -> Counter[Job]:
    """A job that moves to larger devices, and asks by memory, loses GPUs too."""
    losses = Counter[Job]()
    for each in ran:
        losses[each.job] += each.footprint.gpu
    return losses - Counter({job: sum(each.footprint.gpu for each in job.held.values()) for job in losses})
