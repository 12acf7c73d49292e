"""The secrets of a cluster that `up` does not start, with one folder for each process that needs any.

admin/                 the owner's home, where credentials are issued
nats/                  the users, for the server to include
postgres/, grafana/    a password each
ledger/, agent/, ...   a home each, with an issued credential
"""

import json
import signal
import time
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import bcrypt
import psutil

from apportion.callers import OWNER, Caller
from apportion.errors import ApportionError, BadInputError
from apportion.home import DATABASE_URL_FILE, NATS_URL_FILE
from apportion_ops.auth import credentials, nats_users
from apportion_ops.auth.credentials import OWNER_USER
from apportion_ops.child_process import POLL_S
from apportion_ops.private_files import write_private

_ADMIN, _NATS, _POSTGRES, _GRAFANA = "admin", "nats", "postgres", "grafana"
_OWNER_PASSWORD_FILE = "owner.password"
_RELOAD_WITHIN_S = 30


def provision(folder: Path, *, nats: str, admin_nats: str, postgres: str, node: str) -> None:
    """Create what is missing. Existing passwords are kept, and so is the database URL in the admin's home."""
    callers = {role: Caller(role, role) for role in ("ledger", "registry", "placement", "preemption", "simulator")}
    callers |= {"agent": Caller("agent", node), "demo": Caller("admin", "demo")}
    if node.lower() == OWNER.name or len({it.name for it in callers.values()}) < len(callers):
        raise BadInputError(f"{node!r} is the name of another credential; choose another for the node")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in (_ADMIN, _NATS, _POSTGRES, _GRAFANA, *callers):
        (folder / name).mkdir(exist_ok=True)
    admin = folder / _ADMIN
    with credentials.locked(admin):
        for name, caller in callers.items():
            password = _password_of(caller, admin, folder / name)
            write_private(folder / name / NATS_URL_FILE, _with_login(nats, caller.user, password))
        write_private(
            admin / NATS_URL_FILE, _with_login(admin_nats, OWNER_USER, _password(admin / _OWNER_PASSWORD_FILE))
        )
        write_users(admin)
        _readable_password(folder / _GRAFANA)
        new_url = f"postgresql://{OWNER_USER}:{_readable_password(folder / _POSTGRES)}@{postgres}/{OWNER_USER}"
        database_url = _read_or_create(admin / DATABASE_URL_FILE, new_url)
        for name in (_ADMIN, "ledger", "registry"):
            write_private(folder / name / DATABASE_URL_FILE, database_url)


def is_admin_home(home: Path) -> bool:
    return (home / _OWNER_PASSWORD_FILE).exists()


def write_users(admin: Path) -> None:
    """Write the users for NATS to include. It needs `credentials.locked`."""
    nats_users.write(admin, credentials.hashed(_password(admin / _OWNER_PASSWORD_FILE)), {})
    write_private(admin.with_name(_NATS) / nats_users.FILE, (admin / nats_users.FILE).read_text().strip())


def reload_nats(admin: Path) -> bool:
    """Make a NATS server on this machine reload its users, and say whether there is one. Its ports file finds it."""
    for file in admin.with_name(_NATS).glob("nats-server_*.ports"):
        with suppress(psutil.NoSuchProcess):
            server = psutil.Process(int(file.stem.rpartition("_")[2]))
            if server.name() == "nats-server":
                _reload(server, urlsplit(json.loads(file.read_text())["monitoring"][0]).netloc)
                return True
    return False


def _reload(server: psutil.Process, monitor: str) -> None:
    before, deadline = _loaded_at(monitor), time.monotonic() + _RELOAD_WITHIN_S
    server.send_signal(signal.SIGHUP)
    while _loaded_at(monitor) == before:
        if time.monotonic() > deadline:
            raise ApportionError("the change is stored, but NATS has not reloaded it; see its log")
        time.sleep(POLL_S)


def _loaded_at(monitor: str) -> object:
    with closing(HTTPConnection(monitor, timeout=_RELOAD_WITHIN_S)) as connection:
        connection.request("GET", "/varz")
        return json.load(connection.getresponse())["config_load_time"]


def _password_of(caller: Caller, admin: Path, home: Path) -> str:
    """The password in its home, or a new one if that is lost or has been revoked."""
    for issued in credentials.load(admin):
        if issued.caller == caller:
            with suppress(FileNotFoundError):
                password = urlsplit((home / NATS_URL_FILE).read_text()).password or ""
                if bcrypt.checkpw(password.encode(), issued.password_hash.encode()):
                    return password
            credentials.revoke(admin, (caller.name,))
    return credentials.issue(admin, caller)


def _readable_password(folder: Path) -> str:
    """A password that any user can read, so only its parent folder, or not being mounted, keeps it secret."""
    password = _password(folder / "password")
    (folder / "password").chmod(0o644)
    return password


def _password(file: Path) -> str:
    return _read_or_create(file, credentials.new_password())


def _read_or_create(file: Path, default: str) -> str:
    if not file.exists():
        write_private(file, default)
    return file.read_text(encoding="utf-8-sig").strip()


def _with_login(url: str, user: str, password: str) -> str:
    return url.replace("://", f"://{user}:{password}@", 1)
