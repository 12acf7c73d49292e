"""A private Postgres.

Postgres refuses to run as root, so root runs it under another account, which may have no way into the home (think of
/root). It is therefore handed its data folder already open, as /proc/self/fd/N.
"""

import os
import pwd
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from apportion_ops.auth.credentials import OWNER_USER
from apportion_ops.child_process import POLL_S, ChildFailedError
from apportion_ops.private_files import write_private
from apportion_ops.servers import programs
from apportion_ops.servers.ports import LOOPBACK
from apportion_ops.servers.server import Server

_INITDB_OPTIONS = (f"--username={OWNER_USER}", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C")
_INITDB_TIMEOUT_S = 600
_ORPHANS_TIMEOUT_S = 30
_SETTINGS = (
    f"--listen_addresses={LOOPBACK}",
    "--unix_socket_directories=",
    "--dynamic_shared_memory_type=mmap",  # In the data folder, so that a SIGKILL leaves nothing in /dev/shm.
)


class Postgres(Server):
    name = "postgres"
    usual_port = 15432

    @property
    def url(self) -> str:
        return self.url_of("postgres")

    def url_of(self, database: str) -> str:
        trust = f"verify-full&sslrootcert={quote(str(self.tls.certificate))}" if self.tls else "disable"
        return (
            f"postgresql://{OWNER_USER}:{self.access.password}@{LOOPBACK}:{self.access.port}/{database}?sslmode={trust}"
        )

    def start_on_its_port(self) -> None:
        """Retry for a while, since the backends of a killed server keep its shared memory until they notice."""
        deadline = time.monotonic() + _ORPHANS_TIMEOUT_S
        while True:
            try:
                return super().start_on_its_port()
            except ChildFailedError:
                if "pre-existing shared memory" not in self.child.output() or time.monotonic() > deadline:
                    raise
            time.sleep(10 * POLL_S)

    def _spawn(self) -> None:
        if not self.data.exists():
            self._create()
        folder = programs.postgres_folder((self.data / "PG_VERSION").read_text().strip())
        # No server of this home is running, but Postgres would mistake a zombie or a reused pid in this file for one.
        (self.data / "postmaster.pid").unlink(missing_ok=True)
        settings = [f"--port={self.access.port}", *_SETTINGS, *self._install_certificate()]
        with _opened(self.data) as data:
            self._run([folder / "postgres", "-D", _path(data), *settings], data)

    def _install_certificate(self) -> list[str]:
        """Copy it into the data folder, since Postgres must own the key. Returns the settings that turn TLS on."""
        if not self.tls:
            return []
        owner = self.data.stat()
        for name, file in (("server.crt", self.tls.certificate), ("server.key", self.tls.key)):
            write_private(self.data / name, file.read_text())
            os.chown(self.data / name, owner.st_uid, owner.st_gid, follow_symlinks=False)
        return ["--ssl=on"]

    def _is_ready(self) -> bool:
        try:
            return (self.data / "postmaster.pid").read_text().split()[-1:] == ["ready"]
        except FileNotFoundError:
            return False

    def _create(self) -> None:
        """Run initdb in a draft folder and then rename it, so that an interrupted first start needs no repair."""
        initdb = programs.postgres_folder(None) / "initdb"
        draft = self.data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        with _opened(draft) as data, tempfile.TemporaryFile(dir=self.data.parent, buffering=0) as password:
            password.write(self.access.password.encode())
            secret = password.fileno()
            if account := _account():
                for descriptor in (data, secret):
                    os.fchown(descriptor, account.pw_uid, account.pw_gid)
            self._run([initdb, "-D", _path(data), f"--pwfile={_path(secret)}", *_INITDB_OPTIONS], data, secret)
            self.child.finish(_INITDB_TIMEOUT_S)
        if self.child.status:
            raise self.child.failure()
        draft.rename(self.data)

    def _run(self, command: list[str | Path], *descriptors: int) -> None:
        account = _account(self.data.stat().st_uid if self.data.exists() else None)
        environment = {"LC_ALL": "C", "PATH": os.defpath}
        self.child.start(command, account=account, environment=environment, cwd="/", pass_fds=descriptors)


def _account(owner: int | None = None) -> pwd.struct_passwd | None:
    """Who runs Postgres in place of root: the `owner` of existing data, or else `postgres`, or else `nobody`."""
    if os.geteuid():
        return None
    if owner:
        return pwd.getpwuid(owner)
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _path(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"
