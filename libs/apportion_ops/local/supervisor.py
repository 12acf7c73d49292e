"""Starting a cluster in the home, keeping it running, and stopping it in order."""

import asyncio
import fcntl
import os
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from apportion import home
from apportion.callers import Caller
from apportion.errors import ApportionError, BadInputError, UnavailableError
from apportion.wire import transport
from apportion_ops.local.access import LOOPBACK, write_private
from apportion_ops.local.children import POLL_S, Child, end_leftovers
from apportion_ops.local.nats_server import NatsServer
from apportion_ops.local.postgres import Postgres
from apportion_ops.local.server import Server
from apportion_ops.local.tls import Tls
from apportion_protocol import internal
from apportion_reports.terminal import note, progress
from apportion_runtime import database

AGENT = "agent"
_WATCH_S = 0.1
_REMIND_EVERY_S = 15
_LONGEST_RESTART_DELAY_S = 30
_AGENT_PATIENCE_S = 60
_SERVICE_PATIENCE_S = 5


class Role(NamedTuple):
    """One of our processes: its command's arguments, and the name it answers to once it is ready."""

    name: str
    arguments: Sequence[str]
    status: str

    @property
    def caller(self) -> Caller:
        """Whom it connects as. The mark keeps its user apart from any that is issued."""
        kind, _, node = self.status.partition(".")
        return Caller.of(f"{'simulator' if '--simulate' in self.arguments else kind}~{node or kind}~+up")


class Listening(NamedTuple):
    """Where NATS is reached. With `tls`, both private servers use it: NATS with the `certificate` and key, if given."""

    address: str = LOOPBACK
    tls: bool = False
    certificate: tuple[Path, Path] | None = None


def services(scoring: str) -> list[Role]:
    options = {"ledger": [], "registry": [], "placement": ["--scoring", scoring], "preemption": []}
    return [Role(name, ["service", name, *extra], name) for name, extra in options.items()]


class Supervisor:
    """`statuses` holds what each role said of itself when it became ready."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.statuses: dict[str, str] = {}
        self._home = home.home()
        self._cleanup = cleanup
        self._starters: dict[Child, Callable[[], None]] = {}
        self._roles: dict[Child, Role] = {}
        self._nats: NatsServer | None = None

    @classmethod
    @asynccontextmanager
    async def running(
        cls, roles: Sequence[Role], *, any_port: bool = False, listening: Listening | None = None
    ) -> AsyncIterator[Self]:
        """The servers and the roles, all ready. A cancellation while they stop skips the wait for the agent's jobs."""
        with ExitStack() as cleanup:
            supervisor = cls(cleanup)
            await supervisor._start_servers(roles, any_port, listening or Listening())
            cleanup.callback(supervisor._stop_roles)
            try:
                await supervisor._start_roles(roles)
                yield supervisor
            finally:
                await supervisor._stop_agent()

    async def keep_running(self) -> None:
        """Start again whatever ends, until cancelled."""
        await asyncio.gather(*(_restart_for_ever(child, start) for child, start in self._starters.items()))

    def pids(self) -> dict[str, int]:
        return {child.name: child.pid for child in self._roles}

    async def restart(self, names: Sequence[str]) -> None:
        """Kill these roles, and return once they are ready again."""
        children = [child for child in self._roles if child.name in names]
        for child in children:
            child.finish(0)
            del self.statuses[child.name]
        for child in children:
            self._starters[child]()
        await self._until_ready()

    async def _start_servers(self, roles: Sequence[Role], any_port: bool, listening: Listening) -> None:
        self._cleanup.enter_context(locked(self._home))
        if leftovers := end_leftovers(self._home):
            note(f"ended what a killed cluster left running: {', '.join(leftovers)}")
        address, tls, certificate = listening
        if not self._is_given("nats", home.NATS_URL_VARIABLE, home.NATS_URL_FILE):
            its = Tls.given(*certificate, address) if certificate else Tls.own(self._home, address) if tls else None
            self._nats = NatsServer(self._home, any_port=any_port, address=address, tls=its)
            self._provide(self._nats, home.NATS_URL_FILE)
            self._nats.admit(dict.fromkeys(role.caller for role in roles))
        if not self._is_given("postgres", home.DATABASE_URL_VARIABLE, home.DATABASE_URL_FILE):
            its = Tls.own(self._home, LOOPBACK) if tls else None
            self._provide(Postgres(self._home, any_port=any_port, tls=its), home.DATABASE_URL_FILE)
        # Fails if a server that the user named is not there, which the services would wait for without end.
        async with transport.connected(home.nats_url()), database.connect("public"):
            pass

    def _is_given(self, name: str, variable: str, url_file: str) -> bool:
        if url := os.environ.get(variable, "").strip():
            note(f"using {name} at {home.without_credentials(url)}, from {variable}")
            write_private(self._home / url_file, url)
        return bool(url)

    def _provide(self, server: Server, url_file: str) -> None:
        note(f"starting {server.name}, with {'its' if server.data.exists() else 'new'} data in {server.data}")
        self._cleanup.callback(server.stop)
        wanted = server.access.port
        server.start()
        if server.access.port != wanted:
            note(f"port {wanted} is busy, so {server.name} takes {server.access.port} from now on")
        self._starters[server.child] = server.start_on_its_port
        write_private(self._home / url_file, server.url)

    async def _start_roles(self, roles: Sequence[Role]) -> None:
        note(f"starting {', '.join(role.name for role in roles)}; a first start compiles kernels for some seconds")
        for role in roles:
            child = Child(self._home, role.name)
            # -P keeps the files of the current folder from standing in for modules.
            command = [sys.executable, "-P", "-m", "apportion_cli", *role.arguments]
            own = {home.NATS_URL_VARIABLE: self._nats.url_of(role.caller)} if self._nats else {}
            start = partial(child.start, command, environment=os.environ | own)
            self._roles[child], self._starters[child] = role, start
            start()
        await self._until_ready()

    async def _until_ready(self) -> None:
        remind_at = time.monotonic() + _REMIND_EVERY_S
        async with transport.connected(home.nats_url()) as connection:
            while waiting := {it.name: it.status for it in self._roles.values() if it.name not in self.statuses}:
                await asyncio.sleep(_WATCH_S)
                for name, status in waiting.items():
                    with suppress(UnavailableError):
                        answer = await transport.request(connection, internal.status(status), b"", timeout_s=1)
                        self.statuses[name] = answer.decode(errors="replace")
                for child in self._starters:
                    if child.status is not None:
                        raise child.failure()
                if time.monotonic() > remind_at:
                    note(f"waiting for {', '.join(waiting)}; logs are in {self._home / 'logs'}")
                    for child in self._roles:
                        if child.name in waiting and (warning := child.warning()):
                            note(f"{child.name}: {warning}")
                    remind_at += _REMIND_EVERY_S

    async def _stop_agent(self) -> None:
        """First, while the ledger is still there to hear what became of its jobs."""
        for agent in [child for child in self._roles if child.name == AGENT]:
            agent.ask_to_stop()
            with suppress(TimeoutError):
                async with asyncio.timeout(_AGENT_PATIENCE_S):
                    with progress("waiting for this machine's jobs to stop; interrupt again to leave them"):
                        while agent.status is None:
                            await asyncio.sleep(POLL_S)

    def _stop_roles(self) -> None:
        for child in self._roles:
            child.ask_to_stop()
        give_up = time.monotonic() + _SERVICE_PATIENCE_S
        for child in self._roles:
            child.finish(give_up - time.monotonic())


async def _restart_for_ever(child: Child, start: Callable[[], None]) -> None:
    """At once, unless it keeps ending soon after its start."""
    delay_s = 0
    while True:
        started = time.monotonic()
        while child.status is None:
            child.rotate_log()
            await asyncio.sleep(_WATCH_S)
        if time.monotonic() - started > _LONGEST_RESTART_DELAY_S:
            delay_s = 0
        note(f"{child.name} ended with status {child.status}; starting it again (its log is {child.log})")
        await asyncio.sleep(delay_s)
        delay_s = min(2 * delay_s + 1, _LONGEST_RESTART_DELAY_S)
        with suppress(ApportionError, OSError):  # The next turn reports it, and tries again.
            start()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "up.lock").open("a+")
    except OSError as error:
        raise BadInputError(f"cannot keep data in {folder} ({error.strerror}); set APPORTION_HOME") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise BadInputError(
                f"`apportion up` already runs in {folder} (pid {lock.read()}); stop it, or set another APPORTION_HOME"
            ) from None
        lock.truncate(0)
        lock.write(str(os.getpid()))
        lock.flush()
        yield
