"""The fields of Kubernetes objects that the audit reads, with the defaults that KAI's code gives them."""

from collections import Counter
from functools import cache, lru_cache
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from apportion.cluster import DEFAULT_SHARD, Duration
from apportion.model import FAIL_FAST, NUMERIC, Output, Tidy, at_most, fold
from apportion_audit.sources.kai.quantities import LARGEST, parse_quantity

T = TypeVar("T")
UNLIMITED = -1
Key = tuple[str, str]
"""A namespace and a name."""

_fold = lru_cache(maxsize=4096)(fold)


def _bound(value: float) -> float:
    if value < 0 and value != UNLIMITED:
        raise ValueError(f"{value:g} is negative; only -1 is allowed, for unlimited")
    return value


Bound = Annotated[float, Field(le=LARGEST), AfterValidator(_bound), NUMERIC]
Integer = Annotated[int, NUMERIC]
Quantity = Annotated[float, PlainValidator(lambda as_written: parse_quantity(str(as_written)))]
Resources = Tidy[Annotated[dict[Annotated[str, AfterValidator(str.lower)], Quantity], FAIL_FAST]]
BoundedList = Tidy[Annotated[list[T], FAIL_FAST, at_most(1000)]]
Labels = Tidy[Annotated[dict[str, Annotated[str, BeforeValidator(str)]], FAIL_FAST]]


class KubernetesModel(Output):
    """Other fields are ignored. Case does not count in a field's name, and an empty field has its default."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, str_strip_whitespace=True)

    @model_validator(mode="before")
    @classmethod
    def _match_field_names(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        names = _field_names(cls)
        return {
            name: value for key, value in given.items() if (name := names.get(_fold(key))) and value not in (None, "")
        }


@cache
def _field_names(model: type[KubernetesModel]) -> dict[str, str]:
    return {fold(name): field.alias or name for name, field in model.model_fields.items()}


def _empty() -> Any:
    return Field(default_factory=dict, validate_default=True)


class Metadata(KubernetesModel):
    name: str = Field(min_length=1, max_length=253)
    namespace: str = ""
    uid: str = ""
    labels: Labels = _empty()
    annotations: Labels = _empty()
    creation_timestamp: AwareDatetime | None = None
    deletion_timestamp: AwareDatetime | None = None


class Object(KubernetesModel):
    metadata: Metadata

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def key(self) -> Key:
        return self.metadata.namespace, self.metadata.name

    def shard(self, label: str) -> str:
        """Only objects without the label are in the default shard."""
        pool = self.metadata.labels.get(label)
        return f"{pool}.labelled" if pool == DEFAULT_SHARD else pool or DEFAULT_SHARD


class ResourceBounds(KubernetesModel):
    quota: Bound = 0
    limit: Bound = 0
    over_quota_weight: Annotated[float, Field(ge=0, le=LARGEST), NUMERIC] = 0


class QueueResources(KubernetesModel):
    gpu: ResourceBounds = _empty()
    cpu: ResourceBounds = _empty()  # Millicores.
    memory: ResourceBounds = _empty()  # Millions of bytes.


class QueueSpec(KubernetesModel):
    display_name: str | None = None
    parent_queue: str | None = None
    priority: Integer = 100
    resources: QueueResources = _empty()
    reclaim_min_runtime: Duration | None = None


class QueueStatus(KubernetesModel):
    allocated: Resources = _empty()
    requested: Resources = _empty()
    # Only for `has_status`: it may be the only field in the status of an idle parent.
    child_queues: Tidy[Annotated[list[str], FAIL_FAST]] = Field(default_factory=list)


class Queue(Object):
    spec: QueueSpec = _empty()
    status: QueueStatus = _empty()

    @property
    def has_status(self) -> bool:
        return bool(self.status.model_fields_set)


class PodGroupSpec(KubernetesModel):
    queue: str | None = None
    min_member: Integer = 1
    priority_class_name: str = ""
    preemptibility: str = ""


class PodGroup(Object):
    spec: PodGroupSpec = _empty()


class Requirements(KubernetesModel):
    requests: Resources = _empty()
    limits: Resources = _empty()


class Container(KubernetesModel):
    resources: Requirements = _empty()
    restart_policy: str = ""


class PodSpec(KubernetesModel):
    node_name: str = ""
    node_selector: Labels = _empty()
    containers: BoundedList[Container] = Field(default_factory=list)
    init_containers: BoundedList[Container] = Field(default_factory=list)
    overhead: Resources = _empty()
    scheduling_gates: list[object] = Field(default_factory=list)

    @property
    def requests(self) -> dict[str, float]:
        """Sidecars run beside the containers, and other init containers before them."""
        total, starting = Counter[str](), Counter[str]()
        for container in self.containers:
            total.update(container.resources.limits | container.resources.requests)
        for container in self.init_containers:
            asked: Any = container.resources.limits | container.resources.requests
            if container.restart_policy == "Always":
                total.update(asked)
            else:
                starting |= Counter(asked)
        total |= starting
        total.update(self.overhead)
        return dict(total)


class PodStatus(KubernetesModel):
    phase: str = "Pending"
    start_time: AwareDatetime | None = None


class Pod(Object):
    spec: PodSpec = _empty()
    status: PodStatus = _empty()

    @property
    def group(self) -> Key:
        return self.metadata.namespace, self.metadata.annotations.get("pod-group-name", "")

    @property
    def is_running(self) -> bool:
        return bool(self.spec.node_name) and self.status.phase.lower() not in ("succeeded", "failed")

    @property
    def is_pending(self) -> bool:
        is_not_schedulable = self.spec.node_name or self.spec.scheduling_gates or self.metadata.deletion_timestamp
        return self.status.phase.lower() == "pending" and not is_not_schedulable

    def number(self, annotation: str) -> float:
        """The annotation's value, or 0 if it is absent or unreadable."""
        try:
            return parse_quantity(self.metadata.annotations.get(annotation, "0"))
        except ValueError:
            return 0


class Condition(KubernetesModel):
    type: str = ""
    status: str = ""
    last_heartbeat_time: AwareDatetime | None = None


class NodeSpec(KubernetesModel):
    unschedulable: bool = False


class NodeStatus(KubernetesModel):
    allocatable: Resources = _empty()
    conditions: BoundedList[Condition] = Field(default_factory=list)


class Node(Object):
    spec: NodeSpec = _empty()
    status: NodeStatus = _empty()

    @property
    def is_usable(self) -> bool:
        is_down = any(each.type == "Ready" and each.status.lower() != "true" for each in self.status.conditions)
        return not (is_down or self.spec.unschedulable)


class PriorityClass(Object):
    value: Integer = 0
    global_default: bool = False


class Plugin(KubernetesModel):
    arguments: Labels = _empty()


class Tier(KubernetesModel):
    plugins: BoundedList[Plugin] = Field(default_factory=list)


class Config(KubernetesModel):
    tiers: BoundedList[Tier] = Field(default_factory=list)


class Partition(KubernetesModel):
    node_pool_label_key: str | None = None


class Params(KubernetesModel):
    partition_params: Partition = _empty()


class Snapshot(KubernetesModel):
    """Its objects have no `kind`. They are listed under a plural, such as `podGroups`."""

    config: Config = _empty()
    scheduler_params: Params = _empty()
    raw_objects: Tidy[dict[str, object]]

    @property
    def min_runtime(self) -> str:
        plugins = (plugin for tier in self.config.tiers for plugin in tier.plugins)
        return next(filter(None, (each.arguments.get("defaultReclaimMinRuntime") for each in plugins)), "0s")
