"""Short cluster files, and their audits."""

from apportion.cluster import Cluster
from apportion.model import build
from apportion_audit.audit import audit
from apportion_audit.sources.engine_states import survey_cluster


def queue(name, quota, limit="unlimited", weight=1, **more):
    return {"name": name, "resources": {"gpu": {"quota": quota, "limit": limit, "weight": weight}}, **more}


def node(name, gpus, **more):
    return {"name": name, "resources": {"gpu": gpus}, **more}


def job(queue, replicas, running=0, gpu=1, on="n", age=None, **more):
    """Elastic, unless `minReplicas` says otherwise."""
    fields = {"name": f"{queue}-job", "queue": queue, "replicas": replicas, "minReplicas": 1, "resources": {"gpu": gpu}}
    return fields | {"running": [{"node": on, "age": age}] * running} | more


def surveyed(cluster):
    return survey_cluster(build(Cluster, **cluster), "a file")


def audited(cluster, **options):
    return audit(surveyed(cluster), **options)


ADMINS_EXAMPLE = {
    "queues": [queue("team-a", 16), queue("batch", 8), queue("archive", 9), queue("team-c", 7)],
    "nodes": [node("n", 40)],
    "jobs": [
        job("team-a", 20, 4, gpuUsage=0.9),
        job("batch", 30, 26, gpuUsage=0.8),
        job("archive", 9, 9, gpuUsage=0.03),
        job("team-c", 1, 1),
    ],
}
