"""Running one command of `exec`. The shim starts this program with the agent's connection as its standard input.

The command is started like the job's own, so it gets the same user, cgroups, threads, variables and folder. If the
agent goes away first, the command gets SIGHUP, as it does when an ssh session breaks. Whatever it leaves running stays
in the job, and ends with it.
"""

import ctypes
import json
import os
import select
import signal
import socket
from contextlib import suppress
from typing import Any

from apportion_agent.shim.files import read
from apportion_agent.shim.interactive.console import END_INPUT, GO, Console, report_exit
from apportion_agent.shim.interactive.door import NAMESPACE_DESCRIPTOR
from apportion_agent.shim.interactive.in_container import ContainerCommand
from apportion_agent.shim.sandbox import Sandbox
from apportion_agent.shim.spawn import MainProcess
from apportion_agent.shim.spec import CANNOT_RUN, THREADS_FILE, Spec, StartError

_CLONE_NEWNS = 0x20000


def main(folder: str, mounts: str = "") -> None:
    """With `mounts`, the job has a mount namespace of its own."""
    agent = socket.socket(fileno=os.dup(0))
    if mounts:
        os.set_inheritable(NAMESPACE_DESCRIPTOR, False)
    wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):  # When the job is stopped, this stays to report the command's end.
        signal.signal(number, lambda *_: None)
    try:
        with agent.makefile("rb") as lines:  # The agent sends nothing more until it has the descriptors.
            request = json.loads(lines.readline())
        _run(agent, request, folder, wakeup, has_mounts=bool(mounts))
    except StartError as error:
        _, exit_code, reason = str(error).split(" ", 2)
        report_exit(agent, int(exit_code) or CANNOT_RUN, reason)
    except (OSError, ValueError) as error:
        report_exit(agent, CANNOT_RUN, f"its node could not start the command ({error})")


def _run(agent: socket.socket, request: dict[str, Any], folder: str, wakeup: int, *, has_mounts: bool) -> None:
    spec = Spec.load(folder)._replace(files=())  # The job has them already, and may be reading its script.
    variables = {"TERM": request["term"]} if request["tty"] else {}
    container = ContainerCommand(spec) if spec.container else None
    if container:
        command = container.command_line(request["command"], variables, tty=request["tty"], stdin=request["stdin"])
        spec = spec._replace(command=command)
    else:
        spec = spec._replace(command=request["command"], env=spec.env | variables)
    console = Console(tty=request["tty"], stdin=request["stdin"])
    console.hand_over(agent)
    if agent.recv(1) != GO:
        return
    enter = (lambda: None) if container else (lambda: _join(spec, folder, has_mounts))
    process = MainProcess(spec, enter, console.stdin, console.outputs, lambda: None)
    process.release()
    while not (ended := os.waitpid(process.pid, os.WNOHANG))[0]:
        if wakeup in select.select([wakeup, agent.fileno()], [], [])[0]:
            os.read(wakeup, 64)
        elif _next_order(agent) == END_INPUT:
            console.end_input()
        else:
            _hang_up(container.first_process() if container else process.pid)
            return
    if error := process.error():
        raise StartError(error)
    code = os.waitstatus_to_exitcode(ended[1])
    report_exit(agent, code if code >= 0 else 128 - code)


def _next_order(agent: socket.socket) -> bytes:
    with suppress(OSError):
        return agent.recv(1)
    return b""


def _join(spec: Spec, folder: str, has_mounts: bool) -> None:
    """The namespace is the one that the job started in. It must never be one that the job has made since."""
    Sandbox(spec._replace(private_shm=False, users=())).enter(read(f"{folder}/{THREADS_FILE}").decode())
    if has_mounts and ctypes.CDLL(None, use_errno=True).setns(NAMESPACE_DESCRIPTOR, _CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _hang_up(pid: int | None) -> None:
    if pid:
        with suppress(OSError):
            group = os.getpgid(pid)
            os.killpg(group, signal.SIGHUP)
            os.killpg(group, signal.SIGCONT)
