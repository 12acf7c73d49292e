"""`srun`'s side of the tasks of a step: their input, their output, signals, and the exit status."""

from __future__ import annotations

import json
import os
import queue
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from apportion_agent.steps import link
from apportion_agent.steps.layout import Node
from apportion_agent.steps.link import CHUNK_BYTES, DATA, SIGNAL, STDIN, STDIN_TAKEN, STDOUT, Link, in_background

_FORWARDED = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2
_KILL_AFTER_S = 30
_NEVER = float("inf")
_POLL_S = 0.2
_writing = threading.Lock()


def say(message: str) -> None:
    with suppress(OSError):
        _write(2, f"srun: {message}\n".encode(errors="replace"))


def _write(descriptor: int, data: bytes) -> None:
    with _writing:
        while data:
            data = data[os.write(descriptor, data) :]


class Output:
    """One stream of one task. `by_line` keeps its lines whole among those of the others."""

    def __init__(self, descriptor: int, label: bytes, *, by_line: bool) -> None:
        self._descriptor, self._label, self._by_line = descriptor, label, by_line
        self._rest = b""

    def write(self, data: bytes) -> None:
        data = self._rest + data
        end = max(data.rfind(b"\n"), -1 if self._label else data.rfind(b"\r")) + 1
        if not self._by_line or len(data) - end > CHUNK_BYTES:
            end = len(data)
        self._rest = data[end:]
        self._put(data[:end])

    def flush(self) -> None:
        rest, self._rest = self._rest, b""
        self._put(rest)

    def _put(self, data: bytes) -> None:
        if self._label and data:
            data = b"".join(self._label + line + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))
        _write(self._descriptor, data)


class Task(NamedTuple):
    rank: int
    node: Node
    order: Mapping[str, object]
    stdout: Output
    stderr: Output
    reads_stdin: bool


class Rules(NamedTuple):
    """When the tasks that still run are stopped: once one fails, so long after the first ends, or after so long."""

    kills_on_failure: bool
    wait_s: int
    limit_s: int


class Step:
    def __init__(self, tasks: Sequence[Task], rules: Rules, secret: str) -> None:
        """Raises OSError, and has then started nothing."""
        self._tasks, self._rules = tasks, rules
        self._links = [_connect(task.node, secret) for task in tasks]
        self._ready_for_input = [threading.Semaphore(0) for _ in tasks]
        self._statuses: dict[int, int] = {}
        self._events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()  # A task's end, or a signal.

    def run(self, stdin: int) -> int:
        """The highest exit status of its tasks, without those that it has stopped because another failed."""
        for number in _FORWARDED:
            signal.signal(number, lambda number, _: self._events.put((None, number)))
        for task in self._tasks:
            self._links[task.rank].tell(**task.order)
            in_background(self._follow, task, self._links[task.rank])
        in_background(self._broadcast, stdin)
        rules, highest, next_signal = self._rules, 0, signal.SIGTERM
        stop_at_s, cause = time.monotonic() + (rules.limit_s or _NEVER), "it reached its time limit"
        while len(self._statuses) < len(self._tasks):
            if time.monotonic() >= stop_at_s:
                if next_signal == signal.SIGTERM:
                    say(f"error: stopping the step, since {cause}")
                self._signal(next_signal)
                stop_at_s, next_signal = time.monotonic() + _KILL_AFTER_S, signal.SIGKILL
            try:
                rank, value = self._events.get(timeout=_POLL_S)  # A signal that another thread takes does not wake it.
            except queue.Empty:
                continue
            if rank is None:
                self._signal(value)
                continue
            self._statuses[rank] = value
            if next_signal == signal.SIGKILL:
                highest = highest or value
                continue
            highest = max(highest, value)
            if value and rules.kills_on_failure:
                stop_at_s, cause = 0, f"task {rank} failed"
            elif rules.wait_s and time.monotonic() + rules.wait_s < stop_at_s:
                stop_at_s, cause = time.monotonic() + rules.wait_s, f"task {rank} ended {rules.wait_s} s ago"
        for each in self._links:
            each.close()
        return highest

    def _signal(self, number: int) -> None:
        for task in self._tasks:
            if task.rank not in self._statuses:
                with suppress(OSError):
                    self._links[task.rank].send(SIGNAL, b"%d" % number)

    def _follow(self, task: Task, peer: Link) -> None:
        try:
            while (message := peer.receive())[0] != DATA:
                if message[0] == STDIN_TAKEN:
                    self._ready_for_input[task.rank].release()
                else:
                    (task.stdout if message[0] == STDOUT else task.stderr).write(message[1])
            end = json.loads(message[1])
            task.stdout.flush()
            task.stderr.flush()
        except BrokenPipeError:  # Nobody reads the output any more, as in `srun ... | head`.
            os._exit(128 + signal.SIGPIPE)
        except OSError as error:
            peer.close()
            end = {"status": 1, "cause": str(error)}
        status, cause = end["status"], end.get("cause")
        if status:
            how = f"exited with status {status}" if status > 0 else f"ended by signal {-status}"
            say(f"error: {task.node.name}: task {task.rank}: {cause or how}")
        self._events.put((task.rank, status if status >= 0 else 128 - status))

    def _broadcast(self, stdin: int) -> None:
        """As in Slurm, each task gets all of the input."""
        readers = [task.rank for task in self._tasks if task.reads_stdin]
        self._send_input([task.rank for task in self._tasks if not task.reads_stdin], b"")
        with suppress(OSError):
            while readers and (chunk := os.read(stdin, CHUNK_BYTES)):
                self._send_input(readers, chunk)
                for rank in readers:
                    while rank not in self._statuses and not self._ready_for_input[rank].acquire(timeout=_POLL_S):
                        pass
                readers = [rank for rank in readers if rank not in self._statuses]
        self._send_input(readers, b"")

    def _send_input(self, ranks: Sequence[int], chunk: bytes) -> None:
        for rank in ranks:
            with suppress(OSError):
                self._links[rank].send(STDIN, chunk)


def _connect(node: Node, secret: str) -> Link:
    try:
        return link.connect(node.endpoint, secret)
    except OSError as error:
        raise OSError(f"cannot reach the node {node.name} at {node.endpoint}: {error}") from None
