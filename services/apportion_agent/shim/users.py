"""An /etc/passwd and /etc/group that have the job's user, beside all the users that they had.

Many programs fail if they cannot look up their own uid, such as ssh, and PyTorch at import. A queue's own user has no
entry anywhere, and an image knows none of the node's users.
"""

import grp
import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from apportion_agent.shim.spec import Spec

PASSWD, GROUP = "/etc/passwd", "/etc/group"
_ROOT = b"root:x:0:0::/root:/bin/sh"


def entries(name: str, ids: Sequence[int], home: str, group_name: Callable[[int], str | None]) -> list[str]:
    """The user's line for /etc/passwd, and then its groups' lines for /etc/group."""
    user, group, *groups = ids
    lines = [f"{name}:x:{user}:{group}::{home}:/bin/sh"]
    for number in dict.fromkeys((group, *groups)):
        usual, members = (name, "") if number == group else (f"group-{number}", name)
        lines.append(f"{group_name(number) or usual}:x:{number}:{members}")
    return lines


def group_name(number: int) -> str | None:
    """This may wait for the machine's directory of users."""
    with suppress(KeyError):
        return grp.getgrgid(number).gr_name
    return None


def options(ids: Sequence[int]) -> list[str]:
    """Those with which an engine runs a container as this user."""
    user, group, *groups = ids
    return [f"--user={user}:{group}", *(f"--group-add={each}" for each in groups if each != group)]


def write_files(spec: Spec, lines: Sequence[str], read_original: Callable[[str], bytes]) -> dict[str, str]:
    """Returns the file to mount at each path.

    There is none if the original will do, if `read_original` raises OSError, or if the disk is full. Most jobs work
    without it.
    """
    user, *groups = (line.encode() for line in lines)
    files = {}
    with suppress(OSError):
        passwd = read_original(PASSWD).splitlines() or [_ROOT]
        os.mkdir(spec.private_folder, 0o755)
        # The first line that matches wins, so the job's user comes before one of the image's that has the same uid.
        files[PASSWD] = _write(spec, PASSWD, [user, *(line for line in passwd if _name(line) != _name(user))])
        known = read_original(GROUP).splitlines()
        if missing := [line for line in groups if _id(line) not in map(_id, known)]:
            files[GROUP] = _write(spec, GROUP, known + missing)
    return files


def _write(spec: Spec, original: str, lines: Sequence[bytes]) -> str:
    path = f"{spec.private_folder}/{os.path.basename(original)}"
    with open(path, "xb") as file:
        file.write(b"".join(line + b"\n" for line in lines))
        os.fchmod(file.fileno(), 0o644)
    return path


def _name(line: bytes) -> bytes:
    return line.partition(b":")[0]


def _id(line: bytes) -> bytes:
    return b"".join(line.split(b":")[2:3])
