"""A queue's fair share, step by step. The steps come from the engine's own trace of its calculation."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial

from pydantic import Field

from apportion.amounts import GPU, plain, show
from apportion.callers import OWNER
from apportion.cluster import InQuotaReclaim
from apportion.errors import BadInputError, NotFoundError, did_you_mean
from apportion.model import Output, fold
from apportion.views import GPU_HOUR, UserView
from apportion.words import some
from apportion_audit import fairness
from apportion_audit.explain.teammates import how_users_share
from apportion_audit.fair_shares import can_divide, divide_shard
from apportion_audit.gaps import Gaps
from apportion_audit.overview import class_rows
from apportion_audit.report import ClassRow
from apportion_audit.survey import QueueInfo, Survey
from apportion_audit.tree import QueueTree
from apportion_audit.wording import gpu_hours, gpus, in_class, number, percent, share_by_weight, span
from apportion_engine import (
    FACTOR_ONE,
    GPU_COLUMN,
    UNBOUNDED,
    WEIGHT_ONE,
    Grant,
    Queue,
    Shares,
    State,
    changes,
    trace_division,
    views,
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


class QueueExplanation(Output):
    """With a `gpu_class`, the share and its divisions are those in that class."""

    name: str
    shard: str
    resource: str
    fair_share: int | float | None
    divisions: list[Division]
    conclusion: list[str]
    not_modelled: list[str]
    unknown: list[str]
    gpu_class: str | None = None
    gpu_classes: dict[str, ClassRow] = Field(default_factory=dict)
    users: list[UserView] = Field(default_factory=list)


def explain_queue(survey: Survey, name: str, resource: str = GPU, gpu_class: str | None = None) -> QueueExplanation:
    infos = {it.name: it for it in survey.queues}
    if name not in infos:
        raise NotFoundError(f"unknown queue {name!r}{did_you_mean(name, infos)}")
    info, state = infos[name], survey.states.get(infos[name].shard)
    known = state.columns.resources if state else [GPU]
    resource = next((each for each in known if fold(each) == fold(resource)), "")
    if not resource:
        raise BadInputError(f"--resource: shard {info.shard} has only {', '.join(known)}")
    classes, users = class_rows(survey)[name], [] if survey.is_kai else info.users
    if gpu_class is not None:
        gpu_class = _known_class(gpu_class, list(classes), info.shard, resource)
        info = next(it for it in survey.classes[gpu_class].queues if it.name == name)
    unknown: list[str] = []
    mode: InQuotaReclaim = "disabled"
    queue: Queue | None
    remarks, of_users = list[str](), list[str]()
    if state:
        queue, column, mode = state.tree.by_name[name], state.columns.index[resource], state.settings.in_quota_reclaim
        of_users = list(how_users_share(state, queue))
        queue, shares = queue.in_class(gpu_class), _shares(state, gpu_class)
        remarks = [*_without_past_usage(state, queue, gpu_class, column, partial(show, resource)), *_reserved(state)]
    else:
        (queue, shares), column = _divide_without_state(survey, info, unknown), GPU_COLUMN
    path = reversed(queue.path) if queue else ()
    divisions = [_division(shares, each, info.shard, resource, gpu_class, column, mode) for each in path]
    share = shares[queue].fair_share[column] if queue else info.fair_share
    if resource == GPU and share is not None and info.fair_share not in (None, share):
        unknown.append(f"KAI reports a fair share of {number(info.fair_share)}, so its inputs or settings differ.")
    is_protected = not gpu_class and any(it.allocated and it.quota != 0 for it in classes.values())
    return QueueExplanation(
        name=name,
        shard=info.shard,
        resource=resource,
        fair_share=None if share is None else plain(resource, share),
        divisions=divisions,
        conclusion=[
            *remarks,
            *(_conclusion(info, share, mode, gpu_class, is_protected) if resource == GPU else ()),
            *_unlimited(queue, column, resource, survey.is_for_an_admin),
            *of_users,
        ],
        not_modelled=Gaps(survey).of_figures([name]),
        unknown=unknown,
        gpu_class=gpu_class,
        gpu_classes=classes,
        users=users if any(it.name != OWNER.name for it in users) else [],
    )


def _known_class(typed: str, known: list[str], shard: str, resource: str) -> str:
    if resource != GPU:
        raise BadInputError("--class: a class has terms only for GPUs; leave out --resource")
    if found := [it for it in known if it == typed] or [it for it in known if fold(it) == fold(typed.strip())]:
        return found[0]
    others = f"; they have terms for {', '.join(known)}" * bool(known)
    raise BadInputError(f"--class: no queue of shard {shard} has terms for {typed!r}{others}")


def _shares(state: State, gpu_class: str | None) -> Shares:
    """In a class, the keys are the class's copies of the queues."""
    shares = views.current_shares(state)
    if gpu_class:
        shares = (shares[state.tree.root].by_class or {})[gpu_class]
    return {queue.in_class(gpu_class): share for queue, share in shares.items()}


def _divide_without_state(survey: Survey, info: QueueInfo, unknown: list[str]) -> tuple[Queue | None, Shares]:
    tree = QueueTree(info.shard, (it for it in survey.queues if it.shard == info.shard))
    if not can_divide(survey, tree):
        unknown.append("The fair share cannot be derived. Add the Queue objects, with their status.")
        return None, {}
    total = survey.gpus.get(info.shard)
    if total is None:
        total = sum(max(top.allocated or 0, 0) for top in tree.children[None])
        unknown.append(
            f"The shard's size is unknown, so this divides the {gpus(total)} in use. Give the size with --gpus."
        )
    engine_tree, shares = divide_shard(tree, total)
    return engine_tree.by_name[info.name], shares


def _without_past_usage(
    state: State, queue: Queue, gpu_class: str | None, column: int, write: _Format
) -> Iterator[str]:
    half_life_ms, usage = state.settings.usage_half_life_ms, state.past_usage
    if half_life_ms is None:
        return
    share = _shares(state, gpu_class)[queue].fair_share[column]
    state.apply(changes.UsageSet({}, usage.at_ms))
    without = _shares(state, gpu_class)[queue].fair_share[column]
    state.apply(usage)
    effect = f"Without it, the fair share would be {write(without)}" if without != share else "It changes nothing here"
    yield f"Past usage counts, and halves every {span(timedelta(milliseconds=half_life_ms))}. {effect}."


def _reserved(state: State) -> Iterator[str]:
    if names := [it.name for it in state.reservations.begun if state.layout.reserved.nodes((it,))]:
        yield f"What is free on the nodes reserved by {some(names)} is left out of what the shard divides."


def _division(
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


def _unlimited(queue: Queue | None, column: int, resource: str, with_advice: bool) -> Iterator[str]:
    """A warning for each level at which a quota is divided among siblings, of which some have no bound of their own."""
    for each in queue.path[1:] if queue else ():
        names = [child.name for child in each.children if child.quota[column] == UNBOUNDED]
        if names and each.children[1:] and each.quota[column] != UNBOUNDED:
            advice = f" {share_by_weight(names, each.name, 'GPUs' if resource == GPU else resource)}" * with_advice
            yield f"An unlimited quota below {each.name} never counts as borrowing, so it can starve siblings.{advice}"


def _conclusion(
    it: QueueInfo, share: int | None, mode: InQuotaReclaim, gpu_class: str | None, is_protected: bool
) -> Iterator[str]:
    if it.allocated is None:
        return
    asks = "" if it.requested is None else f" and asks for {number(it.requested)}"
    yield f"It uses {gpus(it.allocated, gpu_class)}{asks}."
    if it.capped:
        yield f"The caps of perUser hold back jobs that ask for another {number(it.capped)}, which do not count."
    if starved := fairness.starved(it):
        yield f"It is starved of {gpus(starved)}. `apportion audit` says why."
    elif share is not None and it.allocated < share:
        yield f"It may reclaim up to {number(share - it.allocated)} more from queues that are over their fair share."
    if borrowed := fairness.borrowed(it):
        over = (
            f", and {number(it.allocated - share)} over its fair share"
            if share is not None and it.allocated > share
            else ""
        )
        who = "Subtrees of the same or a higher priority" if mode == "strictPriority" else "Other queues"
        but = ", except what its quotas of GPU classes protect" * is_protected
        yield f"It is {number(borrowed)} over its quota{over}. {who} may reclaim what it has borrowed{but}."
