"""A scheduler's configuration, as its snapshot has it and as KAI's operator is given it."""

from typing import Annotated

from pydantic import Field

from apportion.model import FAIL_FAST, Tidy
from apportion_audit.sources.kai.objects.base import BoundedList, KubernetesModel, Labels, Object, empty


class Plugin(KubernetesModel):
    name: str = ""
    enabled: bool = True
    arguments: Labels | None = None


class Tier(KubernetesModel):
    plugins: BoundedList[Plugin] = Field(default_factory=list)


class UsageParams(KubernetesModel):
    half_life_period: str = ""
    window_size: str = ""


class UsageDatabase(KubernetesModel):
    """Its presence switches time-based fair share on."""

    usage_params: UsageParams = empty()


class Config(KubernetesModel):
    actions: str = ""
    tiers: BoundedList[Tier] = Field(default_factory=list)
    queue_depth_per_action: Labels = Field(default_factory=dict)
    usage_db_config: UsageDatabase | None = None


class Partition(KubernetesModel):
    node_pool_label_key: str | None = None


class Params(KubernetesModel):
    scheduler_name: str = ""
    partition_params: Partition = empty()
    restrict_scheduling_nodes: bool = False
    full_hierarchy_fairness: bool | None = None
    allow_consolidating_reclaim: bool | None = None
    schedule_period: object = None


class Snapshot(KubernetesModel):
    """Its objects have no `kind`. They are listed under a plural, such as `podGroups`."""

    config: Config = empty()
    scheduler_params: Params = empty()
    raw_objects: Tidy[dict[str, object]]


class ShardRuntimes(KubernetesModel):
    reclaim_min_runtime: str = ""
    preempt_min_runtime: str = ""


class ShardSpec(KubernetesModel):
    partition_label_value: str = ""
    args: Labels = Field(default_factory=dict)
    placement_strategy: Labels = Field(default_factory=dict)
    min_runtime: ShardRuntimes = empty()
    k_value: str = ""
    queue_depth_per_action: Labels = Field(default_factory=dict)
    usage_db_config: UsageDatabase | None = None
    plugins: Tidy[Annotated[dict[str, Plugin], FAIL_FAST]] = Field(default_factory=dict)
    actions: Tidy[Annotated[dict[str, Plugin], FAIL_FAST]] = Field(default_factory=dict)


class SchedulingShard(Object):
    spec: ShardSpec = empty()


class Global(KubernetesModel):
    scheduler_name: str = ""
    node_pool_label_key: str = ""


class OperatorSpec(KubernetesModel):
    global_: Global = Field(default_factory=Global, alias="global")


class OperatorConfig(Object):
    """Its kind is Config."""

    spec: OperatorSpec = empty()
