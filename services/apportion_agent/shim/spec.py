"""What the agent and a shim tell each other, through the files in the attempt's folder.

    spec             by the agent   the `Spec`, as JSON
    threads          by the agent   the hardware threads to run on, such as "2,3"
    time-limit       by the agent   the job's present limit, as `Spec.time_limit` in JSON; read only on RELIMIT
    orders           by the agent   the control pipe, which is the shim's stdin
    alive                           a pipe that reaches its end of file when the shim exits
    door             by the shim    a socket for `exec` and `run -it`; see interactive/console.py
    wrapper          by the shim    what a command in the container must start with, as JSON; see guard.py
    leader           by the shim    the job's main process, as `process_tree.identity` gives it
    stdout, stderr   by the shim    the job's output; see logs.py
    source           by the shim    the container from which users are read may exist; see run_image.py
    oom              by Podman      the container ran out of memory; see container.py
    refusal          by the shim    why the container was not started, in the format of `end`; see run_image.py
    usage            by the shim    the job's CPU time in ms and its peak memory, as JSON; see usage.py
    gpu-mean         by the agent   see drivers/gpu_mean.py
    shim.log         by the shim    its own errors
    end              by the shim    "EVENT EXIT_CODE MESSAGE", once nothing of the job is left

The event is `finished` if the job succeeded by itself, `lost` if the node is at fault, and otherwise `exited`.

Upgrading the agent leaves the running shims on their old code. So these names, the control bytes and the fields of
`Spec` must never change, and a new field needs a default. tests/integration/agent/test_upgrade.py checks that.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from apportion_agent.shim.files import read, write_atomically

SPEC_FILE, THREADS_FILE, MAIN_PROCESS_FILE, END_FILE, ERRORS_FILE = "spec", "threads", "leader", "end", "shim.log"
OOM_FILE, SOURCE_FILE, REFUSAL_FILE, USAGE_FILE = "oom", "source", "refusal", "usage"
TIME_LIMIT_FILE, WRAPPER_FILE = "time-limit", "wrapper"
CONTROL_PIPE, ALIVE_PIPE = "orders", "alive"
STREAMS = "stdout", "stderr"
KILL_SUFFIX = ".kill"  # Beside the lease's file, the time by which jobs must be gone if the lease expires.

STOP = b"s"  # Stop the job within its grace period.
ABANDON = b"a"  # Stop it within a few seconds and report it as lost, so that it is requeued.
REPIN = b"p"  # The file `threads` has changed.
RELIMIT = b"t"  # The file `time-limit` has changed.

CANNOT_RUN = 126
DISGUISE = "APPORTION_VALUE_"  # Before the name of a job's variable in the environment of its engine; see guard.py.

# An engine's client leaves when it sees these keys, and holds back the first. Its default starts with Ctrl-P.
DETACH_KEYS = "--detach-keys=ctrl-^,ctrl-],ctrl-^,ctrl-]"


class StartError(Exception):
    """The job could not start. The error's text has the format of the file `end`."""

    @classmethod
    def refusal(cls, message: str) -> Self:
        """The job fails, since it would fare no better if it were requeued."""
        return cls(f"exited {CANNOT_RUN} {message}")


class Spec(NamedTuple):
    """How to run one attempt."""

    command: list[str]
    env: dict[str, str]
    workdir: str
    scratch: str
    account: list[int]  # The ids of the user, its group and its other groups. Empty to run as the agent's user.
    grace_s: float
    log_bytes: int
    cgroups: dict[str, dict[str, str]]  # The folders to make, and what to write to their files, in order.
    container: list[str]  # The engine's program and the name of the container that `command` starts, or empty.
    # Each of the next three is a limit, where 0 means none, and the message for a job that exceeds it.
    time_limit: tuple[float, str]
    memory: tuple[int, str]
    disk: tuple[int, str]
    throttled: str  # The message for a job that keeps reaching its CPU cap, or empty.
    # A restarted agent rebuilds its state from the next three. drivers/cores.py explains the first two.
    own_threads: list[int]
    floats: bool
    rendezvous: str | None
    private_shm: bool = False
    gpus: list[int] | None = None  # The numbers of its whole GPUs. None if an earlier release started it.
    mig_instances: Sequence[str] = ()  # Their UUIDs.
    port: int = 0  # The port that `torchrun` was given, if the job is not a gang.
    memlock: int | None = None  # How many bytes plain processes may lock, where -1 means no limit.
    users: Sequence[str] = ()  # The lines that the job needs in /etc/passwd and /etc/group; see users.py.
    controllers: Sequence[str] = ("cpuset", "memory")  # The cgroup controllers with which the engine limits it.
    # It is not stopped when the lease expires. None if an earlier release started it, whose shim then takes 30 s.
    keeps_running: bool | None = None
    person: str = ""  # The name of the account to run as, in place of `account`; see person.py.
    min_uid: int = 0
    enclosure: str = ""  # Root's folder around the scratch folder, so that the job cannot put a link in its place.
    gpu_share: int = 0  # Of each of its GPUs, in thousandths.
    # With these, `command` ends before the image's name, and guard.py writes the rest.
    guarded_command: Sequence[str] | None = None
    guarded_workdir: str | None = None
    mounts: Sequence[str] = ()  # The node's folders that the container sees.
    # Each is a path, its streams, the line to write first if it is not empty, and whether other jobs write to it too.
    output_files: Sequence[tuple[str, Sequence[str], str, bool]] = ()
    obeys_relimit: bool = False  # The shim of an earlier release ignores that byte.
    ports: Mapping[str, int] = {}
    stdin: bool = False  # With either of these two, a client has its input and output; see interactive/door.py.
    tty: bool = False
    unattended_s: float = 60
    enter_command: Sequence[str] = ()  # It runs interactive/enter.py. The shim of an earlier release has no door.
    files: Sequence[tuple[str, str]] = ()  # Each is a path in the scratch folder, and the text to write there first.

    @property
    def private_folder(self) -> str:
        """The job's /etc/passwd and /etc/group. It lies beside the scratch folder, where an engine can reach it."""
        return f"{self.scratch}.etc"

    @property
    def source_container(self) -> str:
        return f"{self.container[1]}-source"

    @classmethod
    def load(cls, folder: str) -> Self:
        return cls(**json.loads(read(f"{folder}/{SPEC_FILE}")))

    def save(self, folder: str) -> None:
        write_atomically(f"{folder}/{SPEC_FILE}", json.dumps(self._asdict()))
