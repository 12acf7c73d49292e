"""docker-compose.yml without Docker: each container is a process, with the command and environment of the file.

A volume is a folder, and a server's address is a spare port on loopback. NATS is this machine's nats-server on the
mounted configuration, and Postgres is this machine's, with the generated password. The agent is also told to ignore the
machine's load, or it would take no job while other tests run.
"""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sysconfig
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import asyncpg
import psutil

from apportion_ops.servers import programs
from apportion_ops.servers.ports import spare_port
from apportion_ops.servers.postgres import Postgres
from apportion_ops.servers.server import Access
from tests.support.compose_file import OURS, SERVICES, mounts
from tests.support.otlp import Receiver
from tests.support.paths import ROOT
from tests.support.waiting import wait_until

_ADDRESS = re.compile(r"\b(?:nats|postgres|collector|127\.0\.0\.1|0\.0\.0\.0):(\d+)")


class Stack:
    """Each container has a folder that stands for its root, with links to what it mounts."""

    def __init__(self):
        self._cleanup = ExitStack()
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="apportion-test-")))
        self.folder.chmod(0o755)  # Some of the processes run as other users.
        self.processes = {}
        self.collector = self._cleanup.enter_context(Receiver())
        self._ports = {"4318": urlsplit(self.collector.url).port}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def volume(self, name):
        return self.folder / "volumes" / name

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start_servers(self):
        self.run("setup")
        self.start("nats")
        settings, home = SERVICES["postgres"]["environment"], self.folder / "postgres"
        password = Path(self._inside("postgres", settings["POSTGRES_PASSWORD_FILE"])).read_text().strip()
        home.mkdir()
        Access(port=self._port("5432"), password=password).save(home / "postgres.json")
        server = Postgres(home)
        self._cleanup.callback(server.stop)
        server.start()
        asyncio.run(_execute(server.url, f"CREATE DATABASE {settings['POSTGRES_USER']}"))
        self.wait_until_healthy("nats")

    def start(self, *names):
        for name in names:
            with (self.folder / f"{name}.log").open("w") as log:
                self.processes[name] = subprocess.Popen(
                    **self._launch(name), stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            self._cleanup.callback(_end, self.processes[name])

    def stop(self, name):
        """Returns the exit status."""
        self._main_process(name).terminate()
        return self.processes[name].wait(60)

    def run(self, name, command=None, *, status=0, **options):
        """As `docker compose run`. Returns the finished process."""
        options.setdefault("input", b"")
        done = subprocess.run(**self._launch(name, command), capture_output=True, timeout=180, **options)
        assert done.returncode == status, done.stderr.decode()
        return done

    def json(self, command):
        return json.loads(self.run("cli", f"apportion {command} --output json").stdout)

    def is_healthy(self, name):
        _, *check = SERVICES[name]["healthcheck"]["test"]
        if check[0] == "wget":  # The check uses BusyBox's wget, whose options differ from this machine's.
            return _answers(self._on_loopback(check[-1]))
        return not subprocess.run(**self._launch(name, shlex.join(check)), capture_output=True).returncode

    def wait_until_healthy(self, *names):
        for name in names:

            def is_healthy(name=name):
                assert self.processes[name].poll() is None, self.log(name)
                return self.is_healthy(name)

            wait_until(is_healthy, 120)

    def _launch(self, name, command=None):
        words = shlex.split(command or _command(name, self._root(name) / "tmp"))
        path = f"{sysconfig.get_path('scripts')}:{programs.nats_server().parent}:{os.environ['PATH']}"
        settings = re.search(r"^ENV (.*)", (ROOT / "infra" / "Dockerfile").read_text(), re.MULTILINE)[1].split()
        environment = dict(it.split("=") for it in settings) | SERVICES[name].get("environment", {})
        return {
            "args": [self._inside(name, it) for it in words],
            "env": {key: self._inside(name, value) for key, value in environment.items()}
            | {key: os.environ[key] for key in ("PYTHONPATH", "NUMBA_CACHE_DIR") if key in os.environ}
            | {"PATH": path},
            "cwd": self._root(name),
        }

    def _main_process(self, name):
        return psutil.Process(self.processes[name].pid)

    def _inside(self, name, text):
        return re.sub(r'(?<![^\s"=>])/(?=\w)', f"{self._root(name)}/", self._on_loopback(text))

    def _root(self, name):
        root = self.folder / "containers" / name
        if not root.exists():
            (root / "tmp").mkdir(parents=True)
            for source, target, _ in mounts(name):
                path = root / target.lstrip("/")
                path.parent.mkdir(parents=True, exist_ok=True)
                if source.startswith("./"):
                    path.write_text(self._inside(name, (ROOT / source).read_text()))
                else:
                    self.volume(source).mkdir(parents=True, exist_ok=True)
                    path.symlink_to(self.volume(source))
        return root

    def _on_loopback(self, text):
        return _ADDRESS.sub(lambda found: f"127.0.0.1:{self._port(found[1])}", text)

    def _port(self, usual):
        while usual not in self._ports:
            if (port := spare_port()) not in self._ports.values():
                self._ports[usual] = port
        return self._ports[usual]


class ImageStack(Stack):
    """Our services run in the image, as its user, through buildah. NATS runs as the user that the file names."""

    def __init__(self):
        super().__init__()
        self._containers = {}
        for image in {SERVICES[name]["image"] for name in OURS}:
            self._containers[image] = _buildah("from", "--pull-never", f"localhost/{image}")
            self._cleanup.callback(_buildah, "rm", self._containers[image])

    def _launch(self, name, command=None):
        service = SERVICES[name]
        if name not in OURS:
            user, group = map(int, service["user"].split(":"))
            return super()._launch(name, command) | {"user": user, "group": group, "extra_groups": []}
        container, temporary = self._containers[service["image"]], self.folder / "tmp" / name
        temporary.mkdir(parents=True, exist_ok=True)
        temporary.chmod(0o1777)
        options = [f"--env={key}={self._on_loopback(it)}" for key, it in service.get("environment", {}).items()]
        for source, target, read_only in mounts(name):
            path = ROOT / source if source.startswith("./") else self.volume(source)
            if not path.exists():  # Docker fills a new volume from the image, with its owner and its mode.
                path.parent.mkdir(exist_ok=True)
                subprocess.run(["cp", "-a", _buildah("mount", container) + target, path], check=True)
            options.append(f"--volume={path}:{target}:{'ro' if read_only else 'rw'}")
        options += ["--isolation=chroot", "--cap-drop=all", f"--volume={temporary}:/tmp"]
        words = shlex.split(self._on_loopback(command or _command(name, temporary)))
        return {"args": ["buildah", "run", *options, container, "--", *words]}

    def _main_process(self, name):
        return next(it for it in super()._main_process(name).children(recursive=True) if it.name() == "apportion")


def _command(name, temporary):
    if name != "agent":
        return SERVICES[name]["command"]
    (temporary / "agent.yaml").write_text("pressure: {load: 0}")
    return f"{SERVICES[name]['command']} --config /tmp/agent.yaml"


def _buildah(*arguments):
    return subprocess.run(["buildah", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _end(process):
    """Kill the process and its descendants, as the end of a container would."""
    if process.poll() is None:
        for each in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.kill()
        process.wait()


def _answers(url):
    try:
        build_opener(ProxyHandler({})).open(url, timeout=10).close()
    except OSError:
        return False
    return True


async def _execute(url, statement):
    connection = await asyncpg.connect(url)
    await connection.execute(statement)
    await connection.close()
