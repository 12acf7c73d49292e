"""The agents' leases: who is ready, silent or lost. Time is passed in, as seconds of a monotonic clock.

Only a word from the agent makes its presence better, and only time makes it worse. So a registry that has just started
can give every agent a fresh lease without bringing a lost one back.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass

from apportion_protocol.node_messages import LOST_AFTER_S, SILENT_AFTER_S, Presence

_FEWEST_FOR_SUSPICION = 3


@dataclass(slots=True)
class _Lease:
    presence: Presence
    heard_s: float
    lost_at_s: float
    leaving: bool = False


class Leases:
    def __init__(self) -> None:
        self._leases: dict[str, _Lease] = {}

    def grant(self, agent: str, presence: Presence, now_s: float) -> None:
        self._leases[agent] = _Lease(presence, now_s, now_s + LOST_AFTER_S)

    def revoke(self, agent: str) -> None:
        del self._leases[agent]

    def hear(self, agent: str, now_s: float, *, leaving: bool = False) -> None:
        self._leases[agent] = _Lease("silent" if leaving else "ready", now_s, now_s + LOST_AFTER_S, leaving)

    def presence(self, agent: str) -> Presence:
        return self._leases[agent].presence

    def is_live(self, agent: str, now_s: float) -> bool:
        lease = self._leases[agent]
        return lease.presence == "ready" and now_s - lease.heard_s < SILENT_AFTER_S

    def has_left_since(self, agent: str, time_s: float) -> bool:
        lease = self._leases[agent]
        return lease.leaving and lease.heard_s > time_s

    def may_run_jobs(self, agent: str, now_s: float) -> bool:
        lease = self._leases[agent]
        return lease.presence != "lost" and now_s - lease.heard_s < LOST_AFTER_S

    def advance(self, now_s: float) -> None:
        for lease in self._leases.values():
            if lease.presence == "ready" and now_s - lease.heard_s >= SILENT_AFTER_S:
                lease.presence = "silent"
        for lease in self._silent_together():
            lease.lost_at_s = now_s + LOST_AFTER_S
        for lease in self._leases.values():
            if now_s >= lease.lost_at_s:
                lease.presence = "lost"

    def _silent_together(self) -> list[_Lease]:
        """Those that fell silent at about the same time as most agents, which is more likely the registry's fault."""
        expected = [lease for lease in self._leases.values() if lease.presence != "lost" and not lease.leaving]
        if len(expected) < _FEWEST_FOR_SUSPICION:
            return []
        silent = [lease for lease in expected if lease.presence == "silent"]
        heard = sorted(lease.heard_s for lease in silent)

        def heard_around(time_s: float) -> int:
            return bisect_right(heard, time_s + SILENT_AFTER_S) - bisect_left(heard, time_s - SILENT_AFTER_S)

        return [lease for lease in silent if 2 * heard_around(lease.heard_s) > len(expected)]
