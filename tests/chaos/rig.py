"""The processes of a chaos run. It signals only what it has started, and what those have started."""

import asyncio
import json
import os
import signal
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

import psutil

from apportion.home import DATABASE_URL_VARIABLE, NATS_URL_VARIABLE
from apportion_ops.child_process import Child
from apportion_ops.servers.nats_server import NatsServer
from apportion_ops.servers.postgres import Postgres
from apportion_ops.supervisor import Component, services
from tests.support.proxy import Proxy

SERVERS = "nats", "postgres"
SERVICES = [f"{service}-{twin}" for service in ("ledger", "registry", "placement", "preemption") for twin in "ab"]
MACHINES = "real-a", "real-b"
AGENTS = *MACHINES, "simulator"
CLIENTS = "client-a", "client-b", "client-c"
WITH_A_DATABASE = [name for name in SERVICES if name.startswith(("ledger", "registry"))]
_WATCH_S = 0.2


class Process:
    """It is started again when it ends by itself, as systemd would. `exits` has those statuses."""

    def __init__(self, child, start):
        self.child, self.exits = child, []
        self._start = start
        self._lock = asyncio.Lock()

    async def start(self):
        await asyncio.to_thread(self._start)  # A child ends with its thread, and these threads outlast the run.

    async def keep_running(self):
        while True:
            await asyncio.sleep(_WATCH_S)
            async with self._lock:
                if self.child.status is not None:
                    self.exits.append(self.child.status)
                    await self.start()

    @asynccontextmanager
    async def killed(self, *, with_descendants):
        async with self._lock:
            with self._stopped(with_descendants) as processes:  # So that none reacts to the death of another.
                _signal(processes, signal.SIGKILL)
            await asyncio.to_thread(self.child.finish, 0)
            yield
            await self.start()

    @asynccontextmanager
    async def frozen(self, *, with_descendants):
        async with self._lock:
            with self._stopped(with_descendants):
                yield

    @contextmanager
    def _stopped(self, with_descendants):
        processes = []
        found = [] if self.child.status is not None else [psutil.Process(self.child.pid)]
        try:
            while found:
                _signal(found, signal.SIGSTOP)
                processes += found
                found = (
                    [it for it in processes[0].children(recursive=True) if it not in processes]
                    if with_descendants
                    else []
                )
            yield processes
        finally:
            _signal(processes, signal.SIGCONT)


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # psutil also checks that the pid has not passed to another process.
            process.send_signal(number)


class Rig:
    """`links[name, server]` is the proxy through which that process or client reaches that server."""

    def __init__(self, folder):
        self.folder = folder
        self.processes, self.links = {}, {}
        self.nats_url = None

    @classmethod
    @asynccontextmanager
    async def running(cls, folder, simulated_nodes, machine):
        rig = cls(folder)
        async with AsyncExitStack() as stack:
            components = list(rig._components(simulated_nodes, machine))
            await rig._start_servers(stack, components)
            stack.callback(rig._stop_programs)
            for component in components:
                await rig._start_program(component)
            async with asyncio.TaskGroup() as tasks:
                keepers = [tasks.create_task(process.keep_running()) for process in rig.processes.values()]
                yield rig
                for keeper in keepers:
                    keeper.cancel()

    def logs(self):
        return {name: self.processes[name].child.log.read_text(errors="replace") for name in (*SERVICES, *AGENTS)}

    def _components(self, simulated_nodes, machine):
        yield from (
            component._replace(name=f"{component.name}-{twin}") for component in services("cpu") for twin in "ab"
        )
        nodes = self._file("nodes", {"nodes": simulated_nodes})
        yield Component("simulator", ["agent", "--simulate", nodes, "--stop-delay=200ms"], "agent.simulated")
        quiet = {"containerEngine": "none", "pressure": {"load": 0, "disk": 0, "memory": 0}}
        for name in MACHINES:
            own = {"name": name, "class": name, "user": os.geteuid(), "workDir": str(self.folder / "work")}
            yield Component(name, ["agent", "--config", self._file(name, machine | quiet | own)], f"agent.{name}")

    async def _start_servers(self, stack, components):
        """Each component connects to NATS with its own credential, as under `up`."""
        nats, postgres = NatsServer(self.folder, any_port=True), Postgres(self.folder, any_port=True)
        for server in (nats, postgres):
            stack.callback(server.stop)
            server.start()
            self.processes[server.name] = Process(server.child, server.start_on_its_port)
        nats.set_components(dict.fromkeys(component.caller for component in components))
        self.nats_url = nats.url
        urls = {(component.name, "nats"): nats.url_of(component.caller) for component in components}
        urls |= {(name, "nats"): nats.url for name in CLIENTS}
        urls |= {(name, "postgres"): postgres.url for name in WITH_A_DATABASE}
        self.links = {ends: await stack.enter_async_context(Proxy.to(url)) for ends, url in urls.items()}

    async def _start_program(self, component):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("APPORTION_")}
        environment["APPORTION_HOME"] = str(self.folder / "homes" / component.name)
        environment["DOCKER_HOST"] = f"unix://{self.folder}/no-engine"
        for server, variable in zip(SERVERS, (NATS_URL_VARIABLE, DATABASE_URL_VARIABLE), strict=True):
            if (component.name, server) in self.links:
                environment[variable] = self.links[component.name, server].url
        child, command = (
            Child(self.folder, component.name),
            [sys.executable, "-m", "apportion_cli", *component.arguments],
        )
        self.processes[component.name] = Process(child, lambda: child.start(command, environment=environment))
        await self.processes[component.name].start()

    def _stop_programs(self):
        for name in self.processes.keys() - SERVERS:
            self.processes[name].child.finish(0)

    def _file(self, name, document):
        path = self.folder / f"{name}.json"
        path.write_text(json.dumps(document))
        return path
