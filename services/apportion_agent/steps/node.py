"""One replica of a job that has a script. It serves tasks until the script has ended on the first node."""

from __future__ import annotations

import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from apportion_agent.steps import link, task, variables
from apportion_agent.steps.files import SCRIPT_FILE, Job, Settings
from apportion_agent.steps.layout import Layout, Node, Request
from apportion_agent.steps.link import Link, in_background

_JOIN_WITHIN_S = 300
_STOP_ARRIVES_WITHIN_S = 1  # When a job is stopped, each of its nodes and process groups is told separately.
_LET_OTHERS_REPORT_S = 2  # A status of 128 + N may be that of a task whose node has stopped it, and will say why.
_POLL_S = 0.02
_CANNOT_RUN = 126
_TOOL = """#!{python} -IS
import sys
sys.path.append({folder!r})
from apportion_agent.steps.{name} import main
main({folder!r}, sys.argv[1:])
"""


class _Replica:
    def __init__(self, folder: Path) -> None:
        self.folder, self.settings = folder, Settings.load(folder)
        settings = self.settings
        self.secret = settings.secret or secrets.token_hex(16)
        port = 0 if settings.replica else int(settings.first.rpartition(":")[2])
        try:
            self._server = link.listen(settings.address, port)
        except OSError as error:
            _fail(f"cannot listen for the job's steps: {error.strerror}")
        endpoint = f"{settings.address}:{self._server.getsockname()[1]}"
        self.node = Node(settings.name, settings.host, endpoint, settings.cpus, settings.gpus)
        self.is_stopping = False
        self.has_job = threading.Event()
        self.environment = variables.own_environment()
        (folder / "bin").mkdir()
        for name in ("srun", "scontrol"):
            (folder / "bin" / name).write_text(_TOOL.format(python=sys.executable, folder=str(folder), name=name))
            (folder / "bin" / name).chmod(0o700)

    def serve(self) -> None:
        in_background(link.serve, self._server, self.node.endpoint, self.secret, self._answer)

    def begin(self, nodes: list[Node]) -> None:
        """From here on, a stop leaves the script and its tasks their grace period."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_stopping", True))
        own = {name: self.environment[name] for name in self.settings.own_variables if name in self.environment}
        Job(self.secret, self.settings.replica, nodes, own).save(self.folder)
        self.has_job.set()

    def is_job_stopping(self) -> bool:
        until_s = time.monotonic() + _STOP_ARRIVES_WITHIN_S
        while not self.is_stopping and time.monotonic() < until_s:
            time.sleep(_POLL_S)
        return self.is_stopping

    def handle(self, peer: Link, message: dict[str, Any]) -> None:
        """Run a task. In place of the scratch folder of its `srun`, it gets this node's."""
        self.has_job.wait()
        theirs, ours = message["scratch"], str(self.folder.parent)
        env = {name: value.replace(theirs, ours) for name, value in message["env"].items()}
        env |= {name: self.environment[name] for name in message["inherit"] if name in self.environment}
        if f"{self.folder}/bin" not in env.setdefault("PATH", self.environment["PATH"]).split(":"):
            env["PATH"] += f":{self.folder}/bin"
        task.run(peer, message | {"env": env, "folder": message["folder"].replace(theirs, ours)}, self.is_job_stopping)

    def _answer(self, peer: Link) -> None:
        self.handle(peer, peer.hear())


class _OtherNode(_Replica):
    def run(self) -> int:
        self.serve()
        first = self._reach_first_node()
        try:
            first.tell(join=self.settings.replica, node=self.node)
            self.begin([Node(*it) for it in first.hear()["nodes"]])
            first.hear()
        except OSError:
            if not self.is_stopping:
                _fail("lost the job's first node", 1)
        return 0

    def _reach_first_node(self) -> Link:
        until_s, pause_s = time.monotonic() + _JOIN_WITHIN_S, _POLL_S
        while True:
            try:
                return link.connect(self.settings.first, self.secret)
            except OSError as error:
                if time.monotonic() > until_s:
                    _fail(f"cannot reach the job's first node at {self.settings.first}: {error}")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1)


class _FirstNode(_Replica):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._changed = threading.Condition()
        self._nodes, self._others = {0: self.node}, list[Link]()
        self._layout = Layout([])
        self._steps_begun = self._steps_running = 0

    def run(self, arguments: list[str]) -> int:
        self.serve()
        with self._changed:
            self._changed.wait_for(lambda: len(self._nodes) == self.settings.replicas)
        nodes = [node for _, node in sorted(self._nodes.items())]
        self._layout = Layout(nodes)
        self.begin(nodes)
        self._tell_others(nodes=nodes)
        status = self._run_script(arguments, nodes)
        # A shell dies at once when the job is stopped, while its tasks may still be writing a checkpoint.
        if self._steps_running and (self.is_stopping or (status == 128 + signal.SIGTERM and self.is_job_stopping())):
            with self._changed:
                self._changed.wait_for(lambda: not self._steps_running)
        self._tell_others(ended=True)
        if self._others and status > 128 and not self.is_stopping:
            time.sleep(_LET_OTHERS_REPORT_S)
        return status

    def handle(self, peer: Link, message: dict[str, Any]) -> None:
        if "join" in message:
            with self._changed:
                if self.has_job.is_set():
                    return
                self._nodes[message["join"]] = Node(*message["node"])
                self._others.append(peer)
                self._changed.notify_all()
            peer.wait_until_closed()
        elif "step" in message:
            self._keep_step(peer, Request(*message["step"]))
        else:
            super().handle(peer, message)

    def _keep_step(self, peer: Link, request: Request) -> None:
        """The step has its share until its `srun` closes the link."""
        with self._changed:
            try:
                shares = self._layout.take(request)
            except ValueError as error:
                return peer.tell(refusal=str(error))
            if shares is None:
                peer.tell(waits=True)
            while shares is None:
                self._changed.wait()
                if peer.is_closed():
                    return None
                shares = self._layout.take(request)
            number, self._steps_begun = self._steps_begun, self._steps_begun + 1
            self._steps_running += 1
        try:
            peer.tell(number=number, shares=shares)
            return peer.wait_until_closed()
        finally:
            with self._changed:
                self._layout.give_back(request, shares)
                self._steps_running -= 1
                self._changed.notify_all()

    def _tell_others(self, **fields: object) -> None:
        for other in self._others:
            with suppress(OSError):
                other.tell(**fields)

    def _run_script(self, arguments: list[str], nodes: list[Node]) -> int:
        """The interpreter is read here, since the scratch folder may be mounted `noexec`."""
        script, tasks = self.folder / SCRIPT_FILE, self.environment.get("SLURM_NTASKS", "")
        env = self.environment | variables.of_script(nodes, int(tasks) if tasks.isdecimal() else len(nodes))
        if cause := _too_few_cpus(env, nodes):
            _say(cause)
            return _CANNOT_RUN
        if self.node.host != self.node.name:  # Libraries would take the first name in SLURM_NODELIST for a host's.
            env.setdefault("MASTER_ADDR", self.node.host)
        line = os.fsdecode(script.read_bytes().partition(b"\n")[0])
        interpreter = (line[2:].strip().split(None, 1) if line.startswith("#!") else []) or ["/bin/bash"]
        if any(it == "--login" or (it[:1] == "-" != it[1:2] and "l" in it) for it in " ".join(interpreter).split()):
            env["BASH_ENV"] = self._path_restorer(env.get("BASH_ENV"))
        if os.statvfs(script).f_flag & os.ST_NOEXEC:
            _say("srun and scontrol cannot run, because the workDir of this node's agent is mounted noexec")
        try:
            status = subprocess.call([*interpreter, str(script), *arguments], env=env, start_new_session=True)
        except OSError as error:
            _say(f"cannot run the script's interpreter {interpreter[0]!r:.200}: {error.strerror}")
            return _CANNOT_RUN + isinstance(error, FileNotFoundError)
        return status if status >= 0 else 128 - status

    def _path_restorer(self, earlier: str | None) -> str:
        """A login shell's profile may replace PATH. Bash reads the file in BASH_ENV after that."""
        file = self.folder / "bash-env"
        lines = f"BASH_ENV={shlex.quote(earlier or '')}", f"PATH={shlex.quote(f'{self.folder}/bin')}:$PATH"
        file.write_text("\n".join((*lines, 'if [ -r "$BASH_ENV" ]; then . "$BASH_ENV"; fi\n')))
        return str(file)


def _too_few_cpus(env: dict[str, str], nodes: list[Node]) -> str | None:
    """A job that asks for whole nodes may get smaller ones than its tasks need."""
    needed, smallest = env.get("APPORTION_MIN_CPUS", ""), min(nodes, key=lambda node: node.cpus)
    if needed.isdecimal() and int(needed) > smallest.cpus:
        return f"the script asks for {needed} CPUs on each node, and all of {smallest.name} has {smallest.cpus}"
    return None


def _say(message: str) -> None:
    print(f"apportion: {message}", file=sys.stderr, flush=True)


def _fail(message: str, status: int = _CANNOT_RUN) -> NoReturn:
    _say(message)
    os._exit(status)


def main(folder: str, arguments: list[str]) -> None:
    link.allow_many_links()
    is_first = not Settings.load(Path(folder)).replica
    os._exit(_FirstNode(Path(folder)).run(arguments) if is_first else _OtherNode(Path(folder)).run())
