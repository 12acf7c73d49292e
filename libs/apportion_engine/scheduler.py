"""One round of each proposer. A round reads the state and leaves it as it was."""

from itertools import chain, islice

from msgspec.structs import replace

from apportion_engine.actions.allocate import allocate, reseat
from apportion_engine.actions.evict import make_room
from apportion_engine.actions.search_budget import Sweep
from apportion_engine.model.decisions import Decision, Victim
from apportion_engine.model.state import State
from apportion_engine.policy.fairshare import update_shares
from apportion_engine.policy.holds import lift_stale_holds, new_holds
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.session import Trial

MOST_REPLICAS_PER_ROUND = 1000
MOST_EVICTING_STEPS_PER_ROUND = 200
_GROUPS_PER_ROUND, _LARGEST_ROUND = 5000, 5


def placement_round(state: State, scorer: Scorer, now_ms: int) -> list[Decision]:
    with Trial(state, now_ms) as trial:
        if decisions := list(reseat(trial, scorer)):
            return decisions
        # Lining up many groups costs as much as a small round, so a deep backlog gets larger ones.
        groups = sum(map(len, state.backlog.by_shape.values()))
        return allocate(trial, scorer, MOST_REPLICAS_PER_ROUND * min(1 + groups // _GROUPS_PER_ROUND, _LARGEST_ROUND))


def preemption_round(
    state: State, scorer: Scorer, now_ms: int, *, ticks: bool = True, sweep: Sweep | None = None
) -> list[Decision]:
    """Nothing is disturbed for a job that will fit anyway, so placement's work is first assumed to be done.

    The scorer must be one that waits for room. A caller that `ticks` comes back every second, so the search for holds
    is spread over its rounds.
    """
    update_shares(state)
    with Trial(state, now_ms) as trial:
        assumed = allocate(trial, scorer, MOST_REPLICAS_PER_ROUND)
        if sum(len(decision.seats) for decision in assumed) >= MOST_REPLICAS_PER_ROUND:
            return []
        trial.reserving = True
        decisions = list(
            islice(chain(lift_stale_holds(trial), make_room(trial, scorer, sweep)), MOST_EVICTING_STEPS_PER_ROUND)
        )
        if len(decisions) < MOST_EVICTING_STEPS_PER_ROUND:
            victims = {victim.job for decision in decisions for victim in decision.victims}
            decisions += islice(new_holds(trial, victims, ticks), MOST_EVICTING_STEPS_PER_ROUND - len(decisions))
    # An assumed replica that became a victim need not be stopped: holding its room keeps it from starting.
    return [replace(each, victims=tuple(v for v in each.victims if _runs(state, v))) for each in decisions]


def _runs(state: State, victim: Victim) -> bool:
    return all(replica in state.jobs[victim.job].held for replica, _ in victim.replicas)
