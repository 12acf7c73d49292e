"""Issuing, revoking and listing the credentials of the home, and making NATS load each change.

How NATS learns of a change depends on who runs it. The private server of `up`, and a provisioned one on this machine,
are told to reload. An outside server must include the users' file in APPORTION_HOME, and its admin reloads it.

The caller is the owner for a command in this home, or an admin whose request has come through `issuer`.
"""

import os
import pwd
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from apportion import home
from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError, ForbiddenError
from apportion_ops import provisioning
from apportion_ops.auth import credentials, nats_users
from apportion_ops.servers.nats_server import NatsServer
from apportion_protocol.credential_messages import SERVICE_ROLES, Changed, Issue, Issued, Listed, Revoke


def has_private_nats() -> bool:
    return os.path.isdir(home.home() / NatsServer.name)  # noqa: PTH112  A home that cannot be entered has none.


def issue(caller: Caller, wanted: Issue) -> Changed:
    new = wanted.caller
    with _changing_credentials(caller) as (folder, notes):
        if caller is not OWNER:
            _require_within_an_admins_rights(caller, new, folder)
        password = credentials.issue(folder, new, caller.name)
    credentials.log(folder, caller.name, "issued", [new])
    if new.role == "submitter" and os.geteuid() and (folder / "agent").is_dir():
        notes.append(
            f"warning: jobs on {socket.gethostname()} run as the user of `up` and can read {folder}; "
            "give submitters only nodes of root agents"
        )
    if new.account and has_private_nats() and _uid_of(new.account) is None:
        notes.append(f"warning: {socket.gethostname()} has no account {new.account!r}; such a node refuses its jobs")
    return Changed(notes=notes, password=password)


def revoke(caller: Caller, wanted: Revoke) -> Changed:
    with _changing_credentials(caller) as (folder, notes):
        named = [it.caller for it in credentials.load(folder) if it.name in wanted.names]
        if caller in named:
            raise caller.refusal("revoke itself; issue another credential, and revoke this one with that")
        if caller is not OWNER and (services := [it.name for it in named if it.role in SERVICE_ROLES]):
            raise caller.refusal(f"revoke {services[0]!r}, a service's credential; only the owner may")
        credentials.revoke(folder, wanted.names)
    credentials.log(folder, caller.name, "revoked", named)
    return Changed(notes=notes)


def list_issued(caller: Caller, _query: object) -> Listed:
    """The credentials, without the hashes of their passwords."""
    _require_listed(caller)
    return Listed(items=[Issued.model_validate(it.model_dump()) for it in credentials.load(home.home())])


def drop_expired() -> list[str]:
    """Give NATS its users anew, which closes the connections of expired credentials. Returns notes."""
    with _changing_credentials(OWNER) as (_, notes):
        return notes


def _require_within_an_admins_rights(admin: Caller, new: Caller, folder: Path) -> None:
    if new.role in SERVICE_ROLES:
        raise admin.refusal(f"issue the role {new.role}, which is a service's; only the owner may")
    if new.account and _uid_of(new.account) == folder.stat().st_uid:
        raise admin.refusal(f"issue for the account {new.account!r}, whose jobs could read the owner's credential")
    if new.role == "admin" and admin.expires_s and (not new.expires_s or new.expires_s > admin.expires_s):
        raise admin.refusal(f"issue an admin's credential that outlasts its own; give --expires {admin.expiry} at most")


def _require_listed(caller: Caller) -> None:
    """An outside server lets a revoked admin in until it is reloaded."""
    if caller is not OWNER and all(it.caller != caller for it in credentials.load(home.home())):
        raise ForbiddenError(f"not allowed: the credential {caller.name} has been revoked")


def _uid_of(account: str) -> int | None:
    try:
        return pwd.getpwnam(account).pw_uid
    except KeyError:
        return None


@contextmanager
def _changing_credentials(caller: Caller) -> Iterator[tuple[Path, list[str]]]:
    """Yield the home with its credentials locked, and a list for notes. Then give NATS the changed users."""
    folder, external_url = home.home(), os.environ.get(home.NATS_URL_VARIABLE, "").strip()
    if not has_private_nats() and not external_url and not (folder / home.NATS_URL_FILE).exists():
        raise BadInputError(f"no cluster has run in {folder}; start `apportion up` first, or set APPORTION_HOME")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    notes: list[str] = []
    with credentials.locked(folder), credentials.restored_on_failure(folder):
        _require_listed(caller)
        yield folder, notes
        if has_private_nats():
            NatsServer(folder).write_users()
            return
        if provisioning.is_admin_home(folder):
            provisioning.write_users(folder)
            if provisioning.reload_nats(folder):
                return
        else:
            login = home.each_server(home.nats_url())[0].rpartition("@")[0].rpartition("://")[2]
            user, _, password = login.partition(":")
            nats_users.write(folder, password, {}, user)
        notes.append(f"note: this takes effect once your NATS server includes {folder / nats_users.FILE}, and reloads")
