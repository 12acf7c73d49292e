"""What the real scheduler would do for the starved, now and as minimum runtimes end, in a journal that is rolled back.

Normally the whole shard is run until it rests. Every step of that looks at every queue, so in a large shard only the
largest pairs are tried, each by itself. The same rules decide, but live, other queues may come first or lose instead.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion_audit.findings.blockers import Block, Blockers
from apportion_audit.findings.pairing import Match
from apportion_audit.findings.transfers import Loss, Transfers
from apportion_engine import GPU_COLUMN, Allocation, State, WhatIf

_MOST_WORK_FOR_A_WHOLE_RUN = 1_000_000  # Steps, times what each may look at.
_STEPS_FOR_SINGLE_PAIRS = 1000
_MOST_LATER_RUNS = 8


class PairRun(NamedTuple):
    reclaimable: int
    victims: list[Loss]
    blocks: list[Block]
    alone: bool


class DryRun(NamedTuple):
    """A pair or a queue that was not tried is left out."""

    pairs: dict[Match, PairRun]
    unpaired: dict[str, int]


def runs_whole(state: State, starved_gpus: int) -> bool:
    steps = sum(map(len, state.backlog.by_leaf.values())) + starved_gpus // MILLI
    return steps * (len(state.allocations) + 2 * len(state.backlog.running)) <= _MOST_WORK_FOR_A_WHOLE_RUN


def dry_run(state: State, matches: Sequence[Match], unpaired: Mapping[str, int], now_ms: int, whole: bool) -> DryRun:
    """The state is left as it was."""
    tried = matches if whole else _affordable(state, matches)
    transfers, due = Transfers(state), Counter({match: match.gpus for match in tried})
    with WhatIf(state, now_ms) as what_if:

        def run() -> None:
            return what_if.run_shard() if whole else _run_pairs(what_if, due)

        run()
        now = last = transfers.shared_among(tried)
        victims, given = transfers.victims(now.returned), now.give(unpaired if whole else {})
        until_ms = dict[Match, int]()
        rivals = state.allocations.values() if whole else transfers.ran_in({it.borrower for it in tried})
        for later_ms in _some_of(runtime_ends_ms(rivals, now_ms)):
            if all(last.covered(it) == it.gpus for it in tried):
                break
            what_if.advance_to(later_ms)
            run()
            before, last = last, transfers.shared_among(tried)
            until_ms |= {it: later_ms for it in tried if last.covered(it) > before.covered(it)}
        blockers, pairs = Blockers(what_if, transfers), {}
        for it in tried:
            later = max(last.covered(it) - now.covered(it), 0)
            blocks = [Block("otherRoom", now.elsewhere[it]), Block("minRuntime", later, until_ms.get(it))]
            blocks += blockers.of(it, it.gpus - now.covered(it) - later, last)
            pairs[it] = PairRun(now.returned[it], victims[it], [each for each in blocks if each.gpus], not whole)
    return DryRun(pairs, given)


def runtime_ends_ms(allocations: Iterable[Allocation], now_ms: int) -> list[int]:
    """When the minimum runtimes that protect any of these end, in order."""
    ends_ms = {each.protected_until_ms for each in allocations if each.job.record.preemptible}
    return sorted(end_ms for end_ms in ends_ms if end_ms > now_ms)


def _some_of(times_ms: list[int]) -> list[int]:
    """Evenly spaced, and always the last."""
    return times_ms[:: -1 - (len(times_ms) - 1) // _MOST_LATER_RUNS][::-1] if times_ms else []


def _affordable(state: State, matches: Sequence[Match]) -> Sequence[Match]:
    """The pair that spends the last of the budget is still tried."""
    queues = state.tree.by_name
    steps = (len(queues[it.starved].leaves()) + len(queues[it.borrower].leaves()) + it.gpus // MILLI for it in matches)
    return matches[: 1 + len(list(takewhile(lambda spent: spent < _STEPS_FOR_SINGLE_PAIRS, accumulate(steps))))]


def _run_pairs(what_if: WhatIf, due: Counter[Match]) -> None:
    """Takes what each pair gets off what it is `due`."""
    queues = what_if.state.tree.by_name
    for match in +due:
        starved = queues[match.starved]
        goal = starved.allocated[GPU_COLUMN] + due[match]
        for _ in islice(what_if.reclaim_between(starved.leaves(), queues[match.borrower].leaves()), due[match]):
            if starved.allocated[GPU_COLUMN] >= goal:
                break
        due[match] = goal - starved.allocated[GPU_COLUMN]
