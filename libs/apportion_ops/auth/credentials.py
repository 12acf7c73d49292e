"""The credentials that an admin has issued. The home keeps only hashes of their passwords."""

import fcntl
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import bcrypt
from pydantic import TypeAdapter, ValidationError

from apportion.callers import OWNER, Caller
from apportion.durations import write_time
from apportion.errors import BadInputError, NotFoundError, did_you_mean
from apportion.home import read_text
from apportion.model import describe
from apportion_ops.private_files import write_private
from apportion_protocol.credential_messages import Issued

FILE = "credentials.json"
LOG_FILE = "credentials.log"
OWNER_USER = "apportion"  # The owner's user name, in NATS and in Postgres.
MAX_USER_CHARACTERS = 1000  # A request has the user name twice in one line, which NATS limits to 4,096.
_BCRYPT_ROUNDS = 4  # The minimum is enough, since a password of 160 random bits cannot be guessed.


class Credential(Issued):
    password_hash: str


_file = TypeAdapter(list[Credential])


def new_password() -> str:
    return secrets.token_hex(20)


def hashed(password: str) -> str:
    return bcrypt.hashpw(password.encode(), bcrypt.gensalt(_BCRYPT_ROUNDS, b"2a")).decode()


def load(home: Path) -> list[Credential]:
    try:
        issued = _file.validate_json(read_text(home / FILE) or "[]")
    except FileNotFoundError:
        return []
    except ValidationError as error:
        cause = describe(error)
    else:
        twice = [name for name, count in Counter(it.name for it in issued).items() if count > 1]
        # NATS takes any other text for the password itself, and with an empty one lets in whoever knows the name.
        unhashed = [it.name for it in issued if not re.fullmatch(r"\$2[abxy]\$\d\d\$[./\w]{53}", it.password_hash)]
        if not twice and not unhashed:
            return issued
        cause = f"{twice[0]!r} is there twice" if twice else f"the passwordHash of {unhashed[0]!r} is no bcrypt hash"
    raise BadInputError(
        f"{home / FILE} is damaged: {cause}\nCorrect it, or remove it, which revokes every issued credential."
    )


@contextmanager
def locked(home: Path) -> Iterator[None]:
    """Take this lock before reading the credentials, and keep it until NATS has loaded the change."""
    with (home / "credentials.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def restored_on_failure(home: Path) -> Iterator[None]:
    """Undo a change that fails, so that a credential which may still work stays listed and can be revoked again."""
    before = load(home)
    try:
        yield
    except BaseException:
        if load(home) != before:
            _save(home, before)
        raise


def issue(home: Path, caller: Caller, by: str = OWNER.name) -> str:
    """Store a new credential, in place of an expired one of that name, and return its password."""
    now, password = datetime.now(UTC), new_password()
    issued = [it for it in load(home) if it.name != caller.name or not it.caller.has_expired(now.timestamp())]
    if caller.name.lower() == OWNER.name:
        raise BadInputError(f"the name {OWNER.name!r} is taken by the credential in nats.url; choose another name")
    if any(it.name == caller.name for it in issued):
        raise BadInputError(f"{caller.name!r} already has a credential; revoke it first, or choose another name")
    if len(caller.user) + 2 * caller.user.count(".") > MAX_USER_CHARACTERS:
        raise BadInputError(f"the names exceed {MAX_USER_CHARACTERS:,} characters in all; name the queues' parent")
    new = Credential(
        name=caller.name,
        role=caller.role,
        queues=caller.queues,
        user=caller.account,
        lead=caller.is_lead,
        expires_at=datetime.fromtimestamp(caller.expires_s, UTC) if caller.expires_s else None,
        issued_at=now,
        issued_by=by,
        password_hash=hashed(password),
    )
    _save(home, [*issued, new])
    return password


def revoke(home: Path, names: tuple[str, ...]) -> None:
    issued = {it.name: it for it in load(home)}
    for name in names:
        if name not in issued:
            raise NotFoundError(f"unknown credential {name!r}{did_you_mean(name, issued)}")
    _save(home, [it for name, it in issued.items() if name not in names])


def log(home: Path, by: str, effect: str, callers: Iterable[Caller]) -> None:
    """Add a line for each credential, with its user name in NATS, which says all that it allows."""
    now = write_time(datetime.now(UTC).replace(microsecond=0))
    with open(home / LOG_FILE, "a", opener=partial(os.open, mode=0o600)) as file:
        file.writelines(f"{now} {by} {effect} {it.name} {it.user}\n" for it in callers)


def _save(home: Path, issued: list[Credential]) -> None:
    write_private(home / FILE, _file.dump_json(issued, indent=1).decode())
