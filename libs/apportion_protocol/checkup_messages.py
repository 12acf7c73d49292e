"""What `apportion doctor` learns from the services. Asking changes nothing."""

from importlib.metadata import version

from msgspec import Struct

RELEASE = version("apportion")


class Proposer(Struct):
    """The process that has a shard's lease. One that predates these messages tells neither its release nor its time."""

    release: str | None
    ahead_ms: int | None  # Of the ledger's clock.


class WebhookState(Struct):
    """Every role that may ask sees this, so it has nothing of the URL. `cause` says why the last try failed."""

    queue: str
    waiting: int
    behind_s: float
    cause: str | None
    is_refusal: bool  # Trying again will not help by itself.


class Checkup(Struct):
    """A leader's release and time. The ledger adds who proposes for each shard, by shard and then by service."""

    release: str
    now_ms: int
    proposers: dict[str, dict[str, Proposer]] = {}
    webhooks: list[WebhookState] = []
