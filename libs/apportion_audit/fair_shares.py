"""The engine's fair shares of GPUs, for a shard whose queues are known but whose jobs and nodes are not."""

from apportion.amounts import UNLIMITED
from apportion_audit.survey import QueueInfo, Survey
from apportion_audit.tree import QueueTree
from apportion_engine import GPU_COLUMN, WEIGHT_ONE, QueueBounds, QueueSpec, Shares, Tree, divide_gpus


def divide_shard(tree: QueueTree, total_gpus: int) -> tuple[Tree, Shares]:
    leaves = (it for it in tree.order if not tree.children[it.name])
    requested = {it.name: max(it.requested or 0, it.allocated or 0) for it in leaves}
    return divide_gpus([_spec(it) for it in tree.by_name.values()], total_gpus, requested)


def can_divide(survey: Survey, tree: QueueTree) -> bool:
    return survey.has_tree and all(it.requested is not None for it in tree.order)


def fill_in_shares(survey: Survey, tree: QueueTree) -> None:
    """Set the fair shares that the input lacks, if the shard's size is known."""
    without_share = [it for it in tree.order if it.fair_share is None]
    if without_share and tree.shard in survey.gpus and can_divide(survey, tree):
        engine_tree, shares = divide_shard(tree, survey.gpus[tree.shard])
        for it in without_share:
            it.fair_share = shares[engine_tree.by_name[it.name]].fair_share[GPU_COLUMN]


def _spec(it: QueueInfo) -> QueueSpec:
    quota, limit = (UNLIMITED[:] if bound is None else (bound, False) for bound in (it.quota, it.limit))
    bounds = QueueBounds(quota, limit, (0, False), round(it.weight * WEIGHT_ONE))
    return QueueSpec(it.name, it.parent, it.priority, None, {"gpu": bounds})
