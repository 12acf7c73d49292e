"""The sizes at which the search for victims takes a short cut, so that a large shard stays fast.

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

    def is_small(self, state: State) -> bool:
        return len(state.nodes) <= self.exhaustive_nodes and len(state.allocations) <= self.exhaustive_allocations
