"""What an eviction is made of: groups of victims, and a scenario that says what becomes of each."""

from typing import Literal, NamedTuple

from apportion_engine.model.columns import Charge, total
from apportion_engine.model.entities import Allocation, Job

Justification = Literal["entitlement", "quota", "queuePriority", "jobPriority", "shrink"]
"""Why a victim may be evicted: the bound that its subtree is above, a priority, or `shrinkForWaiting`."""


class VictimGroup(NamedTuple):
    """Replicas of one job that can only be stopped together.

    That is either one elastic replica, which the job runs above its minimum, or (`is_minimum`) all the rest. A job with
    `minReplicas: 2` that runs 4 is three groups: its newest replica, the next, and then its two oldest.

    For a preemptor whose claim is in a GPU class, `charge` is that of the replicas on the nodes of the class.
    """

    job: Job
    allocations: tuple[Allocation, ...]
    charge: Charge
    is_minimum: bool

    @property
    def may_start_again(self) -> bool:
        """A paused job can be evicted, but not moved."""
        return not self.job.gate


class Scenario(NamedTuple):
    """One way to start an increment.

    `victims` is in the order chosen. It gives the new allocations of a victim that is moved, and none for one that is
    evicted.
    """

    started: list[Allocation]
    victims: dict[VictimGroup, list[Allocation]]

    @property
    def charge(self) -> Charge:
        return total(allocation.footprint.charge for allocation in self.started)

    @property
    def evicted(self) -> list[VictimGroup]:
        return [victim for victim, moved_to in self.victims.items() if not moved_to]

    @property
    def moved(self) -> list[VictimGroup]:
        return [victim for victim, moved_to in self.victims.items() if moved_to]
