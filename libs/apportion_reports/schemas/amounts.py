"""JSON Schema for the values that custom validators read: amounts, mappings of resources, durations and times."""

import re
from collections.abc import Callable
from typing import Any

from apportion.amounts import CPU, DISK, GPU, GPU_MEMORY, KNOWN_RESOURCES, MEMORY, NETWORK, examples
from apportion.resources import MAX_RESOURCES, MAX_WEIGHT

Schema = dict[str, Any]
NUMBER = r"\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"


def caseless(word: str) -> str:
    """A pattern for a keyword in any case, with or without separators. JSON Schema has no flag to ignore case."""
    parts = re.split(r"(?<=[a-z])(?=[A-Z])", word)
    return "[ _-]?".join("".join(f"[{letter.lower()}{letter.upper()}]" for letter in part) for part in parts)


_PREFIX = "[kKmMgGtTpP][iI]?"
_BYTES = f"({_PREFIX})?[bB]|[kKMgGtTpP]|[kKmMgGtTpP][iI]"  # A lone m would be thousandths.
_BITS = f"({_PREFIX})?({caseless('bit')}[sS]?(/[sS])?|b([pP/][sS])?)?"
_UNITS = {CPU: "m", GPU: "m", MEMORY: _BYTES, DISK: _BYTES, GPU_MEMORY: _BYTES, NETWORK: _BITS}
_KUBERNETES_COUNT, _BELOW_A_MILLION = rf"{NUMBER}\s*([munkKMGTPE]|[KMGTPE]i)", rf"{NUMBER}\s*([munkK]|Ki)"
_KUBERNETES_BYTES = rf"{NUMBER}\s*([unE]|Ei)|\d{{10,}}m"  # kubectl prints 1.2Gi as 1288490188800m.
_KUBERNETES = dict.fromkeys((MEMORY, DISK, GPU_MEMORY), _KUBERNETES_BYTES) | {NETWORK: rf"{NUMBER}\s*Ei?"}

DURATION: Schema = {
    "type": ["number", "string"],
    "minimum": 0,
    "anyOf": [
        {"pattern": r"^(\d+(\.\d+)?|(\d+(\.\d+)?\s*([mM][sS]|[dDhHmMsS])\s*)+)$"},
        {"pattern": r"^(\d+(:\d+){1,2}|\d+-\d+(:\d+){0,2})$"},  # Slurm's forms.
    ],
    "examples": ["30s", "10m", "1h30m", "7d"],
}
MOVE_LOSS: Schema = DURATION | {
    "anyOf": [*DURATION["anyOf"], {"pattern": f"^{caseless('unlimited')}$"}],
    "examples": ["0s", "1h", "unlimited"],
}
TIME: Schema = {
    "type": ["number", "string"],
    "minimum": 0,
    "exclusiveMaximum": 10**7,
    "anyOf": [
        {"pattern": r"^\d{4}-\d\d?-\d\d?([tT]|\s+)\d\d?:\d\d(:\d\d(\.\d*)?)?\s*([zZ]|UTC|utc|[-+]\d\d?(:?\d\d)?)$"},
        {"pattern": r"^(\d{1,7}(\.\d+)?|(\d+(\.\d+)?\s*([mM][sS]|[dDhHmMsS])\s*)+|\d{1,3}-\d+(:\d+){0,2})$"},
        {"pattern": f"^{caseless('now')}$"},
    ],
    "examples": ["2027-01-20T08:00:00Z", "6h"],
}


def size(resource: str, *, percent: bool = False, unlimited: bool = False, small: bool = False) -> Schema:
    kubernetes = _BELOW_A_MILLION if small else _KUBERNETES.get(resource, _KUBERNETES_COUNT)
    units = "|".join(filter(None, (_UNITS.get(resource), "%" * percent)))
    forms = [rf"{NUMBER}\s*({units})?" if units else NUMBER, *["-1", caseless("unlimited")] * unlimited]
    return {
        "type": ["number" if resource in (CPU, GPU) else "integer", "string"],
        "minimum": -1 if unlimited else 0,
        "anyOf": [{"pattern": f"^({'|'.join(forms)})$"}, {"pattern": f"^({kubernetes})$"}],
        "examples": [it for it in re.split(", | or ", examples(resource)) if percent or "%" not in it],
    }


def request(resource: str) -> Schema:
    whole_or_a_share = {"allOf": [{"anyOf": [{"multipleOf": 1}, {"maximum": 1}]}]} if resource == GPU else {}
    return size(resource, percent=True, small=resource in (CPU, GPU)) | whole_or_a_share


def offer(resource: str) -> Schema:
    if resource == GPU:
        return size(GPU, small=True) | {"type": ["integer", "string"], "examples": [8]}
    return size(resource)


def cap(resource: str) -> Schema:
    return size(resource, percent=True, unlimited=True)


def bounds(resource: str) -> Schema:
    amount = cap(resource)
    weight = {"type": "number", "minimum": 0, "maximum": MAX_WEIGHT}
    settings = {
        "quota": amount | {"description": "What the queue is guaranteed. More is borrowed, and can be reclaimed."},
        "limit": amount | {"description": "The most that the queue may use."},
        "weight": weight | {"description": "Its part of the surplus, relative to its siblings' weights."},
        "floor": amount | {"description": "The part of the quota that in-quota reclaim cannot take."},
    }
    return {"type": "object", "properties": settings, "additionalProperties": False}


def resources(each: Callable[[str], Schema]) -> Schema:
    """Only a job has `gpuMemory` among its resources."""
    known = [name for name in KNOWN_RESOURCES if name != GPU_MEMORY or each is request]
    misplaced = "|".join(map(caseless, ("gpus", "cpus", *(name for name in KNOWN_RESOURCES if name not in known))))
    return {
        "type": "object",
        "properties": {name: each(name) for name in known},
        "additionalProperties": each("custom"),
        "propertyNames": {"pattern": "^[A-Za-z0-9._/-]+$", "not": {"pattern": f"^({misplaced})$"}},
        "maxProperties": MAX_RESOURCES,
    }
