"""`srun`: from its options, and the job's variables, to the tasks of a step."""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from apportion.slurm import values
from apportion.slurm.options import SRUN
from apportion_agent.steps import link, variables
from apportion_agent.steps.files import Job
from apportion_agent.steps.layout import Request, Share
from apportion_agent.steps.scontrol import expand
from apportion_agent.steps.step import Output, Rules, Step, Task, say

T = TypeVar("T")
_HONOURED = """
    nodes ntasks ntasks-per-node cpus-per-task nodelist exclude relative distribution gres gpus gpus-per-node
    gpus-per-task gpu-bind overlap overcommit exclusive exact whole chdir export job-name jobid input output error
    open-mode label unbuffered kill-on-bad-exit wait time quiet mpi
"""
# These would choose a new allocation, or tune what has no effect on the result here.
_HARMLESS = """
    account partition qos constraint comment verbose cpu-bind mem-bind accel-bind hint mem mem-per-cpu mem-per-gpu
    cpus-per-gpu threads-per-core ntasks-per-core gres-flags oversubscribe disable-status quit-on-interrupt
"""
_REFUSED = """
    help pty multi-prog het-group bcast container container-id prolog epilog task-prolog task-epilog nodefile
    ntasks-per-gpu gpus-per-socket tres-per-task test-only uid gid x11
"""
_PATTERN = re.compile(r"%([0-9]{0,2})([%AaJjNnstux])")


class _Command:
    """Each method raises ValueError."""

    def __init__(self, job: Job, folder: Path, words: Sequence[str]) -> None:
        given, self._command = SRUN.read(words)
        self._job, self._scratch, self._given = job, str(folder.parent), dict(given)
        self._env = variables.own_environment()
        self._files: dict[str, int] = {}
        for name in self._given:
            if name in _REFUSED.split():
                raise ValueError(f"--{name} is not supported; these are: --{' --'.join(_HONOURED.split())}")
            if name not in _HONOURED.split() + _HARMLESS.split():
                say(f"warning: --{name} is ignored")
        if self._given.get("mpi", "none") != "none":
            say("warning: --mpi is ignored; the tasks get SLURM_PROCID, but no PMI")
        if self._given.get("jobid", "") not in ("", self._env.get("SLURM_JOB_ID")):
            raise ValueError("--jobid names another job; srun starts steps only in its own")
        if not self._command:
            raise ValueError("no command to run")

    def request(self) -> Request:
        nodes, option = self._job.nodes, self._option
        named, excluded = option("nodelist", expand) or [], set(option("exclude", expand) or ())
        allowed = [at for at, it in enumerate(nodes) if excluded.isdisjoint((it.name, it.host))]
        count, tasks = self._counts(len(named) or len(allowed))
        if len(named) > count and not {"nodes", "ntasks"}.isdisjoint(self._given):
            allowed, named = [it for it in allowed if nodes[it].name in named or nodes[it].host in named], []
        if (first := option("relative", values.count_or_zero)) is not None:
            allowed = allowed[first:]
            count, tasks = self._counts(len(allowed))
            allowed = allowed[:count]
        cpus = option("cpus-per-task", values.count) or self._inherited("SRUN_CPUS_PER_TASK")
        per_task, per_node = self._gpus(count)
        return Request(
            nodes=count,
            tasks=tasks,
            named=named,
            allowed=allowed,
            cpus_per_task=0 if "overcommit" in self._given else cpus or self._inherited("SLURM_CPUS_PER_TASK") or 1,
            takes_fewer_cpus=not cpus,
            gpus_per_task=per_task,
            gpus_per_node=per_node,
            overlaps="overlap" in self._given or "SLURM_OVERLAP" in self._env or "SLURM_STEP_ID" in self._env,
        )

    def rules(self) -> Rules:
        kills = self._given.get("kill-on-bad-exit", self._env.get("SLURM_KILL_BAD_EXIT", "0")) != "0"
        wait_s, limit_s = self._option("wait", values.count_or_zero), self._option("time", values.seconds)
        return Rules(kills, wait_s or 0, limit_s or 0)

    def tasks(self, request: Request, number: int, shares: list[Share]) -> Iterator[Task]:
        job, env = self._job, self._passed_on()
        env |= variables.of_step(number, job.nodes, shares, job.nodes[job.replica])
        # What the script has not changed takes its value on the task's node.
        inherit = [name for name, value in job.own_variables.items() if env.get(name, value) == value]
        folder = os.path.join(self._folder(), self._given.get("chdir", ""))  # noqa: PTH118
        os.umask(umask := os.umask(0))
        order = {"command": self._command, "folder": folder, "umask": umask, "scratch": self._scratch}
        places = [(at, local) for at, share in enumerate(shares) for local in range(share.tasks)]
        if self._given.get("distribution", "").startswith("cyclic"):
            places.sort(key=lambda place: place[1])
        ranks = [",".join(str(rank) for rank, it in enumerate(places) if it[0] == at) for at in range(len(shares))]
        for rank, (at, local) in enumerate(places):
            node, share = job.nodes[shares[at].node], shares[at]
            gpus = node.gpus if share.gpus is None else share.gpus
            own = {"SLURM_PROCID": rank, "SLURM_LOCALID": local, "SLURM_NODEID": at, "SLURM_GTIDS": ranks[at]}
            own |= {"CUDA_VISIBLE_DEVICES": ",".join(self._bound(request, gpus, local, share.tasks))}
            own |= {"SLURM_STEP_GPUS": ",".join(gpus), "SLURM_GPUS_ON_NODE": len(gpus)} if node.gpus else {}
            its_env = env | {name: str(value) for name, value in own.items()}
            its_order = order | {"env": its_env, "inherit": [it for it in inherit if it not in own]}
            stdout, stderr = self._outputs(its_env, node.name, is_alone=len(places) == 1)
            yield Task(rank, node, its_order, stdout, stderr, self._given.get("input", "all") in ("all", str(rank)))

    def stdin(self) -> int:
        """`--input` is `all`, `none`, the number of a task, or a file."""
        source = self._given.get("input", "all")
        if source in ("all", "none") or source.isdecimal():
            return 0
        self._given["input"] = "all"
        return os.open(source, os.O_RDONLY)

    def is_quiet(self) -> bool:
        return "quiet" in self._given

    def _option(self, name: str, read: Callable[[str], T]) -> T | None:
        try:
            return read(self._given[name]) if name in self._given else None
        except ValueError as error:
            raise ValueError(f"--{name}={self._given[name]!r:.60}: {error}") from None

    def _inherited(self, name: str) -> int:
        return int(self._env[name]) if self._env.get(name, "").isdecimal() else 0

    def _counts(self, available: int) -> tuple[int, int]:
        """The nodes and the tasks. What the options leave open is as in the job."""
        nodes = self._option("nodes", values.least_of_range)
        tasks, per_node = self._option("ntasks", values.count), self._option("ntasks-per-node", values.count)
        if not available:
            raise ValueError("the options leave none of the job's nodes")
        if tasks:
            if nodes and per_node and tasks > nodes * per_node:
                raise ValueError(f"{tasks} tasks do not fit on {nodes} nodes with --ntasks-per-node={per_node}")
            return min(nodes or (-(-tasks // per_node) if per_node else available), tasks), tasks
        nodes = nodes or available
        if per_node:
            return nodes, nodes * per_node
        tasks = -(-self._inherited("SLURM_NTASKS") * nodes // len(self._job.nodes))
        return nodes, max(tasks or self._inherited("SLURM_NTASKS_PER_NODE") * nodes, nodes)

    def _gpus(self, nodes: int) -> tuple[int, int | None]:
        """For each task, and for each node."""
        if each := self._option("gpus-per-task", values.gpus):
            return each.number, 0
        if each := self._option("gpus-per-node", values.gpus):
            return 0, each.number
        if each := self._option("gpus", values.gpus):
            return 0, -(-each.number // nodes)
        if (listed := self._option("gres", values.generic_resources)) is not None:
            return 0, sum(it.number for it in listed if it.name == "gpu")
        inherited = self._env.get("SLURM_GPUS_PER_TASK")
        return values.gpus(inherited).number if inherited else 0, None

    def _bound(self, request: Request, gpus: list[str], local: int, tasks: int) -> list[str]:
        """Those of the step's GPUs on a node that one task sees."""
        binding = self._given.get("gpu-bind", self._env.get("SLURM_GPU_BIND", "")).removeprefix("verbose,")
        kind, _, number = binding.partition(":")
        if kind == "none" or not gpus:
            return gpus
        if kind == "single":
            return [gpus[local // values.count(number) % len(gpus)]]
        each = values.count(number) if kind == "per_task" else request.gpus_per_task
        if kind not in ("", "per_task", "closest") and not local:
            say(f"warning: --gpu-bind={kind} is ignored")
        if each * tasks > len(gpus):
            raise ValueError(f"{tasks} tasks cannot have {each} of {len(gpus)} GPUs each")
        return gpus[local * each : (local + 1) * each] if each else gpus

    def _passed_on(self) -> dict[str, str]:
        always = {name: value for name, value in self._env.items() if name.startswith(("SLURM", "APPORTION_"))}
        env = always | values.exported(self._given.get("export", "ALL"), self._env)
        for option in ("cpus-per-task", "job-name"):
            if option in self._given:
                env[f"SLURM_{option.upper().replace('-', '_')}"] = self._given[option]
        return env

    def _folder(self) -> str:
        """As the shell names it, since a link may lead to a path that only this node has."""
        with suppress(OSError):
            if (named := Path(self._env.get("PWD", ""))).is_absolute() and named.samefile("."):
                return str(named)
        return str(Path.cwd())

    def _outputs(self, env: dict[str, str], node: str, *, is_alone: bool) -> tuple[Output, Output]:
        stdout, stderr = self._given.get("output"), self._given.get("error", self._given.get("output"))
        label = f"{env['SLURM_PROCID'].rjust(len(str(int(env['SLURM_NTASKS']) - 1)))}: " * ("label" in self._given)
        by_line = bool(label) or not (is_alone or "unbuffered" in self._given)
        return (
            Output(self._open(stdout, env, node) if stdout else 1, label.encode(), by_line=by_line),
            Output(self._open(stderr, env, node) if stderr else 2, label.encode(), by_line=by_line),
        )

    def _open(self, pattern: str, env: dict[str, str], node: str) -> int:
        job, step = env.get("SLURM_JOB_ID", ""), env["SLURM_STEP_ID"]
        numbers = {"j": job, "s": step, "t": env["SLURM_PROCID"], "n": env["SLURM_NODEID"]}
        numbers |= {"A": env.get("SLURM_ARRAY_JOB_ID", job), "a": env.get("SLURM_ARRAY_TASK_ID", "0")}
        texts = {"%": "%", "J": f"{job}.{step}", "N": node}
        texts |= {"u": env.get("SLURM_JOB_USER", ""), "x": env.get("SLURM_JOB_NAME", "")}
        path = _PATTERN.sub(
            lambda it: texts[it[2]] if it[2] in texts else numbers[it[2]].zfill(int(it[1] or 0)), pattern
        )
        if path not in self._files:
            truncate = 0 if self._given.get("open-mode", "t").startswith("a") else os.O_TRUNC
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | truncate
            self._files[path] = os.open(os.devnull if path == "none" else path, flags, 0o666)
        return self._files[path]


def _run(folder: Path, words: list[str]) -> int:
    job = Job.load(folder)
    command = _Command(job, folder, words)
    request, rules, stdin = command.request(), command.rules(), command.stdin()
    first = link.connect(job.nodes[0].endpoint, job.secret)
    first.tell(step=request)
    while "waits" in (answer := first.hear()):
        if not command.is_quiet():
            say("the step waits for CPUs or GPUs that other steps have; with --overlap it would share them")
    if "refusal" in answer:
        raise ValueError(answer["refusal"])
    tasks = list(command.tasks(request, answer["number"], [Share(*it) for it in answer["shares"]]))
    status = Step(tasks, rules, job.secret).run(stdin)
    # The next step of the script must find this one's share free.
    first.tell(ended=True)
    with suppress(OSError):
        first.hear()
    return status


def main(folder: str, words: list[str]) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    link.allow_many_links()
    try:
        os._exit(_run(Path(folder), words))
    except (ValueError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
