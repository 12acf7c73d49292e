"""How Apportion is set up on this machine: its agent's options and variables, and the programs that `up` needs."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from apportion import home
from apportion.errors import ApportionError
from apportion_ops.child_process import Child
from apportion_ops.servers import programs
from apportion_runtime.checkup.findings import Check, Finding

PROGRAMS = Check("programs")
# These are the paths in infra/apportion-agent.service.
_UNIT_FOLDER, _UNIT_HOME = Path("/etc/apportion"), Path("/var/lib/apportion")


class AgentCommand(NamedTuple):
    """The arguments of `apportion agent`, the folder that they are relative to, and words for where they are from."""

    arguments: list[str]
    folder: Path
    origin: str


def has_address(variable: str, file: str) -> bool:
    """Whether somebody has tried to name a server. An address that cannot be read or used still counts."""
    try:
        return bool(os.environ.get(variable, "").strip() or (home.home() / file).lstat())
    except FileNotFoundError:
        return False
    except OSError:
        return True


def has_nats_address() -> bool:
    return has_address(home.NATS_URL_VARIABLE, home.NATS_URL_FILE) or home.is_from_login()


def is_the_units() -> bool:
    """Whether this is a worker with the systemd unit, and nothing says that another cluster is meant."""
    is_own_home = home.home() == _UNIT_HOME or not os.environ.get("APPORTION_HOME")
    return is_own_home and os.access(_UNIT_FOLDER, os.F_OK) and not os.access(home.home() / home.NATS_URL_FILE, os.F_OK)


def adopt_unit_environment() -> Path | None:
    """Set the variables that the unit gives the agent, unless there is an address already. Raises OSError."""
    file = _UNIT_FOLDER / "agent.env"
    if not is_the_units() or has_address(home.NATS_URL_VARIABLE, home.NATS_URL_FILE):
        return None
    if home.is_from_login() and not os.access(file, os.R_OK):  # A person's own check, on a worker.
        return None
    try:
        lines = home.read_text(file).splitlines()
    except FileNotFoundError:
        return None
    os.environ["APPORTION_HOME"] = str(_UNIT_HOME)
    for name, equals, value in (line.strip().partition("=") for line in lines):
        if equals and name.strip().isidentifier() and "\0" not in value:
            os.environ[name.strip()] = home.url_in(value)
    return file


def agent_command() -> AgentCommand | None:
    """That of the agent which `up` is running in this home, or else that of the unit."""
    with suppress(OSError, ValueError, psutil.Error):
        if pid := Child(home.home(), "agent").recorded_pid():
            process = psutil.Process(pid)
            words = process.cmdline()
            return AgentCommand(words[words.index("agent") + 1 :], Path(process.cwd()), "those of the agent of `up`")
    if is_the_units() and os.access(file := _UNIT_FOLDER / "agent.yaml", os.F_OK):
        return AgentCommand([f"--config={file}"], _UNIT_FOLDER, f"from {file}")
    return None


def server_programs() -> Iterator[Finding]:
    """`up` runs a server itself unless a variable names one. Its home then has a file with that server's port."""
    is_new = not has_nats_address() and not is_the_units()
    needed = [
        name
        for name, variable in (("nats", home.NATS_URL_VARIABLE), ("postgres", home.DATABASE_URL_VARIABLE))
        if not os.environ.get(variable, "").strip() and (is_new or os.access(home.home() / f"{name}.json", os.F_OK))
    ]
    if not needed:
        yield PROGRAMS.skipped("`up` runs no server on this machine")
    for name in needed:
        try:
            program = programs.nats_server() if name == "nats" else _postgres()
        except ApportionError as error:
            cause, _, advice = " ".join(str(error).replace("\n", ". ").split()).partition(". ")
            yield PROGRAMS.problem(f"{cause}, and `apportion up` needs it", advice)
            continue
        done = subprocess.run([program, "--version"], capture_output=True, errors="replace", check=False)
        said = " ".join((done.stdout + done.stderr).split())[:200]
        yield PROGRAMS.problem(f"{program} fails: {said}", "reinstall it") if done.returncode else PROGRAMS.ok(said)


def _postgres() -> Path:
    with suppress(OSError):
        return programs.postgres_folder(home.read_text(home.home() / "postgres/PG_VERSION")) / "postgres"
    return programs.postgres_folder(None) / "postgres"
