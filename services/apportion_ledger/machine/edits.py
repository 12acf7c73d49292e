"""What an edit of a shard, a queue or a reservation changes, as its result tells it."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from apportion.amounts import UNLIMITED, Amount, write_amount
from apportion.cluster import Queue, Reservation, Shard
from apportion.messages import Difference, Kind, Result
from apportion.resources import Bounds

Spec = TypeVar("Spec", Shard, Queue, Reservation)
_LEFT_OUT = Bounds(quota=UNLIMITED)  # What applies to a resource that a queue does not name.


def result_of(kind: Kind, spec: Spec, before: Mapping[str, Spec]) -> Result:
    if spec.name not in before:
        return Result(kind=kind, name=spec.name, effect="created")
    old = before[spec.name]
    fields = type(spec).model_fields
    changed = [fields[field].alias or field for field, value in spec if value != getattr(old, field)]
    if not changed:
        return Result(kind=kind, name=spec.name, effect="unchanged")
    return Result(kind=kind, name=spec.name, effect="updated", changed=changed, values=list(_differences(old, spec)))


def _differences(old: Spec, new: Spec) -> Iterator[Difference]:
    olds, news = (spec.model_dump(mode="json", exclude={"resources"}) for spec in (old, new))
    if isinstance(old, Queue) and isinstance(new, Queue):
        for resource in old.resources | new.resources:
            olds |= _settings(resource, old)
            news |= _settings(resource, new)
    differing = (field for field in olds if olds[field] != news[field])
    return (Difference(field=field, old=_flat(olds[field]), new=_flat(news[field])) for field in differing)


def _flat(value: Any) -> Any:
    """A list or a mapping as a line of YAML. An empty one counts as not set."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_flat(each)}' for key, each in value.items())}}}" if value else None
    if isinstance(value, list):
        return f"[{', '.join(value)}]" if value else None
    return value


def _settings(resource: str, queue: Queue) -> dict[str, object]:
    return {
        f"resources.{resource}.{setting}": write_amount(resource, value) if isinstance(value, Amount) else value
        for setting, value in queue.resources.get(resource, _LEFT_OUT)._asdict().items()
    }
