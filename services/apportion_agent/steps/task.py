"""A node's side of one task. The task lasts no longer than the link to its `srun`."""

from __future__ import annotations

import os
import queue
import selectors
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import IO, Any

from apportion_agent.steps.link import SIGNAL, STDERR, STDIN_TAKEN, STDOUT, Link, in_background

_PIPE_BYTES = 1 << 20
_CANNOT_RUN, _NOT_FOUND = 126, 127


def run(link: Link, order: Mapping[str, Any], is_job_stopping: Callable[[], bool]) -> None:
    """`order` has the task's `command`, `env`, `folder` and `umask`. Raises OSError once the link is closed."""
    try:
        process = subprocess.Popen(
            order["command"],
            env=order["env"],
            cwd=order["folder"],
            umask=order["umask"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
    except OSError as error:
        status, cause = _failure(order, error)
        link.tell(status=status, cause=cause)
        while True:  # Closing a link with unread input could lose that answer.
            link.receive()
    inputs: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    try:
        in_background(_feed, link, inputs, process.stdin)
        in_background(_report, link, process)
        while True:
            kind, body = link.receive()
            if kind != SIGNAL:
                inputs.put(body)
            elif int(body) != signal.SIGTERM or not is_job_stopping():  # Then the shim has sent it already.
                _signal(process, int(body))
    finally:
        inputs.put(b"")
        _signal(process, signal.SIGKILL)
        process.wait()


def _failure(order: Mapping[str, Any], error: OSError) -> tuple[int, str]:
    """If PATH has an unreadable folder, exec reports a missing program as "denied"."""
    program = order["command"][0]
    if error.filename == order["folder"]:
        return _CANNOT_RUN, f"cannot work in {error.filename!r:.300}: {error.strerror}"
    if "/" not in program and not shutil.which(program, os.F_OK, order["env"]["PATH"]):
        return _NOT_FOUND, f"cannot run {program!r:.200}: it is not on the PATH"
    status = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
    return status, f"cannot run {program!r:.200}: {error.strerror}"


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    with suppress(OSError):
        os.killpg(process.pid, number)


def _feed(link: Link, inputs: queue.SimpleQueue[bytes], stdin: IO[bytes]) -> None:
    """`srun` sends the next chunk once this one is taken, so that a signal never waits behind input."""
    with suppress(OSError), stdin:
        for chunk in iter(inputs.get, b""):
            with suppress(BrokenPipeError):
                stdin.write(chunk)
            link.send(STDIN_TAKEN)


def _report(link: Link, process: subprocess.Popen[bytes]) -> None:
    """Send its output, and then its status. What it has left in the background may keep the pipes open."""
    assert process.stdout
    assert process.stderr
    ended, ending = os.pipe()
    in_background(_note_exit, process.pid, ending)
    with suppress(OSError), selectors.PollSelector() as selector, process.stdout, process.stderr:
        for source, kind in ((process.stdout.fileno(), STDOUT), (process.stderr.fileno(), STDERR), (ended, None)):
            selector.register(source, selectors.EVENT_READ, kind)
        status = None
        while selector.get_map():
            ready = selector.select(None if status is None else 0)
            ended_before = status
            for key, _ in ready:
                data = os.read(key.fd, _PIPE_BYTES)
                if key.data and data:
                    link.send(key.data, data)
                    continue
                selector.unregister(key.fd)
                if not key.data:
                    status = int(data or -signal.SIGKILL)
            if ended_before is not None:
                break
        link.tell(status=status)
    os.close(ended)


def _note_exit(pid: int, ending: int) -> None:
    """The process is not collected yet, so that its number stays that of its group until the step ends."""
    with suppress(OSError):
        found = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        assert found
        os.write(ending, b"%d" % (found.si_status if found.si_code == os.CLD_EXITED else -found.si_status))
    os.close(ending)
