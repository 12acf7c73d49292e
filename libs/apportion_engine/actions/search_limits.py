"""The sizes at which the searches for victims and for holds take short cuts, to keep a large shard fast.

They are values, not constants, so that tests can take each short cut on a cluster that is small enough to check.
"""

from typing import NamedTuple

from apportion_engine.model.state import State
from apportion_engine.policy.loss import lost_ms
from apportion_engine.session import Session


class SearchLimits(NamedTuple):
    exhaustive_nodes: int = 16
    exhaustive_allocations: int = 64
    """Up to both of these, a job that the ordinary search fails for also gets the exhaustive one."""

    chain_allocations: int = 256
    """Up to this, a search goes through all victims in Python, and tries chains of moves: A makes room for B, which
    makes room for the job. Above it, the sieve finds the nodes, and a job is moved only to what is free."""

    chain_nodes_with_loss: int = 16
    chain_allocations_with_loss: int = 64
    """The same, up to both of these, once stopping a replica loses work. The rules then refuse most chains."""

    unsieved_nodes: int = 16
    unsieved_groups: int = 32
    """Up to both of these and `chain_allocations`, every group gets a search, so that a first try of Apportion need not
    wait for the sieve to compile. Above any, only the groups that pass the sieve get one."""

    runs_per_sifting: int = 100_000
    """Once the sieve has looked at so many allocations, it lets through the groups that pass its cheap tests."""

    work_per_rule: int = 6400
    """In steps of `Session.work`, after how much one rule stops for this round. See `SearchBudget`."""

    hold_groups_per_round: int = 5000
    hold_searches_per_round: int = 16
    """Live, a round looks for jobs that are due a hold among so many groups, and for nodes for so many of those."""

    def needs_the_sieve(self, session: Session) -> bool:
        state = session.state
        is_tiny = len(state.nodes) <= self.unsieved_nodes and state.backlog.group_count <= self.unsieved_groups
        return not (is_tiny and self.allows_chains(session))

    def allows_chains(self, session: Session) -> bool:
        allocations = session.state.allocations.values()
        if len(allocations) > self.chain_allocations:
            return False
        is_small = (
            len(allocations) <= self.chain_allocations_with_loss
            and len(session.state.nodes) <= self.chain_nodes_with_loss
        )
        return is_small or not any(lost_ms(each, session.now_ms) for each in allocations)

    def is_small(self, state: State) -> bool:
        return len(state.nodes) <= self.exhaustive_nodes and len(state.allocations) <= self.exhaustive_allocations
