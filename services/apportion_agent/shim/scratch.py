"""A job's scratch folder: measuring it, and removing it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from apportion_agent.shim.process_tree import entries

MOUNT_POINTS = "/scratch", "/tmp"  # Where a container sees the folder.
_BLOCK_BYTES = 512


def size(folder: str, pids: Iterable[int] = (), *, in_container: bool = False) -> int:
    """The disk space that the folder's files use, including deleted ones that these processes still have open."""
    blocks, seen, prefixes = 0, set(), tuple(f"{each}/" for each in (MOUNT_POINTS if in_container else [folder]))
    for found in chain(_deleted(prefixes, pids), _files(folder)):
        if found.st_ino not in seen:
            seen.add(found.st_ino)
            blocks += found.st_blocks
    return blocks * _BLOCK_BYTES


def _files(folder: str) -> Iterator[os.stat_result]:
    folders = [folder]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as listing:
            for entry in listing:
                with suppress(OSError):
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)


def _deleted(prefixes: tuple[str, ...], pids: Iterable[int]) -> Iterator[os.stat_result]:
    for link in (f"/proc/{pid}/fd/{descriptor}" for pid in pids for descriptor in entries(pid, "fd")):
        with suppress(OSError):
            if (target := os.readlink(link)).startswith(prefixes) and target.endswith(" (deleted)"):
                yield os.stat(link)


def remove(folder: str) -> None:
    """Call this once the job's processes are gone. It uses `rm`, which copes with any depth and follows no link."""
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError:
        if os.geteuid():  # Folders that the job made read-only would stop anyone but root.
            os.spawnlp(os.P_WAIT, "chmod", "chmod", "-R", "u+rwX", folder)
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", "--one-file-system", folder)
