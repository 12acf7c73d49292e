"""A process's terminal or pipes. The process has the far ends, and the agent is given copies of the near ones.

The agent connects to the attempt's socket, and then:

    agent   ATTACH, or ENTER and a line of JSON
    shim    one byte, with the descriptors: a terminal, or those of stdout, stderr and perhaps stdin
    agent   GO, once it has set the terminal's size. Later perhaps END_INPUT.
    shim    "EXIT_CODE REASON", and it closes the connection

An upgraded agent talks to the shims of earlier releases, so none of this may change.
"""

import os
import termios
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import socket

SOCKET_FILE = "door"
ATTACH, ENTER, GO, END_INPUT = b"a", b"x", b"g", b"e"
_IUTF8 = 0o40000  # Backspace erases a whole character.


class Console:
    """The near ends stay open here too. So a terminal outlasts the agent, and a lost agent is no end of the input."""

    def __init__(self, *, tty: bool, stdin: bool) -> None:
        self.is_terminal = tty
        self.stdin: int | None = None
        if tty:
            near, self.stdin = os.openpty()
            modes = termios.tcgetattr(self.stdin)
            modes[0] |= _IUTF8
            termios.tcsetattr(self.stdin, termios.TCSANOW, modes)
            os.fchmod(self.stdin, 0o600)
            self._near, self.outputs = [near], [os.dup(self.stdin), os.dup(self.stdin)]
        else:
            self._near, self.outputs = map(list, zip(os.pipe(), os.pipe(), strict=True))
            if stdin:
                self.stdin, near = os.pipe()
                self._near.append(near)

    def hand_over(self, agent: "socket.socket") -> None:
        import socket

        socket.send_fds(agent, [b"."], self._near)

    def end_input(self) -> None:
        if self._near[2:]:
            os.close(self._near.pop())


def report_exit(agent: "socket.socket", exit_code: int, reason: str = "") -> None:
    with suppress(OSError):
        agent.sendall(f"{exit_code} {reason}".encode(errors="replace"))
    agent.close()


def socket_path(folder_descriptor: int) -> str:
    """The folder's own path may be longer than a socket's can be."""
    return f"/proc/self/fd/{folder_descriptor}/{SOCKET_FILE}"
