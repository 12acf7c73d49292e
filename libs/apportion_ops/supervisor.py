"""Starting a cluster in the home, keeping it running, and stopping it in order.

The supervisor locks the home, and starts NATS and Postgres unless the environment names others. It then starts each
component as a child process, and polls its status subject until it answers. It stops them in the reverse order: the
agent first, so that the ledger hears how its jobs ended, then the services, and then the servers.

    async with Supervisor.running(services("cpu")) as cluster:
        await cluster.keep_running()
"""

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
from apportion_ops.auth.tls import Tls
from apportion_ops.child_process import POLL_S, Child, kill_leftovers
from apportion_ops.private_files import write_private
from apportion_ops.servers.nats_server import NatsServer
from apportion_ops.servers.ports import LOOPBACK
from apportion_ops.servers.postgres import Postgres
from apportion_ops.servers.server import Server, pin_ports
from apportion_protocol import internal
from apportion_reports.terminal import note, progress
from apportion_runtime import database

AGENT = "agent"
_WATCH_EVERY_S = 0.1
_REMIND_EVERY_S = 15
_MAX_RESTART_DELAY_S = 30
_AGENT_TIMEOUT_S = 60
_SERVICE_TIMEOUT_S = 10  # The registry takes up to 5 s to extend the leases.


class Component(NamedTuple):
    """A service or an agent: its command's arguments, and the name in its status subject."""

    name: str
    arguments: Sequence[str]
    status_name: str

    @property
    def caller(self) -> Caller:
        """The user that it connects as. The suffix `+up` keeps it apart from any issued credential."""
        kind, _, node = self.status_name.partition(".")
        return Caller.of(f"{'simulator' if '--simulate' in self.arguments else kind}~{node or kind}~+up")


class Listening(NamedTuple):
    """Where NATS listens, and the name by which that address was given. A port that is None stays as it was.

    `tls` is for both private servers, and `certificate`, with its key, only for NATS.
    """

    address: str = LOOPBACK
    tls: bool = False
    certificate: tuple[Path, Path] | None = None
    name: str | None = None
    nats_port: int | None = None
    postgres_port: int | None = None


def services(scoring: str) -> list[Component]:
    options = {"ledger": [], "registry": [], "placement": ["--scoring", scoring], "preemption": []}
    return [Component(name, ["service", name, *extra], name) for name, extra in options.items()]


class Supervisor:
    """`statuses` has each component's answer to the first status request."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.statuses: dict[str, str] = {}
        self._home = home.home()
        self._cleanup = cleanup
        self._starters: dict[Child, Callable[[], None]] = {}
        self._components: dict[Child, Component] = {}
        self._nats: NatsServer | None = None

    @classmethod
    @asynccontextmanager
    async def running(
        cls, components: Sequence[Component], *, any_port: bool = False, listening: Listening | None = None
    ) -> AsyncIterator[Self]:
        """Start everything, and wait until it is ready. A cancellation during the stop skips the wait for jobs."""
        with ExitStack() as cleanup:
            supervisor = cls(cleanup)
            await supervisor._start_servers(components, any_port, listening or Listening())
            cleanup.callback(supervisor._stop_components)
            try:
                await supervisor._start_components(components)
                yield supervisor
            finally:
                await supervisor._stop_agent()

    async def keep_running(self) -> None:
        """Restart any process that ends, until cancelled."""
        await asyncio.gather(*(_restart_for_ever(child, start) for child, start in self._starters.items()))

    def pids(self) -> dict[str, int]:
        return {child.name: child.pid for child in self._components}

    async def restart(self, names: Sequence[str]) -> None:
        """Kill these components, and return once they are ready again."""
        children = [child for child in self._components if child.name in names]
        for child in children:
            child.finish(0)
            del self.statuses[child.name]
        for child in children:
            self._starters[child]()
        await self._until_ready()

    async def _start_servers(self, components: Sequence[Component], any_port: bool, listening: Listening) -> None:
        self._cleanup.enter_context(home_locked(self._home))
        if leftovers := kill_leftovers(self._home):
            note(f"stopped processes left over from a killed cluster: {', '.join(leftovers)}")
        address, tls = listening.address, listening.tls
        ports: dict[Server, int | None] = {}
        postgres = None
        if not self._use_external("nats", home.NATS_URL_VARIABLE, home.NATS_URL_FILE):
            if listening.certificate:
                server_tls: Tls | None = Tls.from_files(*listening.certificate, address, listening.name)
            else:
                server_tls = Tls.self_signed(self._home, address) if tls else None
            self._nats = NatsServer(self._home, any_port=any_port, address=address, tls=server_tls)
            ports[self._nats] = listening.nats_port
        if not self._use_external("postgres", home.DATABASE_URL_VARIABLE, home.DATABASE_URL_FILE):
            server_tls = Tls.self_signed(self._home, LOOPBACK) if tls else None
            postgres = Postgres(self._home, any_port=any_port, tls=server_tls)
            ports[postgres] = listening.postgres_port
        pin_ports(ports)
        if self._nats:
            self._start_private(self._nats, home.NATS_URL_FILE)
            self._nats.set_components(dict.fromkeys(component.caller for component in components))
        if postgres:
            self._start_private(postgres, home.DATABASE_URL_FILE)
        # Fail here if an external server cannot be reached, since the services would wait for it for ever.
        async with transport.connected(home.nats_url()), database.connect_checked("public") as (_, host):
            for warning in database.warnings(database.url(), host):
                note(f"warning: {warning}")

    def _use_external(self, name: str, variable: str, url_file: str) -> bool:
        if url := home.url_in(os.environ.get(variable, "")):
            where = home.without_credentials(url) if name == NatsServer.name else database.url()
            note(f"using {name} at {where}, from {variable}")
            write_private(self._home / url_file, url)
        return bool(url)

    def _start_private(self, server: Server, url_file: str) -> None:
        note(f"starting {server.name}, with {'its' if any(server.data.glob('*')) else 'new'} data in {server.data}")
        self._cleanup.callback(server.stop)
        wanted = server.access.port
        server.start()
        if server.access.port != wanted:
            note(f"port {wanted} is busy, so {server.name} takes {server.access.port} from now on")
        self._starters[server.child] = server.start_on_its_port
        write_private(self._home / url_file, server.url)

    async def _start_components(self, components: Sequence[Component]) -> None:
        note(f"starting {', '.join(it.name for it in components)}; the first start is slower, as it compiles code")
        for component in components:
            child = Child(self._home, component.name)
            # -P keeps files in the current folder from shadowing modules.
            command = [sys.executable, "-P", "-m", "apportion_cli", *component.arguments]
            own = {home.NATS_URL_VARIABLE: self._nats.url_of(component.caller)} if self._nats else {}
            start = partial(child.start, command, environment=os.environ | own)
            self._components[child], self._starters[child] = component, start
            start()
        await self._until_ready()

    async def _until_ready(self) -> None:
        remind_at = time.monotonic() + _REMIND_EVERY_S
        async with transport.connected(home.nats_url()) as connection:
            while waiting := {
                it.name: it.status_name for it in self._components.values() if it.name not in self.statuses
            }:
                await asyncio.sleep(_WATCH_EVERY_S)
                for name, status in waiting.items():
                    with suppress(UnavailableError):
                        answer = await transport.request(connection, internal.status(status), b"", timeout_s=1)
                        self.statuses[name] = answer.decode(errors="replace")
                for child in self._starters:
                    if child.status is not None:
                        raise child.failure()
                if time.monotonic() > remind_at:
                    note(f"waiting for {', '.join(waiting)}; logs are in {self._home / 'logs'}")
                    for child in self._components:
                        if child.name in waiting and (warning := child.warning()):
                            note(f"{child.name}: {warning}")
                    remind_at += _REMIND_EVERY_S

    async def _stop_agent(self) -> None:
        """Stop the agent while the ledger still runs, so that it can report how its jobs ended."""
        for agent in [child for child in self._components if child.name == AGENT]:
            agent.ask_to_stop()
            with suppress(TimeoutError):
                async with asyncio.timeout(_AGENT_TIMEOUT_S):
                    with progress("waiting for this machine's jobs to stop; interrupt again to leave them"):
                        while agent.status is None:
                            await asyncio.sleep(POLL_S)

    def _stop_components(self) -> None:
        for child in self._components:
            child.ask_to_stop()
        deadline = time.monotonic() + _SERVICE_TIMEOUT_S
        for child in self._components:
            child.finish(deadline - time.monotonic())
            if child.name == "registry" and (warning := child.warning()):  # Such as leases that it could not extend.
                note(f"registry: {warning}")


async def _restart_for_ever(child: Child, start: Callable[[], None]) -> None:
    """Restart it at once, or with a growing delay if it keeps ending soon after its start."""
    delay_s = 0
    while True:
        started = time.monotonic()
        while child.status is None:
            child.rotate_log()
            await asyncio.sleep(_WATCH_EVERY_S)
        if time.monotonic() - started > _MAX_RESTART_DELAY_S:
            delay_s = 0
        note(f"{child.name} ended with status {child.status}; starting it again (its log is {child.log})")
        await asyncio.sleep(delay_s)
        delay_s = min(2 * delay_s + 1, _MAX_RESTART_DELAY_S)
        with suppress(ApportionError, OSError):  # The next turn reports it, and tries again.
            start()


@contextmanager
def home_locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "up.lock").open("a+", errors="replace")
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
