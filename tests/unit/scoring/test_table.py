import pytest

from apportion_engine.model.layout.fit import DEDICATED
from apportion_engine.scoring import scorer, table
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.scoring.table import Ask
from tests.unit.scoring.clusters import POLICIES, Shard, random_file, replicas_placed


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("nodes", [3, 32, 100])
def test_a_kept_table_chooses_as_a_fresh_one(policy, nodes):
    file = random_file(nodes, policy, nodes, jobs=40)
    kept, fresh = Shard(file), Shard(file)
    expected = []
    for answer in fresh.churn(0, rounds=15, batch=30):
        expected.append(answer)
        fresh.scorer = Scorer(fresh.state, "cpu")
    assert list(kept.churn(0, rounds=15, batch=30)) == expected
    assert replicas_placed(expected) > nodes


@pytest.mark.parametrize("policy", POLICIES)
def test_a_batch_is_placed_as_its_replicas_are_one_by_one(policy):
    file = random_file(1, policy, nodes=70, jobs=40)
    together, alone = Shard(file), Shard(file)
    jobs = together.fitting()
    expected = []
    for job in jobs:
        alone.scorer = Scorer(alone.state, "cpu")
        expected += alone.place([(job, 1)])
    assert together.place([(job, 1) for job in jobs]) == expected
    assert len(expected) == len(jobs) > 30


@pytest.mark.parametrize("policy", POLICIES)
def test_more_shapes_than_slots_change_no_choice(policy, monkeypatch):
    file = random_file(2, policy, nodes=40, jobs=50)
    expected = list(Shard(file).churn(0, rounds=12, batch=8))
    monkeypatch.setattr(table, "_MAX_SLOTS", 8)
    monkeypatch.setattr(scorer, "MAX_ASKS", 8)
    assert list(Shard(file).churn(0, rounds=12, batch=8)) == expected


def test_only_the_admitted_options_are_used():
    nodes = [{"name": name, "resources": {"cpu": cpu}} for name, cpu in (("small", 8), ("large", 64))]
    jobs = [{"name": "j", "queue": "all", "resources": {"cpu": "50%"}}]
    shard = Shard({"queues": [{"name": "all"}], "nodes": nodes, "jobs": jobs})
    shape = shard.state.jobs[0].shape

    def nodes_with(*kinds):
        admitted = bytes(kind in kinds and option == DEDICATED for kind in range(2) for option in range(2))
        return [node.name for node, _, _ in shard.scorer.place([(Ask(shape, admitted=admitted), 9)])]

    assert nodes_with(1) == ["large", "large"]
    assert nodes_with(0) == ["small", "small"]
    assert nodes_with() == []
