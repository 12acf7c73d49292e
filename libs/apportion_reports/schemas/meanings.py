"""A line about each field of a cluster file, kind of event and error. A test sees that none is missing."""

from apportion.cluster import Cluster, Job, Node, Queue, RunningReplica, Shard, SharedCpu
from apportion.events import EventKind

_NAME = "Letters, digits, '-', '_' and '.'."

FIELDS: dict[type, dict[str, str]] = {
    Cluster: {
        "shards": "Sets of nodes and queues that are scheduled on their own. The shard `default` always exists.",
        "queues": "A tree of teams and their quotas. Jobs go into its leaves.",
        "nodes": "Machines, for `plan`, `simulate` and `agent --simulate`. `apply` skips them.",
        "jobs": "Work, in the order of its submission.",
    },
    Shard: {
        "name": _NAME,
        "inQuotaReclaim": "Whether queue priority can take work that is within its quota.",
        "placement": "How a node is chosen.",
        "minRuntime": "How long a replica runs before it may be evicted.",
        "holdAfter": "How long a job waits, while later work overtakes it, before room is held for it.",
        "maxGracePeriod": "The most that a job's `gracePeriod` counts for.",
    },
    Queue: {
        "name": _NAME,
        "parent": "The queue above this one.",
        "shard": "By default the parent's, or else `default`.",
        "priority": "Ranks the queue among its siblings, highest first.",
        "minRuntime": "Replaces the shard's value for this queue and those below it.",
        "resources": "Terms for each resource. One that is left out has no bounds.",
    },
    Node: {
        "name": _NAME,
        "shard": "The shard that the node is in.",
        "class": "Short for the label `class`.",
        "labels": "What a job's `require` and `prefer` match.",
        "resources": "What the node offers. GPUs are whole.",
        "gpuMemory": "The memory of one GPU.",
        "failedGpus": "The numbers of the GPUs that take no work, counted from 0.",
        "sharedCpu": "A pool of the node's cores, for jobs whose `cpuMode` is `shared`.",
        "cordoned": "A cordoned node takes no new work.",
    },
    SharedCpu: {
        "cores": "How much of the node's `cpu` is in the pool.",
        "overcommit": "How many times over the pool may be booked.",
    },
    Job: {
        "name": f"Unique in the cluster. {_NAME}",
        "queue": "The leaf queue that the job is charged to.",
        "priority": "Ranks the job in its queue, highest first.",
        "preemptible": "Whether it may be evicted to make room for other jobs.",
        "replicas": "How many copies of it run.",
        "minReplicas": "How many replicas must start together; by default all.",
        "resources": "What each replica takes. A percentage is of the node.",
        "cpuMode": "`shared` lets a replica go into a node's pool.",
        "burstCpu": "The most CPU that a replica may use in a pool.",
        "require": "Labels that a node must have. A list of values allows any of them.",
        "prefer": "Labels that put a node first, without making the job wait.",
        "command": "The program and its arguments. No shell reads it.",
        "image": "A container image to run it in.",
        "env": "Variables for the command.",
        "workdir": "A full path on the node; by default the job's scratch folder.",
        "timeLimit": "How long an attempt may run before it is stopped as a failure.",
        "gracePeriod": "The time between SIGTERM and SIGKILL.",
        "retries": "How many times in all its replicas may fail and run again.",
        "duration": "The length of each attempt, on a simulated node and in `simulate`.",
        "exitCode": "The status with which an attempt ends after its `duration`.",
        "arrival": "When `simulate` submits the job, counted from the start.",
        "gpuUsage": "Mean GPU utilisation, for an audit of the file or a simulated node.",
        "running": "Replicas that hold room now. `apply` skips them.",
        "succeeded": "How many replicas have already finished. `apply` skips it.",
    },
    RunningReplica: {
        "node": "Where it runs.",
        "gpus": "The numbers of its devices.",
        "cpuMode": "Whether it is in the node's pool.",
        "age": "How long it has run.",
    },
}

ERRORS = {
    "badInput": "Refused, and nothing has changed.",
    "notFound": "Refused, because something that it names does not exist.",
    "forbidden": "Refused, because the credential's role does not allow it.",
    "unavailable": "It may or may not have been committed. Send it again.",
    "internal": "A fault in Apportion. The service's log has the cause.",
}

EVENTS: dict[EventKind, str] = {
    "submitted": "The job is committed.",
    "rejected": "A message to the inbox was refused.",
    "held": "Room is being kept for a job that others overtake.",
    "placed": "A replica has its room.",
    "started": "Its node has started a replica.",
    "evicted": "A replica is told to stop, to make room, for a drain, or because its gang broke.",
    "exited": "A replica has gone.",
    "requeued": "The job holds nothing, and waits again.",
    "succeeded": "The job has ended well.",
    "failed": "The job has failed for good.",
    "cancelled": "The job was stopped for good.",
    "deleted": "The job's name is free again.",
}
