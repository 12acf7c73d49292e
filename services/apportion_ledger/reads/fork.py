"""A frozen copy of an object, in a forked process that runs functions on it.

    copy = ForkedCopy(state)
    state.apply(change)            # The copy does not see this.
    await copy.call(count_jobs)    # Runs `count_jobs(state)` in the other process, which has a GIL of its own.
    copy.close()

A fork copies only the page tables, and the two processes share each page of memory until one of them writes to it.
Functions, arguments and results travel as pickles, over a socket that only these two processes have.

A lock that another thread had at the moment of the fork stays locked in the copy for ever. Python and the C library
renew their own, but other libraries may not, so a copy that makes no progress is killed.
"""

import asyncio
import gc
import logging
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from apportion.errors import ApportionError, UnavailableError

_log = logging.getLogger(__name__)
_HUNG_AFTER_S = 5


class ForkedCopy:
    """It takes one call at a time. Raises OSError if the system refuses to fork."""

    def __init__(self, value: object) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.pid = os.fork()
            if not self.pid:
                _serve(value, theirs)
            self._stream = ours.makefile("rwb")  # It keeps the socket open.
        self._thread = ThreadPoolExecutor(1)  # The default pool may be full of large submissions that are being parsed.
        self.is_closed = False

    async def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """What `function(value, *arguments)` returns or raises."""
        answer = asyncio.wrap_future(self._thread.submit(self._exchange, function, arguments))
        try:
            await self._wait_while_it_works(answer)
            has_failed, outcome = answer.result()
        except BaseException as error:
            answer.cancel()
            self.close()  # The next call would get the rest of this one's answer.
            if isinstance(error, EOFError | OSError | pickle.UnpicklingError | psutil.Error):
                raise UnavailableError("the ledger's process for large reads has ended; try again") from None
            raise
        if has_failed:
            raise outcome
        return outcome

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            os.kill(self.pid, signal.SIGKILL)
            self._thread.submit(self._reap)  # A large process takes a while to exit.
            self._thread.shutdown(wait=False)

    async def _wait_while_it_works(self, answer: asyncio.Future[Any]) -> None:
        """Raises TimeoutError if the process stops using the CPU. There is no limit on a read that is only long."""
        used_before = None
        while not (await asyncio.wait([answer], timeout=_HUNG_AFTER_S))[0]:
            used = psutil.Process(self.pid).cpu_times()
            if used == used_before:
                _log.warning("the process for large reads hangs, and is killed")
                raise TimeoutError
            used_before = used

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
