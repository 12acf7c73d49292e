"""For a job that can never fit its own shard: whether what it needs is in another, which its queue cannot use."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from apportion.amounts import GPU_MEMORY
from apportion_engine.model.entities import Job
from apportion_engine.model.layout import Layout
from apportion_engine.model.state import State
from apportion_engine.records.values import Selector


class Elsewhere(NamedTuple):
    """`lacking` is what no node of the job's own shard has, in any state, such as "nodes with class=h100".

    If it is None, the job would fit in the other shards for some other reason, such as the size of their nodes.
    """

    own_shard: str
    shards: list[str]
    lacking: str | None


def find_elsewhere(job: Job, state: State, shards: Mapping[str, State]) -> Elsewhere | None:
    """`shards` has the whole cluster, with `state` among them."""
    others = {name: each for name, each in shards.items() if each is not state}
    if not others:
        return None
    own = next(name for name in shards if name not in others)
    for need, is_met_by in _needs(job):
        if not is_met_by(state.layout):
            having = [name for name, each in others.items() if is_met_by(each.layout)]
            return Elsewhere(own, having, need) if having else None
    if state.layout.unusable and not state.layout.nodes:  # The job lacks nothing, and its shard's nodes will be back.
        return None
    fitting = [name for name, each in others.items() if each.layout.fit(job.shape).could_ever_fit(job.increment)]
    return Elsewhere(own, fitting, None) if fitting else None


def write_selector(selector: Selector) -> str:
    return " and ".join(f"{key}={'|'.join(values)}" for key, values in selector)


def _needs(job: Job) -> Iterator[tuple[str, Callable[[Layout], bool]]]:
    request = job.shape.request
    if request.require:
        yield f"nodes with {write_selector(request.require)}", partial(_has_labels, request.require)
    for name, (amount, _) in request.amounts:
        if amount:
            yield f"any {name}", partial(_offers, name)


def _has_labels(selector: Selector, layout: Layout) -> bool:
    """The layout's indexes spare a look at every node for each waiting job, but leave out the unusable ones."""
    return bool(layout.with_labels(selector).any()) or any(
        all(node.spec.labels.get(key) in values for key, values in selector) for node in layout.unusable
    )


def _offers(resource: str, layout: Layout) -> bool:
    kinds = (node.spec.hardware for node in layout.unusable)
    return resource in layout.offers.smallest or any(
        kind.gpu_memory if resource == GPU_MEMORY else dict(kind.resources).get(resource) for kind in kinds
    )
