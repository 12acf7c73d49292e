"""The Unix account of a personal job, and whether this node runs jobs as it.

Only the job's own first process looks it up. A directory of users or a home that does not answer then holds up that
job alone, which can still be stopped.
"""

import os
import pwd
from collections.abc import Sequence
from typing import NamedTuple

from apportion_agent.shim.spec import Spec, StartError

UMASK = 0o022
_NOBODY = 65_534, 65_535, 4_294_967_294, 4_294_967_295  # Other jobs run as the first, and NFS maps strangers to them.


class Person(NamedTuple):
    """`ids` are as in `Spec.account`. There is no `home` if this node lacks it, or the account cannot use it."""

    name: str
    ids: list[int]
    home: str | None
    shell: str

    @classmethod
    def take_over(cls, spec: Spec) -> "Person":
        """Look up the job's account, and give it the scratch folder. Raises StartError with the cause of a refusal."""
        try:
            entry = pwd.getpwnam(spec.person)
        except KeyError:
            raise _refusal(spec, "its node knows no such account") from None
        if cause := obstacle(entry.pw_uid, spec.min_uid):
            raise _refusal(spec, cause)
        ids = [] if os.geteuid() else [entry.pw_uid, entry.pw_gid, *os.getgrouplist(entry.pw_name, entry.pw_gid)]
        if ids:
            os.chown(spec.scratch, *ids[:2])
        return cls(entry.pw_name, ids, entry.pw_dir if _is_home(entry.pw_dir, ids) else None, entry.pw_shell)

    def variables(self, scratch: str) -> dict[str, str]:
        """They replace the job's own, which may be a copy of those of another machine."""
        return {"USER": self.name, "LOGNAME": self.name, "HOME": self.home or scratch}


def become(ids: Sequence[int]) -> None:
    """Give up root's rights for good, unless there are no `ids`."""
    if ids:
        user, group, *groups = ids
        os.setgroups(groups)
        os.setgid(group)
        os.setuid(user)


def obstacle(uid: int, min_uid: int) -> str | None:
    """Why this process runs no personal job with that uid."""
    if not uid:
        return "it has uid 0, and no personal job runs as root"
    if uid < min_uid:
        return f"it is a system account, whose uid {uid} is below its node's minUid of {min_uid}"
    if uid in _NOBODY:
        return f"it is a system account, whose uid {uid} stands for nobody"
    if os.geteuid() not in (0, uid):
        return "its node's agent is not root, and can run jobs only as itself"
    return None


def _refusal(spec: Spec, cause: str) -> StartError:
    return StartError.refusal(f"cannot run as {spec.person!r}: {cause}")


def _is_home(folder: str, ids: list[int]) -> bool:
    """The account itself looks, since root may be unable to on NFS."""
    if not (pid := os.fork()):
        try:
            become(ids)
            is_own = os.stat(f"{folder}/.").st_uid == os.geteuid() or os.access(folder, os.W_OK)
            os._exit(not (is_own and os.path.isabs(folder)))
        finally:
            os._exit(1)
    return not os.waitpid(pid, 0)[1]
