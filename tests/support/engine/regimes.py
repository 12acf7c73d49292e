"""The regimes of the search for victims, each with its limits lowered so that a small cluster is in it.

As a shard grows, the engine takes one short cut after another (`actions/search_limits.py`). So each regime here has the
short cuts of those above it:

    regime          a real shard is in it                     what changes
    exhaustive      up to 16 nodes and 64 allocations
    greedy          above either                              no exhaustive search
    no-chains       above 256 allocations                     consolidation tries no chains of moves
    prefiltered     above 500 pending groups                  each rule first drops groups that cannot use it
    live            in the services, with a deep backlog      the search budget and the hold windows cut a round short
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
        """`mode` applies unless the regime is live."""
        return LiveScheduler(state, self.limits) if self.is_live else Scheduler(state, mode, limits=self.limits)


EXHAUSTIVE = Regime("exhaustive", allows_needless_victims=False)
GREEDY = Regime("greedy", EXHAUSTIVE.limits._replace(exhaustive_nodes=-1, exhaustive_allocations=-1))
NO_CHAINS = Regime("no-chains", GREEDY.limits._replace(chain_allocations=-1))
PREFILTERED = Regime("prefiltered", NO_CHAINS.limits._replace(unfiltered_groups=0))
_TINY = {"visits_per_round": 0, "min_failures_per_round": 1, "hold_searches_per_round": 1, "hold_groups_per_round": 3}
LIVE = Regime("live", PREFILTERED.limits._replace(**_TINY), is_live=True)
REGIMES = [EXHAUSTIVE, GREEDY, NO_CHAINS, PREFILTERED, LIVE]

# For really large clusters, which get into each regime by their size.
AS_SHIPPED = Regime("as shipped")
AS_SHIPPED_LIVE = Regime("as shipped, live", is_live=True)


class LiveScheduler(Scheduler):
    """Runs rounds of preemption until one decides something or every job has had its turn, as the service would.

    In the regime `LIVE`, a rule ends at its first failed search, and a round looks for a hold for only one job.
    """

    def __init__(self, state, limits):
        super().__init__(state, Mode.LIVE, limits=limits)
        self.rounds_cut_short = 0

    def preemption_round(self, now_ms):
        # A sweep that began before the last change leaves out the keys that failed then, so a second one is needed.
        sweeps_left = 1 + self.has_unsearched_jobs
        # The rules sweep each by itself, and need not ever end in the same round.
        for _ in range(2 * sum(1 for _ in self.state.backlog.groups()) + 2):
            decisions = self.one_round(now_ms)
            sweeps_left -= not self.has_unsearched_jobs
            if decisions or not sweeps_left:
                return decisions
        return []

    def one_round(self, now_ms):
        decisions = super().preemption_round(now_ms)
        self.rounds_cut_short += self.has_unsearched_jobs
        return decisions
