"""What agents measure, and what the audit asks of the ledger and the registry. GPUs are in thousandths."""

from typing import Annotated

from msgspec import Meta, Struct

_Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,253}$")]


class Reading(Struct, array_like=True, gc=False):
    """One replica's utilisation."""

    queue: _Name
    job: str
    gpus: Annotated[int, Meta(ge=1, le=1 << 30)]
    utilisation: Annotated[float, Meta(ge=0, le=1)]


class Readings(Struct):
    """All that an agent can measure now. They count until it sends the next ones. The reply is empty."""

    agent: str
    readings: list[Reading]


class Lookback(Struct):
    """Asks about the period of this length that ends now."""

    length_ms: Annotated[int, Meta(ge=1, le=1 << 50)]


class UtilisationReport(Struct):
    """The registry's reply to a `Lookback`. `hours` has each queue's measured GPU hours, and the busy part."""

    now: list[Reading]
    hours: dict[str, tuple[float, float]]


class Evicted(Struct, array_like=True):
    rule: str
    replicas: int
    queue: str
    lost_gpu_hours: float


class Evictions(Struct):
    """The ledger's reply to a `Lookback`, with the time by the ledger's clock."""

    now_ms: int
    counts: list[Evicted]


class Totals(Struct, array_like=True):
    """The hours for which a queue was observed, its GPU hours, and its highest request."""

    hours: float
    allocated: float
    starved: float
    borrowed: float
    peak_requested: int


class WindowStep(Struct, array_like=True):
    """A queue's means over one step of a window. These are in whole GPUs, not in thousandths."""

    queue: str
    number: int
    allocated: float
    requested: float
    quota: float | None


class Window(Struct):
    """The ledger's reply to a `Lookback`, clipped to the stored history. `steps` are of the busiest leaves."""

    since_ms: int
    totals: dict[str, Totals]
    step_ms: int
    steps: list[WindowStep]


class MeasuredAttempt(Struct, array_like=True, gc=False):
    """An attempt that runs now, and the mean utilisation of its GPUs since it started."""

    job: str
    queue: str
    user: str
    gpus: int
    age_ms: int
    utilisation: float


class MeasuredAttempts(Struct):
    """The ledger's reply, oldest first. An attempt without GPUs, or whose node cannot measure them, is left out."""

    attempts: list[MeasuredAttempt]
