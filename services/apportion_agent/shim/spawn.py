"""Starting a job's main process."""

import os
import signal
from collections.abc import Callable
from typing import NoReturn

from apportion_agent.shim.spec import Spec

_CANNOT_RUN, _NOT_FOUND = 126, 127


class StartError(Exception):
    """The job could not start. The error's text has the format of the file `end`."""


def spawn(spec: Spec, enter: Callable[[], None], outputs: list[int]) -> int:
    """Fork and run the command, and return its pid. Call this before any thread starts, or the fork is unsafe."""
    error_reader, error_writer = os.pipe()  # A successful exec closes it with nothing written.
    if not (pid := os.fork()):
        try:
            _exec(spec, enter, outputs)
        except StartError as error:
            os.write(error_writer, str(error).encode())
        finally:
            os._exit(_CANNOT_RUN)
    os.close(error_writer)
    with open(error_reader, "rb") as pipe:
        if message := pipe.read().decode():
            os.waitpid(pid, 0)
            raise StartError(message)
    return pid


def _exec(spec: Spec, enter: Callable[[], None], outputs: list[int]) -> NoReturn:
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for target, source in enumerate((os.open(os.devnull, os.O_RDONLY), *outputs)):
            os.dup2(source, target)
        enter()
        if spec.account and not spec.container:
            user, group, *groups = spec.account
            for output in outputs:
                os.fchown(output, user, group)  # Otherwise the job could not open /dev/stdout.
            os.setgroups(groups)
            os.setgid(group)
            os.setuid(user)
    except OSError as error:
        raise StartError(f"lost 0 its node could not set up its sandbox ({error.strerror})") from None
    who = f" as the user {spec.env.get('USER')!s:.60}" if spec.account and not spec.container else ""
    try:
        os.chdir(spec.workdir)
    except OSError as error:
        raise StartError(f"exited {_CANNOT_RUN} cannot work in {spec.workdir!r:.300}{who}: {error.strerror}") from None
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
    return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN, error.strerror
