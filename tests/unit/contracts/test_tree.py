import pytest

from apportion.cluster import Queue
from apportion.errors import BadInputError
from apportion.queues import tree


def queues(**fields_by_name):
    return {name: Queue(name=name, **fields) for name, fields in fields_by_name.items()}


def test_children_inherit_the_shard_whatever_their_order():
    forest = queues(leaf={"parent": "middle"}, middle={"parent": "root"}, root={"shard": "east"}, other={})
    assert tree.shards_of_queues(forest, ["default", "east"]) == {
        **dict.fromkeys(("leaf", "middle", "root"), "east"),
        "other": "default",
    }


@pytest.mark.parametrize(
    ("forest", "message"),
    [
        (queues(a={"parent": "a"}), "cycle: a -> a"),
        (queues(c={"parent": "a"}, a={"parent": "b"}, b={"parent": "a"}), "cycle: a -> b -> a"),
        (queues(research={}, a={"parent": "reserch"}), "unknown parent 'reserch'; did you mean 'research'"),
        (queues(a={"shard": "west-2"}), "unknown shard 'west-2'"),
        (queues(a={}, b={"parent": "a", "shard": "east"}), "a child is in its parent's shard"),
    ],
)
def test_what_is_not_a_forest_is_refused(forest, message):
    with pytest.raises(BadInputError, match=message):
        tree.shards_of_queues(forest, ["default", "east"])


def test_depth_is_bounded():
    def chain(depth):
        return queues(**{f"q{n}": {"parent": f"q{n + 1}" if n + 1 < depth else None} for n in range(depth)})

    assert len(tree.shards_of_queues(chain(tree.MAX_DEPTH), ["default"])) == tree.MAX_DEPTH
    with pytest.raises(BadInputError, match="levels deep"):
        tree.shards_of_queues(chain(tree.MAX_DEPTH + 1), ["default"])


@pytest.mark.parametrize(
    ("queue", "message"), [("research", "only leaves take jobs.*'team-a'"), ("team_a", "did you mean 'team-a'")]
)
def test_a_job_needs_a_leaf(queue, message):
    forest = queues(**{"research": {}, "team-a": {"parent": "research"}})
    child_of = tree.a_child_of_each_parent(forest.values())
    tree.require_leaf("j", "team-a", forest, child_of)
    with pytest.raises(BadInputError, match=message):
        tree.require_leaf("j", queue, forest, child_of)
