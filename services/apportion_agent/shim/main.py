"""Watching over the job, from its start until nothing of it is left."""

import ctypes
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from apportion_agent.shim import process_tree, scratch
from apportion_agent.shim.container import enclosure_of
from apportion_agent.shim.logs import Log
from apportion_agent.shim.sandbox import Enclosure
from apportion_agent.shim.spawn import StartError, spawn
from apportion_agent.shim.spec import (
    ABANDON,
    END_FILE,
    LEADER_FILE,
    REPIN,
    STOP,
    STREAMS,
    THREADS_FILE,
    Spec,
    overwrite,
    read,
    write_atomically,
)

ABANDON_GRACE_S = 5
FENCE_GRACE_S = 30  # Well inside the time between the end of the lease and the requeueing of the job.

_PR_SET_CHILD_SUBREAPER = 36
_TIMED_OUT, _KILLED = 124, 128 + signal.SIGKILL
_NEVER = float("inf")
_TICK_S = 1
_KILL_AGAIN_S = 0.02
_POLL_S = 0.25
_REST_AFTER_A_POLL = 20  # Times the CPU that it took.
_BLAME_AFTER_S = 2  # A gang fails when a peer is lost or killed, and that cause should reach the ledger first.
_MOST_BUSY = 0.1  # Of a thread, for keeping the output.
_PIPE_BYTES = 1 << 20

_Ending = tuple[str, int | None, str]
"""The event, a status in place of the command's own, and a message."""


def _now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _Job:
    def __init__(self, spec: Spec, enclosure: Enclosure, leader: int) -> None:
        self.exit_code = 0
        self.ending: _Ending | None = None
        self.kill_at_s = _NEVER
        self._spec, self._enclosure, self._leader = spec, enclosure, leader

    def stop(self, ending: _Ending, longest_grace_s: float = _NEVER) -> None:
        """The first cause is the one reported. A later one can only shorten the grace."""
        if self.kill_at_s == _NEVER:
            self.ending = ending
            if longest_grace_s:
                self._enclosure.terminate(self._leader)
        self.kill_at_s = min(self.kill_at_s, _now_s() + min(self._spec.grace_s, longest_grace_s))

    def reap(self) -> bool:
        """False once every process is gone."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._leader:
                code = os.waitstatus_to_exitcode(status)
                self.exit_code, self._leader = (code if code >= 0 else 128 - code), 0
                # During a stop the others keep their grace: a shell dies at once while its child writes a checkpoint.
                if self.kill_at_s == _NEVER or self._spec.container:
                    self.kill_at_s = _now_s()


class _Shim:
    def __init__(self, folder: str, lease: str) -> None:
        self._folder, self._lease = folder, lease
        spec = self._spec = Spec.load(folder)
        self._enclosure = enclosure_of(spec)
        self._logs = [Log(folder, stream, spec.log_bytes) for stream in STREAMS]
        self._pipes: dict[int, Log] = {}
        self._breaches: list[str] = []
        self._wakeups, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> str:
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        try:
            job = _Job(self._spec, self._enclosure, self._start())
            self._supervise(job)
        except StartError as error:
            self._tell(str(error).split(" ", 2)[2])
            self._clean_up()
            return str(error)
        while self._listen(0, orders=False) is None:
            pass
        if self._spec.container:
            self._enclosure.close()  # Only now does the engine say whether it ran out of memory.
        for is_breached, (bound, message) in self._bounds():
            if bound and not job.ending and is_breached():
                job.ending = "exited", _KILLED, message
        self._clean_up()
        if self._spec.rendezvous and not job.ending and 0 < job.exit_code < 128:
            time.sleep(_BLAME_AFTER_S)
        event, exit_code, message = job.ending or ("exited" if job.exit_code else "finished", None, "")
        if exit_code:
            self._tell(f"the job was stopped: {message}")
        return f"{event} {exit_code or job.exit_code} {message}"

    def _start(self) -> int:
        threads, outputs = self._take_threads(), []
        try:
            self._enclosure.open(threads)
        except OSError as error:
            raise StartError(f"lost 0 its node could not make its cgroup ({error})") from None
        for log in self._logs:
            reader, writer = os.pipe()
            self._pipes[reader] = log
            outputs.append(writer)
        leader = spawn(self._spec, lambda: self._enclosure.enter(threads), outputs)
        for writer in outputs:
            os.close(writer)
        with suppress(OSError):
            write_atomically(f"{self._folder}/{LEADER_FILE}", process_tree.identity(leader))
        return leader

    def _supervise(self, job: _Job) -> None:
        spec, enclosure = self._spec, self._enclosure
        deadline_s = _now_s() + (spec.time_limit[0] or _NEVER)
        tick_s, busy_s, must_pin, throttled = 0.0, 0.0, False, spec.throttled
        for is_breached, (bound, message) in self._bounds():
            if bound:
                threading.Thread(target=self._poll, args=(is_breached, message), daemon=True).start()
        while job.reap():
            if _now_s() >= tick_s:
                if (overdue_s := self._past_its_lease_s()) > 0:
                    grace_s = max(FENCE_GRACE_S - overdue_s, 0)  # After a long freeze, the job may run elsewhere.
                    job.stop(("lost", None, "its node was out of touch with the cluster for too long"), grace_s)
                if throttled and enclosure.is_throttled():
                    self._tell(throttled)
                    throttled = ""
                enclosure.look()
                must_pin = must_pin and not enclosure.pin(self._take_threads())
                tick_s, busy_s = _now_s() + _TICK_S, time.thread_time()
            if _now_s() >= deadline_s:
                job.stop(("exited", _TIMED_OUT, spec.time_limit[1]))
                deadline_s = _NEVER
            wait_s = max(min(job.kill_at_s, deadline_s, tick_s) - _now_s(), 0)
            if _now_s() >= job.kill_at_s:
                enclosure.kill()
                wait_s = _KILL_AGAIN_S
            is_spent = time.thread_time() - busy_s > _MOST_BUSY * _TICK_S
            heard = self._listen(wait_s, orders=True, output=not is_spent) or b""
            if not job.reap():  # A job that has just ended by itself keeps its own outcome.
                return
            if self._breaches:
                job.stop(("exited", _KILLED, self._breaches[0]), 0)
            if STOP in heard:
                job.stop(("exited", None, ""))
            if ABANDON in heard or signal.SIGTERM in heard:
                job.stop(("lost", None, "its node's agent was stopped"), ABANDON_GRACE_S)
            if REPIN in heard:
                must_pin, tick_s = True, 0

    def _listen(self, wait_s: float, *, orders: bool, output: bool = True) -> bytes | None:
        """Log what the job has written. Returns the orders and signals, or None if there was only output."""
        heard, sources = b"", [self._wakeups, sys.stdin.fileno()] if orders else []
        readable = select.select([*sources, *(self._pipes if output else ())], [], [], wait_s)[0]
        for source in readable:
            data = os.read(source, _PIPE_BYTES)
            if source not in self._pipes:
                heard += data
            elif data:
                self._pipes[source].write(data)
            else:
                del self._pipes[source]
        return None if readable and not heard else heard

    def _bounds(self) -> list[tuple[Callable[[], bool], tuple[int, str]]]:
        return [
            (self._enclosure.has_passed_its_memory, self._spec.memory),
            (self._has_passed_its_disk, self._spec.disk),
        ]

    def _poll(self, is_breached: Callable[[], bool], message: str) -> None:
        """In a thread, since counting a million files takes seconds."""
        rest_s = 0.0
        while True:
            time.sleep(max(_POLL_S, rest_s))
            started_s = time.thread_time()
            with suppress(OSError):
                if is_breached():
                    break
            rest_s = _REST_AFTER_A_POLL * (time.thread_time() - started_s)
        self._breaches.append(message)
        os.write(self._wake, b"\0")

    def _has_passed_its_disk(self) -> bool:
        spec = self._spec
        return scratch.size(spec.scratch, self._enclosure.members(), in_container=bool(spec.container)) > spec.disk[0]

    def _clean_up(self) -> None:
        while not self._enclosure.close():
            time.sleep(_TICK_S if self._spec.container else _KILL_AGAIN_S)
        scratch.remove(self._spec.scratch)

    def _take_threads(self) -> str:
        """The shim moves there too, so that it disturbs no other job's."""
        threads = read(f"{self._folder}/{THREADS_FILE}").decode()
        if not self._spec.container:
            for task in process_tree.entries(os.getpid(), "task"):
                with suppress(OSError):
                    os.sched_setaffinity(int(task), map(int, threads.split(",")))
        return threads

    def _tell(self, message: str) -> None:
        self._logs[1].write(f"apportion: {message}\n".encode())

    def _past_its_lease_s(self) -> float:
        with suppress(OSError, ValueError):
            return _now_s() - max(float(read(self._lease)) for _ in range(2))  # One may meet a write half done.
        return _TICK_S


def main(folder: str, lease: str) -> None:
    for descriptor in map(int, process_tree.entries(os.getpid(), "fd")):
        if descriptor > 2:
            with suppress(OSError):
                os.set_inheritable(descriptor, False)
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    overwrite(f"{folder}/{END_FILE}.new", "")
    overwrite(f"{folder}/{END_FILE}.new", _Shim(folder, lease).run())
    os.replace(f"{folder}/{END_FILE}.new", f"{folder}/{END_FILE}")
    os._exit(0)
