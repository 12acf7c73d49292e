"""The cluster file: shards, queues, nodes, jobs and reservations.

Each field is declared here once. The reader, the API, the schema for editors and the AsyncAPI document all follow from
these classes. A field's `description` is what an editor shows for it, and docs/cluster-file.md has the detail.
"""

import base64
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    field_validator,
    model_validator,
)

from apportion.amounts import CPU, GPU, GPU_MEMORY, MILLI, ZERO, Amount, show
from apportion.durations import (
    Unitless,
    parse_duration,
    parse_duration_or_unlimited,
    parse_time,
    write_duration,
    write_time,
)
from apportion.errors import BadInputError
from apportion.jobs.indices import MAX_MEMBERS, normalise_indices, parse_indices
from apportion.jobs.output_paths import check_path
from apportion.jobs.ports import MAX_PORTS, PortName, require_distinct
from apportion.model import (
    AS_WRITTEN,
    FAIL_FAST,
    HIDDEN,
    NUMERIC,
    AnyPath,
    FullPath,
    Image,
    Input,
    LabelKey,
    Name,
    OrBlank,
    ScriptText,
    ShortText,
    Text,
    Tidy,
    Variable,
    any_case,
    at_most,
)
from apportion.resources import MAX_GPUS_PER_NODE, Caps, GpuBounds, Offers, Quotas, Requests, size_of, written_as

DEFAULT_SHARD = "default"
MAX_REPLICAS = 100_000
MAX_GPU_CLASSES = 64
MIN_LOST_AFTER = timedelta(seconds=10)
MAX_COMMAND_BYTES = 2 << 20  # As much as Linux passes to a program by default.
_MAX_ARRAY_NAME = 243
_NAME_RULE = "Letters, digits, '-', '_' and '.'."

InQuotaReclaim = Literal["disabled", "withinQuota", "strictPriority"]
Placement = Literal["defrag", "binpack", "spread"]
CpuMode = Literal["dedicated", "shared"]
Order = Literal["submitted", "smallestFirst"]
OnDisconnect = Literal["stop", "keepRunning"]


def _refuse_assignments(env: object) -> object:
    """Refuse a key such as TOKEN=secret before pydantic does, whose error would quote the whole key."""
    for key in env if isinstance(env, dict) else ():
        if "=" in str(key):
            raise ValueError(f"write {str(key).partition('=')[0]!r:.60} and its value as NAME: VALUE, without '='")
    return env


def _listed_names(given: object) -> object:
    """One name, or several with commas, stand for a list. Blank entries are dropped."""
    names = str(given).split(",") if isinstance(given, str | int) else given
    return [it for it in names if str(it).strip()] if isinstance(names, list | tuple) else names


def _write_as_given(length: timedelta, dump: SerializationInfo) -> str:
    return length.written if isinstance(length, Unitless) and dump.context == AS_WRITTEN else write_duration(length)


def _write_move_loss(loss: timedelta | Literal["unlimited"]) -> str:
    return loss if isinstance(loss, str) else write_duration(loss)


MoveLoss = Annotated[
    timedelta | Literal["unlimited"], PlainValidator(parse_duration_or_unlimited), PlainSerializer(_write_move_loss)
]
Duration = Annotated[timedelta, PlainValidator(parse_duration), PlainSerializer(lambda value: write_duration(value))]
Time = Annotated[datetime | timedelta, PlainValidator(parse_time), PlainSerializer(lambda value: write_time(value))]
_KeptAsWritten = Annotated[timedelta, PlainValidator(parse_duration), PlainSerializer(_write_as_given)]
Priority = Annotated[int, Field(ge=-(10**9), le=10**9), NUMERIC]
Replicas = Annotated[int, Field(ge=1, le=MAX_REPLICAS), NUMERIC]
Overcommit = Annotated[float, Field(ge=1, le=1000), NUMERIC]
Cores = Annotated[Amount, size_of(CPU), written_as(CPU)]
_Values = Tidy[Annotated[list[ShortText], Field(min_length=1), FAIL_FAST, at_most(1000)]]
_OneOrMoreValues = Annotated[
    _Values,
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value], _Values | ShortText),
]
Selector = Tidy[Annotated[dict[LabelKey, _OneOrMoreValues], FAIL_FAST, at_most(16)]]
Labels = Tidy[Annotated[dict[LabelKey, ShortText], FAIL_FAST, at_most(256)]]
Environment = Tidy[Annotated[dict[Variable, Text], FAIL_FAST, BeforeValidator(_refuse_assignments), at_most(1000)]]
_Count = Annotated[int, Field(ge=0, le=10**9), NUMERIC]
_Names = Tidy[Annotated[list[Name], FAIL_FAST, at_most(10_000)]]
_OneOrMoreNames = Annotated[_Names, BeforeValidator(_listed_names, _Names | Name)]
_Indices = Annotated[str, BeforeValidator(normalise_indices, str | int | list[str | int])]
_IndicesIfAny = Annotated[_Indices | None, BeforeValidator(lambda given: None if given in ("", []) else given)]
_OutputPath = Annotated[AnyPath, AfterValidator(check_path)]
_PortNames = Tidy[Annotated[list[PortName], FAIL_FAST, at_most(MAX_PORTS), AfterValidator(require_distinct)]]
_OneOrMorePorts = Annotated[_PortNames, BeforeValidator(_listed_names, _PortNames | PortName)]
_GpuNumbers = Tidy[Annotated[list[Annotated[int, Field(ge=0, lt=MAX_GPUS_PER_NODE), NUMERIC]], FAIL_FAST]]


class Shard(Input):
    name: Name = Field(description=_NAME_RULE)
    in_quota_reclaim: Annotated[InQuotaReclaim, any_case(InQuotaReclaim)] = Field(
        default="disabled",
        description="Whether a queue of a higher priority may evict jobs that are within their quota.",
    )
    placement: Annotated[Placement, any_case(Placement)] = Field(
        default="defrag", description="How a node is chosen for a replica."
    )
    min_runtime: Duration = Field(
        default=timedelta(0), description="How long a replica runs before it may be evicted or moved."
    )
    hold_after: Duration = Field(
        default=timedelta(minutes=1),
        description="How long later jobs may overtake a waiting job before resources are held for it.",
    )
    max_grace_period: Duration = Field(
        default=timedelta(hours=1), description="The upper limit on a job's `gracePeriod`."
    )
    order: Annotated[Order, any_case(Order)] = Field(
        default="submitted", description="How a queue's jobs of equal priority are ranked."
    )
    max_move_loss: MoveLoss = Field(
        default=timedelta(hours=1),
        description="The GPU time that moves may throw away for each GPU that they let start, or `unlimited`.",
    )
    max_patience: Duration = Field(
        default=timedelta(hours=4),
        description="While jobs keep ending, how long a job may wait for room before it throws others' work away.",
    )
    usage_half_life: Duration | None = Field(
        default=None, description="If set, a queue's past use lowers its part of the surplus, and fades at this rate."
    )
    lost_after: Duration = Field(
        default=timedelta(minutes=3), description="How long a node may be silent before its jobs are requeued."
    )
    on_disconnect: Annotated[OnDisconnect, any_case(OnDisconnect)] = Field(
        default="stop", description="What a node that cannot reach the control plane does with its jobs."
    )

    @field_validator("usage_half_life")
    @classmethod
    def _half_life_is_positive(cls, value: timedelta | None) -> timedelta | None:
        if value == timedelta(0):
            raise ValueError("a half-life of 0 would remember nothing; leave it out to ignore past usage")
        return value

    @field_validator("lost_after")
    @classmethod
    def _leaves_time_to_stop_jobs(cls, value: timedelta) -> timedelta:
        if value < MIN_LOST_AFTER:
            raise ValueError(
                "must be at least 10s, so that a cut-off node has time to stop its jobs; a bare number is seconds"
            )
        return value


class PerUser(Input):
    resources: Caps = Field(default_factory=dict, description="The most that one user's jobs may hold together.")
    running: _Count | None = Field(default=None, description="How many jobs one user may run at once.")
    waiting: _Count | None = Field(
        default=None, description="How many jobs one user may have waiting. A submission past that is refused."
    )


class Webhook(Input):
    """Its URL and its secret are credentials, which no message may quote."""

    url: Annotated[str, Field(max_length=4000)] = Field(
        repr=False, description="Each event is posted to this http:// or https:// address."
    )
    events: _OneOrMoreNames = Field(
        default_factory=list, description="The types of event to send, such as `failed`. By default, all of them."
    )
    secret: OrBlank[ShortText] = Field(default=None, repr=False, description="Each request is signed with it.")

    def signing_key(self) -> bytes | None:
        """As in Standard Webhooks, base64 follows `whsec_`. Any other secret is the key itself."""
        if self.secret and self.secret.startswith("whsec_"):
            return base64.b64decode(self.secret.removeprefix("whsec_").rstrip("=") + "==")
        return self.secret.encode() if self.secret else None

    @field_validator("url")
    @classmethod
    def _is_a_url(cls, given: str) -> str:
        if (url := given.strip()) == HIDDEN:
            return url
        try:
            parts = urlsplit(url)
            is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_sound = False
        if not is_sound or " " in url or not url.isprintable():
            raise ValueError("expected an address such as https://HOST/PATH or http://HOST:PORT/PATH, without spaces")
        return url

    @field_validator("events")
    @classmethod
    def _short_types(cls, given: list[str]) -> list[str]:
        return sorted({it.lower().removeprefix("apportion.job.") for it in given})

    @field_validator("secret")
    @classmethod
    def _has_a_key(cls, secret: str | None) -> str | None:
        if secret and secret.startswith("whsec_"):
            key = secret.removeprefix("whsec_").rstrip("=")
            if not re.fullmatch(r"[A-Za-z0-9+/]+", key) or len(key) % 4 == 1:
                raise ValueError("what follows whsec_ must be base64; copy the secret whole")
        return secret


def _short_webhook(given: object) -> object:
    """A URL is short for `{url: URL}`. As a key, it is refused here, since the usual error would quote it."""
    if isinstance(given, str):
        return {"url": given} if given.strip() else None
    if isinstance(given, dict) and not all(re.fullmatch(r"[A-Za-z _-]{1,12}", str(key)) for key in given):
        raise ValueError("expected a URL, or a mapping with the fields url, events and secret")
    return given


class Queue(Input):
    name: Name = Field(description=_NAME_RULE)
    parent: OrBlank[Name] = Field(default=None, description="The queue above this one.")
    shard: OrBlank[Name] = Field(default=None, description="By default the parent's shard, or else `default`.")
    priority: Priority = Field(default=100, description="Orders the queue among its siblings, highest first.")
    min_runtime: Duration | None = Field(
        default=None, description="Overrides the shard's `minRuntime` for this queue and those below it."
    )
    resources: Quotas = Field(
        default_factory=dict,
        description="The quota, limit, weight and floor of each resource. One that is left out is unlimited.",
    )
    order: Annotated[Order, any_case(Order)] | None = Field(
        default=None, description="Overrides the shard's `order` for this queue and those below it."
    )
    shrink_for_waiting: bool | None = Field(
        default=None,
        description="Whether an elastic job gives up spare replicas to a job of equal priority that cannot start. "
        "By default as in the parent, or else false.",
    )
    used_gpu_hours: Annotated[float, Field(ge=0, le=10**12), NUMERIC] | None = Field(
        default=None, description="Its past use, already faded by the shard's `usageHalfLife`. `apply` ignores it."
    )
    gpu_classes: Tidy[Annotated[dict[ShortText, GpuBounds], FAIL_FAST, at_most(MAX_GPU_CLASSES)]] = Field(
        default_factory=dict, description="The quota, limit, weight and floor of the GPUs on nodes of each `class`."
    )
    per_user: PerUser | None = Field(
        default=None, description="What one user may hold, run and queue, here and in the queues below."
    )
    max_priority: Priority | None = Field(
        default=None, description="A job of a higher priority is refused, here and in the queues below."
    )
    max_time_limit: _KeptAsWritten | None = Field(
        default=None, description="A job with a longer `timeLimit` is refused, here and in the queues below."
    )
    default_time_limit: _KeptAsWritten | None = Field(
        default=None, description="The `timeLimit` of a job that gives none, here and in the queues below."
    )
    webhook: Annotated[Webhook | None, BeforeValidator(_short_webhook, Webhook | str | None)] = Field(
        default=None, description="A URL that gets the events of the jobs here and in the queues below."
    )


class SharedCpu(Input):
    cores: Cores = Field(description="How much of the node's `cpu` is in the pool.")
    overcommit: Overcommit = Field(
        default=1, description="Requests in the pool may add up to this many times its size."
    )


class Node(Input):
    name: Name = Field(description=_NAME_RULE)
    shard: Name = Field(default=DEFAULT_SHARD, description="The shard that the node is in.")
    node_class: ShortText | None = Field(default=None, alias="class", description="Short for the label `class`.")
    labels: Labels = Field(default_factory=dict, description="What a job's `require` and `prefer` match.")
    resources: Offers = Field(default_factory=dict, description="What the node offers. The number of GPUs is whole.")
    gpu_memory: Annotated[Amount, size_of(GPU_MEMORY), written_as(GPU_MEMORY)] | None = Field(
        default=None, description="The memory of one GPU."
    )
    failed_gpus: _GpuNumbers = Field(default_factory=list, description="The GPUs that take no jobs, numbered from 0.")
    shared_cpu: SharedCpu | None = Field(
        default=None, description="A pool of the node's CPUs, for jobs whose `cpuMode` is `shared`."
    )
    cordoned: bool = Field(default=False, description="A cordoned node takes no new jobs.")

    @property
    def all_labels(self) -> dict[str, str]:
        """The labels, with `class` among them."""
        return self.labels if self.node_class is None else {"class": self.node_class, **self.labels}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.node_class is not None and self.all_labels["class"] != self.node_class:
            raise ValueError(
                f"class is {self.node_class!r} but the label 'class' is {self.labels['class']!r}; keep one"
            )
        cpu = self.resources.get(CPU, ZERO).value
        if self.shared_cpu and self.shared_cpu.cores.value > cpu:
            cores = show(CPU, self.shared_cpu.cores.value)
            raise ValueError(f"sharedCpu takes {cores} cores out of the node's cpu, which is only {show(CPU, cpu)}")
        if self.failed_gpus and max(self.failed_gpus) >= (gpus := self.resources.get(GPU, ZERO).value // MILLI):
            raise ValueError(f"failedGpus lists {max(self.failed_gpus)}, but the node has {gpus} GPUs, numbered from 0")
        return self


class RunningReplica(Input):
    node: Name = Field(description="The node that it runs on.")
    gpus: _GpuNumbers | None = Field(default=None, description="The numbers of its GPUs.")
    cpu_mode: Annotated[CpuMode, any_case(CpuMode)] | None = Field(
        default=None, description="`shared` if it runs in the node's CPU pool."
    )
    age: Duration | None = Field(default=None, description="How long it has run.")


_Running = Tidy[Annotated[list[RunningReplica], FAIL_FAST, at_most(MAX_REPLICAS)]]
_Succeeded = Annotated[int, Field(ge=0, le=MAX_REPLICAS), NUMERIC]


class ArrayMember(Input):
    """How one job of an array differs from the others. Its fields mean what they do on a job."""

    index: _Count = Field(description="Which job of the array this is.")
    queue: OrBlank[Name] = Field(default=None, description="The queue that it has been moved to.")
    priority: Priority | None = Field(default=None, description="Its own priority.")
    time_limit: Duration | None = Field(default=None, description="Its own time limit.")
    paused: bool | None = Field(default=None, description="Whether it is paused.")
    running: _Running = Field(default_factory=list, description="Its replicas that are already running.")
    succeeded: _Succeeded = Field(default=0, description="How many of its replicas have already succeeded.")


class Array(Input):
    indices: _Indices = Field(description="One job for each: a range such as `0-49`, `1,3,5`, or `0-100:10`.")
    parallel: Annotated[int, Field(ge=1, le=10**9), NUMERIC] | None = Field(
        default=None, description="How many of the jobs may run at once. By default, all of them."
    )
    ended: _IndicesIfAny = Field(default=None, description="The jobs that have already ended. `apply` ignores it.")
    failed: _IndicesIfAny = Field(
        default=None, description="Those of `ended` that did not succeed. `apply` ignores it."
    )
    members: Tidy[Annotated[list[ArrayMember], FAIL_FAST, at_most(MAX_MEMBERS)]] = Field(
        default_factory=list, description="The jobs that already run, or have been changed. `apply` ignores them."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ended or self.failed or self.members:
            texts = self.indices, self.ended, self.failed
            every, ended, failed = (set(parse_indices(it) if it else ()) for it in texts)
            listed = Counter(member.index for member in self.members)
            for wrong, cause in (
                (ended - every, "ended has the index {}, which is not among the indices"),
                (failed - ended, "failed has the index {}, which is not in ended"),
                (listed.keys() - (every - ended), "members has the index {}, which has ended or is not in the array"),
                ({it for it, count in listed.items() if count > 1}, "members has the index {} twice"),
            ):
                if wrong:
                    raise ValueError(cause.format(min(wrong)))
        return self


def _short_array(given: object) -> object:
    """`0-49%8` is short for `{indices: 0-49, parallel: 8}`."""
    if isinstance(given, int) or (isinstance(given, str) and given.strip().isdecimal()):
        raise ValueError(f"a bare number is ambiguous; write a range such as 0-49, or {{indices: {given}}} for one job")
    if isinstance(given, str):
        listed, has_cap, parallel = given.partition("%")
        return {"indices": listed, "parallel": parallel.strip() if has_cap else None} if given.strip() else None
    return {"indices": given} if isinstance(given, list | tuple | range) else given


class Job(Input):
    name: Name = Field(description=f"Unique in the cluster. {_NAME_RULE}")
    queue: Name = Field(description="The leaf queue that the job runs in.")
    priority: Priority = Field(default=50, description="Orders the job in its queue, highest first.")
    preemptible: bool = Field(default=True, description="Whether it may be evicted to make room for other jobs.")
    replicas: Replicas = Field(default=1, description="How many identical processes to run.")
    min_replicas: Replicas | None = Field(
        default=None, description="How many replicas must start together. By default, all of them."
    )
    resources: Requests = Field(
        default_factory=dict, description="What each replica requests. A percentage is of the node."
    )
    cpu_mode: Annotated[CpuMode, any_case(CpuMode)] = Field(
        default="dedicated", description="`shared` lets a replica run in a node's CPU pool."
    )
    burst_cpu: Cores | None = Field(default=None, description="The most CPU that a replica may use in a pool.")
    require: Selector = Field(
        default_factory=dict, description="Labels that a node must have. A list of values allows any of them."
    )
    prefer: Selector = Field(
        default_factory=dict, description="Nodes with these labels are chosen first. The job does not wait for one."
    )
    command: Annotated[list[Text], FAIL_FAST, at_most(10_000)] = Field(
        default_factory=list, description="The program and its arguments. It is not run through a shell."
    )
    image: OrBlank[Image] = Field(default=None, description="A container image to run the command in.")
    env: Environment = Field(default_factory=dict, description="Environment variables for the command.")
    workdir: OrBlank[FullPath] = Field(
        default=None,
        description="The working directory, as a full path on the node. By default, the job's scratch folder.",
    )
    time_limit: _KeptAsWritten | None = Field(
        default=None, description="How long an attempt may run before it is stopped and counts as failed."
    )
    grace_period: Duration = Field(default=timedelta(seconds=30), description="The time between SIGTERM and SIGKILL.")
    checkpoint_every: _KeptAsWritten | None = Field(
        default=None, description="How often it saves its work. Stopping it loses at most this much of its run."
    )
    retries: Annotated[int, Field(ge=0, le=1_000_000), NUMERIC] = Field(
        default=0, description="How many failures, of all replicas together, are retried."
    )
    duration: Duration | None = Field(
        default=None, description="How long each attempt runs, on a simulated node and in `simulate`."
    )
    exit_code: Annotated[int, Field(ge=0, le=255), NUMERIC] = Field(
        default=0, description="The exit code of a simulated attempt, after its `duration`."
    )
    arrival: Duration = Field(
        default=timedelta(0), description="When `simulate` submits the job, counted from the start."
    )
    gpu_usage: Annotated[float, Field(ge=0, le=1), NUMERIC] | None = Field(
        default=None, description="Mean GPU utilisation from 0 to 1, for an audit of the file or a simulated node."
    )
    running: _Running = Field(
        default_factory=list, description="The replicas that are already running. `apply` ignores them."
    )
    succeeded: _Succeeded = Field(
        default=0, description="How many replicas have already succeeded. `apply` ignores it."
    )
    user: OrBlank[Name] = Field(
        default=None, description="Whose job it is. By default the submitter's, and only an admin may name another."
    )
    on_disconnect: Annotated[OnDisconnect, any_case(OnDisconnect)] | None = Field(
        default=None, description="Overrides the shard's `onDisconnect` for this job."
    )
    accepted: bool = Field(
        default=False,
        description="It was accepted under its queue's earlier terms, so today's do not apply. `apply` ignores it.",
    )
    array: Annotated[Array | None, BeforeValidator(_short_array, Array | str | list[int] | None)] = Field(
        default=None, description="Makes it a sweep of independent jobs, named `NAME.0`, `NAME.1` and so on."
    )
    after: _OneOrMoreNames = Field(default_factory=list, description="It waits until these jobs have succeeded.")
    after_any: _OneOrMoreNames = Field(default_factory=list, description="It waits until these jobs have ended.")
    after_failure: _OneOrMoreNames = Field(
        default_factory=list, description="It waits until these jobs have failed or been cancelled."
    )
    paused: bool = Field(default=False, description="It starts nothing until `apportion resume`.")
    restart_all: bool = Field(
        default=False, description="When one replica must run again, all do, also those that had succeeded."
    )
    output: OrBlank[_OutputPath] = Field(
        default=None,
        description="A file to append its output to. %j, %a and %r stand for the job, the array index and the replica.",
    )
    error_output: OrBlank[_OutputPath] = Field(
        default=None, description="A file for its standard error, which otherwise goes to `output` too."
    )
    ports: _OneOrMorePorts = Field(
        default_factory=list,
        description="Names of ports for `apportion forward`. Each gets a free number, as in APPORTION_PORT_WEB.",
    )
    stdin: bool = Field(default=False, description="Its input and output are those of a client, as with `run -i`.")
    tty: bool = Field(default=False, description="It has a terminal, to which a client attaches, as with `run -t`.")
    script: OrBlank[ScriptText] = Field(
        default=None,
        description="The text of a batch script, which runs once, on replica 0. `command` is its name and arguments.",
    )

    @property
    def minimum(self) -> int:
        return self.min_replicas or self.replicas

    @field_validator("command", mode="before")
    @classmethod
    def _command_is_a_list(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError("expected a list, such as [python, train.py] or [sh, -c, 'a shell line']")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.minimum > self.replicas:
            raise ValueError(
                f"minReplicas ({self.minimum}) is above replicas ({self.replicas}); lower it or add replicas"
            )
        if len(self.running) + self.succeeded > self.replicas:
            count = len(self.running) + self.succeeded
            raise ValueError(f"{count} replicas are listed as running or succeeded, but replicas is {self.replicas}")
        if self.resources.get(GPU, ZERO).value and self.resources.get(GPU_MEMORY, ZERO).value:
            raise ValueError("asks for both gpu and gpuMemory; gpuMemory is a share of one GPU, so keep one of them")
        if "CUDA_VISIBLE_DEVICES" in self.env:
            raise ValueError("env cannot set CUDA_VISIBLE_DEVICES, which names the job's own GPUs; ask for gpu instead")
        if self.restart_all and self.minimum < self.replicas:
            raise ValueError("restartAll is for a gang whose replicas all start together; remove it, or minReplicas")
        if self.array and (self.running or self.succeeded):
            raise ValueError("an array has no replicas of its own; give running and succeeded under array.members")
        if self.array and len(self.name) > _MAX_ARRAY_NAME:
            raise ValueError(f"an array's name has at most {_MAX_ARRAY_NAME} characters, to leave room for an index")
        for field, path in (("output", self.output), ("errorOutput", self.error_output)):
            if path and (self.stdin or self.tty):
                raise ValueError(f"{field} cannot be used with stdin or tty, whose output goes only to the client")
            if path and not path.startswith("/") and not self.workdir:
                raise ValueError(
                    f"{field} is relative to the scratch folder, which is removed; give a full path, or set workdir"
                )
        if self.stdin or self.tty:
            many = {"replicas": self.replicas > 1, "array": self.array, "retries": self.retries}
            if conflict := next((it for it, is_set in many.items() if is_set), None):
                raise ValueError(
                    f"an interactive job is one run of one process; remove {conflict}, and use exec to enter it"
                )
            if self.output or self.error_output:
                raise ValueError("an interactive job's output goes to its client, so it cannot go to a file")
        if self.script and (not self.command or self.image or self.minimum < self.replicas):
            raise ValueError("a script needs its name as the command, such as [train.sh], and no image or minReplicas")
        if self.script and self.replicas > 1 and not self.restart_all:
            raise ValueError("a script on several replicas needs restartAll, since it starts its tasks on all of them")
        if self.time_limit == timedelta(0):
            raise ValueError("a timeLimit of 0 would stop the job at once; leave it out for no limit")
        if self.checkpoint_every == timedelta(0):
            raise ValueError("checkpointEvery must be above 0; leave it out for a job that saves nothing")
        return self


class Reservation(Input):
    name: Name = Field(description=_NAME_RULE)
    nodes: _Names = Field(default_factory=list, description="The nodes, by name. Give this or `require`.")
    require: Selector = Field(
        default_factory=dict, description="The labels of the nodes, including nodes that join later."
    )
    start: Time = Field(alias="from", description="When it begins: a time with its zone, or a length from now.")
    until: Time = Field(description="When it ends: a time with its zone, or a length from now.")
    queues: _Names = Field(
        default_factory=list,
        description="The queues that may use the nodes, with those below them. Without any, it is maintenance.",
    )

    def interval(self, now: datetime) -> tuple[datetime, datetime]:
        start, until = (now + it if isinstance(it, timedelta) else it for it in (self.start, self.until))
        return start, until

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nodes and self.require:
            raise ValueError("has both nodes and require; keep one")
        if not self.nodes and not self.require:
            raise ValueError("has no nodes; list them under 'nodes', or give their labels under 'require'")
        start, until = self.interval(datetime.fromtimestamp(0, UTC))
        if isinstance(self.start, timedelta) == isinstance(self.until, timedelta) and until <= start:
            hint = "; both count from now" if isinstance(self.until, timedelta) else ""
            raise ValueError(f"until ({write_time(self.until)}) is not after from ({write_time(self.start)}){hint}")
        return self


class Cluster(Input):
    shards: Tidy[list[Shard]] = Field(
        default_factory=list,
        description="Sets of nodes and queues that are scheduled separately. The shard `default` always exists.",
    )
    queues: Tidy[list[Queue]] = Field(
        default_factory=list, description="The tree of teams and their quotas. Only its leaves take jobs."
    )
    nodes: Tidy[list[Node]] = Field(
        default_factory=list,
        description="Machines, for `plan`, `simulate` and `agent --simulate`. `apply` ignores them.",
    )
    jobs: Tidy[list[Job]] = Field(default_factory=list, description="The jobs, in the order of their submission.")
    reservations: Tidy[list[Reservation]] = Field(
        default_factory=list, description="Nodes that are kept for some queues, or for maintenance, for a time."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for section in Cluster.model_fields:
            require_unique(section, (item.name for item in getattr(self, section)))
        return self


def require_small(job: Job) -> None:
    """Limit the size of a new job. `Job` itself does not, so that larger ones from earlier releases still load."""
    size = sum(len(text.encode()) for text in (*job.command, job.script or "", *job.env, *job.env.values()))
    if size > MAX_COMMAND_BYTES:
        raise BadInputError(
            f"job {job.name!r}: its command and env are larger than {MAX_COMMAND_BYTES >> 20} MiB together; "
            "put the data in a file"
        )


def require_unique(section: str, names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{section}: duplicate name {name!r}, used {count} times; give each its own name")
