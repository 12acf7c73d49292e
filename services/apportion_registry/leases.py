"""The agents' leases: which agents are ready, silent or lost. Time is passed in, as seconds of a monotonic clock.

    ready --10 s without a heartbeat--> silent --`lostAfter` without a heartbeat--> lost

Only a message from the agent makes its presence better, and only time or its goodbye makes it worse. So a registry that
has just started can grant every agent a fresh lease without bringing a lost one back.

Leases differ in length: `lostAfter` can change, and a registry that stops adds an hour. An agent holds the last one
whose reply reached it, and the registry cannot know which that is. So it keeps to two rules:

1. A longer lease counts as soon as it is granted. Its length is stored before the agent hears of it, and the next
   registry counts that length from its own start, which needs no clock that outlasts a reboot.
2. A shorter one counts only once the agent has named its terms in a heartbeat. Each change of terms has a new id, so a
   heartbeat that was delayed cannot name them.

For example, after an orderly restart:

    the agent says   the reply   the agent is lost after
    (nothing yet)                63 minutes, from the start
    I follow A       terms B     the same, since this reply may be lost
    I follow B       terms B     3 minutes
"""

import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from apportion_protocol.node_messages import EXTENSION_S, LOST_AFTER_S, Following, Presence, Terms
from apportion_registry.timers import Timers

_MIN_AGENTS_FOR_AN_OUTAGE = 3


class Lengths(NamedTuple):
    """What the next registry must know of an agent. `longest_s` covers every lease that the agent may still hold."""

    lost_after_s: float = LOST_AFTER_S
    longest_s: float = LOST_AFTER_S


@dataclass(slots=True)
class _Lease:
    presence: Presence
    lost_after_s: float
    renewed_s: float
    silent_from_s: float  # Later than `renewed_s` by the time for which the agent could not have been heard.
    jobs_end_by_s: float  # Under any lease that the agent may hold.
    terms: Terms = field(default_factory=Terms)
    spared_until_s: float = 0  # As one of many that fell silent together.
    leaving: bool = False
    takes_extension: bool = True
    has_extension: bool = False

    @property
    def lost_at_s(self) -> float:
        return max(self.jobs_end_by_s, self.silent_from_s + self.lost_after_s)


class Leases:
    """`unsaved` has the lengths that have changed. No reply may go out before those are stored."""

    def __init__(self, timers: Timers, lengths: Mapping[str, Lengths]) -> None:
        self.unsaved: dict[str, Lengths] = {}
        self.is_extending = False
        self._silent_after_s = timers.silent_after_s
        self._leases: dict[str, _Lease] = {}
        self._lengths = dict(lengths)  # They outlast `revoke`, since the agent may not know of that.

    def grant(self, agent: str, presence: Presence, now_s: float) -> None:
        lost_after_s, longest_s = self._lengths.get(agent, Lengths())
        self._leases[agent] = _Lease(presence, lost_after_s, now_s, now_s, now_s + longest_s)

    def revoke(self, agent: str) -> None:
        del self._leases[agent]

    def set_lost_after(self, agent: str, lost_after_s: float) -> None:
        self._leases[agent].lost_after_s = lost_after_s

    def renew(self, agent: str, now_s: float, follows: Following | None, *, leaving: bool, simulated: bool) -> None:
        """An agent that `follows` no terms may be of an earlier release, which takes 3 minutes whatever it is told."""
        lease = self._leases[agent]
        lease.presence, lease.leaving = "silent" if leaving else "ready", leaving
        lease.renewed_s, lease.silent_from_s, lease.spared_until_s = now_s, now_s, 0
        lease.takes_extension = follows is not None and not leaving and not simulated
        lost_after_s = max(lease.lost_after_s, 0 if follows and not follows.has_fixed_grace else LOST_AFTER_S)
        extension_s = EXTENSION_S if self.is_extending and lease.takes_extension else 0
        if not lease.terms.id or (lease.terms.lost_after_s, lease.terms.extension_s) != (lost_after_s, extension_s):
            lease.terms = Terms(id=secrets.token_hex(8), lost_after_s=lost_after_s, extension_s=extension_s)
        is_followed = follows is not None and follows.terms == lease.terms.id
        lease.has_extension = is_followed and bool(extension_s)

        before = self._lengths.get(agent, Lengths())
        longest_s, length_s = before.longest_s, lost_after_s + extension_s
        if is_followed or now_s + length_s >= lease.jobs_end_by_s:
            longest_s, lease.jobs_end_by_s = length_s, now_s + length_s
        if (lengths := Lengths(lease.lost_after_s, longest_s)) != before:
            self._lengths[agent] = self.unsaved[agent] = lengths

    def terms(self, agent: str) -> Terms:
        return self._leases[agent].terms

    def presence(self, agent: str) -> Presence:
        return self._leases[agent].presence

    def is_live(self, agent: str, now_s: float) -> bool:
        return self._is_live(self._leases[agent], now_s)

    def has_left_since(self, agent: str, time_s: float) -> bool:
        lease = self._leases[agent]
        return lease.leaving and lease.renewed_s > time_s

    def may_run_jobs(self, agent: str, now_s: float) -> bool:
        lease = self._leases[agent]
        return lease.presence != "lost" and now_s < lease.lost_at_s

    def unusual_length_s(self, agent: str) -> float | None:
        """The length of the lease that the agent may hold, if that is more than its `lostAfter`."""
        longest_s = self._lengths.get(agent, Lengths()).longest_s
        return longest_s if longest_s > self._leases[agent].lost_after_s else None

    def lacks_extension(self, agent: str) -> bool:
        lease = self._leases[agent]
        return not (lease.has_extension or lease.leaving or lease.presence == "lost")

    def will_take_extension(self, agent: str, now_s: float) -> bool:
        return self._leases[agent].takes_extension and self.is_live(agent, now_s)

    def overlook(self, length_s: float, now_s: float) -> None:
        """The control plane was away for this long, which is no silence of the agents'."""
        for lease in self._leases.values():
            lease.silent_from_s = min(lease.silent_from_s + length_s, now_s)

    def advance(self, now_s: float) -> None:
        for lease in self._leases.values():
            if lease.presence == "ready" and not self._is_live(lease, now_s):
                lease.presence = "silent"
        for lease in self._silent_together():
            lease.spared_until_s = now_s + lease.lost_after_s
        for lease in self._leases.values():
            if now_s >= max(lease.lost_at_s, lease.spared_until_s):
                lease.presence = "lost"

    def _is_live(self, lease: _Lease, now_s: float) -> bool:
        silent_after_s = min(self._silent_after_s, lease.terms.max_silence_s)
        return lease.presence == "ready" and now_s - lease.renewed_s < silent_after_s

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
