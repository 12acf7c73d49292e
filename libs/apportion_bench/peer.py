"""Another scheduler, measured in the same sitting by a command of the user's."""

import shlex
import subprocess

from pydantic import BaseModel, Field, ValidationError

from apportion.errors import BadInputError
from apportion.model import describe
from apportion_reports.terminal import progress


class Peer(BaseModel):
    """The last line that the command prints, as JSON."""

    peer: str
    bound_per_s: float = Field(gt=0)
    latency_ms: dict[str, float]

    def __str__(self) -> str:
        latency = ", ".join(f"{name} {ms:.1f} ms" for name, ms in self.latency_ms.items())
        return f"{self.peer}: {self.bound_per_s:,.0f} a second; one job in {latency}"


def run_peer(command: str) -> Peer:
    try:
        with progress("running the peer"):
            output = subprocess.check_output(shlex.split(command) or [""], stdin=subprocess.DEVNULL)
        return Peer.model_validate_json(output.strip().rpartition(b"\n")[2])
    except ValidationError as error:
        raise BadInputError(f"--peer: its last line of output: {describe(error)}") from None
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise BadInputError(f"--peer: {error}") from None
