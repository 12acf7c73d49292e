"""The user that jobs run as, and the environment that they start from."""

import hashlib
import os
import pwd
import subprocess
from typing import NamedTuple

from apportion.errors import BadInputError

_UNPRIVILEGED = "nobody"
_FIRST_OF_QUEUES, _NUMBER_OF_QUEUES = 0x7000_0000, 0x0FF0_0000  # Above the ids that systemd gives to containers.
_INHERITED = "PATH", "LD_LIBRARY_PATH", "LANG", "LANGUAGE", "TZ"


class Account(NamedTuple):
    """`ids` are the user, its group and its other groups, and are empty for the agent's own."""

    name: str
    home: str | None
    ids: list[int]

    def environment(self) -> dict[str, str]:
        """The rest of the agent's may hold credentials."""
        kept = {name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")}
        return {"PATH": os.defpath, **kept, "USER": self.name, "LOGNAME": self.name}

    def can_enter(self, folder: str) -> bool:
        if not self.ids:
            return True
        user, group, *groups = self.ids
        return not subprocess.call(
            ["/bin/sh", "-c", 'test -x "$0"', folder], user=user, group=group, extra_groups=groups
        )


def account_of_queue(queue: str) -> Account:
    """A user that no machine has, and that is the same on each, so that a queue's jobs can share files."""
    number = _FIRST_OF_QUEUES + int.from_bytes(hashlib.sha256(queue.encode()).digest()) % _NUMBER_OF_QUEUES
    return Account(f"queue-{queue}", None, [number, number])


def job_account(user: str | None) -> Account:
    """Raises BadInputError."""
    own = os.geteuid()
    wanted = user or (str(own) if own else _UNPRIVILEGED)
    try:
        entry = pwd.getpwuid(int(wanted)) if wanted.isdecimal() else pwd.getpwnam(wanted)
    except (KeyError, OverflowError):
        if wanted == str(own):  # As in a container that was started with a bare number.
            return Account(wanted, None, [])
        raise BadInputError(f"this machine has no user {wanted!r} to run jobs as; name one with --user") from None
    if own and entry.pw_uid != own:
        raise BadInputError(f"only an agent that is root can run jobs as {entry.pw_name!r}")
    ids = [entry.pw_uid, entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)] if entry.pw_uid != own else []
    return Account(entry.pw_name, entry.pw_dir if os.access(entry.pw_dir, os.F_OK) else None, ids)
