"""The user that jobs run as, and the environment that they start from.

Users are looked up only when the agent starts, since that can be slow. The shim looks up a person; see shim/person.py.
"""

import hashlib
import os
import pwd
import subprocess
from typing import NamedTuple

from apportion.errors import BadInputError
from apportion_agent.settings import Settings
from apportion_agent.shim import users

_UNPRIVILEGED = "nobody"
_FIRST_QUEUE_UID, _QUEUE_UID_COUNT = 0x7000_0000, 0x0FF0_0000  # Above the ids that systemd gives to containers.
_MAX_QUEUES_NAMED = 3
_INHERITED = "PATH", "LD_LIBRARY_PATH", "LANG", "LANGUAGE", "TZ"


class Account(NamedTuple):
    """`ids` are those of the user, its group and its other groups. They are empty for the agent's own user."""

    name: str
    home: str | None
    ids: list[int]
    is_listed: bool = True  # Whether the machine's own user database has it.
    group_names: tuple[tuple[int, str | None], ...] = ()

    def environment(self) -> dict[str, str]:
        """A job inherits only a few of the agent's variables, since the others may contain credentials."""
        kept = {name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")}
        return {"PATH": os.defpath, **kept, **self.variables}

    @property
    def variables(self) -> dict[str, str]:
        return {"USER": self.name, "LOGNAME": self.name}

    def entries(self, ids: list[int], home: str) -> list[str]:
        """Its lines for /etc/passwd and /etc/group, where it has these ids."""
        return users.entries(self.name, ids, home, dict(self.group_names).get)

    def can_enter(self, folder: str) -> bool:
        return not self.ids or self.passes('test -x "$0"', folder)

    def passes(self, test: str, folder: str) -> bool:
        """The test gets none of the agent's variables, since the user's jobs could read them."""
        command = ["/bin/sh", "-c", test, folder]
        if not self.ids:
            return not subprocess.call(command, env={})
        user, group, *groups = self.ids
        return not subprocess.call(command, env={}, user=user, group=group, extra_groups=groups)


class Accounts:
    """Chooses each job's user. Raises BadInputError if the settings name one that the agent cannot switch to."""

    def __init__(self, settings: Settings) -> None:
        self.default = find_account(settings.user)
        self._by_queue = {queue: find_account(user) for queue, user in settings.users.items()}
        self._can_isolate_queues = not os.geteuid() and not settings.user

    def for_person(self, name: str) -> Account:
        """It has no ids yet. An agent that is not root can run the job only as itself."""
        return self.default if os.geteuid() else Account(name, None, [])

    def for_job(self, queue: str, isolate: bool) -> Account:
        """With `isolate` each queue gets its own user, since jobs of one user can signal and spy on each other."""
        if queue in self._by_queue:
            return self._by_queue[queue]
        return _queue_account(queue) if isolate and self._can_isolate_queues else self.default

    def describe(self) -> str:
        """Whom jobs run as, in the order in which `for_job` decides."""
        cases = [f"{account.name} in queue {queue}" for queue, account in self._by_queue.items()]
        if len(cases) > _MAX_QUEUES_NAMED:
            cases = [f"the users that the settings name for {len(cases)} queues"]
        if self._can_isolate_queues:
            cases.append("their queue's own user if an issued credential submitted them")
        return "jobs run as " + "".join(f"{case}, or else as " for case in cases) + self.default.name

    def require_access(self, folder: str) -> None:
        for account in (self.default, *self._by_queue.values()):
            if not account.can_enter(folder):
                raise BadInputError(f"jobs run as {account.name}, who cannot enter {folder}; set --work-dir or --user")


def _queue_account(queue: str) -> Account:
    """A uid that no real user has. It is the same on every node, so that a queue's jobs can share files."""
    number = _FIRST_QUEUE_UID + int.from_bytes(hashlib.sha256(queue.encode()).digest()) % _QUEUE_UID_COUNT
    return Account(f"queue-{queue}", None, [number, number], is_listed=False)


def find_account(user: str | None) -> Account:
    """Without a user, a root agent chooses `nobody`, and any other its own. Raises BadInputError."""
    own = os.geteuid()
    wanted = user or (str(own) if own else _UNPRIVILEGED)
    try:
        entry = pwd.getpwuid(int(wanted)) if wanted.isdecimal() else pwd.getpwnam(wanted)
    except (KeyError, OverflowError):
        if wanted == str(own):  # A container may be started with a uid that has no entry in /etc/passwd.
            return Account(wanted, None, [], is_listed=False)
        raise BadInputError(f"this machine has no user {wanted!r} to run jobs as; name one with --user") from None
    if own and entry.pw_uid != own:
        raise BadInputError(f"only an agent that is root can run jobs as {entry.pw_name!r}")
    ids = [entry.pw_uid, entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)] if entry.pw_uid != own else []
    names = tuple((number, users.group_name(number)) for number in ids[1:] or [os.getegid()])
    account = Account(entry.pw_name, entry.pw_dir, ids, group_names=names)
    # A system user's home is often a folder such as / or /usr/sbin, in which no library could keep its cache.
    has_home = account.passes('test -d "$0" && { test -O "$0" || test -w "$0"; }', entry.pw_dir)
    return account if has_home else account._replace(home=None)
