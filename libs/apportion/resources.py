"""The `resources` mappings of jobs, nodes and queues."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import PlainSerializer, PlainValidator

from apportion.amounts import (
    CPU,
    DISK,
    GPU,
    GPU_MEMORY,
    HUNDRED_PERCENT,
    KNOWN_RESOURCES,
    MEMORY,
    MILLI,
    UNLIMITED,
    ZERO,
    Amount,
    examples,
    parse_amount,
    write_amount,
)
from apportion.model import fold, known_fields

T = TypeVar("T")
MAX_RESOURCES = 64
MAX_GPUS_PER_NODE = 16_384
MAX_WEIGHT = 1_000_000_000
_LARGE_UNIT = re.compile(r"[MGTPE]i?\s*$")

DEFAULT_REQUESTS = {CPU: 250, DISK: 1 << 30, MEMORY: 1 << 30}
"""What a job with a command gets of each of these resources if it does not ask for it."""

CONTAINER_ENGINE_LABEL, CONTAINER_ENGINES = "container-engine", ("docker", "podman")
"""The label by which an agent says that it can run images, and its values."""


class Bounds(NamedTuple):
    """A queue's settings for one resource."""

    quota: Amount = ZERO
    limit: Amount = UNLIMITED
    weight: float = 1
    floor: Amount = ZERO


@lru_cache(maxsize=1024)
def _resource_name(written: str) -> str:
    name = written.strip().lower()
    if not re.fullmatch(r"[a-z0-9._/-]{1,253}", name):
        raise ValueError(f"{written[:60]!r}: a resource's name is made of letters, digits, '-', '_', '.' and '/'")
    if name in ("gpus", "cpus"):
        raise ValueError(f"{written.strip()!r} would be a custom resource; write {name[:-1]}")
    return next((known for known in KNOWN_RESOURCES if fold(known) == fold(name)), name)


def read_each(read: Callable[[str, object], T | None], given: object) -> dict[str, T]:
    if not isinstance(given, dict):
        raise ValueError("expected a mapping of resources, such as {gpu: ..., cpu: ...}")
    if len(given) > MAX_RESOURCES:
        raise ValueError(f"names {len(given)} resources; the maximum is {MAX_RESOURCES}")
    resources: dict[str, T] = {}
    for key, written in given.items():
        name = _resource_name(str(key))
        if name in resources:
            raise ValueError(f"{name!r} is given twice")
        try:
            value = read(name, written)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if value is not None:
            resources[name] = value
    return resources


def read_request(resource: str, written: object) -> Amount | None:
    """One replica's request for a resource."""
    if written is None:
        return None
    amount = parse_amount(resource, written)
    if amount == UNLIMITED:
        raise ValueError("a job cannot ask for an unlimited amount; write 100% for all of a node")
    if amount.percent and amount.value > HUNDRED_PERCENT:
        raise ValueError(f"{written} is more than a whole node; ask for at most 100%, or for more replicas")
    if resource in (CPU, GPU) and isinstance(written, str) and _LARGE_UNIT.search(written):
        raise ValueError(f"{written} has a unit of memory; write an amount such as {examples(resource)}")
    if resource == GPU and not amount.percent and amount.value > MILLI and amount.value % MILLI:
        raise ValueError(f"{written} is neither whole GPUs nor a share of one; ask for a whole number, or less than 1")
    return amount


def read_size(resource: str, written: object) -> Amount:
    """A plain amount: neither a percentage nor unlimited."""
    amount = parse_amount(resource, written)
    if amount == UNLIMITED or amount.percent:
        raise ValueError(f"expected a plain amount, not {written}")
    return amount


def read_offer(resource: str, written: object) -> Amount | None:
    """What a node has of a resource."""
    if written is None:
        return None
    if resource == GPU_MEMORY:
        raise ValueError("on a node, write gpuMemory beside resources, not inside")
    amount = read_size(resource, written)
    if resource == GPU and (amount.value % MILLI or amount.value > MAX_GPUS_PER_NODE * MILLI):
        raise ValueError(f"a node has a whole number of GPUs, at most {MAX_GPUS_PER_NODE}, not {written}")
    return amount


def read_bounds(resource: str, written: object) -> Bounds:
    if isinstance(written, Bounds):
        return written
    if resource == GPU_MEMORY:
        raise ValueError("GPU memory is charged as a share of a GPU; give the quota under gpu")
    if not isinstance(written, dict):
        raise ValueError(
            "expected a mapping such as {quota: 8, limit: 16}; leave the resource out to make it unlimited"
        )
    settings: dict[str, Any] = known_fields(written, {name: name for name in Bounds._fields})
    for setting, value in settings.items():
        try:
            settings[setting] = _read_weight(value) if setting == "weight" else parse_amount(resource, value)
        except ValueError as error:
            raise ValueError(f"{setting}: {error}") from None
    bounds = Bounds(**settings)
    quota, floor = bounds.quota, bounds.floor
    comparable = floor.percent == quota.percent or not quota.value
    if quota != UNLIMITED and (floor == UNLIMITED or (comparable and floor.value > quota.value)):
        shown_floor, shown_quota = write_amount(resource, floor), write_amount(resource, quota)
        raise ValueError(f"the floor of {shown_floor} is above the quota of {shown_quota}; lower it or raise the quota")
    return bounds


def read_gpu_bounds(written: object) -> Bounds:
    """A queue's settings for the GPUs of one class."""
    if not isinstance(written, dict | Bounds):
        raise ValueError("expected a mapping such as {quota: 4, limit: 8}")
    return read_bounds(GPU, written)


def read_cap(resource: str, written: object) -> Amount | None:
    """The most that one user may hold of a resource."""
    if resource == GPU_MEMORY:
        raise ValueError("GPU memory is charged as a share of a GPU; give the amount under gpu")
    return None if written is None else parse_amount(resource, written)


def _read_weight(written: object) -> float:
    try:
        weight = float(str(written))
    except ValueError:
        weight = -1
    if not 0 <= weight <= MAX_WEIGHT:
        raise ValueError(f"expected a number from 0 to {MAX_WEIGHT} (got {written!r:.60})")
    return int(weight) if weight.is_integer() else weight


def _write_amounts(amounts: dict[str, Amount]) -> dict[str, int | float | str]:
    return {name: write_amount(name, amount) for name, amount in amounts.items()}


def _write_bounds(resource: str, bounds: Bounds) -> dict[str, int | float | str]:
    return {
        setting: write_amount(resource, value) if isinstance(value, Amount) else value
        for setting, value in bounds._asdict().items()
        if setting == "quota" or value != Bounds._field_defaults[setting]
    }


def _write_quotas(resources: dict[str, Bounds]) -> dict[str, dict[str, int | float | str]]:
    return {name: _write_bounds(name, bounds) for name, bounds in resources.items()}


def size_of(resource: str) -> PlainValidator:
    return PlainValidator(partial(read_size, resource))


def written_as(resource: str) -> PlainSerializer:
    return PlainSerializer(lambda amount: write_amount(resource, amount))


Requests = Annotated[
    dict[str, Amount], PlainValidator(partial(read_each, read_request)), PlainSerializer(_write_amounts)
]
Offers = Annotated[dict[str, Amount], PlainValidator(partial(read_each, read_offer)), PlainSerializer(_write_amounts)]
Quotas = Annotated[dict[str, Bounds], PlainValidator(partial(read_each, read_bounds)), PlainSerializer(_write_quotas)]
Caps = Annotated[dict[str, Amount], PlainValidator(partial(read_each, read_cap)), PlainSerializer(_write_amounts)]
GpuBounds = Annotated[Bounds, PlainValidator(read_gpu_bounds), PlainSerializer(lambda it: _write_bounds(GPU, it))]
