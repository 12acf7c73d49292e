"""How each shard's scheduler is set up, from its snapshot or else from its SchedulingShard."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta

from apportion.durations import parse_duration
from apportion_audit.sources.kai.export import Export
from apportion_audit.sources.kai.objects.base import shard_named
from apportion_audit.sources.kai.objects.scheduler import ShardSpec, Snapshot, UsageDatabase

KAI_LABEL, RUN_AI_LABEL = "kai.scheduler/node-pool", "runai/node-pool"
_ACTIONS = {"allocate", "consolidation", "reclaim", "preempt"}
_TRUE = ("1", "t", "true")
_DURATION = re.compile(r"(?:\d+(?:\.\d+)?(?:ms|[smhdw]))+")  # Go's form, with days and weeks.
_WEEKS = re.compile(r"([\d.]+)w")
_USAGE_WINDOW, _SECOND = timedelta(days=7), timedelta(seconds=1)


@dataclass
class Settings:
    """The defaults are KAI's."""

    arguments: dict[str, str] = field(default_factory=dict)  # Of all plugins together, whose names do not clash.
    of_proportion: set[str] = field(default_factory=set)  # The arguments of the plugin that does fair share.
    plugins: set[str] = field(default_factory=set)  # Those that the input shows to be on.
    off: set[str] = field(default_factory=set)  # Actions and plugins that are on by default.
    usage_database: UsageDatabase | None = None
    limits_depth: bool = False
    restricts_nodes: bool = False
    is_flat: bool = False
    moves_to_reclaim: bool = True

    def default_min_runtime(self, argument: str) -> timedelta:
        return _length(self.arguments.get(argument, ""))

    @property
    def half_life(self) -> timedelta:
        """Of past usage. If that does not fade, but leaves a window, half of the window stands in."""
        params = (self.usage_database or UsageDatabase()).usage_params
        return _length(params.half_life_period) or max((_length(params.window_size) or _USAGE_WINDOW) / 2, _SECOND)

    @property
    def k_value(self) -> float:
        """How much past usage counts."""
        return self.number("kValue", 1)

    def number(self, argument: str, default: float) -> float:
        try:
            return float(self.arguments.get(argument, default))
        except ValueError:
            return default

    def is_set(self, argument: str) -> bool:
        return self.arguments.get(argument, "").lower() in _TRUE


def _length(text: str) -> timedelta:
    """KAI takes a value that it cannot read, such as a number without a unit, for 0."""
    if not _DURATION.fullmatch(text := text[:100]):
        return timedelta(0)
    try:
        return parse_duration(_WEEKS.sub(lambda weeks: f"{float(weeks[1]) * 7:f}d", text))
    except ValueError:
        return timedelta(0)


def stated_shard_label(export: Export, given: str) -> str | None:
    """The key that the scheduler or else the user states, if either does."""
    stated = [it.scheduler_params.partition_params.node_pool_label_key for it, _ in export.snapshots]
    if given == KAI_LABEL:
        stated += [it.spec.args.get("nodepool-label-key") for it in export.shards.values()]
        stated += [it.spec.global_.node_pool_label_key for it in export.configs.values()]
    return next(filter(None, stated), None if given == KAI_LABEL else given)


def guessed_shard_label(export: Export) -> str:
    """Run:ai's key if the queues have that one, and not KAI's."""
    keys = {key for queue in export.queues.values() for key in queue.metadata.labels}
    if KAI_LABEL not in keys and RUN_AI_LABEL in keys:
        export.unknown.append(f"Shards follow Run:ai's label {RUN_AI_LABEL}. If that is wrong, give --shard-label.")
        return RUN_AI_LABEL
    return KAI_LABEL


def settings_of(export: Export, shard_label: str) -> defaultdict[str, Settings]:
    settings = defaultdict[str, Settings](Settings)
    for shard in export.shards.values():
        settings[shard_named(shard.spec.partition_label_value)] = _of_shard(shard.spec)
    for snapshot, nodes in export.snapshots:
        for name in {node.shard(shard_label) for node in nodes}:
            _add_snapshot(settings[name], snapshot)
    return settings


def _of_shard(spec: ShardSpec) -> Settings:
    runtimes = spec.min_runtime
    arguments = {
        "minruntime": {
            "defaultReclaimMinRuntime": runtimes.reclaim_min_runtime,
            "defaultPreemptMinRuntime": runtimes.preempt_min_runtime,
        },
        "proportion": {"kValue": spec.k_value},
        "nodeplacement": spec.placement_strategy,
    } | {name: it.arguments for name, it in spec.plugins.items() if it.arguments is not None}
    off = {name for name, it in (spec.plugins | spec.actions).items() if not it.enabled}
    if "spread" in spec.placement_strategy.values() and "consolidation" not in spec.actions:
        off.add("consolidation")
    flags = {name: value.lower() in _TRUE for name, value in spec.args.items()}
    return Settings(
        arguments={key: value for each in arguments.values() for key, value in each.items() if value},
        of_proportion=set(arguments["proportion"]),
        plugins=spec.plugins.keys() - off,
        off=off,
        usage_database=spec.usage_db_config,
        limits_depth=bool(spec.queue_depth_per_action),
        restricts_nodes=flags.get("restrict-node-scheduling", False),
        is_flat=not flags.get("full-hierarchy-fairness", True),
        moves_to_reclaim=flags.get("allow-consolidating-reclaim", True),
    )


def _add_snapshot(settings: Settings, snapshot: Snapshot) -> None:
    config, params = snapshot.config, snapshot.scheduler_params
    if plugins := [plugin for tier in config.tiers for plugin in tier.plugins]:
        settings.arguments = {key: value for it in plugins for key, value in (it.arguments or {}).items()}
        settings.of_proportion = {key for it in plugins if it.name == "proportion" for key in it.arguments or ()}
        settings.plugins = {it.name for it in plugins if it.name}
    if config.actions:
        settings.off = _ACTIONS - {name.strip() for name in config.actions.split(",")}
        settings.off |= {"minruntime", "proportion"} - settings.plugins if "predicates" in settings.plugins else set()
    settings.usage_database = config.usage_db_config or settings.usage_database
    settings.limits_depth |= bool(config.queue_depth_per_action)
    settings.restricts_nodes |= params.restrict_scheduling_nodes

    def is_off(flag: bool | None) -> bool:
        """KAI leaves out what is false. An absent flag says so only if the other parameters are there."""
        return flag is False or (flag is None and params.schedule_period is not None)

    settings.is_flat |= is_off(params.full_hierarchy_fairness)
    settings.moves_to_reclaim &= not is_off(params.allow_consolidating_reclaim)
