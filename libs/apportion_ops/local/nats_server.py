"""A private nats-server with JetStream."""

import hmac
import json
import os
import signal
import time
from collections.abc import Iterable

from pydantic import TypeAdapter

from apportion.callers import Caller
from apportion.errors import ApportionError
from apportion_ops.local import credentials, nats_users, programs
from apportion_ops.local.access import USER, write_private
from apportion_ops.local.children import POLL_S
from apportion_ops.local.server import Server

_RELOAD_WITHIN_S = 30
_callers = TypeAdapter(list[Caller])


class NatsServer(Server):
    name = "nats"
    usual_port = 4222

    @property
    def url(self) -> str:
        return self._url(USER, self.access.password)

    def url_of(self, own: Caller) -> str:
        return self._url(own.user, self._password_of(own))

    def admit(self, own: Iterable[Caller]) -> None:
        """Name the processes that run beside it. Their passwords follow from the owner's, so none is stored."""
        self.data.mkdir(mode=0o700, exist_ok=True)
        with credentials.locked(self.home):
            write_private(self.data / "own.json", _callers.dump_json(list(own)).decode())
            self.write_users()

    def write_users(self) -> None:
        """Hold `credentials.locked`. A server that runs, whoever started it, has them when this returns."""
        file = self.data / "own.json"
        own = _callers.validate_json(file.read_bytes()) if file.exists() else []
        hashes = {caller: credentials.hashed(self._password_of(caller)) for caller in own}
        nats_users.write(self.home, self.access.password, hashes)
        if pid := self.child.recorded_pid():
            self._reload(pid)

    def _reload(self, pid: int) -> None:
        with self.child.log.open("a+", errors="replace") as log:
            log.seek(0, os.SEEK_END)
            os.kill(pid, signal.SIGHUP)
            give_up, said = time.monotonic() + _RELOAD_WITHIN_S, ""
            while "Reloaded server configuration" not in (said := said + log.read()):
                if "Failed to reload" in said or time.monotonic() > give_up:
                    raise ApportionError(f"NATS has not said that it took the change; see {self.child.log}")
                time.sleep(POLL_S)

    def _url(self, user: str, password: str) -> str:
        if not self.tls:
            return f"nats://{user}:{password}@{self.address}:{self.access.port}"
        pin = f"?ca={self.tls.pin}" if self.tls.pin else ""
        return f"tls://{user}:{password}@{self.tls.host}:{self.access.port}{pin}"

    def _password_of(self, own: Caller) -> str:
        return hmac.new(self.access.password.encode(), own.user.encode(), "sha256").hexdigest()[:40]

    def start_on_its_port(self) -> None:
        with credentials.locked(self.home):  # It takes no signal before it is ready.
            self.write_users()
            super().start_on_its_port()

    def _spawn(self) -> None:
        self.data.mkdir(mode=0o700, exist_ok=True)
        configuration = self.data / "server.conf"
        settings = [f"include ../{nats_users.FILE}", f"jetstream {{store_dir: {_text(self.data)}}}"]
        if self.tls:
            files = f"cert_file: {_text(self.tls.certificate)}, key_file: {_text(self.tls.key)}"
            settings.append(f"tls {{{files}, timeout: 10}}")
        write_private(configuration, "\n".join(settings))
        address = ["--addr", self.address, "--port", str(self.access.port)]
        self.child.start([programs.nats_server(), "--config", configuration, *address])

    def _is_ready(self) -> bool:
        return "Server is ready" in (said := self.child.output()) and "Listening for client connections" in said


def _text(path: os.PathLike[str]) -> str:
    return json.dumps(os.fspath(path), ensure_ascii=False)
