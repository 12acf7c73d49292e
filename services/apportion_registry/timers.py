"""The registry's lengths of time. Those of a lease are in its `Terms`."""

from dataclasses import dataclass

from apportion_protocol.node_messages import SILENT_AFTER_S


@dataclass(frozen=True)
class Timers:
    tick_s: float = 0.5  # How often leases are checked.
    late_tick_s: float = 2  # A check that comes this long after the last shows that the registry was held up.
    silent_after_s: float = SILENT_AFTER_S  # Or less, under a short `lostAfter`.
    ask_for_timers_every_s: float = 1
    max_wait_s: float = 10  # How long a change waits for the ones before it.
    max_extending_s: float = 5  # How long a registry that is told to stop waits for the agents' next heartbeats.
    extending_poll_s: float = 0.05
    write_utilisation_every_s: float = 60


TIMERS = Timers()
