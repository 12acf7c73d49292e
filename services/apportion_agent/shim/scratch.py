"""A job's scratch folder: making it, measuring it, and removing it."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain

from apportion_agent.shim.process_tree import entries
from apportion_agent.shim.spec import Spec

MOUNT_POINTS = "/scratch", "/tmp"  # Where a container sees the folder.
_BLOCK_BYTES = 512
_UNLOCK = 'chmod -R u+rwX "$0"; '  # Folders that the job made read-only would stop anyone but root.
_REMOVE = 'exec rm -rf --one-file-system "$0"'
_REMOVE_WITHIN_S = 600


def size(folder: str, pids: Iterable[int] = (), *, in_container: bool = False) -> int:
    """The disk space that the folder's files use, including deleted ones that these processes still have open."""
    blocks, seen, prefixes = 0, set(), tuple(f"{each}/" for each in (MOUNT_POINTS if in_container else [folder]))
    for found in chain(_deleted(prefixes, pids), _files(folder)):
        if found.st_ino not in seen:
            seen.add(found.st_ino)
            blocks += found.st_blocks
    return blocks * _BLOCK_BYTES


def _files(folder: str) -> Iterator[os.stat_result]:
    """Modes hide nothing from root. But it reads no file, and lists no folder that has since become a link."""
    folders = []
    with suppress(OSError):
        folders.append((folder, os.lstat(folder)))
    while folders:
        path, seen = folders.pop()
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, opened := os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW))
            for entry in stack.enter_context(os.scandir(opened)) if os.path.samestat(os.fstat(opened), seen) else ():
                with suppress(OSError):
                    yield (found := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(found.st_mode):
                        folders.append((f"{path}/{entry.name}", found))


def _deleted(prefixes: tuple[str, ...], pids: Iterable[int]) -> Iterator[os.stat_result]:
    for link in (f"/proc/{pid}/fd/{descriptor}" for pid in pids for descriptor in entries(pid, "fd")):
        with suppress(OSError):
            if (target := os.readlink(link)).startswith(prefixes) and target.endswith(" (deleted)"):
                yield os.stat(link)


def create(spec: Spec) -> None:
    """A person gets the folder later, once the account is known."""
    if spec.enclosure:
        os.mkdir(spec.enclosure, 0o700)
        os.chmod(spec.enclosure, 0o711)
    os.mkdir(spec.scratch, 0o700)
    if spec.account:
        os.chown(spec.scratch, *spec.account[:2])


def remove(spec: Spec) -> None:
    """Call this once the job's processes are gone. A person removes their own files, so what they could not stays."""
    _remove(spec.scratch, as_owner=bool(spec.person and spec.enclosure))
    _remove(spec.private_folder)
    with suppress(OSError):
        os.rmdir(spec.enclosure)


def _remove(folder: str, *, as_owner: bool = False) -> None:
    """It uses `rm`, which copes with any depth and follows no link."""
    with suppress(OSError):
        os.rmdir(folder)
    if not os.path.lexists(folder):
        return
    import subprocess  # Here, so that no job waits for it to load.

    script = _UNLOCK * bool(as_owner or os.geteuid()) + _REMOVE
    with suppress(OSError, subprocess.TimeoutExpired):
        owner, nothing = os.lstat(folder), subprocess.DEVNULL
        # The owner can read this process's variables and stop it, so it has none of ours, and a deadline.
        subprocess.call(
            ["/bin/sh", "-c", script, folder],
            user=owner.st_uid if as_owner else None,
            group=owner.st_gid if as_owner else None,
            extra_groups=[] if as_owner else None,
            env={"PATH": os.defpath},
            stdin=nothing,
            stdout=nothing,
            stderr=nothing,
            cwd="/",
            timeout=_REMOVE_WITHIN_S if as_owner else None,
        )
        os.rmdir(folder)
