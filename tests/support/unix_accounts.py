"""Real Unix accounts, which exist only while a test runs. Without root, the test is skipped.

    with unix_accounts() as add:
        alice = add("alice", groups=["lab"])

Their names are unique, such as apt-alice-3fa2c1. They may be unable to reach the tests' own Python, or `tmp_path`.
"""

import os
import pwd
import secrets
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

SYSTEM_PYTHON = "/usr/bin/python3"


class UnixAccount(NamedTuple):
    """`home` has the mode 0700. `groups` are the real names of its other groups."""

    name: str
    uid: int
    gid: int
    home: Path
    groups: list[str]

    def run(self, *command, **options):
        """Run a command as this account, in its home. Returns the CompletedProcess, with its output as text."""
        ids = {"user": self.uid, "group": self.gid, "extra_groups": os.getgrouplist(self.name, self.gid)}
        env = {"PATH": os.defpath, "HOME": str(self.home), "USER": self.name}
        usual = {"cwd": self.home, "env": env, "capture_output": True, "text": True, "check": False}
        return subprocess.run(command, **ids, **usual | options)


@contextmanager
def unix_accounts():
    """Yields `add(name, groups=(), uid=None)`. Accounts that name the same group share it."""
    if os.geteuid():
        pytest.skip("only root can make Unix accounts")
    suffix, made_groups = secrets.token_hex(3), set()
    with ExitStack() as stack:
        homes = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="apportion-homes-", dir="/var/tmp")))
        homes.chmod(0o755)

        def add(name, groups=(), uid=None):
            name, groups = f"apt-{name}-{suffix}", [f"apt-{group}-{suffix}" for group in groups]
            for group in set(groups) - made_groups:
                _run("groupadd", group)
                made_groups.add(group)
                stack.callback(_run, "groupdel", "--force", group)
            # A random uid, since tests run side by side, and the next free one would pass from one to another.
            number = str(uid or 20_000 + secrets.randbelow(40_000))
            options = "--non-unique", "--uid", number, "--user-group", "--no-log-init", "--groups", ",".join(groups)
            _run("useradd", *options, "--create-home", "--home-dir", homes / name, "--shell", "/bin/bash", name)
            stack.callback(_run, "userdel", "--force", name)
            (homes / name).chmod(0o700)
            entry = pwd.getpwnam(name)
            return UnixAccount(name, entry.pw_uid, entry.pw_gid, homes / name, groups)

        yield add


def _run(program, *arguments):
    done = subprocess.run([f"/usr/sbin/{program}", *arguments], capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
