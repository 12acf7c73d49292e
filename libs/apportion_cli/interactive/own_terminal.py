"""Joining this command's standard streams to a process in a job."""

import asyncio
import os
import signal
import termios
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from apportion.errors import ApportionError
from apportion.interactive import Process
from apportion.wire import descriptors
from apportion.wire.channel import FRAME_BYTES
from apportion.wire.tunnel import first_of
from apportion_reports.terminal import warn

_STDIN, _STDOUT, _STDERR = 0, 1, 2
# What a full-screen program would have undone, had it not been cut off: its screen, the hidden cursor, its keys,
# reports of the mouse and of pastes, and colours.
_RESET = b"\x1b[?1047l\x1b[?25h\x1b[?1l\x1b>\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[m\r\n"


class Wishes(NamedTuple):
    """The options -i and -t."""

    stdin: bool
    tty: bool

    @classmethod
    def granted(cls, *, stdin: bool, tty: bool) -> "Wishes":
        """A terminal would echo piped input and change its bytes, so it is left out, as kubectl does."""
        if stdin and tty and not os.isatty(_STDIN):
            warn("standard input is not a terminal, so -t is ignored")
            return cls(stdin=True, tty=False)
        return cls(stdin, tty)

    @property
    def is_raw(self) -> bool:
        """Whether every key goes to the job, Ctrl-C too."""
        return self.stdin and self.tty


def size() -> tuple[int, int] | None:
    """The rows and columns of the terminal, if there is one that knows them."""
    for descriptor in (_STDOUT, _STDIN, _STDERR):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return rows, columns
    return None


def kind() -> str | None:
    return os.environ.get("TERM") or None


async def connect(process: Process, wishes: Wishes) -> int:
    """Returns the exit code, and always restores the terminal. Raises OSError if output cannot be written."""

    async def copy_output() -> None:
        async for stream, data in process:
            await descriptors.write(_STDOUT if stream == "stdout" else _STDERR, data)

    async def copy_input() -> None:
        with suppress(ApportionError):  # The output that has come is written first, and then its reader reports this.
            if wishes.stdin:
                while data := await descriptors.read(_STDIN, FRAME_BYTES):
                    await process.write(data)
                await process.close_stdin()
        await asyncio.Future()

    async def follow_size() -> None:
        with suppress(ApportionError):
            while wishes.tty:
                if now := size():
                    await process.resize(*now)
                await resized.wait()
                resized.clear()
        await asyncio.Future()

    loop, resized = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGWINCH, resized.set)
    try:
        with _raw_mode(wishes.is_raw):
            await first_of(copy_output(), copy_input(), follow_size())
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)
        was_killed = process.exit_code in (None, 128 + signal.SIGKILL)
        if wishes.tty and was_killed and os.isatty(_STDOUT):
            with suppress(OSError):
                os.write(_STDOUT, _RESET)
    assert process.exit_code is not None
    return process.exit_code


@contextmanager
def _raw_mode(is_wanted: bool) -> Iterator[None]:
    """Keys that were typed ahead are kept."""
    if not is_wanted:
        yield
        return
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal has been closed.
            termios.tcsetattr(_STDIN, termios.TCSANOW, before)
