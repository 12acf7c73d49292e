"""A frozen copy of an object, in a forked process that runs functions on it.

    copy = ForkedCopy(state)
    state.apply(change)            # The copy does not see this.
    await copy.call(count_jobs)    # Runs `count_jobs(state)` in the other process, which has a GIL of its own.
    copy.close()

A fork copies only the page tables, and the two processes share each page of memory until one of them writes to it.
Functions, arguments and results travel as pickles, over a socket that only these two processes have.
"""

import asyncio
import gc
import os
import pickle
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from apportion.errors import ApportionError, UnavailableError


class ForkedCopy:
    """It takes one call at a time. Raises OSError if the system refuses to fork."""

    def __init__(self, value: object) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.pid = os.fork()
            if not self.pid:
                _serve(value, theirs)
            self._stream = ours.makefile("rwb")  # It keeps the socket open.
        self.is_closed = False

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """What `function(value, *arguments)` returns or raises."""
        try:
            has_failed, outcome = await asyncio.to_thread(self._exchange, function, arguments)
        except BaseException as error:
            self.close()  # The next call would get the rest of this one's answer.
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                raise UnavailableError("the ledger's process for large reads has ended; try again") from None
            raise
        if has_failed:
            raise outcome
        return outcome

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            os.kill(self.pid, signal.SIGKILL)
            threading.Thread(target=self._reap, daemon=True).start()  # A large process takes a while to exit.

    def _exchange(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        """A pickle is read in frames of 64 KiB, and the GIL is released for each, so a large one blocks no commit."""
        pickle.dump((function, arguments), self._stream)
        self._stream.flush()
        return pickle.load(self._stream)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        with suppress(OSError):
            self._stream.close()


def _serve(value: object, channel: socket.socket) -> NoReturn:
    """The forked process. It ends when the ledger closes the socket or dies, and runs none of the ledger's clean-up."""
    try:
        _detach(channel.fileno())
        stream = channel.makefile("rwb")
        while True:
            function, arguments = pickle.load(stream)
            pickle.dump(_outcome(function, value, *arguments), stream)
            stream.flush()
    finally:
        os._exit(0)


def _detach(kept_file: int) -> None:
    gc.freeze()  # A collection would write to every object, and so copy all the memory.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # An inherited connection to Postgres would keep the leader's lock after the ledger itself has died.
    os.closerange(3, kept_file)
    os.closerange(kept_file + 1, os.sysconf("SC_OPEN_MAX"))
    with suppress(OSError):  # If memory runs out, Linux should kill this process, and not the ledger.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _outcome(function: Callable[..., Any], *arguments: object) -> tuple[bool, object]:
    try:
        return False, function(*arguments)
    except ApportionError as refusal:
        return True, refusal
    except Exception:  # A pickled exception loses its traceback.
        return True, RuntimeError(f"a read failed in the forked process:\n{traceback.format_exc()}")
