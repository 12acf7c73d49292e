"""The job record: everything in a job's spec that scheduling depends on, apart from its name and queue.

This is the only list of those fields. The log, snapshots and the ledger's `jobs` table all carry the record whole, and
rules read it as `job.record.priority`. To add a field, append it to `JobRecord` with a default, and fill it in `of`.
"""

from collections.abc import Mapping
from typing import Self

from apportion import cluster
from apportion.callers import OWNER
from apportion.durations import milliseconds, optional_milliseconds
from apportion.resources import CONTAINER_ENGINE_LABEL, CONTAINER_ENGINES, DEFAULT_REQUESTS
from apportion_engine.records.values import Record, Request, Selector

JOB_RECORD_VERSION = 2
"""Raise it when a new field's default would be wrong for jobs that are already stored.

That is so if the spec has always had the field, as with `timeLimit`. The ledger then rebuilds the older records of live
jobs from their specs when it loads them.
"""


class JobRecord(Record, frozen=True, cache_hash=True):
    version: int
    priority: int
    preemptible: bool
    replicas: int
    min_replicas: int
    request: Request
    grace_ms: int
    retries: int
    time_limit_ms: int | None = None
    checkpoint_ms: int | None = None
    user: str = OWNER.name
    restarts_all: bool = False
    run: int = 1  # It counts up each time that the job is run again under its name.

    @classmethod
    def of(cls, job: cluster.Job) -> Self:
        return cls(
            version=JOB_RECORD_VERSION,
            priority=job.priority,
            preemptible=job.preemptible,
            replicas=job.replicas,
            min_replicas=job.minimum,
            request=_request(job),
            grace_ms=milliseconds(job.grace_period),
            retries=job.retries,
            time_limit_ms=optional_milliseconds(job.time_limit),
            checkpoint_ms=optional_milliseconds(job.checkpoint_every),
            user=job.user or OWNER.name,
            restarts_all=job.restart_all,
        )


def _request(job: cluster.Job) -> Request:
    amounts = {name: amount[:] for name, amount in job.resources.items() if amount.value}
    has_command = bool(job.command or job.image)
    defaults = DEFAULT_REQUESTS.items() if has_command else ()
    require = {CONTAINER_ENGINE_LABEL: list(CONTAINER_ENGINES)} | job.require if job.image else job.require
    return Request(
        amounts=tuple(sorted(amounts.items())),
        shared_cpu=job.cpu_mode == "shared",
        require=as_selector(require),
        prefer=as_selector(job.prefer),
        has_command=has_command,
        defaults=tuple((name, (value, False)) for name, value in defaults if name not in amounts),
    )


def as_selector(selector: Mapping[str, list[str]]) -> Selector:
    return tuple(sorted((key, tuple(sorted(set(values)))) for key, values in selector.items())) if selector else ()
