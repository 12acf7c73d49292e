"""What the ledger tells `doctor`: its release and time, and those of the processes that propose for each shard."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from apportion.messages import Query
from apportion_ledger.events.replication_log import ReplicationLog
from apportion_protocol.checkup_messages import RELEASE, Checkup, Proposer, WebhookState
from apportion_protocol.log_messages import PROPOSER_LEASE_S, LeaseRequest
from apportion_runtime.clock import Clock

_SAMPLES = 5


class _Holder(NamedTuple):
    request: LeaseRequest
    until_s: float
    ahead_ms: deque[int]


class Checkups:
    def __init__(self, log: ReplicationLog, clock: Clock) -> None:
        self._log, self._clock = log, clock
        self._holders: dict[tuple[str, str], _Holder] = {}
        self.webhooks: Callable[[], list[WebhookState]] = list

    def granted(self, request: LeaseRequest) -> None:
        last = self._holders.get(key := (request.shard, request.service))
        samples = last.ahead_ms if last and last.request.proposer == request.proposer else deque(maxlen=_SAMPLES)
        if request.now_ms is not None:
            samples.append(request.now_ms - self._clock.now_ms())
        self._holders[key] = _Holder(request, self._clock.monotonic_s() + PROPOSER_LEASE_S, samples)

    async def answer(self, _: Query) -> Checkup:
        """A request that was delayed makes its sender's clock seem behind, so the highest sample is the truest."""
        proposers: dict[str, dict[str, Proposer]] = {shard: {} for shard in self._log.heads().shards}
        for (shard, service), holder in self._holders.items():
            if shard in proposers and self._clock.monotonic_s() < holder.until_s:
                proposers[shard][service] = Proposer(holder.request.release, max(holder.ahead_ms, default=None))
        return Checkup(RELEASE, self._clock.now_ms(), proposers, self.webhooks())
