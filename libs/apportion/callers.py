"""Who sends a request.

NATS does not tell a service who published a message, so the subject has to. An issued credential's user name is
ROLE~NAME[~QUEUE...], and NATS lets that user publish only under `apportion.as.USER`. For example, a request on
`apportion.as.submitter~ann~vision.v1.submit` can only come from the submitter ann, who may use the queue vision.

Marks may follow the queues: `+user=ACCOUNT`, `+lead` and `+until=SECONDS`. No name can pass for one, since a name has
no `+`, and nobody can add or drop one, since that makes another user name.

Only the cluster's owner may use the plain subjects, such as `apportion.v1.submit`.
"""

import re
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple, get_args

from apportion.durations import write_time
from apportion.errors import ForbiddenError
from apportion.subjects import token

Role = Literal["admin", "viewer", "submitter", "agent", "simulator", "ledger", "registry", "placement", "preemption"]
ROLES: tuple[Role, ...] = get_args(Role)
_SEPARATOR = "~"
_ACCOUNT, _LEAD, _UNTIL = "+user=", "+lead", "+until="
_USER_NAME = re.compile(
    r"(?P<role>\w+)~(?P<name>[^~]*)(?P<queues>(?:~[^~]*)*?)"
    r"(?:~\+user=(?P<account>[^~]+))?(?P<lead>~\+lead)?(?:~\+until=(?P<until>[1-9][0-9]{0,11}))?"
)


class Caller(NamedTuple):
    """An agent has the name of its node. Only a submitter has `queues`.

    A personal credential has the Unix `account` that its jobs run as. `expires_s` is a Unix time.
    """

    role: Role
    name: str
    queues: tuple[str, ...] = ()
    account: str | None = None
    is_lead: bool = False
    expires_s: int | None = None

    @staticmethod
    def of(user: str) -> "Caller":
        """A user name of any other form counts as the owner. NATS still decides which subjects it may use."""
        if not (parts := _USER_NAME.fullmatch(user)) or (role := parts["role"]) not in ROLES:
            return OWNER
        queues, until = tuple(parts["queues"].split(_SEPARATOR)[1:]), parts["until"]
        return Caller(role, parts["name"], queues, parts["account"], bool(parts["lead"]), int(until) if until else None)

    @property
    def user(self) -> str:
        """Its user name in NATS."""
        marks = (
            self.account and f"{_ACCOUNT}{self.account}",
            self.is_lead and _LEAD,
            self.expires_s and f"{_UNTIL}{self.expires_s}",
        )
        return _SEPARATOR.join((self.role, self.name, *self.queues, *(mark for mark in marks if mark)))

    @property
    def job_user(self) -> str:
        """The `user` of the jobs that it submits."""
        return self.account or self.name

    @property
    def expiry(self) -> str | None:
        return write_time(datetime.fromtimestamp(self.expires_s, UTC)) if self.expires_s else None

    def has_expired(self, now_s: float) -> bool:
        return self.expires_s is not None and self.expires_s <= now_s

    def require_unexpired(self, now_s: float) -> None:
        if self.has_expired(now_s):
            raise ForbiddenError(f"not allowed: the credential {self.name} expired at {self.expiry}; ask for a new one")

    @property
    def inbox(self) -> str:
        """The prefix of this caller's reply subjects."""
        return "_INBOX" if self is OWNER else f"_INBOX.{token(self.user)}"

    @property
    def stream_token(self) -> str:
        """What stands for it in the subjects of its streams. No issued credential's is without a `~`."""
        return self.name if self is OWNER else token(self.user)

    def subject(self, plain: str) -> str:
        """This caller's form of a plain subject. The ledger needs none: it asks only for logs, and may read all."""
        return plain if self is OWNER or self.role == "ledger" else as_user(token(self.user), plain)

    def refusal(self, action: str) -> ForbiddenError:
        return ForbiddenError(f"not allowed: {self.name} has the role {self.role}, and may not {action}")

    def require_queue(self, lineage: Iterable[str], action: str) -> None:
        """Raises ForbiddenError unless the caller may use a queue. `lineage` is that queue and its ancestors."""
        if not self.may_use(lineage):
            raise self.refusal(f"{action}; it is for {', '.join(self.queues)} and what is below")

    def may_use(self, lineage: Iterable[str]) -> bool:
        return self.role == "admin" or any(queue in self.queues for queue in lineage)

    def may_change(self, user: str, lineage: Iterable[str]) -> bool:
        """Whether it may cancel, delete or enter a job of this user and queue, and read its output.

        In its queues, a person may do that to their own jobs, and a lead or a shared credential to all.
        """
        is_for_own_jobs = self.role == "submitter" and self.account is not None and not self.is_lead
        return self.may_use(lineage) and (user == self.account or not is_for_own_jobs)

    def may_see_command(self, user: str, lineage: Iterable[str]) -> bool:
        """As `may_change`, except that a submitter's shared credential sees no command."""
        return (self.role == "admin" or self.account is not None) and self.may_change(user, lineage)

    def require_job(self, user: str, lineage: Collection[str], action: str) -> None:
        """Raises ForbiddenError unless `may_change`. An action is, for example, "cancel job 'train'"."""
        self.require_queue(lineage, action)
        if not self.may_change(user, lineage):
            raise ForbiddenError(f"not allowed: the job belongs to {user}, so {self.job_user} may not {action}")

    def require_account(self, account: str | None, action: str) -> None:
        """For an action that starts a process in a job. `account` is the person's that the job runs as, if any."""
        if account and self.role == "submitter" and not self.account:
            raise ForbiddenError(
                f"not allowed: the job runs as the account {account}, "
                f"so the shared credential {self.name} may not {action}"
            )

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
