"""A job's scratch folder: how much it holds, and removing it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from apportion_agent.shim.process_tree import entries

IN_CONTAINERS = "/scratch", "/tmp"
_BLOCK_BYTES = 512


def size(folder: str, members: Iterable[int] = (), *, in_container: bool = False) -> int:
    """The space that its files take, with those that were deleted and that one of these processes keeps open."""
    blocks, seen, places = 0, set(), tuple(f"{each}/" for each in (IN_CONTAINERS if in_container else [folder]))
    for found in chain(_deleted(places, members), _files(folder)):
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


def _deleted(places: tuple[str, ...], members: Iterable[int]) -> Iterator[os.stat_result]:
    for link in (f"/proc/{pid}/fd/{descriptor}" for pid in members for descriptor in entries(pid, "fd")):
        with suppress(OSError):
            if (target := os.readlink(link)).startswith(places) and target.endswith(" (deleted)"):
                yield os.stat(link)


def remove(folder: str) -> None:
    """Call it once the job's processes are gone. `rm` copes with any depth, and follows no link."""
    try:
        os.rmdir(folder)
    except FileNotFoundError:
        pass
    except OSError:
        if os.geteuid():  # Folders that the job made read-only would stop anyone but root.
            os.spawnlp(os.P_WAIT, "chmod", "chmod", "-R", "u+rwX", folder)
        os.spawnlp(os.P_WAIT, "rm", "rm", "-rf", "--one-file-system", folder)
