"""The start of a replay on really large generated clusters, live and with the search limits as shipped.

The checker follows every moment. Each test checks that its replay was past the limit that it is named for.
"""

from random import Random
from unittest.mock import patch

import pytest

from apportion_engine.actions import hold
from apportion_engine.actions.search_limits import SearchLimits
from tests.support.engine.clusters import large_cluster
from tests.support.engine.regimes import AS_SHIPPED_LIVE
from tests.support.sweep import IS_LONG_RUN, seeds
from tests.support.timed.replays import CheckedReplay
from tests.support.timed.timelines import eventful, with_times

LIMITS = AS_SHIPPED_LIVE.limits


def replay_of(seed, nodes, pending):
    random = Random(seed)
    timeline = eventful(large_cluster(random, nodes, pending), random)
    timeline.cluster["shards"][0]["holdAfter"] = 10
    return CheckedReplay(timeline, AS_SHIPPED_LIVE)


def test_too_large_for_the_exhaustive_search():
    replay = replay_of(0, nodes=24, pending=10)
    assert len(replay.state.nodes) > LIMITS.exhaustive_nodes
    assert LIMITS.exhaustive_allocations < len(replay.state.allocations) <= LIMITS.chain_allocations
    assert replay.play(until_ms=300_000).checker.counts["starts after a wait for victims"]


def test_too_many_allocations_for_chains_of_moves_and_too_many_jobs_for_one_hold_window():
    replay, due, candidates = replay_of(1, nodes=130, pending=100), [], hold._candidates

    def count_due_jobs(session, tools, victims, is_live):
        due.append(len(candidates(session, tools, victims, is_live=False)))
        return candidates(session, tools, victims, is_live)

    with patch.object(hold, "_candidates", count_due_jobs):
        counts = replay.play(until_ms=12_000).checker.counts
    assert len(replay.state.allocations) > LIMITS.chain_allocations
    assert max(due) > SearchLimits().hold_searches_per_round
    assert counts["holds"]
    assert counts["starts after a wait for victims"]


@pytest.mark.parametrize("seed", seeds(0) or [1])
def test_time_limits_ages_and_reservations_with_too_many_allocations_for_chains_of_moves(seed):
    random = Random(seed)
    timeline = with_times(eventful(large_cluster(random, nodes=130, pending=40), random), random)
    timeline.cluster["shards"][0]["holdAfter"] = 10
    replay = CheckedReplay(timeline, AS_SHIPPED_LIVE)
    is_large = len(replay.state.allocations) > LIMITS.chain_allocations
    counts = replay.play(until_ms=20_000).checker.counts
    assert IS_LONG_RUN or (is_large and counts["timed holds"])


def test_hundreds_of_pending_groups():
    counts = replay_of(3, nodes=130, pending=600).play(until_ms=1000).checker.counts
    assert counts["starts after a wait for victims"]
