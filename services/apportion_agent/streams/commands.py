"""A stream to a command in a job, or to the job's own. `shim/interactive/console.py` has the talk with the shim."""

import asyncio
import fcntl
import json
import os
import signal
import socket
import struct
import termios
from contextlib import ExitStack, suppress

from apportion.errors import BadInputError, UnavailableError
from apportion.messages import Enter, Exit, TerminalSize
from apportion.wire import descriptors
from apportion.wire.channel import FRAME_BYTES, Channel, Content
from apportion.wire.tunnel import first_of
from apportion_agent.drivers.attempt import Attempt
from apportion_agent.shim.interactive.console import ATTACH, END_INPUT, ENTER, GO, socket_path
from apportion_protocol.bodies import decode

_SHIM_STARTS_WITHIN_S = 10
_TRY_EVERY_S = 0.02
_LINGER_S = 0.5  # How long a process that a command has left behind may keep its output open.
_MAX_BUFFERED_BYTES = 1 << 20  # The most that a pipe can hold.
_JOB_ENDED = Exit(exit_code=128 + signal.SIGKILL, reason="the job has ended")


async def serve(channel: Channel, attempt: Attempt, request: Enter) -> None:
    with ExitStack() as stack:
        shim = stack.enter_context(await _knock(attempt))
        first, ends = await _ask_for_console(shim, request)
        if ends:
            end = await stack.enter_context(_Console(channel, shim, ends)).run(request.size)
        else:
            end = await _read_exit(shim, first)
        await channel.send("exit", end.model_dump_json().encode())
    await first_of(channel.until_read(), _discard_input(channel))


class _Console:
    """`ends` are a terminal, or the pipes of stdout, stderr and perhaps stdin."""

    def __init__(self, channel: Channel, shim: socket.socket, ends: list[int]) -> None:
        self._channel, self._shim, self._ends = channel, shim, ends
        self._terminal = ends[0] if len(ends) == 1 else None
        self._stdin = ends[2] if ends[2:] else self._terminal
        self._is_over = asyncio.Event()
        for end in ends:
            os.set_inheritable(end, False)
            os.set_blocking(end, False)

    def __enter__(self) -> "_Console":
        return self

    def __exit__(self, *_: object) -> None:
        for end in self._ends:
            os.close(end)

    async def run(self, size: TerminalSize | None) -> Exit:
        self._resize(size or TerminalSize())
        self._tell_shim(GO)
        end = _JOB_ENDED

        async def until_exit() -> None:
            nonlocal end
            kinds: tuple[Content, ...] = "data", "stderr"
            async with asyncio.TaskGroup() as tasks:
                outputs = [tasks.create_task(self._copy_output(*it)) for it in zip(self._ends, kinds, strict=False)]
                end = await _read_exit(self._shim)
                await asyncio.wait(outputs, timeout=_LINGER_S)
                self._is_over.set()

        async def until_closed() -> None:
            raise await self._channel.until_closed()

        await first_of(until_closed(), self._copy_input(), until_exit())
        return end

    async def _copy_output(self, source: int, kind: Content) -> None:
        """What the command wrote before it exited is all sent, however slowly the client reads."""
        bytes_left = _MAX_BUFFERED_BYTES
        while bytes_left > 0:
            if not descriptors.is_ready(source):
                await first_of(descriptors.until_ready(source), self._is_over.wait())
            try:
                data = os.read(source, FRAME_BYTES)
            except BlockingIOError:
                if self._is_over.is_set():
                    return
                continue
            except OSError:  # The last process has closed the terminal.
                return
            if not data:
                return
            bytes_left -= len(data) * self._is_over.is_set()
            try:
                await self._channel.send(kind, data)
            except (BadInputError, UnavailableError):  # `until_closed` reports it.
                return

    async def _copy_input(self) -> None:
        while True:
            kind, body = await self._channel.receive()
            if kind == "resize":
                self._resize(decode(TerminalSize, body))
            elif self._stdin is None:
                continue
            elif kind == "data":
                with suppress(OSError):  # The command reads no more.
                    await descriptors.write(self._stdin, body)
            elif kind == "eof" and self._terminal is not None:
                with suppress(OSError, termios.error):
                    await descriptors.write(self._stdin, termios.tcgetattr(self._stdin)[6][termios.VEOF])
            elif kind == "eof":
                os.close(self._ends.pop())
                self._stdin = None
                self._tell_shim(END_INPUT)

    def _resize(self, size: TerminalSize) -> None:
        if self._terminal is not None:
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", size.rows, size.columns, 0, 0))

    def _tell_shim(self, order: bytes) -> None:
        with suppress(OSError):
            self._shim.send(order)


async def _knock(attempt: Attempt) -> socket.socket:
    """An attempt counts as started a moment before its shim listens."""
    for _ in range(int(_SHIM_STARTS_WITHIN_S / _TRY_EVERY_S)):
        with suppress(OSError), ExitStack() as stack:
            folder = os.open(attempt.folder, os.O_PATH)
            stack.callback(os.close, folder)
            shim = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
            shim.connect(socket_path(folder))
            return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=shim.detach())
        if not attempt.is_running():
            raise BadInputError("the job has ended")
        await asyncio.sleep(_TRY_EVERY_S)
    raise UnavailableError("the process that supervises the job does not answer; its node's disk may be full")


async def _ask_for_console(shim: socket.socket, request: Enter) -> tuple[bytes, list[int]]:
    """Without descriptors, the byte is the first of the reason."""
    wishes = {"command": request.command, "tty": request.tty, "stdin": request.stdin, "term": request.term}
    try:
        order = ENTER + json.dumps(wishes).encode() + b"\n" if request.command else ATTACH
        await asyncio.get_running_loop().sock_sendall(shim, order)
        await descriptors.until_ready(shim.fileno())
        first, ends, flags, _ = socket.recv_fds(shim, 1, 3)
    except OSError:
        return b"", []
    if flags & socket.MSG_CTRUNC:
        for end in ends:
            os.close(end)
        raise UnavailableError("the node's agent has too many open files")
    return first, ends


async def _read_exit(shim: socket.socket, report: bytes = b"") -> Exit:
    with suppress(OSError):
        while data := await asyncio.get_running_loop().sock_recv(shim, FRAME_BYTES):
            report += data
    exit_code, _, reason = report.decode(errors="replace").partition(" ")
    return Exit(exit_code=int(exit_code), reason=reason[:1000] or None) if report else _JOB_ENDED


async def _discard_input(channel: Channel) -> None:
    """A client that writes before it reads must still get to the exit."""
    while True:
        await channel.receive()
