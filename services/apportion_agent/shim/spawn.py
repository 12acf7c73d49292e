"""Starting a job's main process, or a command of `exec`.

The shim waits only until that process is in the sandbox. What follows can hang, such as a lookup in LDAP or a workdir
on NFS, and the job must still obey its limits, its lease and a stop. No path that the job chose is used before the
process has become the job's user, and its variables reach only its own program.
"""

import fcntl
import os
import select
import signal
import termios
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from apportion_agent.shim.files import write
from apportion_agent.shim.person import UMASK, Person, become
from apportion_agent.shim.spec import CANNOT_RUN, Spec, StartError

_NOT_FOUND = 127


class MainProcess:
    """Forks, and runs the command after `release`. Make it before any thread starts, or the fork is unsafe.

    `namespace` is a descriptor of its mount namespace, if that is its own. It is taken before the job can change it.
    """

    def __init__(
        self, spec: Spec, enter: Callable[[], None], stdin: int | None, outputs: list[int], wait: Callable[[], None]
    ) -> None:
        """The new process calls `wait` last of all, which may raise StartError."""
        self._errors, error_writer = os.pipe()  # A successful exec closes it with nothing written.
        entered, entering = os.pipe()
        gate, self._gate = os.pipe()

        def enter_and_wait() -> None:
            enter()
            os.close(entering)
            os.close(self._gate)
            if not os.read(gate, 1):  # Its parent was killed.
                os._exit(CANNOT_RUN)

        if not (pid := os.fork()):
            try:
                _exec(*_set_up(spec, enter_and_wait, stdin, outputs), wait)
            except StartError as error:
                os.write(error_writer, str(error).encode())
            finally:
                os._exit(CANNOT_RUN)
        self.pid, self.is_held = pid, True
        for descriptor in (error_writer, entering, gate, *outputs, *([stdin] if stdin else [])):
            os.close(descriptor)
        os.read(entered, 1)
        os.close(entered)
        self.namespace: int | None = None
        with suppress(OSError):
            if not os.path.samefile(mounts := f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt"):
                self.namespace = os.open(mounts, os.O_RDONLY)

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            with suppress(OSError):  # It has failed already.
                os.write(self._gate, b".")
            os.close(self._gate)

    def is_starting(self) -> bool:
        return not self.is_held and not select.select([self._errors], [], [], 0)[0]

    def error(self) -> str:
        """The text of its StartError, if it had one. Call this once it has exited."""
        with open(self._errors, "rb") as pipe:
            return pipe.read().decode()


def _set_up(spec: Spec, enter: Callable[[], None], stdin: int | None, outputs: list[int]) -> tuple[Spec, str]:
    """Returns the spec with its final variables, and the words that name its user in a message."""
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for target, source in enumerate((stdin or os.open(os.devnull, os.O_RDONLY), *outputs)):
            os.dup2(source, target)
        if os.isatty(0):
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        enter()
        if spec.container:  # The engine switches to the user.
            return spec, ""
        if spec.person:
            person = Person.take_over(spec)
            env = spec.env | person.variables(spec.scratch) | {"SHELL": person.shell or "/bin/sh"}
            spec = spec._replace(account=person.ids, env=env)
            os.umask(UMASK)
        for stream in (*outputs, *([stdin] if stdin else [])) if spec.account else ():
            os.fchown(stream, *spec.account[:2])  # Otherwise the job could not open /dev/stdout.
        become(spec.account)
        for path, text in spec.files:
            os.makedirs(os.path.dirname(f"{spec.scratch}/{path}"), exist_ok=True)
            write(f"{spec.scratch}/{path}", text)
    except OSError as error:
        raise StartError(f"lost 0 its node could not set up its sandbox ({error.strerror})") from None
    return spec, f" as the user {spec.env.get('USER')!s:.60}" if spec.account else ""


def _exec(spec: Spec, who: str, wait: Callable[[], None]) -> NoReturn:
    try:
        os.chdir(spec.workdir)
    except OSError as error:
        raise StartError.refusal(f"cannot work in {spec.workdir!r:.300}{who}: {error.strerror}") from None
    wait()
    try:
        os.execvpe(spec.command[0], spec.command, spec.env)
    except ValueError:
        raise StartError(f"exited {_NOT_FOUND} cannot run '': the program's name is empty") from None
    except OSError as error:
        code, cause = _exec_failure(spec, error)
        raise StartError(f"exited {code} cannot run {_redacted(spec.command[0])!r:.200}{who}: {cause}") from None


def _redacted(program: str) -> str:
    """Only the first word. Every viewer sees the message, and a command line quoted by mistake may contain a secret."""
    first = program.replace("=", " ").split(None, 1)[:1]
    return program if first == [program] else "".join(first) + " ..."


def _exec_failure(spec: Spec, error: OSError) -> tuple[int, str | None]:
    """The exit code and the cause. If PATH has an unreadable folder, exec reports a missing program as "denied"."""
    program = spec.command[0]
    searched = "/" not in program and isinstance(error, PermissionError | FileNotFoundError)
    if searched and not any(os.path.isfile(f"{it}/{program}") for it in os.get_exec_path(spec.env)):
        return _NOT_FOUND, "it is not on the PATH"
    if isinstance(error, FileNotFoundError) and "/" in program and os.path.isfile(program):
        return _NOT_FOUND, "the interpreter in its #! line is missing, or the file has Windows line ends"
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN, error.strerror
