"""The sizes at which the searches for victims and for holds take short cuts, to keep a large shard fast.

They are values, not constants, so that tests can take each short cut on a cluster that is small enough to check.
"""

from typing import NamedTuple

from apportion_engine.model.state import State


class SearchLimits(NamedTuple):
    exhaustive_nodes: int = 16
    exhaustive_allocations: int = 64
    """Up to both of these, a job that the ordinary search fails for also gets the exhaustive one."""

    chain_allocations: int = 256
    """Up to this, consolidation tries chains of moves: A makes room for B, which makes room for the job."""

    unfiltered_groups: int = 500
    """With more groups of waiting jobs, each rule first drops those that cannot use it. See `eligibility.prefilter`."""

    visits_per_round: int = 200_000
    """Live, how many allocations the failed searches of one rule may look at in a round. See `SearchBudget`."""

    min_failures_per_round: int = 4
    """Live, how many searches one rule may fail in a round, however many allocations there are."""

    hold_groups_per_round: int = 5000
    hold_searches_per_round: int = 16
    """Live, a round looks for jobs that are due a hold among so many groups, and for nodes for so many of those."""

    def is_small(self, state: State) -> bool:
        return len(state.nodes) <= self.exhaustive_nodes and len(state.allocations) <= self.exhaustive_allocations
