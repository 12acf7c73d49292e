"""Which placement and which preemption service may propose for each shard. The others stand by."""

from apportion_protocol.log_messages import PROPOSER_LEASE_S, LeaseRequest


class ProposerLeases:
    """A lease only saves the work of conflicting plans. Every plan is rechecked, so leases need not be stored."""

    def __init__(self, lease_s: float = PROPOSER_LEASE_S) -> None:
        self._lease_s = lease_s
        self._holders: dict[tuple[str, str], tuple[str, float]] = {}

    def grant(self, request: LeaseRequest, now_s: float) -> bool:
        holder, until_s = self._holders.get((request.service, request.shard), (request.proposer, now_s))
        if holder != request.proposer and now_s < until_s:
            return False
        self._holders[request.service, request.shard] = request.proposer, now_s + self._lease_s
        return True
