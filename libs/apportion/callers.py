"""Who sends a request.

NATS does not tell a service who published a message, so the subject has to. An issued credential's user name is
ROLE~NAME[~QUEUE...], and NATS lets that user publish only under `apportion.as.USER`. For example, a request on
`apportion.as.submitter~ann~vision.v1.submit` can only come from the submitter ann, who may use the queue vision.

Only the cluster's owner may use the plain subjects, such as `apportion.v1.submit`.
"""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, get_args

from apportion.errors import ForbiddenError
from apportion.subjects import token

Role = Literal["admin", "viewer", "submitter", "agent", "simulator", "ledger", "registry", "placement", "preemption"]
ROLES: tuple[Role, ...] = get_args(Role)
_SEPARATOR = "~"


class Caller(NamedTuple):
    """An agent has the name of its node. Only a submitter has `queues`."""

    role: Role
    name: str
    queues: tuple[str, ...] = ()

    @staticmethod
    def of(user: str) -> "Caller":
        """A user name of any other form counts as the owner. NATS still decides which subjects it may use."""
        role, *names = user.split(_SEPARATOR)
        return Caller(role, names[0], tuple(names[1:])) if role in ROLES and names else OWNER

    @property
    def user(self) -> str:
        return _SEPARATOR.join((self.role, self.name, *self.queues))

    @property
    def inbox(self) -> str:
        """The prefix of this caller's reply subjects."""
        return "_INBOX" if self is OWNER else f"_INBOX.{token(self.user)}"

    def subject(self, plain: str) -> str:
        """This caller's form of a plain subject. The ledger needs none: it asks only for logs, and may read all."""
        return plain if self is OWNER or self.role == "ledger" else as_user(token(self.user), plain)

    def refusal(self, action: str) -> ForbiddenError:
        return ForbiddenError(f"not allowed: {self.name} has the role {self.role}, and may not {action}")

    def require_queue(self, lineage: Iterable[str], action: str) -> None:
        """Raises ForbiddenError unless the caller may use a queue. `lineage` is that queue and its ancestors."""
        if self.role != "admin" and not any(queue in self.queues for queue in lineage):
            raise self.refusal(f"{action}; it is for {', '.join(self.queues)} and what is below")

    def require_nodes(self, nodes: Collection[str], simulated: bool) -> None:
        """An agent may act only for the real node of its own name, and a simulator for any simulated nodes."""
        own = simulated if self.role == "simulator" else not simulated and len(nodes) == 1 and self.name in nodes
        if nodes and self is not OWNER and not own:
            other = next((node for node in nodes if node != self.name), self.name)
            raise self.refusal(f"speak for the {'simulated' if simulated else 'real'} node {other!r}")


OWNER = Caller("admin", "owner")


def as_user(user_token: str, plain: str) -> str:
    return f"apportion.as.{user_token}.{plain.removeprefix('apportion.')}"


def sender_of(subject: str) -> Caller | None:
    """Who sent a request on this subject. None if it is under `apportion.as` but names no issued credential."""
    _, second, user, *_ = *subject.split(".", 3), "", ""
    if second != "as":
        return OWNER
    caller = Caller.of(user.replace("%2E", "."))
    return None if caller is OWNER else caller
