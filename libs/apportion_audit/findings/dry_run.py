"""What the real scheduler would do for the starved queues. It runs inside a `WhatIf`, which undoes everything.

The first run is at the present time. Then the clock moves on to the ends of minimum runtimes, with a run at each, until
every pair is covered. `blockers` explains whatever is still missing. For a pair of 12 GPUs:

    now           8 have come back     reclaimable: 8
    in 40 min     11 have come back    minRuntime: 3, for another 40 min
    after that    no more come back    blockers says why for the last 1

Normally the whole shard is run. Each step of that looks at every queue, so in a large shard only the largest pairs are
tried, one at a time. The same rules decide, but in the real cluster other queues may come first, or lose instead.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from apportion.amounts import MILLI
from apportion_audit.findings.attribution import Baseline, VictimLoss
from apportion_audit.findings.blockers import BlockedGpus, BlockerFinder
from apportion_audit.findings.pairing import Match, Shortfall
from apportion_audit.min_runtimes import possible_ends_ms
from apportion_engine import Allocation, State, WhatIf

_MAX_WORK_FOR_A_WHOLE_RUN = 1_000_000  # Scheduling steps, times the allocations and queues that each may look at.
_STEPS_FOR_SINGLE_PAIRS = 1000
_MAX_LATER_RUNS = 8


class PairRun(NamedTuple):
    """`was_alone` says that the pair was tried by itself, and not in a run of the whole shard."""

    reclaimable: int
    victims: list[VictimLoss]
    blocked: list[BlockedGpus]
    was_alone: bool


class DryRun(NamedTuple):
    """`unpaired` is what each starved queue without a borrower got. What was not tried is left out of both."""

    pairs: dict[Match, PairRun]
    unpaired: dict[Shortfall, int]


def can_run_whole(state: State, starved_gpus: int) -> bool:
    steps = sum(map(len, state.backlog.by_leaf.values())) + starved_gpus // MILLI
    return steps * (len(state.allocations) + 2 * len(state.backlog.running)) <= _MAX_WORK_FOR_A_WHOLE_RUN


def dry_run(state: State, matches: Sequence[Match], unpaired: Sequence[Shortfall], now_ms: int, whole: bool) -> DryRun:
    """The state is left as it was."""
    tried = matches if whole else _within_budget(state, matches)
    baseline, due = Baseline(state), Counter({match: match.gpus for match in tried})
    with WhatIf(state, now_ms) as what_if:

        def run() -> None:
            return what_if.run_shard() if whole else _run_pairs(what_if, due)

        run()
        now = last = baseline.attribute(tried, unpaired if whole else ())
        victims = baseline.victims(now.returned)
        blockers, until_ms = BlockerFinder(what_if, baseline, now_ms), dict[Match, int]()
        soon = {it: blockers.awaiting_ends(it, it.gpus - now.covered(it)) for it in tried}
        possible_victims = (
            state.allocations.values() if whole else baseline.allocations_in({it.borrower for it in tried})
        )
        for later_ms in _sample(runtime_ends_ms(state, possible_victims, now_ms)):
            if all(last.covered(it) + soon[it] >= it.gpus for it in tried):
                break
            what_if.advance_to(later_ms)
            run()
            before, last = last, baseline.attribute(tried)
            until_ms |= {it: later_ms for it in tried if last.covered(it) > before.covered(it)}
        pairs = {}
        for it in tried:
            later = max(last.covered(it) - now.covered(it) - soon[it], 0)
            blocked = [BlockedGpus("otherRoom", now.elsewhere[it]), BlockedGpus("minRuntime", later, until_ms.get(it))]
            blocked += [BlockedGpus("knownEnds", soon[it])]
            blocked += blockers.of(it, it.gpus - now.covered(it) - soon[it] - later, last)
            pairs[it] = PairRun(now.returned[it], victims[it], [each for each in blocked if each.gpus], not whole)
    return DryRun(pairs, now.obtained)


def runtime_ends_ms(state: State, allocations: Iterable[Allocation], now_ms: int) -> list[int]:
    """When the minimum runtimes that protect any of these end, in order."""
    ends_ms = {end for each in allocations if each.job.record.preemptible for end in possible_ends_ms(state, each)}
    return sorted(end_ms for end_ms in ends_ms if end_ms > now_ms)


def _sample(times_ms: list[int]) -> list[int]:
    """At most `_MAX_LATER_RUNS` of the times, evenly spaced, and always the last one."""
    return times_ms[:: -1 - (len(times_ms) - 1) // _MAX_LATER_RUNS][::-1] if times_ms else []


def _within_budget(state: State, matches: Sequence[Match]) -> Sequence[Match]:
    """The first pairs, up to and including the one that uses up the budget of steps."""
    queues = state.tree.by_name
    steps = (len(queues[it.starved].leaves()) + len(queues[it.borrower].leaves()) + it.gpus // MILLI for it in matches)
    return matches[: 1 + len(list(takewhile(lambda spent: spent < _STEPS_FOR_SINGLE_PAIRS, accumulate(steps))))]


def _run_pairs(what_if: WhatIf, due: Counter[Match]) -> None:
    """Reclaim for each pair by itself, and subtract what it gets from `due`."""
    queues = what_if.state.tree.by_name
    for match in +due:
        leaves, starved = queues[match.starved].leaves(), queues[match.starved].in_class(match.gpu_class)
        goal = starved.gpus_in_use + due[match]
        for _ in islice(what_if.reclaim_between(leaves, queues[match.borrower].leaves()), due[match]):
            if starved.gpus_in_use >= goal:
                break
        due[match] = goal - starved.gpus_in_use
