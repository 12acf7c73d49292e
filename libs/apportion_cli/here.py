"""What a job takes along when it is run from here: this folder, this environment, and the only queue."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import click

from apportion.callers import Caller
from apportion.errors import BadInputError
from apportion.queues import tree
from apportion.views import QueueView
from apportion_reports.terminal import warn

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,252}")  # An exported shell function has a name of another form.
_STAYS_HERE = re.compile(
    r"""
    APPORTION_\w*                                                                  # The credential is among these.
    | (CUDA|NVIDIA|HIP|ROCR)_VISIBLE_DEVICES | CUDA_DEVICE_ORDER | TMPDIR | TMP | TEMP
    | HOME | USER | LOGNAME | HOSTNAME | HOST | PWD | OLDPWD | SHLVL | _
    | SSH_\w* | DISPLAY | XAUTHORITY | XDG_RUNTIME_DIR | XDG_SESSION_\w* | DBUS_SESSION_BUS_ADDRESS | TMUX\w* | STY
    # Those of a job that this shell is in, from which libraries would take their rank.
    | (LOCAL_|NODE_|GROUP_|ROLE_)?(RANK|WORLD_SIZE) | MASTER_(ADDR|PORT) | (PET|TORCHELASTIC|SLURM|PMIX?|OMPI_COMM)_\w*
    """,
    re.VERBOSE,
)
_IS_THE_IMAGES_OWN = re.compile(
    r"""
    \w*PATH | SHELL | BASH_ENV | ENV | LANG\w* | LC_\w* | XDG_\w* | SSL_CERT_\w* | \w*_CA_BUNDLE
    | LD_\w* | PYTHON(HOME|STARTUP|USERBASE) | VIRTUAL_ENV\w* | _?(CONDA|MAMBA|PYENV)_\w* | PERL5LIB | CC | CXX
    | (CUDA|CUDNN|NCCL|JAVA|MPI)_(HOME|ROOT|VERSION) | NVIDIA_\w* | _*LMOD_\w* | MODULES\w* | LOADEDMODULES | _LMFILES_
    """,
    re.VERBOSE,
)
_MAX_VARIABLES = 1000
_MAX_CHARACTERS = 100_000
_MAX_CHARACTERS_IN_A_FILE = 10_000  # A container gets a longer value, or one of several lines, on a command line.


def folder() -> str:
    """As the shell names it, since a link such as /home may lead to a path that only this machine has."""
    with suppress(OSError):
        if (named := Path(os.environ.get("PWD", ""))).is_absolute() and named.samefile("."):
            return str(named)
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        raise BadInputError("the current folder has been removed; change to another, or give --workdir") from None


def environment(given: Mapping[str, str], *, has_image: bool) -> dict[str, str]:
    """This shell's variables, without those that would be wrong on the node, and then the `given` ones."""
    taken = {}
    for name, value in os.environ.items():
        if name in given or not _VARIABLE.fullmatch(name) or _STAYS_HERE.fullmatch(name):
            continue
        if has_image and _IS_THE_IMAGES_OWN.fullmatch(name):
            continue
        if cause := _why_not(value, has_image):
            warn(f"the job does not get the variable {name}, since {cause}")
        else:
            taken[name] = value
    if (count := len(taken) + len(given)) > _MAX_VARIABLES:
        raise BadInputError(
            f"this shell has {count:,} variables, and a job may have {_MAX_VARIABLES:,}; unset some, or give --no-here"
        )
    return {**taken, **given}


def _why_not(value: str, has_image: bool) -> str | None:
    if re.search(r"[\ud800-\udfff]", value):
        return "its value is not UTF-8"
    if len(value) > _MAX_CHARACTERS:
        return f"it is longer than {_MAX_CHARACTERS:,} characters"
    if has_image and (len(value) > _MAX_CHARACTERS_IN_A_FILE or re.search(r"[\r\n]", value)):
        return "so long a value, or one of several lines, could show in the node's list of processes; --env sends it"
    return None


def only_queue(caller: Caller, queues: Sequence[QueueView]) -> str:
    """The one leaf queue that the caller may use."""
    by_name, parents = {it.name: it for it in queues}, {it.parent for it in queues}
    leaves = sorted(it for it in by_name if it not in parents and caller.may_use(tree.lineage(by_name, it)))
    if not leaves:
        named = f" is for {', '.join(caller.queues)}, but" if caller.queues else " has no queue to use:"
        raise BadInputError(f"the credential {caller.name}{named} no such queue exists; an admin must create one")
    if len(leaves) > 1:
        shown = ", ".join(leaves[:10]) + f" and {len(leaves) - 10:,} more" * (len(leaves) > 10)
        raise click.UsageError(f"--queue is needed, since you may use several: {shown}")
    return leaves[0]
