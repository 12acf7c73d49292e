"""Job events, which are CloudEvents 1.0 in JSON."""

from datetime import datetime
from typing import Annotated, Literal

from apportion.model import OR_NEWER, Output
from apportion.views import ReplicaView, Rule

SOURCE = "/apportion/ledger"
TYPE_PREFIX = "apportion.job."
EventKind = Literal[
    "submitted",
    "rejected",
    "held",
    "placed",
    "lent",
    "started",
    "evicted",
    "exited",
    "requeued",
    "reassigned",
    "updated",
    "paused",
    "resumed",
    "succeeded",
    "failed",
    "cancelled",
    "deleted",
]


class EventData(Output):
    """Fields that do not apply to an event are left out of its JSON."""

    job: str
    queue: str
    message: str
    replica: int | None = None
    placement: ReplicaView | None = None
    exit_code: int | None = None
    rule: Annotated[Rule, OR_NEWER] | None = None
    for_job: str | None = None
    lost_gpu_seconds: float | None = None
    user: str | None = None
    cancelled_by: str | None = None


class JobEvent(Output):
    """An event that is sent again has the same `id`."""

    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str = SOURCE
    type: str
    subject: str
    time: datetime
    datacontenttype: str = "application/json"
    data: EventData

    @property
    def kind(self) -> str:
        return self.type.removeprefix(TYPE_PREFIX)
