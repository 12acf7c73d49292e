"""From a script's nodes, tasks, CPUs, memory and GPUs to equal replicas, one for each node.

Where Slurm could give the nodes different amounts, each replica gets the largest, so that none has less than it asked.
"""

from collections.abc import Mapping
from typing import NamedTuple

from apportion.amounts import CPU, DISK, GPU, MEMORY
from apportion.cluster import MAX_REPLICAS
from apportion.resources import DEFAULT_REQUESTS
from apportion.slurm import values
from apportion.slurm.directives import Directives
from apportion.slurm.values import Gres

_MIB = 1 << 20
_WHOLE_NODE = "100%"
_MEMORY_VARIABLES = {
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
}
_GPU_OPTIONS = "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"
_REPEATED = *_GPU_OPTIONS, "cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "ntasks-per-gpu", "gpu-bind"


class Sizes(NamedTuple):
    """`gpu_models` has the type of GPU that each option names, and `env` the variables that repeat the options."""

    replicas: int
    resources: dict[str, int | str]
    gpu_models: dict[str, str]
    env: dict[str, str]


def sizes(options: Directives, largest: Mapping[str, int]) -> Sizes:
    """`largest` has the most whole CPUs and GPUs that one node offers."""
    gpus = {name: found for name in _GPU_OPTIONS if (found := options.get(name, values.gpus))}
    others = options.get("gres", values.generic_resources) or []
    if listed := [it for it in others if it.name == GPU]:
        gpus["gres"] = listed[0]
        if listed[1:]:
            options.refuse("gres", "a job's GPUs are all of one type")
    counts = {name: it.number for name, it in gpus.items()}
    nodes, tasks = _nodes_and_tasks(options, counts, largest)
    gpus_per_node = _gpus_per_node(options, counts, nodes, tasks or nodes)
    if tasks_per_gpu := options.get("ntasks-per-gpu", values.count):
        if not tasks and not gpus_per_node:
            options.refuse("ntasks-per-gpu", "it needs --ntasks, or a number of GPUs")
        tasks = tasks or tasks_per_gpu * gpus_per_node * nodes
        gpus_per_node = max(gpus_per_node, _ceil(_ceil(tasks, nodes), tasks_per_gpu))
    cpus = max(
        _ceil(tasks or nodes, nodes) * (options.get("cpus-per-task", values.count) or 1),
        gpus_per_node * (options.get("cpus-per-gpu", values.count) or 0),
        options.get("mincpus", values.count) or 0,
    )
    env = {_variable(name): options.given[name].value.strip() for name in _REPEATED if name in options}
    env |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS"), str(tasks)) if tasks else {}
    resources: dict[str, int | str] = {
        GPU: gpus_per_node,
        CPU: cpus,
        MEMORY: _memory(options, cpus, gpus_per_node, env),
    }
    if _is_exclusive(options, gpus_per_node):
        resources[CPU], env["APPORTION_MIN_CPUS"] = _WHOLE_NODE, str(cpus)
    if (disk := options.get("tmp", values.size) or 0) > DEFAULT_REQUESTS[DISK]:
        resources[DISK] = disk
    resources |= _custom(options, [it for it in others if it.name != GPU])
    models = {name: it.model for name, it in gpus.items() if it.model and it.number}
    return Sizes(nodes, {name: amount for name, amount in resources.items() if amount}, models, env)


def _nodes_and_tasks(options: Directives, gpus: dict[str, int], largest: Mapping[str, int]) -> tuple[int, int]:
    """The tasks are 0 if no option counts them."""
    nodes = options.get("nodes", values.least_of_range)
    if nodes and nodes > MAX_REPLICAS:
        options.refuse("nodes", f"a job has at most {MAX_REPLICAS:,}")
    tasks, per_node = options.get("ntasks", values.count) or 0, options.get("ntasks-per-node", values.count)
    in_all, on_a_node = gpus.get("gpus", 0), gpus.get("gpus-per-node") or gpus.get("gres")
    if not tasks and not per_node and gpus.get("gpus-per-task"):
        tasks = _ceil(in_all, gpus["gpus-per-task"])
    if not nodes and not per_node and not (in_all and on_a_node):
        nodes = _fewest_nodes(options, tasks, gpus, largest)
    elif not nodes:
        nodes = max(_ceil(tasks, per_node) if per_node else 1, _ceil(in_all, on_a_node) if on_a_node else 1, 1)
    elif 0 < tasks < nodes:
        options.warn("nodes", f"as in Slurm, the job gets only as many nodes as it has tasks, which is {tasks}")
        nodes = tasks
    elif "-" in options.given["nodes"].value:
        options.warn("nodes", f"the job gets the least of this range, which is {nodes}")
    if per_node and tasks > nodes * per_node:
        options.refuse("ntasks-per-node", f"{tasks} tasks do not fit on {nodes} such nodes")
    return nodes, tasks or nodes * (per_node or 0)


def _fewest_nodes(options: Directives, tasks: int, gpus: dict[str, int], largest: Mapping[str, int]) -> int:
    """One, unless the tasks or the GPUs fit on none."""
    cpus_on_one, gpus_on_one = largest.get(CPU, 0), largest.get(GPU, 0)
    needs = {"gpus": _ceil(gpus.get("gpus", 0), gpus_on_one) if gpus_on_one else 0}
    each_task = (cpus_on_one, options.get("cpus-per-task", values.count) or 1), (gpus_on_one, gpus.get("gpus-per-task"))
    if fitting := min((room // each for room, each in each_task if room and each), default=0):
        needs["ntasks" if "ntasks" in options else "gpus-per-task"] = _ceil(tasks, fitting)
    name = max(needs, key=needs.__getitem__)
    if (nodes := min(needs[name], tasks or needs[name])) > 1:
        options.warn(name, f"no node has room for all, so the job gets {nodes} nodes; --nodes chooses their number")
    return max(nodes, 1)


def _gpus_per_node(options: Directives, gpus: dict[str, int], nodes: int, tasks: int) -> int:
    sockets = options.get("sockets-per-node", values.count)
    if "gpus-per-socket" in gpus and not sockets:
        options.refuse("gpus-per-socket", "it needs --sockets-per-node")
    most = max(
        gpus.get("gres", 0),
        gpus.get("gpus-per-node", 0),
        gpus.get("gpus-per-socket", 0) * (sockets or 0),
        gpus.get("gpus-per-task", 0) * _ceil(tasks, nodes),
        _ceil(gpus.get("gpus", 0), nodes),
    )
    if "gpus" in gpus and most * nodes != gpus["gpus"]:
        options.warn("gpus", f"the job gets {most * nodes} GPUs, since each of its nodes gets {most}")
    for name in ("cpus-per-gpu", "mem-per-gpu"):
        if name in options and not most and "ntasks-per-gpu" not in options:
            options.refuse(name, "the job asks for no GPU")
    return most


def _memory(options: Directives, cpus: int, gpus: int, env: dict[str, str]) -> int | str:
    """Of the three options, one on the command line replaces another in the script."""
    given = sorted((options.given[it] for it in _MEMORY_VARIABLES if it in options), key=lambda it: -it.source)
    if not given:
        return _WHOLE_NODE if "exclusive" in options and not options.given["exclusive"].value else cpus << 30
    name = given[0].name
    if given[1:] and given[1].source == given[0].source:
        options.refuse(given[1].name, f"it cannot be used with --{name}; keep one")
    mebibytes = _ceil(options.get(name, values.size) or 0, _MIB)
    env[_MEMORY_VARIABLES[name]] = str(mebibytes)
    return mebibytes * _MIB * {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}[name] or _WHOLE_NODE


def _is_exclusive(options: Directives, gpus: int) -> bool:
    if "exclusive" not in options:
        return False
    if options.given["exclusive"].value:
        options.warn("exclusive", "ignored; other users' jobs may share its nodes")
        return False
    if not gpus:
        options.warn("exclusive", "the job gets all the CPUs of its nodes, but no GPU unless it asks for some")
    return True


def _custom(options: Directives, others: list[Gres]) -> dict[str, int | str]:
    for it in others:
        if it.model or it.name in ("mps", "shard", CPU, MEMORY):
            options.refuse("gres", f"{it.name} is not supported in this form; only gpu has types, and GPUs are whole")
    return {it.name: it.number for it in others}


def _variable(option: str) -> str:
    return f"SLURM_{option.upper().replace('-', '_')}"


def _ceil(whole: int, parts: int) -> int:
    return -(-whole // parts)
