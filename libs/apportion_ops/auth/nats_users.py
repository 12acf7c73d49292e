"""The users of a NATS server and their permissions, as a file for it to include."""

import json
import time
from collections.abc import Mapping
from pathlib import Path

from apportion.callers import Caller
from apportion_ops.auth import credentials
from apportion_ops.auth.credentials import OWNER_USER
from apportion_ops.private_files import write_private
from apportion_protocol import roles

FILE = "nats-users.conf"
_ANSWER_WITHIN = "1m"


def write(home: Path, owner_password: str | None, others: Mapping[Caller, str], owner: str = OWNER_USER) -> None:
    """Write the owner, the unexpired credentials and `others`, with their passwords. It needs `credentials.locked`."""
    users: list[object] = [{"user": owner, "password": owner_password}] if owner_password else []
    users += [user for caller, password in others.items() for user in _users(caller, password, is_private=True)]
    valid = (it for it in credentials.load(home) if not it.caller.has_expired(time.time()))
    users += [user for it in valid for user in _users(it.caller, it.password_hash)]
    # A server without users would let everybody in.
    users = users or [_user(Caller("viewer", "nobody"), credentials.hashed(credentials.new_password()))]
    write_private(home / FILE, f"authorization {json.dumps({'users': users}, indent=1)}")


def _users(caller: Caller, password: str, *, is_private: bool = False) -> list[dict[str, object]]:
    users = [_user(caller, password, is_private=is_private)]
    if caller.role == "agent":
        allowed = roles.stream_permissions(caller)
        permissions = {"publish": allowed.publish, "subscribe": allowed.subscribe}
        users.append({"user": roles.stream_user(caller.user), "password": password, "permissions": permissions})
    return users


def _user(caller: Caller, password: str, *, is_private: bool = False) -> dict[str, object]:
    allowed = roles.permissions(caller)
    permissions: dict[str, object] = {"publish": allowed.publish, "subscribe": allowed.subscribe}
    if is_private and caller.role in ("ledger", "registry"):
        permissions["publish"] = {"allow": [">"], "deny": roles.denied_subjects(caller)}
    if allowed.answers:
        permissions["allow_responses"] = {"max": 1, "expires": _ANSWER_WITHIN}
    return {"user": caller.user, "password": password, "permissions": permissions}
