"""How one level of the tree divides a share. The steps come from the engine's own trace of its calculation."""

from collections.abc import Callable, Iterator
from functools import partial

from apportion.amounts import plain, show
from apportion.cluster import InQuotaReclaim
from apportion.model import Output
from apportion.views import GPU_HOUR
from apportion_audit.wording import gpu_hours, in_class, percent
from apportion_engine import (
    FACTOR_ONE,
    UNBOUNDED,
    WEIGHT_ONE,
    Grant,
    Queue,
    Shares,
    trace_division,
)

_Format = Callable[[int], str]


class Sibling(Output):
    """A null quota or limit is unlimited. `weight_factor` is what past usage multiplies the weight by."""

    name: str
    priority: int
    weight: float
    used_gpu_hours: float
    weight_factor: float
    quota: int | float | None
    limit: int | float | None
    wants: int | float
    from_quota: int | float
    from_surplus: int | float
    fair_share: int | float


class Division(Output):
    """One level of the tree. `queue` is the sibling that the steps are about."""

    queue: str
    heading: str
    siblings: list[Sibling]
    steps: list[str]


def division(
    shares: Shares, queue: Queue, shard: str, resource: str, gpu_class: str | None, column: int, mode: InQuotaReclaim
) -> Division:
    parent, write = queue.parent, partial(show, resource)
    grants, total = trace_division(shares, parent, column, mode), shares[parent].fair_share[column]
    from_quota = {grant.queue: grant.amount for grant in grants if grant.kind == "quota"}

    def bound(amount: int) -> int | float | None:
        return None if amount == UNBOUNDED else plain(resource, amount)

    siblings = [
        Sibling(
            name=it.name,
            priority=it.spec.priority,
            weight=it.weight[column] / WEIGHT_ONE,
            used_gpu_hours=round(it.past_usage / GPU_HOUR, 6),
            weight_factor=it.weight_factor / FACTOR_ONE,
            quota=bound(it.quota[column]),
            limit=bound(it.limit[column]),
            wants=plain(resource, shares[it].demand[column]),
            from_quota=plain(resource, from_quota[it]),
            from_surplus=plain(resource, shares[it].fair_share[column] - from_quota[it]),
            fair_share=plain(resource, shares[it].fair_share[column]),
        )
        for it in parent.children
    ]
    own = [grant for grant in grants if grant.queue is queue]
    steps = [
        *_from_quota(shares, queue, own[0], column, mode, write),
        _surplus(total, sum(from_quota.values()), write),
        *(_past_usage(queue, column) if own[1:] else ()),
        *_from_surplus(shares, queue, own[1:], column, total > sum(from_quota.values()), write),
        f"So {queue.name} has a fair share of {write(shares[queue].fair_share[column])}.",
    ]
    divider = f"{parent.name} divides its fair share of" if parent.path else f"Shard {shard} divides its"
    heading = f"{divider} {write(total)} {in_class(resource, gpu_class)}."
    return Division(queue=queue.name, heading=heading, siblings=siblings, steps=steps)


def _from_quota(
    shares: Shares, queue: Queue, grant: Grant, column: int, mode: InQuotaReclaim, write: _Format
) -> Iterator[str]:
    demand, quota, deserved = shares[queue].demand[column], queue.quota[column], shares[queue].deserved[column]
    capped = ", capped by its limit" if demand == queue.limit[column] else ""
    of_quota = "Its quota is unlimited" if quota == UNBOUNDED else f"Its quota is {write(quota)}"
    yield f"The demand of {queue.name} is {write(demand)}{capped}. {of_quota}, so it deserves {write(deserved)}."
    if grant.available < deserved:
        floor = f", and its floor is {write(queue.floor[column])}" if queue.floor[column] else ""
        left = f"higher priorities come first and leave {write(grant.available)}{floor}"
        yield f"Under {mode}, {left}, so it gets {write(grant.amount)}."


def _surplus(total: int, taken: int, write: _Format) -> str:
    if taken > total:
        return f"The quotas give these queues {write(taken)}, which is more than there is, so their shares overlap."
    left = f"a surplus of {write(total - taken)}" if taken < total else "no surplus"
    return f"The quotas give these queues {write(taken)}, which leaves {left}."


def _past_usage(queue: Queue, column: int) -> Iterator[str]:
    siblings = queue.parent.children
    if any(it.weight_factor != FACTOR_ONE for it in siblings):
        used = percent(queue.past_usage / sum(it.past_usage for it in siblings))
        due = percent(queue.gpu_weight / sum(it.gpu_weight for it in siblings))
        weights = (f"{it / WEIGHT_ONE:.3g}" for it in (queue.weight[column], queue.surplus_weight(column)))
        yield (
            f"Lately {queue.name} has used {gpu_hours(queue.past_usage / GPU_HOUR)}, {used} of what these queues used, "
            f"with {due} of their weight. So its weight of {' counts as '.join(weights)}."
        )


def _from_surplus(
    shares: Shares, queue: Queue, grants: list[Grant], column: int, has_surplus: bool, write: _Format
) -> Iterator[str]:
    if has_surplus and not grants:
        if shares[queue].fair_share[column] >= shares[queue].demand[column]:
            yield f"{queue.name} needs none of the surplus."
        else:
            why = "higher priorities take it all" if queue.weight[column] else "its weight is 0"
            yield f"{queue.name} gets none of the surplus, because {why}."
    for grant in grants:
        part = f"{grant.weight / grant.all_weights:.1%}".replace(".0%", "%")
        offer = (
            f"Queues of its priority that need more divide {write(grant.available)} by weight. {queue.name} has {part} "
            f"of their weight, which is worth {write(grant.available * grant.weight // grant.all_weights)}"
        )
        if grant.kind == "covered":
            yield f"{offer}. It takes the {write(grant.amount)} that it still needs."
        elif grant.kind == "weighted":
            is_exact = grant.amount * grant.all_weights == grant.available * grant.weight
            yield f"{offer}." if is_exact else f"{offer}, rounded down to {write(grant.amount)}."
        elif grant.amount:
            yield f"What rounding leaves over goes to the largest remainders. {queue.name} gets {write(grant.amount)}."
