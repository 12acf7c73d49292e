"""The agents' leases: which agents are ready, silent or lost. Time is passed in, as seconds of a monotonic clock.

    ready --10 s without a heartbeat--> silent --180 s without a heartbeat--> lost

Only a message from the agent makes its presence better, and only time or its goodbye makes it worse. So a registry that
has just started can grant every agent a fresh lease without bringing a lost one back.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from apportion_protocol.node_messages import Presence
from apportion_registry.timers import Timers

_MIN_AGENTS_FOR_AN_OUTAGE = 3


@dataclass(slots=True)
class _Lease:
    presence: Presence
    renewed_s: float
    lost_at_s: float
    leaving: bool = False


class Leases:
    def __init__(self, timers: Timers) -> None:
        self._silent_after_s, self._lost_after_s = timers.silent_after_s, timers.lost_after_s
        self._leases: dict[str, _Lease] = {}

    def grant(self, agent: str, presence: Presence, now_s: float) -> None:
        self._leases[agent] = _Lease(presence, now_s, now_s + self._lost_after_s)

    def revoke(self, agent: str) -> None:
        del self._leases[agent]

    def renew(self, agent: str, now_s: float, *, leaving: bool = False) -> None:
        self._leases[agent] = _Lease("silent" if leaving else "ready", now_s, now_s + self._lost_after_s, leaving)

    def presence(self, agent: str) -> Presence:
        return self._leases[agent].presence

    def is_live(self, agent: str, now_s: float) -> bool:
        lease = self._leases[agent]
        return lease.presence == "ready" and now_s - lease.renewed_s < self._silent_after_s

    def has_left_since(self, agent: str, time_s: float) -> bool:
        lease = self._leases[agent]
        return lease.leaving and lease.renewed_s > time_s

    def may_run_jobs(self, agent: str, now_s: float) -> bool:
        lease = self._leases[agent]
        return lease.presence != "lost" and now_s - lease.renewed_s < self._lost_after_s

    def advance(self, now_s: float) -> None:
        for lease in self._leases.values():
            if lease.presence == "ready" and now_s - lease.renewed_s >= self._silent_after_s:
                lease.presence = "silent"
        for lease in self._silent_together():
            lease.lost_at_s = now_s + self._lost_after_s
        for lease in self._leases.values():
            if now_s >= lease.lost_at_s:
                lease.presence = "lost"

    def _silent_together(self) -> list[_Lease]:
        """The leases that fell silent at about the same time as most others.

        That points to an outage of the network or of the registry, not of the machines, so they are not declared lost.
        """
        expected = [lease for lease in self._leases.values() if lease.presence != "lost" and not lease.leaving]
        if len(expected) < _MIN_AGENTS_FOR_AN_OUTAGE:
            return []
        silent = [lease for lease in expected if lease.presence == "silent"]
        renewals = sorted(lease.renewed_s for lease in silent)

        def renewed_around(time_s: float) -> int:
            window_s = self._silent_after_s
            return bisect_right(renewals, time_s + window_s) - bisect_left(renewals, time_s - window_s)

        return [lease for lease in silent if 2 * renewed_around(lease.renewed_s) > len(expected)]
