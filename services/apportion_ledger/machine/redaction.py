"""The parts of a job that may hold secrets, and what stands for them in a snapshot."""

from typing import Any

from apportion.model import HIDDEN


def hidden(spec: dict[str, Any], *, command: bool) -> dict[str, Any]:
    env = {"env": dict.fromkeys(spec["env"], HIDDEN)} if spec.get("env") else {}
    script = {"script": HIDDEN} if command and spec.get("script") else {}
    return spec | env | script | ({"command": [HIDDEN]} if command and spec.get("command") else {})


def has_hidden_parts(spec: bytes) -> bool:
    return HIDDEN.encode() in spec


def filled_in(given: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Put the stored values back for the hidden ones, so that applying a cluster's own snapshot changes nothing."""
    env = {name: stored["env"].get(name) if value == HIDDEN else value for name, value in given["env"].items()}
    return given | {
        "env": env,
        "script": stored["script"] if given["script"] == HIDDEN else given["script"],
        "command": stored["command"] if list(given["command"]) == [HIDDEN] else given["command"],
    }
