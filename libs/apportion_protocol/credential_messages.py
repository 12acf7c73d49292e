"""The subjects on which an admin issues, lists and revokes credentials from another machine, with their messages."""

import time
from datetime import timedelta
from typing import Annotated, Self

from pydantic import AfterValidator, AwareDatetime, model_validator

from apportion.callers import OWNER, Caller, Role
from apportion.messages import Query
from apportion.model import FAIL_FAST, Input, Name, Output
from apportion.subjects import Subject
from apportion_protocol.internal import PREFIX

SERVICE_ROLES: tuple[Role, ...] = "ledger", "registry", "placement", "preemption"
_LONGEST = timedelta(days=36_500)


def _check_account(account: str) -> str:
    if account.lower() == "root":
        raise ValueError("no job runs as root; name a person's account")
    if account == OWNER.name:
        raise ValueError(f"{account!r} is the user of the jobs that the cluster's owner submits; name another account")
    if account.startswith(("-", ".")) or account.isdecimal():
        raise ValueError(f"expected the name of a Unix account, as `id -un` prints it (got {account!r:.60})")
    return account


class _Terms(Output):
    """What a credential allows, and until when. With a `user`, which is a Unix account, it is personal."""

    name: Name
    role: Role
    queues: Annotated[tuple[Name, ...], FAIL_FAST, AfterValidator(lambda names: tuple(dict.fromkeys(names)))] = ()
    user: Annotated[Name, AfterValidator(_check_account)] | None = None
    lead: bool = False
    expires_at: AwareDatetime | None = None

    @property
    def caller(self) -> Caller:
        expires_s = max(int(self.expires_at.timestamp()), 1) if self.expires_at else None
        return Caller(self.role, self.name, self.queues, self.user, self.lead, expires_s)


class Issue(_Terms, Input):
    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.queues) != (self.role == "submitter"):
            raise ValueError("a submitter needs --queue, and no other role takes it")
        if self.user and self.role not in ("submitter", "admin"):
            raise ValueError("--user is for a submitter or an admin, since no other role runs jobs")
        if self.lead and not (self.user and self.role == "submitter"):
            raise ValueError("--lead is for a submitter with --user; any other may already change all jobs that it can")
        if self.expires_at and self.role in SERVICE_ROLES:
            raise ValueError("a service's credential cannot expire; revoke it when it is replaced")
        if self.expires_at and not 0 < self.expires_at.timestamp() - time.time() <= _LONGEST.total_seconds():
            raise ValueError(f"--expires must be in the future, and within {_LONGEST.days}d; leave it out for never")
        return self


class Revoke(Input):
    names: Annotated[tuple[str, ...], FAIL_FAST]


class Issued(_Terms):
    issued_at: AwareDatetime
    issued_by: str = OWNER.name


class Changed(Output):
    """`notes` are for the person who asked. Only a new credential has a `password`."""

    notes: list[str]
    password: str | None = None


class Listed(Output):
    items: list[Issued]


ISSUE = Subject(f"{PREFIX}.credentials.issue", Issue, Changed, "An admin issues a credential.")
REVOKE = Subject(f"{PREFIX}.credentials.revoke", Revoke, Changed, "An admin revokes credentials.")
LIST = Subject(f"{PREFIX}.credentials.list", Query, Listed, "An admin lists the credentials.")
