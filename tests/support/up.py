"""A real `apportion up` in a folder of its own, driven as a user would drive it.

up.start("--no-agent")
up.simulate([{"name": "n1", "resources": {"gpu": 8}}])
up.apply({"queues": [{"name": "q"}]})
assert up.json("get", "queues")[0]["name"] == "q"
"""

import itertools
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from apportion.home import DATABASE_URL_FILE, NATS_URL_FILE
from apportion_ops.servers.nats_server import NatsServer
from apportion_ops.servers.postgres import Postgres
from tests.support.waiting import wait_until

APPORTION = (sys.executable, "-m", "apportion_cli")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Up:
    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "home"
        self.home.mkdir(mode=0o700)
        for server in (NatsServer, Postgres):
            server(self.home, any_port=True)  # Stores a spare port, which keeps the test off the usual ones.
        self.environment = {name: it for name, it in os.environ.items() if not name.startswith(("APPORTION_", "OTEL_"))}
        self.environment["APPORTION_HOME"] = str(self.home)
        self.environment["XDG_CONFIG_HOME"] = str(folder / "config")
        self.environment["DOCKER_HOST"] = f"unix://{folder}/no-engine"
        self.process = None
        self._others = []
        self._numbers = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._others:
            process.kill()
            process.communicate()
        if self.process and self.process.poll() is None:
            try:
                self.stop()
            except subprocess.TimeoutExpired:
                self.kill()
                raise

    @property
    def nats_url(self):
        return (self.home / NATS_URL_FILE).read_text().strip()

    @property
    def database_url(self):
        return (self.home / DATABASE_URL_FILE).read_text().strip()

    @property
    def output(self):
        """Both streams of the latest `up`."""
        return (self.folder / "up.log").read_text()

    def start(self, *options):
        """Start, or start again, and wait for the `ready` line."""
        with (self.folder / "up.log").open("w") as log:
            self.process = self._popen("up", *options, stdout=log, stderr=log)

        def ready():
            assert self.process.poll() is None, self.output
            return any(line.startswith("ready") for line in self.output.splitlines())

        wait_until(ready, 180)
        return self

    def stop(self, number=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(number)
        return self.process.wait(60)

    def tree(self):
        """`up` and all its descendants."""
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def child(self, name):
        """The process of a server or a service, such as "postgres" or "ledger"."""
        return psutil.Process(int((self.home / "run" / f"{name}.pid").read_text().split()[0]))

    def kill(self):
        """SIGKILL the whole tree, frozen first so that no part of it reacts to the death of another."""
        tree = self.tree()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in tree:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        self.process.wait()
        wait_until(lambda: not any(map(is_alive, tree)))

    def cli(self, *arguments, check=True, text=True, **options):
        """Run a command to its end. With `check`, it must succeed."""
        command = [*APPORTION, *map(str, arguments)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=text, timeout=180, **options)
        assert not check or done.returncode == 0, done.stderr
        return done

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--output", "json").stdout)

    def spawn(self, *arguments, **options):
        """Start a command in the background, by default with text pipes. It is killed after the test."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._others.append(self._popen(*arguments, **pipes | options))
        return self._others[-1]

    def file(self, document):
        """A new cluster file with this content."""
        path = self.folder / f"file-{next(self._numbers)}.json"
        path.write_text(json.dumps(document))
        return path

    def apply(self, document):
        return self.json("apply", "-f", self.file(document))

    def agent_file(self, **settings):
        """Jobs run as the user of the tests, and no load on this machine marks the node as pressured."""
        quiet = {"user": os.geteuid(), "workDir": str(self.folder / "work"), "containerEngine": "none"}
        return self.file(quiet | {"pressure": {"load": 0, "disk": 0}} | settings)

    def agent(self, name, *options):
        """Start a real agent, and return its process once its node is there."""
        agent = self.spawn("agent", "--name", name, "--config", self.agent_file(), *options)
        assert agent.stdout.readline().startswith("offering"), agent.stderr.read()
        return agent

    def simulate(self, nodes, *options):
        """Start a simulating agent on nodes as in a cluster file, and return its process once they are there."""
        file = self.file({"nodes": nodes})
        with file.with_suffix(".log").open("w") as log:
            agent = self.spawn("agent", "--simulate", file, *options, stdout=log, stderr=log)

        def offered():
            assert agent.poll() is None, file.with_suffix(".log").read_text()
            there = {node["name"] for node in self.json("get", "nodes") if node["state"] in ("ready", "cordoned")}
            return there.issuperset(node["name"] for node in nodes)

        wait_until(offered, 60)
        return agent

    def _popen(self, *arguments, **options):
        command = [*APPORTION, *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment, **{"stdin": subprocess.DEVNULL} | options)
