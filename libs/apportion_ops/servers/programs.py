"""Finding Postgres and nats-server, which Debian installs outside an ordinary user's PATH."""

import os
import shutil
from pathlib import Path

from apportion.errors import ApportionError
from apportion.home import DATABASE_URL_VARIABLE, NATS_URL_VARIABLE

_DEBIAN_POSTGRES = Path("/usr/lib/postgresql")


def nats_server() -> Path:
    found = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/local/sbin:/usr/sbin")
    if not found:
        raise _missing("nats-server", NATS_URL_VARIABLE)
    return Path(found).absolute()


def postgres_folder(version: str | None) -> Path:
    """The folder of `initdb` and `postgres`. Data opens only under the major `version` that wrote it."""
    debian = {initdb.parts[-3]: initdb.parent for initdb in _DEBIAN_POSTGRES.glob("[0-9]*/bin/initdb")}
    if version in debian:
        return debian[version]
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    if not debian:
        raise _missing("postgresql", DATABASE_URL_VARIABLE)
    return debian[max(debian, key=float)]


def postgres_client(name: str, version: int) -> Path:
    """Find a tool such as `pg_dump`. It prefers the server's major `version`, as a later one may write newer SQL."""
    debian = {float(found.parts[-3]): found for found in _DEBIAN_POSTGRES.glob(f"[0-9]*/bin/{name}")}
    if fitting := [each for each in debian if each >= version]:
        return debian[min(fitting)]
    if on_path := shutil.which(name):
        return Path(on_path).absolute()
    raise ApportionError(f"{name} is not installed. On Debian or Ubuntu, it is in postgresql-client-{version}")


def _missing(package: str, variable: str) -> ApportionError:
    sudo = "sudo " if os.geteuid() else ""
    return ApportionError(
        f"{package} is not installed. On Debian or Ubuntu, run: {sudo}apt-get install -y {package}\n"
        f"Or set {variable} to a server that already runs."
    )
