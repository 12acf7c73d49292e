"""The registry's lengths of time."""

from dataclasses import dataclass

from apportion_protocol.node_messages import LOST_AFTER_S, SILENT_AFTER_S


@dataclass(frozen=True)
class Timers:
    tick_s: float = 0.5  # How often leases are checked.
    silent_after_s: float = SILENT_AFTER_S
    lost_after_s: float = LOST_AFTER_S
    max_wait_s: float = 10  # How long a change waits for the ones before it.
    # Leases are renewed only this long after Postgres last confirmed that the process leads. After a longer freeze it
    # may have a successor, which has already declared an agent lost.
    leadership_trusted_s: float = 30
    write_utilisation_every_s: float = 60


TIMERS = Timers()
