"""The settings to compare, from `--compare` and `--set`."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Literal, NamedTuple, get_args, get_origin

from apportion.cluster import DEFAULT_SHARD, Cluster, Shard
from apportion.errors import BadInputError, did_you_mean
from apportion.model import fold
from apportion_simulator.overrides import OFF, with_settings

MAX_VARIANTS = 12
_FIELDS = {field.alias or name: field for name, field in Shard.model_fields.items() if name != "name"}
_CHOICES = {key: get_args(it.annotation) for key, it in _FIELDS.items() if get_origin(it.annotation) is Literal}
_EXAMPLES = {"maxMoveLoss": "0s,1h,unlimited", "usageHalfLife": f"{OFF},1d,7d"}
_MODE = "inQuotaReclaim"


class Variant(NamedTuple):
    label: str
    settings: dict[str, str]
    as_written: bool
    cluster: Cluster


def variants(cluster: Cluster, compared: Sequence[str], fixed: dict[str, str]) -> list[Variant]:
    """Every combination of the compared values. Raises BadInputError."""
    base = with_settings(cluster, fixed, "--set")
    fixed_keys = [_key(key) for key in fixed]
    if not compared:
        compared = [] if _MODE in fixed_keys else [_MODE]
    elif [fold(text) for text in compared] == ["none"]:
        compared = []
    axes: dict[str, list[str]] = {}
    for text in compared:
        key, values = _axis(text)
        if key in axes or key in fixed_keys:
            raise BadInputError(f"--compare: {key} is given twice; list its values once, as {key}=A,B")
        axes[key] = values
    if (count := prod(map(len, axes.values()))) > MAX_VARIANTS:
        raise BadInputError(f"--compare: too many combinations ({count}); the maximum is {MAX_VARIANTS}")

    found: list[Variant] = []
    for chosen in product(*axes.values()):
        changed = with_settings(base, dict(zip(axes, chosen, strict=True)), "--compare")
        spelled = changed.shards[0].model_dump(mode="json") if changed.shards else {}
        settings = {key: spelled[key] or OFF for key in (*axes, *fixed_keys)}
        label = _label({key: settings[key] for key in axes or fixed_keys})
        if any(variant.label == label for variant in found):
            raise BadInputError(f"--compare: {label} is listed twice")
        found.append(Variant(label, settings, _shards(changed) == _shards(cluster), changed))
    return found


def _axis(text: str) -> tuple[str, list[str]]:
    written, equals, values = text.partition("=")
    key = _key(written)
    if equals:
        return key, [value.strip() for value in values.split(",")]
    if key in _CHOICES:
        return key, list(_CHOICES[key])
    raise BadInputError(f"--compare: {key} needs values, such as {key}={_EXAMPLES.get(key, '0s,10m,1h')}")


def _key(written: str) -> str:
    for key in _FIELDS:
        if fold(key) == fold(written):
            return key
    hint = did_you_mean(written, _FIELDS) or f"; the settings are {', '.join(_FIELDS)}"
    raise BadInputError(f"--compare: unknown setting {written[:60]!r}{hint}")


def _label(settings: Mapping[str, str]) -> str:
    """A choice such as `spread` is clear by itself, but a duration needs its key, as in `minRuntime=1h`."""
    parts = (value if key in _CHOICES else f"{key}={value}" for key, value in settings.items())
    return ", ".join(parts) or "as written"


def _shards(cluster: Cluster) -> dict[str, dict[str, object]]:
    """The settings of each shard that has queues."""
    shards = {shard.name: shard.model_dump() for shard in (Shard(name=DEFAULT_SHARD), *cluster.shards)}
    with_queues = {queue.shard or DEFAULT_SHARD for queue in cluster.queues if not queue.parent}
    return {name: shard for name, shard in shards.items() if name in with_queues}
