"""A queue's fair share, level by level, and how its GPU classes and its users stand."""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial

from pydantic import Field

from apportion.amounts import GPU, plain, show
from apportion.callers import OWNER
from apportion.cluster import InQuotaReclaim
from apportion.errors import BadInputError, NotFoundError, did_you_mean
from apportion.model import Output, fold
from apportion.views import UserView
from apportion.words import some
from apportion_audit import fairness
from apportion_audit.explain.division import Division, division
from apportion_audit.explain.teammates import how_users_share
from apportion_audit.fair_shares import can_divide, divide_shard
from apportion_audit.gaps import Gaps
from apportion_audit.overview import class_rows
from apportion_audit.report import ClassRow
from apportion_audit.survey import QueueInfo, Survey
from apportion_audit.tree import QueueTree
from apportion_audit.wording import gpus, number, share_by_weight, span
from apportion_engine import (
    GPU_COLUMN,
    UNBOUNDED,
    Queue,
    Shares,
    State,
    changes,
    views,
)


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
    divisions = [division(shares, each, info.shard, resource, gpu_class, column, mode) for each in path]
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
    return {queue.in_class(gpu_class): share for queue, share in views.current_shares(state, gpu_class).items()}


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
    state: State, queue: Queue, gpu_class: str | None, column: int, write: Callable[[int], str]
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
