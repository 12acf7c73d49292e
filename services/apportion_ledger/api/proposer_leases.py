"""Which placement and which preemption service may propose for each shard. The others stand by."""

from apportion_protocol.log_messages import TURN_LASTS_S, Claim


class Turns:
    """A turn only spares the work of plans that cross. Every plan is rechecked, so a new ledger may start afresh."""

    def __init__(self) -> None:
        self._holders: dict[tuple[str, str], tuple[str, float]] = {}

    def grant(self, claim: Claim, now_s: float) -> bool:
        holder, until_s = self._holders.get((claim.service, claim.shard), (claim.proposer, now_s))
        if holder != claim.proposer and now_s < until_s:
            return False
        self._holders[claim.service, claim.shard] = claim.proposer, now_s + TURN_LASTS_S
        return True
