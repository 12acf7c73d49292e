"""Supervising the job, from its start until nothing of it is left.

One loop waits for output, signals, control bytes and timers. Usage and limits are measured in threads, which wake it.
Every reason to stop goes through `_Job.stop`. For example, with a grace period of 30 s:

     0 s   STOP arrives. Every process of the job gets SIGTERM.
    10 s   The job exceeds its memory, which allows no grace, so it is killed. The first reason is the one reported.
"""

import ctypes
import json
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from apportion_agent.shim import process_tree, scratch
from apportion_agent.shim.container import sandbox_for
from apportion_agent.shim.files import overwrite, read, write_atomically
from apportion_agent.shim.interactive.door import HUNG_UP, Door
from apportion_agent.shim.output_files import CopiedLog, OutputFile
from apportion_agent.shim.sandbox import Sandbox, set_affinity
from apportion_agent.shim.spawn import MainProcess
from apportion_agent.shim.spec import (
    ABANDON,
    END_FILE,
    KILL_SUFFIX,
    MAIN_PROCESS_FILE,
    REFUSAL_FILE,
    RELIMIT,
    REPIN,
    STOP,
    STREAMS,
    THREADS_FILE,
    TIME_LIMIT_FILE,
    Spec,
    StartError,
)
from apportion_agent.shim.usage import Usage

ABANDON_GRACE_S = 5

_PR_SET_CHILD_SUBREAPER = 36
_TIMED_OUT, _KILLED = 124, 128 + signal.SIGKILL
_NEVER = float("inf")
_TICK_S = 1
_KILL_AGAIN_S = 0.02
_POLL_S = 0.25
_POLL_PAUSE_FACTOR = 20  # Each pause is this many times the CPU time of the last poll, which limits polling to 5%.
_USAGE_PAUSE_FACTOR = 100  # No limit depends on these polls, so they get only 1%.
_GANG_FAILURE_DELAY_S = 2  # A replica often fails because a peer was lost. The ledger should hear of that cause first.
_SLOW_START_S = 10
_SLOW_START = "the job has not started yet; its node is waiting for its account, its folders or its program"
_MAX_LOGGING_CPU = 0.1
_PIPE_BYTES = 1 << 20

_StopReason = tuple[str, int | None, str]
"""The event, an exit code that replaces the command's own, and a message."""


def _now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class _Job:
    """The job's processes, and how far stopping them has got."""

    def __init__(self, spec: Spec, sandbox: Sandbox, main_pid: int) -> None:
        self.exit_code = 0
        self.stop_reason: _StopReason | None = None
        self.kill_at_s = _NEVER
        self._spec, self._sandbox, self._main_pid = spec, sandbox, main_pid

    def stop(self, reason: _StopReason, max_grace_s: float = _NEVER) -> None:
        """The first reason is the one reported. A later call can only shorten the grace period."""
        if self.kill_at_s == _NEVER:
            self.stop_reason = reason
            if max_grace_s:
                self._sandbox.terminate(self._main_pid)
        self.kill_at_s = min(self.kill_at_s, _now_s() + min(self._spec.grace_s, max_grace_s))

    def reap(self) -> bool:
        """Collect the children that have exited. Returns whether any process is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid == self._main_pid:
                code = os.waitstatus_to_exitcode(status)
                self.exit_code, self._main_pid = (code if code >= 0 else 128 - code), 0
                # The other processes are killed when the main one exits, except during a grace period: there a shell
                # may die at once while its child is still writing a checkpoint.
                if self.kill_at_s == _NEVER or self._spec.container:
                    self.kill_at_s = _now_s()


class _Shim:
    def __init__(self, folder: str, lease_file: str) -> None:
        self._folder, self._lease_file = folder, lease_file
        spec = self._spec = Spec.load(folder)
        self._sandbox = sandbox_for(spec)
        self._usage = Usage(folder, self._sandbox, in_container=bool(spec.container))
        self._files = [OutputFile(spec, *each) for each in spec.output_files]
        self._logs = [CopiedLog(folder, stream, spec.log_bytes, self._files) for stream in STREAMS]
        self._output_pipes: dict[int, CopiedLog] = {}
        self._door = Door(folder, spec, _now_s)
        self._exceeded_limits: list[str] = []
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def run(self) -> str:
        """Run the job to its end, and return the text of the file `end`."""
        end = self._run_to_end()
        _, exit_code, reason = end.split(" ", 2)
        self._door.close(int(exit_code), reason)
        for problem in filter(None, [file.close() for file in self._files]):
            self._note_in_stderr(problem)
        return end

    def _run_to_end(self) -> str:
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        try:
            job = self._run_job()
        except StartError as error:
            self._note_in_stderr(str(error).split(" ", 2)[2])
            self._clean_up()
            return str(error)
        self._usage.sample()
        self._usage.save()
        if self._spec.container:
            self._sandbox.close()  # The engine reports running out of memory only after the container has stopped.
        for is_exceeded, (limit, message) in self._limits():
            if limit and not job.stop_reason and is_exceeded():
                job.stop_reason = "exited", _KILLED, message
        self._clean_up()
        if self._spec.rendezvous and not job.stop_reason and 0 < job.exit_code < 128:
            time.sleep(_GANG_FAILURE_DELAY_S)
        event, exit_code, message = job.stop_reason or ("exited" if job.exit_code else "finished", None, "")
        if exit_code:
            self._note_in_stderr(f"the job was stopped: {message}")
        return f"{event} {exit_code or job.exit_code} {message}"

    def _run_job(self) -> _Job:
        """Returns once none of its processes is left. Raises StartError."""
        process = self._start()
        job = _Job(self._spec, self._sandbox, process.pid)
        self._supervise(job, process)
        while self._wait(0, control=False) is None:
            pass
        if error := process.error():
            raise StartError(error)
        with suppress(FileNotFoundError):
            raise StartError(read(f"{self._folder}/{REFUSAL_FILE}").decode())
        return job

    def _start(self) -> MainProcess:
        threads, outputs = self._move_to_job_threads(), list[int]()
        try:
            self._sandbox.open(threads)
        except OSError as error:
            raise StartError(f"lost 0 its node could not create its cgroup ({error})") from None
        try:
            console = self._door.make_console()
        except OSError as error:
            raise StartError(f"lost 0 its node could not give it a terminal or pipes ({error.strerror})") from None
        if console:
            self._note_in_stderr("this job's output goes to its client, and is not kept")
        for log in () if console else self._logs:
            if outputs and log.file and log.file is self._logs[0].file:  # Only one pipe keeps the two in order.
                outputs.append(os.dup(outputs[0]))
                continue
            reader, writer = os.pipe()
            self._output_pipes[reader] = log
            outputs.append(writer)
        streams = (console.stdin, console.outputs) if console else (None, outputs)
        process = MainProcess(self._spec, lambda: self._sandbox.enter(threads), *streams, self._wait_for_files)
        with suppress(OSError):
            write_atomically(f"{self._folder}/{MAIN_PROCESS_FILE}", process_tree.identity(process.pid))
        self._door.open(process)
        return process

    def _wait_for_files(self) -> None:
        for file in self._files:
            file.wait_until_open()

    def _supervise(self, job: _Job, process: MainProcess) -> None:
        spec, sandbox = self._spec, self._sandbox
        started_s, time_limit = _now_s(), spec.time_limit
        deadline_s, slow_at_s = started_s + (time_limit[0] or _NEVER), started_s + _SLOW_START_S
        next_tick_s, cpu_at_tick_s, must_pin, throttled_message = 0.0, 0.0, False, spec.throttled
        entries = 0
        threading.Thread(target=_poll, args=(self._usage.sample, _USAGE_PAUSE_FACTOR), daemon=True).start()
        for is_exceeded, (limit, message) in self._limits():
            if limit:
                threading.Thread(target=self._poll_limit, args=(is_exceeded, message), daemon=True).start()
        while job.reap():
            if _now_s() >= next_tick_s:
                if not spec.keeps_running and _read_time(self._lease_file, max) < _now_s():
                    # The grace ends at a fixed time, since after a long freeze the job may already run elsewhere.
                    grace_s = max(_read_time(self._lease_file + KILL_SUFFIX, min) - _now_s(), 0)
                    job.stop(("lost", None, "its node lost contact with the cluster for too long"), grace_s)
                if throttled_message and sandbox.is_throttled():
                    self._note_in_stderr(throttled_message)
                    throttled_message = ""
                if _now_s() >= slow_at_s and process.is_starting():
                    self._note_in_stderr(_SLOW_START)
                    slow_at_s = _NEVER
                for problem in filter(None, [file.problem() for file in self._files]):
                    self._note_in_stderr(problem)
                if job.stop_reason:
                    self._door.hang_up_idle_shells(sandbox.pids)
                # What an engine starts in a container does not inherit the container's affinity mask.
                must_pin, entries = (
                    must_pin or (bool(spec.container) and entries < self._door.entries),
                    self._door.entries,
                )
                sandbox.refresh()
                must_pin = must_pin and not sandbox.pin(self._move_to_job_threads())
                next_tick_s, cpu_at_tick_s = _now_s() + _TICK_S, time.thread_time()
            if _now_s() >= deadline_s:
                job.stop(("exited", _TIMED_OUT, time_limit[1]))
                deadline_s = _NEVER
            wait_s = max(min(job.kill_at_s, deadline_s, next_tick_s) - _now_s(), 0)
            if _now_s() >= job.kill_at_s:
                sandbox.kill()
                wait_s = _KILL_AGAIN_S
            may_log = time.thread_time() - cpu_at_tick_s <= _MAX_LOGGING_CPU * _TICK_S
            received = self._wait(wait_s, control=True, output=may_log) or b""
            if not job.reap():  # A job that has just ended by itself keeps its own outcome.
                return
            if self._exceeded_limits:
                job.stop(("exited", _KILLED, self._exceeded_limits[0]), 0)
            if STOP in received:
                job.stop(("exited", None, ""))
                next_tick_s = 0
            if cause := self._door.why_stop():
                job.stop(("exited", HUNG_UP, cause))
            if ABANDON in received or signal.SIGTERM in received:
                job.stop(("lost", None, "its node's agent was stopped"), ABANDON_GRACE_S)
            if RELIMIT in received:
                with suppress(OSError, ValueError):  # It is being written again, so another byte will follow.
                    time_limit = json.loads(read(f"{self._folder}/{TIME_LIMIT_FILE}"))
                    deadline_s = started_s + (time_limit[0] or _NEVER)
            if REPIN in received:
                must_pin, next_tick_s = True, 0

    def _wait(self, wait_s: float, *, control: bool, output: bool = True) -> bytes | None:
        """Log the job's output. Returns the control bytes and signal numbers that came, or None if only output did."""
        received, sources = b"", [self._wakeup_reader, sys.stdin.fileno()] if control else []
        # While the job runs, it waits for a file that is behind. Afterwards only a pipe's worth can be left.
        sources += [pipe for pipe, log in self._output_pipes.items() if output and not (control and log.is_behind)]
        behind = [file for file in self._files if file.is_behind and control]
        knocks = self._door.sources if control else []
        readable, writable, _ = select.select(sources + knocks, behind, [], wait_s)
        for file in writable:
            file.write()
        for source in readable:
            if source in knocks:
                self._door.serve(source)
                continue
            data = os.read(source, _PIPE_BYTES)
            if source not in self._output_pipes:
                received += data
            elif data:
                self._output_pipes[source].write(data)
            else:
                del self._output_pipes[source]
        return None if readable and not received else received

    def _limits(self) -> list[tuple[Callable[[], bool], tuple[int, str]]]:
        return [(self._sandbox.exceeded_memory, self._spec.memory), (self._exceeded_disk, self._spec.disk)]

    def _poll_limit(self, is_exceeded: Callable[[], bool], message: str) -> None:
        _poll(is_exceeded, _POLL_PAUSE_FACTOR)
        self._exceeded_limits.append(message)
        os.write(self._wakeup_writer, b"\0")

    def _exceeded_disk(self) -> bool:
        spec = self._spec
        return scratch.size(spec.scratch, self._sandbox.pids(), in_container=bool(spec.container)) > spec.disk[0]

    def _clean_up(self) -> None:
        while not self._sandbox.close():
            time.sleep(_TICK_S if self._spec.container else _KILL_AGAIN_S)
        scratch.remove(self._spec)

    def _move_to_job_threads(self) -> str:
        """Return the job's hardware threads. The shim runs on them too, so that it disturbs no other job."""
        threads = read(f"{self._folder}/{THREADS_FILE}").decode()
        if not self._spec.container:
            set_affinity([os.getpid()], threads)
        return threads

    def _note_in_stderr(self, message: str) -> None:
        self._logs[1].write(f"apportion: {message}\n".encode())


def _poll(measure: Callable[[], bool | None], pause_factor: int) -> None:
    """Repeat it until it returns True. This runs in a thread, because measuring a million files takes seconds."""
    pause_s = 0.0
    while True:
        time.sleep(max(_POLL_S, pause_s))
        started_s = time.thread_time()
        with suppress(OSError):
            if measure():
                return
        pause_s = pause_factor * (time.thread_time() - started_s)


def _read_time(file: str, choose: Callable[[float, float], float]) -> float:
    """It is read twice, because one read may see a write that is half done. One that cannot be read has passed."""
    with suppress(OSError, ValueError):
        return choose(float(read(file)), float(read(file)))
    return 0


def main(folder: str, lease_file: str) -> None:
    # If the job inherited the pipe `alive`, the agent would not notice that the shim had been killed.
    for descriptor in map(int, process_tree.entries(os.getpid(), "fd")):
        if descriptor > 2:
            with suppress(OSError):
                os.set_inheritable(descriptor, False)
    shim = _Shim(folder, lease_file)  # The writers of output files start here, and must not become its children.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")
    overwrite(f"{folder}/{END_FILE}.new", "")  # This takes its space before the job can fill the disk.
    overwrite(f"{folder}/{END_FILE}.new", shim.run())
    os.replace(f"{folder}/{END_FILE}.new", f"{folder}/{END_FILE}")
    os._exit(0)
