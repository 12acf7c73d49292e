"""The regimes of the search for victims, each with its limits lowered so that a small cluster is in it.

As a shard grows, the engine takes one short cut after another (`actions/search_limits.py`). So each regime here has the
short cuts of those above it:

    regime          a real shard is in it                     what changes
    exhaustive      up to 16 nodes and 64 allocations
    greedy          above 64 allocations                      no exhaustive search
    sieved          above 16 nodes or 32 pending groups       only the groups that pass the sieve get a search
    no-chains       above 256 allocations                     the sieve finds the nodes; no chains of moves are tried
    live            with a deep backlog                       the search budget and the hold windows cut a round short
"""

from typing import NamedTuple

from apportion_engine import Mode, Scheduler
from apportion_engine.actions.search_limits import SearchLimits


class Regime(NamedTuple):
    """Only the exhaustive search rules out a needless victim. Elsewhere they are counted, and tests bound the rate."""

    name: str
    limits: SearchLimits = SearchLimits()
    allows_needless_victims: bool = True
    is_live: bool = False

    def __str__(self):
        return self.name

    def scheduler(self, state, mode):
        """A live regime stands in for the simulated mode. `plan` has the same budget, and keeps its own mode."""
        if not self.is_live:
            return Scheduler(state, mode, limits=self.limits)
        return LiveScheduler(state, Mode.LIVE if mode is Mode.SIMULATED else mode, self.limits)


EXHAUSTIVE = Regime("exhaustive", allows_needless_victims=False)
GREEDY = Regime("greedy", EXHAUSTIVE.limits._replace(exhaustive_nodes=-1, exhaustive_allocations=-1))
SIEVED = Regime("sieved", GREEDY.limits._replace(unsieved_groups=-1))
NO_CHAINS = Regime("no-chains", SIEVED.limits._replace(chain_allocations=-1))
_TINY = {"runs_per_sifting": -1, "work_per_rule": 1, "hold_searches_per_round": 1, "hold_groups_per_round": 3}
LIVE = Regime("live", NO_CHAINS.limits._replace(**_TINY), is_live=True)
REGIMES = [EXHAUSTIVE, GREEDY, SIEVED, NO_CHAINS, LIVE]

# For really large clusters, which get into each regime by their size.
AS_SHIPPED = Regime("as shipped")
AS_SHIPPED_LIVE = Regime("as shipped, live", is_live=True)


class LiveScheduler(Scheduler):
    """Runs rounds of preemption until one decides something or every job has had its turn, as the service would.

    In the regime `LIVE`, a rule ends after its first job, and a round looks for a hold for only one job.
    """

    def __init__(self, state, mode, limits):
        super().__init__(state, mode, limits=limits)
        self.rounds_cut_short = 0

    def preemption_round(self, now_ms):
        # A sweep that began before the last change leaves out the keys that failed then, so a second one is needed.
        for _ in range(2 * self.state.backlog.group_count + 2):
            if (decisions := self.one_round(now_ms)) or not self.has_unsearched_jobs:
                return decisions
        raise AssertionError("the sweeps do not end")

    def one_round(self, now_ms):
        decisions = super().preemption_round(now_ms)
        self.rounds_cut_short += self.has_unsearched_jobs
        return decisions
