"""Where a script's job goes: its queue, and the labels that its nodes need."""

import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from apportion.errors import BadInputError
from apportion.model import fold
from apportion.slurm.directives import Directives
from apportion.words import some

_NAMING_QUEUES = "queue", "partition", "account", "qos"
_CLASS, _GPU_MODEL = "class", "gpu-model"
_FEATURE = re.compile(r"(?:([A-Za-z0-9._/-]+)=)?([\w.:+-]+)")
_MAX_FEATURES = 64
Selector = dict[str, list[str]]


class Site(NamedTuple):
    """The leaf queues that the caller may use, and each value of each label of the cluster's nodes.

    If the caller `is_confined` to some queues, another name in a script cannot be a slip for one that it could use.
    """

    queues: Collection[str]
    labels: Mapping[str, Collection[str]]
    is_confined: bool = False
    largest: Mapping[str, int] = MappingProxyType({})  # The most whole CPUs and GPUs of one node.


class Targets(NamedTuple):
    queue: str
    require: Selector
    prefer: Selector


def targets(options: Directives, nodes: int, gpu_models: Mapping[str, str], site: Site) -> Targets:
    queue, require, prefer = _queue(options, site), Selector(), Selector()
    for name, model in gpu_models.items():
        _narrow(options, name, require, *_gpu_label(model, site))
    for name, selector in (("constraint", require), ("prefer", prefer)):
        for key, choices in options.get(name, lambda text: _constraint(text, site)) or ():
            _narrow(options, name, selector, key, choices)
    if nodes > 1 and "constraint" in options and "[" in options.given["constraint"].value:
        options.warn("constraint", "each node has one of these features, but not always the same")
    for name in _NAMING_QUEUES[1:]:
        if (names := _listed(options, name)) and queue not in names:
            if name == "partition" and (label := _partition_label(names, site)):
                _narrow(options, name, require, *label)
            elif queue:
                options.warn(name, f"ignored; the job goes to the queue {queue}")
    return Targets(queue, require, prefer)


def _listed(options: Directives, name: str) -> list[str]:
    return [it.strip() for it in (options.get(name, str) or "").split(",", _MAX_FEATURES) if it.strip()]


def _queue(options: Directives, site: Site) -> str:
    """The first that names a queue. The command line goes before the script, and then the partition."""
    given = sorted((options.given[it] for it in _NAMING_QUEUES if _listed(options, it)), key=lambda it: -it.source)
    for each in given:
        if each.name == "queue":
            return each.value.strip()
        if found := [it for it in _listed(options, each.name) if it in site.queues]:
            return found[0]
    unknown = [it for it in given if it.name != "qos" and not _partition_label(_listed(options, it.name), site)]
    if len(site.queues) == 1 and (site.is_confined or not unknown):
        return next(iter(site.queues))
    yours = f"you may use {some(sorted(site.queues), 10)}" if site.queues else "an admin must create one for you"
    if not unknown:
        options.require_no_problems()
        raise BadInputError(f"the script names no queue; give --partition or --queue; {yours}")
    for each in unknown:
        options.refuse(each.name, f"it names no queue of yours; {yours}")
    return ""


def _partition_label(names: list[str], site: Site) -> tuple[str, list[str]] | None:
    """A partition that is no queue may stand for a kind of node."""
    for key in ("partition", _CLASS):
        if found := [it for name in names for it in _spelt_like(name, site.labels.get(key, ()))]:
            return key, found
    return None


def _spelt_like(name: str, known: Collection[str]) -> list[str]:
    return [name] if name in known else sorted(it for it in known if fold(it) == fold(name))


def _gpu_label(model: str, site: Site) -> tuple[str, list[str]]:
    """A class of that name, or else the models that have it as a word, as `NVIDIA A100-SXM4-80GB` has `a100`."""
    if found := _spelt_like(model, site.labels.get(_CLASS, ())):
        return _CLASS, found
    words = r"[\W_]*".join(map(re.escape, re.findall(r"[^\W_]+", model[:100]) or [model[:100]]))
    pattern = re.compile(rf"(?i)(?<![a-z0-9]){words}(?![a-z0-9])")
    models = sorted(filter(pattern.search, site.labels.get(_GPU_MODEL, ())))
    return (_GPU_MODEL, models) if models else (_CLASS, [model])


def _constraint(text: str, site: Site) -> list[tuple[str, list[str]]]:
    """Such as `ib&(a100|h100)`. Raises ValueError."""
    if len(re.findall("[&,|]", text)) >= _MAX_FEATURES:
        raise ValueError(f"it has more than {_MAX_FEATURES} features")
    parts, clauses = re.split("[&,]", text), []
    for part in map(str.strip, parts):
        inside = part[1:-1] if part[:1] + part[-1:] in ("()", "[]") else part
        features = [_FEATURE.fullmatch(it.strip()) for it in inside.split("|")]
        if not all(features) or (parts[1:] and features[1:] and inside == part):
            raise ValueError("only forms such as a, a&b, a|b, a&(b|c) and KEY=VALUE are supported")
        found = [(it[1], [it[2]]) if it[1] else _feature_label(it[2], site) for it in features if it]
        # A feature that no node has matches nothing, whichever label it would be of.
        found = [it for it in found if it[1][0] in site.labels.get(it[0], ())] or found
        if len(keys := sorted({key for key, _ in found})) > 1:
            raise ValueError(f"| chooses among the values of one label, but these are of {some(keys)}")
        clauses.append((keys[0], [it for _, choices in found for it in choices]))
    return clauses


def _feature_label(feature: str, site: Site) -> tuple[str, list[str]]:
    """A class, a label that is `true`, a model of GPU, or the value of another label."""
    if found := _spelt_like(feature, site.labels.get(_CLASS, ())):
        return _CLASS, found
    for key in _spelt_like(feature, site.labels):
        if found := _spelt_like("true", site.labels[key]):
            return key, found
    if (label := _gpu_label(feature, site))[0] == _GPU_MODEL:
        return label
    for key in sorted(site.labels):
        if feature in site.labels[key]:
            return key, [feature]
    return label


def _narrow(options: Directives, name: str, selector: Selector, key: str, choices: list[str]) -> None:
    if both := [it for it in dict.fromkeys(choices) if it in selector.get(key, choices)]:
        selector[key] = both
    else:
        options.refuse(name, f"no node's {key} can be both {some(selector[key])} and {some(choices)}")
