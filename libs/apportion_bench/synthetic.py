"""Generated nodes and jobs, for benchmarks that are run without a trace."""

from random import Random

from apportion.cluster import Cluster, Job, Node
from apportion.model import build

_GIB = 1 << 30
_MACHINES = (2, 48, 256), (4, 48, 384), (8, 96, 768), (8, 128, 1024)  # GPUs, cores and GiB.
_JOBS_BY_GPU = {0: 60, 0.15: 20, 0.25: 40, 0.35: 40, 0.45: 50, 0.6: 40, 0.75: 50, 1: 170, 2: 15, 4: 10, 8: 5}
_JOBS_PER_NODE = 6


def generated(nodes: int) -> Cluster:
    """Four kinds of machine in turn, and a fixed list of jobs: some without GPUs, shares, and up to 8 whole GPUs."""
    random, machines, jobs = Random(0), list[Node](), list[Job]()
    for index in range(nodes):
        gpus, cores, gibibytes = _MACHINES[index % len(_MACHINES)]
        machines.append(
            build(Node, name=f"n{index}", resources={"gpu": gpus, "cpu": cores, "memory": gibibytes * _GIB})
        )
    for gpu, how_many in _JOBS_BY_GPU.items():
        for _ in range(how_many):
            cores, gibibytes = (max(int(gpu), 1) * random.choice(sizes) for sizes in ((2, 6, 12), (16, 64)))
            resources = {"gpu": gpu, "cpu": cores, "memory": gibibytes * _GIB}
            jobs.append(build(Job, name=f"j{len(jobs)}", queue="all", preemptible=False, resources=resources))
    return build(Cluster, queues=[{"name": "all"}], nodes=machines, jobs=jobs)


def workload(nodes: int, seed: int) -> Cluster:
    """The generated nodes, with about enough jobs from the fixed list to fill their GPUs."""
    cluster = generated(nodes)
    drawn = Random(seed).choices(cluster.jobs, k=_JOBS_PER_NODE * nodes)
    jobs = [job.model_copy(update={"name": f"j{number}"}) for number, job in enumerate(drawn)]
    return cluster.model_copy(update={"jobs": jobs})
