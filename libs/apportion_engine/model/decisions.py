"""What placement and preemption propose. The ledger takes or refuses each decision whole."""

from typing import Literal

from apportion.views import Rule
from apportion_engine.model.changes import Record


class Seat(Record, frozen=True):
    node: str
    gpus: tuple[int, ...]
    pooled: bool


class Victim(Record, frozen=True):
    """One unit of a job, as (replica, node) pairs. With `moves_to` it restarts there; without, it is lost."""

    job: int
    replicas: tuple[tuple[int, str], ...]
    moves_to: tuple[Seat, ...] = ()


class Decision(Record, frozen=True):
    """One step of a job, and the victims that make room for it, in the order taken.

    `lifts` names the other jobs whose held room it takes. A "hold" only keeps the seats for the job, and a "lift" ends
    that. A "reseat" gives up the job's reservations for seats in which it can start at once.
    """

    rule: Literal[Rule, "hold", "lift", "reseat"]
    job: int
    seats: tuple[Seat, ...]
    victims: tuple[Victim, ...] = ()
    lifts: tuple[int, ...] = ()
