"""A queue's fair share, step by step, told from the log that the engine keeps while it divides."""

from collections.abc import Callable, Iterator
from functools import partial

from apportion.amounts import GPU, plain, show
from apportion.cluster import InQuotaReclaim
from apportion.errors import BadInputError, NotFoundError, did_you_mean
from apportion.model import Output, fold
from apportion_audit import terms
from apportion_audit.forest import Forest
from apportion_audit.shares import can_divide, divided
from apportion_audit.survey import Account, Survey
from apportion_audit.wording import gpus, number
from apportion_engine import GPU_COLUMN, UNBOUNDED, WEIGHT_ONE, Grant, Queue, Shares, trace_division, views

_Show = Callable[[int], str]


class Sibling(Output):
    """A null quota or limit is unlimited."""

    name: str
    priority: int
    weight: float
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


class QueueExplanation(Output):
    name: str
    shard: str
    resource: str
    fair_share: int | float | None
    divisions: list[Division]
    conclusion: list[str]
    unknown: list[str]


def explain_queue(survey: Survey, name: str, resource: str = GPU) -> QueueExplanation:
    accounts = {it.name: it for it in survey.accounts}
    if name not in accounts:
        raise NotFoundError(f"unknown queue {name!r}{did_you_mean(name, accounts)}")
    account, state = accounts[name], survey.states.get(accounts[name].shard)
    known = state.columns.resources if state else [GPU]
    resource = next((each for each in known if fold(each) == fold(resource)), "")
    if not resource:
        raise BadInputError(f"--resource: shard {account.shard} has only {', '.join(known)}")
    unknown: list[str] = []
    mode: InQuotaReclaim = "disabled"
    queue: Queue | None
    if state:
        shares = views.current_shares(state)
        queue, column, mode = state.tree.by_name[name], state.columns.index[resource], state.settings.in_quota_reclaim
    else:
        (queue, shares), column = _without_jobs(survey, account, unknown), GPU_COLUMN
    path = reversed(queue.path) if queue else ()
    divisions = [_division(shares, each, account.shard, resource, column, mode) for each in path]
    share = shares[queue].fair_share[column] if queue else account.fair_share
    if resource == GPU and share is not None and account.fair_share not in (None, share):
        unknown.append(f"KAI reports a fair share of {number(account.fair_share)}, so its inputs or settings differ.")
    return QueueExplanation(
        name=name,
        shard=account.shard,
        resource=resource,
        fair_share=None if share is None else plain(resource, share),
        divisions=divisions,
        conclusion=list(_conclusion(account, share, mode)) if resource == GPU else [],
        unknown=unknown,
    )


def _without_jobs(survey: Survey, account: Account, unknown: list[str]) -> tuple[Queue | None, Shares]:
    forest = Forest(account.shard, (it for it in survey.accounts if it.shard == account.shard))
    if not can_divide(survey, forest):
        unknown.append("The fair share cannot be derived. Add the Queue objects, with their status.")
        return None, {}
    pot = survey.gpus.get(account.shard)
    if pot is None:
        pot = sum(max(top.allocated or 0, 0) for top in forest.children[None])
        unknown.append(
            f"The shard's size is unknown, so this divides the {gpus(pot)} in use. Give the size with --gpus."
        )
    tree, shares = divided(forest, pot)
    return tree.by_name[account.name], shares


def _division(shares: Shares, queue: Queue, shard: str, resource: str, column: int, mode: InQuotaReclaim) -> Division:
    parent, shown = queue.parent, partial(show, resource)
    grants, pot = trace_division(shares, parent, column, mode), shares[parent].fair_share[column]
    from_quota = {grant.queue: grant.amount for grant in grants if grant.kind == "quota"}

    def bound(amount: int) -> int | float | None:
        return None if amount == UNBOUNDED else plain(resource, amount)

    siblings = [
        Sibling(
            name=it.name,
            priority=it.spec.priority,
            weight=it.weight[column] / WEIGHT_ONE,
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
        *_from_quota(shares, queue, own[0], column, mode, shown),
        _surplus(pot, sum(from_quota.values()), shown),
        *_from_surplus(shares, queue, own[1:], column, pot > sum(from_quota.values()), shown),
        f"So {queue.name} has a fair share of {shown(shares[queue].fair_share[column])}.",
    ]
    divider = f"{parent.name} divides its fair share of" if parent.path else f"Shard {shard} divides its"
    return Division(queue=queue.name, heading=f"{divider} {shown(pot)} {resource}.", siblings=siblings, steps=steps)


def _from_quota(
    shares: Shares, queue: Queue, grant: Grant, column: int, mode: InQuotaReclaim, shown: _Show
) -> Iterator[str]:
    want, quota, deserved = shares[queue].demand[column], queue.quota[column], shares[queue].deserved[column]
    wants = (
        f"The demand of {queue.name} is {shown(want)}{', capped by its limit' if want == queue.limit[column] else ''}"
    )
    of_quota = "Its quota is unlimited" if quota == UNBOUNDED else f"Its quota is {shown(quota)}"
    yield f"{wants}. {of_quota}, so it deserves {shown(deserved)}."
    if grant.available < deserved:
        floor = f", and its floor is {shown(queue.floor[column])}" if queue.floor[column] else ""
        left = f"higher priorities come first and leave {shown(grant.available)}{floor}"
        yield f"Under {mode}, {left}, so it gets {shown(grant.amount)}."


def _surplus(pot: int, taken: int, shown: _Show) -> str:
    if taken > pot:
        return f"The quotas give these queues {shown(taken)}, which is more than there is, so their shares overlap."
    left = f"a surplus of {shown(pot - taken)}" if taken < pot else "no surplus"
    return f"The quotas give these queues {shown(taken)}, which leaves {left}."


def _from_surplus(
    shares: Shares, queue: Queue, grants: list[Grant], column: int, is_any: bool, shown: _Show
) -> Iterator[str]:
    if is_any and not grants:
        if shares[queue].fair_share[column] >= shares[queue].demand[column]:
            yield f"{queue.name} needs none of the surplus."
        else:
            why = "higher priorities take it all" if queue.weight[column] else "its weight is 0"
            yield f"{queue.name} gets none of the surplus, because {why}."
    for grant in grants:
        part = f"{grant.weight / grant.all_weights:.1%}".replace(".0%", "%")
        offer = (
            f"Queues of its priority that need more divide {shown(grant.available)} by weight. {queue.name} has {part} "
            f"of their weight, which is worth {shown(grant.available * grant.weight // grant.all_weights)}"
        )
        if grant.kind == "covered":
            yield f"{offer}. It takes the {shown(grant.amount)} that it still needs."
        elif grant.kind == "weighted":
            is_exact = grant.amount * grant.all_weights == grant.available * grant.weight
            yield f"{offer}." if is_exact else f"{offer}, rounded down to {shown(grant.amount)}."
        elif grant.amount:
            yield f"What rounding leaves over goes to the largest remainders. {queue.name} gets {shown(grant.amount)}."


def _conclusion(it: Account, share: int | None, mode: InQuotaReclaim) -> Iterator[str]:
    if it.allocated is None:
        return
    yield f"It uses {gpus(it.allocated)}" + ("." if it.requested is None else f" and asks for {number(it.requested)}.")
    if starved := terms.starved(it):
        yield f"It is starved of {gpus(starved)}. `apportion audit` says why."
    elif share is not None and it.allocated < share:
        yield f"It may reclaim up to {number(share - it.allocated)} more from queues that are over their fair share."
    if borrowed := terms.borrowed(it):
        over = (
            f", and {number(it.allocated - share)} over its fair share"
            if share is not None and it.allocated > share
            else ""
        )
        who = "Subtrees of the same or a higher priority" if mode == "strictPriority" else "Other queues"
        yield f"It is {number(borrowed)} over its quota{over}. {who} may reclaim what it has borrowed."
