"""Follows docs/tutorial.md on a private cluster. Each command must print what the page shows below it."""

import re
import shlex
import subprocess
import time

from tests.support.paths import ROOT
from tests.support.up import APPORTION

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
READ_ONLY = ("apportion get", "apportion history", "apportion explain", "apportion audit")

# What differs from run to run, or from machine to machine.
VARYING = (
    r"\d{4}-\d\d-\d\d|\d\d:\d\d(:\d\d)?",  # dates and times
    r"\b(\d+[hms])+\b|[\d.]+ GPU (seconds?|minutes?)",  # lengths of time
    r"(?<=0/4) .*",  # the rest of the node's resources
    r"NETWORK",  # a column that only some machines have
)


def commands():
    """Each `$ command` of the page, with its here-document if it has one, and the output that follows it."""
    sessions = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
    return re.findall(r"^\$ ([^\n]*<<EOF\n.*?^EOF|[^\n]*)\n(.*?)(?=^\$ |\Z)", sessions, re.DOTALL | re.MULTILINE)


def stable_words(output):
    return re.sub("|".join(VARYING), "", output).split()


def run(up, command):
    script = f'apportion() {{ {shlex.join(APPORTION)} "$@"; }}\n{command}'
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(["bash", "-c", script], env=up.environment, cwd=up.folder, timeout=120, **streams)
    assert done.returncode == 0, done.stdout
    return done.stdout


def start(up):
    up.environment["CUDA_VISIBLE_DEVICES"] = ""  # The page shows a machine without real GPUs.
    up.start(*re.search(r"^apportion up (.*)", PAGE, re.MULTILINE)[1].split(), "--config", up.agent_file())


def test_each_command_prints_what_the_page_shows(up):
    assert len(commands()) == PAGE.count("\n$ ") > 0
    start(up)
    for command, shown in commands():
        printed, deadline = run(up, command), time.monotonic() + 30
        # A reader types slowly enough for the cluster to settle. Here a command that only reads is repeated instead.
        while command.startswith(READ_ONLY) and time.monotonic() < deadline:
            if stable_words(printed) == stable_words(shown):
                break
            printed = run(up, command)
        assert stable_words(printed) == stable_words(shown), f"$ {command}\n{printed}"
    assert up.stop() == 0
