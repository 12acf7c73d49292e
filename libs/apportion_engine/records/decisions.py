"""What placement and preemption propose. The ledger accepts or refuses each decision whole."""

from typing import Literal

from apportion.views import Rule
from apportion_engine.records.values import Record


class Placement(Record, frozen=True):
    """Where one replica goes. `pooled` says whether its CPU comes from the node's shared pool."""

    node: str
    gpus: tuple[int, ...]
    pooled: bool


class Victim(Record, frozen=True):
    """Replicas of one job that stop together, as (replica, node) pairs.

    With `moves_to` they restart there. Without it they are evicted, and wait in their queue again.
    """

    job: int
    replicas: tuple[tuple[int, str], ...]
    moves_to: tuple[Placement, ...] = ()


class Decision(Record, frozen=True):
    """One increment of a job: where its replicas go, and the victims that must stop first, in the order chosen.

    `rule` is "allocate" if there are no victims, or else the eviction rule. Other values:

    - "backfill" starts it in held room that it leaves in time, and "lend" in held room that it must give back;
    - "hold" and "timedHold" keep the placements for the job, and "lift" ends its hold;
    - "brokenGang" stops what is left of a gang, whose job is then its own victim;
    - "rebind" trades the job's nominations for placements where it can start at once.

    `lifted_holds` names the other jobs whose held resources this job takes, to start or for its own hold.
    `gpu_class` is set if the job's claim is in that class, and not in the whole shard.
    """

    rule: Literal[Rule, "lend", "hold", "timedHold", "lift", "rebind"]
    job: int
    placements: tuple[Placement, ...]
    victims: tuple[Victim, ...] = ()
    lifted_holds: tuple[int, ...] = ()
    gpu_class: str | None = None
