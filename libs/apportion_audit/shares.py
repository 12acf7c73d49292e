"""The engine's division of GPUs, for a shard of which only the accounts are known."""

from apportion.amounts import UNLIMITED
from apportion_audit.forest import Forest
from apportion_audit.survey import Account, Survey
from apportion_engine.model.changes import QueueSpec, Terms
from apportion_engine.model.columns import GPU, Columns, plus
from apportion_engine.model.queues import WEIGHT_ONE, Tree
from apportion_engine.policy.fairshare import divide_tree


def divided(forest: Forest, pot: int) -> Tree:
    columns = Columns()
    tree, nothing = Tree(columns), [0] * len(columns.names)
    tree.configure([_spec(it) for it in forest.by_name.values()], 0)
    tree.resolve(whole := plus(nothing, ((GPU, pot),)))
    asked = {
        tree.by_name[it.name]: plus(nothing, ((GPU, max(it.requested or 0, it.allocated or 0)),))
        for it in forest.order
        if not forest.children[it.name]
    }
    divide_tree(tree, whole, asked, "disabled")
    return tree


def can_divide(survey: Survey, forest: Forest) -> bool:
    return survey.knows_tree and all(it.requested is not None for it in forest.order)


def fill_in_shares(survey: Survey, forest: Forest) -> None:
    """Where the source has none, and the shard's size is known."""
    lacking = [it for it in forest.order if it.fair_share is None]
    if lacking and forest.shard in survey.gpus and can_divide(survey, forest):
        tree = divided(forest, survey.gpus[forest.shard])
        for it in lacking:
            it.fair_share = tree.by_name[it.name].fair_share[GPU]


def _spec(it: Account) -> QueueSpec:
    quota, limit = (UNLIMITED[:] if bound is None else (bound, False) for bound in (it.quota, it.limit))
    terms = Terms(quota, limit, (0, False), round(it.weight * WEIGHT_ONE))
    return QueueSpec(it.name, it.parent, it.priority, None, {"gpu": terms})
