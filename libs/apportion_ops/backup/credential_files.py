"""The files of a home that a new head needs, so that the addresses which were issued keep working."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from apportion.errors import BadInputError
from apportion_ops import provisioning
from apportion_ops.auth import credentials, nats_users
from apportion_ops.private_files import write_private
from apportion_reports.terminal import note

# nats.json has the port and the owner's password, and tls/ the certificates that the addresses pin.
_NAMES = credentials.FILE, credentials.LOG_FILE, nats_users.FILE, "nats.json"
_OF_TLS = re.compile(r"tls/[\w.:%-]+\.(pem|key)")


def is_one(name: str) -> bool:
    return name in _NAMES or bool(_OF_TLS.fullmatch(name))


def read(home: Path) -> dict[str, bytes]:
    """By their paths in the home."""
    _refuse_provisioned(home)
    names = [*_NAMES, *(f"tls/{it.name}" for it in sorted(home.glob("tls/*")))]
    if not any((home / name).exists() for name in names):
        raise BadInputError(f"{home} has no credentials; set APPORTION_HOME to the home of `up`")
    with credentials.locked(home):
        return {name: (home / name).read_bytes() for name in names if is_one(name) and (home / name).exists()}


@contextmanager
def restoring(home: Path, files: Mapping[str, bytes], wanted: bool | None) -> Iterator[None]:
    """Write the files once the block has succeeded.

    Unless they are `wanted`, a home that has issued credentials keeps its own, so that one which was revoked stays so.
    """
    if wanted:
        _refuse_provisioned(home)
    if not files or wanted is False:
        yield
    elif not wanted and (home / credentials.FILE).exists():
        yield
        note(f"{home} keeps its own credentials; --credentials would replace them with the backup's")
    else:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with credentials.locked(home):
            yield
            (home / credentials.FILE).unlink(missing_ok=True)  # The backup may be from before the first was issued.
            for name, content in files.items():
                (home / name).parent.mkdir(mode=0o700, exist_ok=True)
                write_private(home / name, content)
        note("restored the credentials; their addresses work again once `up` listens where it did before")


def _refuse_provisioned(home: Path) -> None:
    if provisioning.is_admin_home(home):
        raise BadInputError(
            f"--credentials does not apply to {home}, since `provision` has spread the secrets over the folders beside "
            "it; copy those folders, or the volumes"
        )
