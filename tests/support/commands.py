"""Helpers for tests of the command line."""

from click.shell_completion import ShellComplete

from apportion_cli.main import main

# Each needs a cluster, and nothing heavier than the client.
CLIENT_COMMANDS = [
    "get jobs",
    "get queues",
    "get nodes",
    "run -q q -- true",
    "logs j",
    "cancel j",
    "delete job j",
    "events",
    "history",
    "snapshot",
    "apply -f /dev/null",
]


def completions(line):
    """What the shell would offer for the last word of this line."""
    *words, incomplete = line.split(" ")
    return [it.value for it in ShellComplete(main, {}, "apportion", "").get_completions(words, incomplete)]
