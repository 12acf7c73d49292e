"""What the agent and a shim tell each other, through the attempt's folder. A later agent may be of a later release."""

import json
import os
from typing import NamedTuple, Self

STOP, ABANDON, REPIN = b"s", b"a", b"p"
SPEC_FILE, THREADS_FILE, LEADER_FILE, END_FILE = "spec", "threads", "leader", "end"
STREAMS = "stdout", "stderr"
_RECORD_BYTES = 2048


class Spec(NamedTuple):
    """A new field needs a default. A bound of 0 is none, and each has the sentence for a job that passes it."""

    command: list[str]
    env: dict[str, str]
    workdir: str
    scratch: str
    account: list[int]  # The user, its group and its other groups; empty to stay the agent's.
    grace_s: float
    log_bytes: int
    cgroups: dict[str, dict[str, str]]  # The folders to make, and what to write to their files, in order.
    container: list[str]  # The engine and the name of the container that `command` starts; empty without one.
    time_limit: tuple[float, str]
    memory: tuple[int, str]
    disk: tuple[int, str]
    throttled: str  # What to tell a job that keeps reaching its CPU cap, if anything.
    own_threads: list[int]  # These three are for the next agent.
    floats: bool
    rendezvous: str | None
    private_shm: bool = False

    @classmethod
    def load(cls, folder: str) -> Self:
        return cls(**json.loads(read(f"{folder}/{SPEC_FILE}")))

    def save(self, folder: str) -> None:
        write_atomically(f"{folder}/{SPEC_FILE}", json.dumps(self._asdict()))


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


def overwrite(path: str, text: str) -> None:
    """One write of a fixed length into a file that has had one before, which works even when the disk is full."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, text.encode()[:_RECORD_BYTES].ljust(_RECORD_BYTES))
    finally:
        os.close(descriptor)


def write_atomically(path: str, text: str) -> None:
    write(f"{path}.new", text)
    os.replace(f"{path}.new", path)
