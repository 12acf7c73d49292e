"""The engine's division of GPUs, for a shard of which only the accounts are known."""

from apportion.amounts import UNLIMITED
from apportion_audit.forest import Forest
from apportion_audit.survey import Account, Survey
from apportion_engine import GPU_COLUMN, WEIGHT_ONE, QueueBounds, QueueSpec, Shares, Tree, divide_gpus


def divided(forest: Forest, pot: int) -> tuple[Tree, Shares]:
    leaves = (it for it in forest.order if not forest.children[it.name])
    requested = {it.name: max(it.requested or 0, it.allocated or 0) for it in leaves}
    return divide_gpus([_spec(it) for it in forest.by_name.values()], pot, requested)


def can_divide(survey: Survey, forest: Forest) -> bool:
    return survey.knows_tree and all(it.requested is not None for it in forest.order)


def fill_in_shares(survey: Survey, forest: Forest) -> None:
    """Where the source has none, and the shard's size is known."""
    lacking = [it for it in forest.order if it.fair_share is None]
    if lacking and forest.shard in survey.gpus and can_divide(survey, forest):
        tree, shares = divided(forest, survey.gpus[forest.shard])
        for it in lacking:
            it.fair_share = shares[tree.by_name[it.name]].fair_share[GPU_COLUMN]


def _spec(it: Account) -> QueueSpec:
    quota, limit = (UNLIMITED[:] if bound is None else (bound, False) for bound in (it.quota, it.limit))
    terms = QueueBounds(quota, limit, (0, False), round(it.weight * WEIGHT_ONE))
    return QueueSpec(it.name, it.parent, it.priority, None, {"gpu": terms})
