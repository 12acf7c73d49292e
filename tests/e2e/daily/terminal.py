"""A command of the CLI on a real terminal, driven by keys.

with Terminal(cluster.environment, "exec", "-it", "train", "--", "sh") as terminal:
    terminal.type("echo $((6 * 7))\\r")
    terminal.expect("42")
"""

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time

from tests.support.up import APPORTION


class Terminal:
    def __init__(self, environment, *arguments, rows=24, columns=80, **options):
        self._near, self._far = os.openpty()
        self._modes, self._unread, self.shown = termios.tcgetattr(self._far), b"", b""
        self.resize(rows, columns)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *APPORTION, *map(str, arguments)],
            env=environment | {"TERM": "xterm-256color"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._far) | options,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        for descriptor in filter(None, (self._near, self._far)):
            os.close(descriptor)

    @property
    def is_restored(self):
        return termios.tcgetattr(self._far) == self._modes

    def type(self, keys):
        os.write(self._near, keys.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self._near, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def close_window(self):
        os.close(self._near)
        self._near = None

    def expect(self, pattern, timeout_s=30):
        """Wait for output that matches, after the last that did. Returns the match's last group, or all of it."""
        deadline = time.monotonic() + timeout_s
        while not (found := re.search(pattern.encode(), self._unread)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self._unread[-2000:]!r}"
            self._read()
        self._unread = self._unread[found.end() :]
        return found[found.lastindex or 0].decode()

    def wait(self, timeout_s=30):
        """Returns the exit status."""
        deadline = time.monotonic() + timeout_s
        while self.process.poll() is None:
            assert time.monotonic() < deadline, f"it still runs, after {self._unread[-2000:]!r}"
            self._read()
        while self._read():
            pass
        return self.process.returncode

    def _read(self):
        if not select.select([self._near] if self._near else [], [], [], 0.05)[0]:
            return False
        data = os.read(self._near, 1 << 16)
        self._unread, self.shown = self._unread + data, self.shown + data
        return True
