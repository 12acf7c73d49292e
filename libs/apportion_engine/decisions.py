"""What placement and preemption propose. The ledger takes or refuses each decision whole."""

from apportion.views import Rule
from apportion_engine.changes import Record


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
    """One step of a job, and the victims that make room for it, in the order taken."""

    rule: Rule
    job: int
    seats: tuple[Seat, ...]
    victims: tuple[Victim, ...] = ()
