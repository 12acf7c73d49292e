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
    apart = {"resources", "gpu_classes", "per_user", "webhook"}
    olds, news = (spec.model_dump(mode="json", exclude=apart) for spec in (old, new))
    if isinstance(old, Queue) and isinstance(new, Queue):
        for resource in old.resources | new.resources:
            olds |= _settings(resource, old)
            news |= _settings(resource, new)
        olds |= _optional_terms(old)
        news |= _optional_terms(new)
    pairs = ((field, olds.get(field), news.get(field)) for field in olds | news)
    return (_difference(field, was, now) for field, was, now in pairs if was != now)


def _difference(field: str, old: Any, new: Any) -> Difference:
    """A receipt is stored, and often ends up in a pipeline's log. So it hides a webhook even from an admin."""
    if field in ("webhook.url", "webhook.secret"):
        old, new = old and "(hidden)", new and "(hidden)"
    return Difference(field=field, old=_flat(old), new=_flat(new))


def _flat(value: Any) -> Any:
    """A list or a mapping as a line of YAML. An empty one counts as not set."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_flat(each)}' for key, each in value.items())}}}" if value else None
    if isinstance(value, list):
        return f"[{', '.join(value)}]" if value else None
    return value


def _optional_terms(queue: Queue) -> dict[str, object]:
    """Those of its classes, users and webhook, one value in each. Defaults are left out, as they are in a file."""
    written = queue.model_dump(mode="json", include={"gpu_classes", "per_user", "webhook"}, exclude_defaults=True)
    return dict(pair for field, value in written.items() for pair in _leaves(field, value))


def _leaves(path: str, value: object) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict):
        yield path, value
        return
    for key, each in value.items():
        yield from _leaves(f"{path}.{key}", each)


def _settings(resource: str, queue: Queue) -> dict[str, object]:
    return {
        f"resources.{resource}.{setting}": write_amount(resource, value) if isinstance(value, Amount) else value
        for setting, value in queue.resources.get(resource, _LEFT_OUT)._asdict().items()
    }
