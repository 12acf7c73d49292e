"""The first process of a job with an image. It adds the job's user to the image's files, and becomes `docker run`.

Those files can only be read from a container, the *source*, which is created and removed without being started. That
also pulls the image, which can take minutes. Here that counts as a part of the job, which the shim can stop like any
other. Whichever of these calls fails, the job is run, unless guard.py refuses it.
"""

import io
import os
import signal
import subprocess
import sys
import tarfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NoReturn

from apportion_agent.shim import guard, users
from apportion_agent.shim.container import ENGINE_TIMEOUT_S
from apportion_agent.shim.files import write
from apportion_agent.shim.person import Person
from apportion_agent.shim.scratch import MOUNT_POINTS
from apportion_agent.shim.spec import CANNOT_RUN, REFUSAL_FILE, SOURCE_FILE, Spec, StartError

_MAX_FILE_BYTES = 4 << 20
_MAX_HEADER_BYTES = 64 << 10
_MAX_LINKS = 4
_ReadFile = Callable[[str], bytes]


def main(image: str, *arguments: str) -> NoReturn:
    """It runs in the attempt's folder. If the image cannot be pulled, `run` fails too, with the engine's own status."""
    spec = Spec.load(".")
    try:
        if spec.guarded_command is None:
            arguments = *_user_files(spec, image, spec.users), *arguments
        else:
            arguments = *arguments, *_guarded_arguments(spec, image)
    except StartError as error:
        write(REFUSAL_FILE, str(error))
        sys.exit(CANNOT_RUN)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these two, and the job would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execv(spec.container[0], [spec.container[0], "run", *arguments])


def _guarded_arguments(spec: Spec, image: str) -> list[str]:
    ids, lines, options, home = spec.account, spec.users, [], None
    if spec.person:
        person = Person.take_over(spec)
        # The node's directory of users names the home, so unlike a workdir it is safe for the engine to resolve.
        if (home := person.home if ":" not in (person.home or "") else None) and not _is_within(home, spec.mounts):
            options.append(f"--volume={home}:{home}")
        variables = person._replace(home=home).variables(MOUNT_POINTS[0])
        options += [f"--env={name}={value}" for name, value in variables.items()]
        if ids := person.ids:
            options += users.options(ids)
            lines = users.entries(person.name, ids, variables["HOME"], users.group_name)
    record = guard.describe(spec.container[0], image)
    image = record.get("Id") or image  # Its name may pass to another image meanwhile.
    options += _user_files(spec, image, lines, lambda read: guard.check_groups(ids, read))
    how, command = guard.start(spec, record, sees_node=bool(home or spec.mounts))
    return [*options, *how, image, *command]


def _is_within(path: str, mounts: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(f"{mount.rstrip('/')}/") for mount in mounts)


def _user_files(
    spec: Spec, image: str, lines: Sequence[str], check: Callable[[_ReadFile], None] = lambda _: None
) -> list[str]:
    """The options that mount them. `check` may first read the image's files, which raises OSError in case of doubt."""
    if not lines:
        return []
    engine, source = spec.container[0], spec.source_container
    with suppress(OSError):
        write(SOURCE_FILE, "")
    create = [engine, "create", f"--name={source}", "--network=none", image, "none"]
    if subprocess.call(create, stdout=subprocess.DEVNULL):
        check(_unreadable)
        files = users.write_files(spec, lines, lambda _: b"")
    else:
        check(partial(_read, engine, source, strictly=True))
        files = users.write_files(spec, lines, partial(_read, engine, source))
        with suppress(OSError, subprocess.SubprocessError):  # The shim tries again when the job ends.
            remove = [engine, "rm", "--force", "--volumes", source]
            subprocess.run(remove, capture_output=True, timeout=ENGINE_TIMEOUT_S, check=True)
            os.remove(SOURCE_FILE)
    return [f"--volume={file}:{target}:ro,z" for target, file in files.items()]


def _unreadable(path: str) -> bytes:
    raise OSError(f"{path} cannot be read")


def _read(engine: str, container: str, path: str, *, strictly: bool = False) -> bytes:
    """A file of a container, or nothing if the engine gives none. It comes as an archive, which is never unpacked.

    Raises OSError for what nothing should be mounted over: a folder, a huge file, or a link to no file of the image.
    Such a link may lead into one of the node's `mounts`, where the engine would create the mount point as root.
    `strictly` also raises it for a link with "..", which the engine may follow to another file than this does.
    """
    for links in range(_MAX_LINKS):
        archive = io.BytesIO(_copy(engine, f"{container}:{path}"))
        entry = None
        with suppress(tarfile.TarError), tarfile.open(fileobj=archive, mode="r:") as files:
            entry = files.next()
            if entry and entry.isfile() and entry.size <= _MAX_FILE_BYTES and (file := files.extractfile(entry)):
                return file.read()
        if not entry and not links:
            return b""
        if not entry or not entry.issym() or (strictly and ".." in entry.linkname):
            break
        path = os.path.normpath(os.path.join(os.path.dirname(path), entry.linkname))
    raise OSError(f"{path} is not a small file")


@cache
def _copy(engine: str, source: str) -> bytes:
    """The start of the archive. Raises TimeoutError if the engine is too slow."""
    command = [engine, "cp", source, "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0) as copy:
        watchdog = threading.Timer(ENGINE_TIMEOUT_S, os.killpg, (copy.pid, signal.SIGKILL))
        watchdog.start()
        archive = copy.stdout.read(_MAX_FILE_BYTES + _MAX_HEADER_BYTES) if copy.stdout else b""
    watchdog.cancel()
    if copy.returncode == -signal.SIGKILL:
        raise TimeoutError
    return archive
