"""Whether this machine can run containers, and with which engine."""

import logging
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from apportion.errors import BadInputError
from apportion.resources import CONTAINER_ENGINES
from apportion_agent.settings import Settings

_log = logging.getLogger(__name__)
_TIMEOUT_S = 20


class ContainerEngine(NamedTuple):
    name: str
    program: str
    mounts: list[str]


def find_container_engine(settings: Settings) -> ContainerEngine | None:
    """The first engine whose `ps` works. Raises BadInputError if the settings name one that does not."""
    wanted = settings.container_engine
    for name in CONTAINER_ENGINES:
        if wanted in (name, "auto") and (program := shutil.which(name)):
            with suppress(OSError, subprocess.SubprocessError):
                subprocess.run([program, "ps", "--quiet"], capture_output=True, timeout=_TIMEOUT_S, check=True)
                _require_mountable(settings.work_dir, *settings.mounts)
                return ContainerEngine(name, program, settings.mounts)
            _log.info("%s is installed, but `%s ps` fails", name, name)
    if wanted in CONTAINER_ENGINES:
        raise BadInputError(f"`{wanted} ps` does not work for this user; fix that, or use --container-engine none")
    return None


def _require_mountable(*paths: str) -> None:
    for path in paths:
        if ":" in path or not Path(path).exists():
            raise BadInputError(f"cannot mount {path!r} in containers: the path must exist, and contain no ':'")
