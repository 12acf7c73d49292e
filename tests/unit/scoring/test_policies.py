from random import Random

import pytest

from tests.unit.scoring.clusters import Shard, random_file
from tests.unit.scoring.reference import Reference


@pytest.mark.parametrize("policy", ["binpack", "spread"])
@pytest.mark.parametrize(("seed", "nodes"), [(0, 1), (1, 5), (2, 12), (3, 32), (4, 33), (5, 70)])
def test_choices_follow_the_rules_until_the_nodes_are_full(policy, seed, nodes):
    file, random = random_file(seed, policy, nodes, jobs=60), Random(seed)
    shard, reference = Shard(file), Reference(file)
    batches = [random.choices(range(60), k=random.randint(1, 6)) for _ in range(20 + 5 * nodes)]
    placed = 0
    for jobs in batches:
        expected = []
        for job in jobs:
            if not (spot := reference.place(job)):
                break
            expected.append(spot)
        assert shard.place([(job, 1) for job in jobs]) == expected
        placed += len(expected)
    assert nodes <= placed < sum(map(len, batches))


def shard_of(policy, nodes, jobs):
    return Shard(
        {
            "shards": [{"name": "default", "placement": policy}],
            "queues": [{"name": "all"}],
            "nodes": [{"name": name, "resources": resources} for name, resources in nodes.items()],
            "jobs": [{"name": f"j{index}", "queue": "all", "resources": each} for index, each in enumerate(jobs)],
        }
    )


@pytest.mark.parametrize(("policy", "node"), [("binpack", "tight"), ("defrag", "roomy")])
def test_defrag_keeps_the_cpu_that_expected_gpu_jobs_need(policy, node):
    nodes = {"tight": {"gpu": 1, "cpu": 8}, "roomy": {"gpu": 1, "cpu": 32}}
    shard = shard_of(policy, nodes, [{"cpu": 6}, {"gpu": 1, "cpu": 8}])
    assert shard.place([(0, 1)]) == [(node, (), False)]


@pytest.mark.parametrize(("policy", "fits"), [("binpack", 3), ("defrag", 4)])
def test_defrag_leaves_remainders_that_expected_fractions_fill(policy, fits):
    shard = shard_of(policy, {"n": {"gpu": 2}}, [{"gpu": 0.4}, {"gpu": 0.6}, {"gpu": 0.6}])
    assert len(shard.place([(0, 2), (1, 2)])) == fits


def test_defrag_keeps_a_whole_node_for_a_rare_large_job_among_many_shapes():
    small = [{"gpu": 1, "memory": (index // 2 + 1) << 20} for index in range(140)]
    shard = shard_of(
        "defrag", {"whole": {"gpu": 4, "memory": 1 << 40}, "odd": {"gpu": 5, "memory": 1 << 40}}, [*small, {"gpu": 4}]
    )
    assert shard.place([(0, 1)]) == [("odd", (0,), False)]


def test_defrag_scores_the_largest_amounts():
    nodes = {"small": {"gpu": 2, "cpu": 1, "memory": 1 << 30}, "vast": {"gpu": 16_384, "cpu": 9e12, "memory": 1 << 53}}
    jobs = [{"gpu": 16_384, "cpu": 0.001, "memory": 1 << 20}, {"gpu": 0.001, "cpu": 8e12}, {"gpu": 1}]
    assert [node for node, _, _ in shard_of("defrag", nodes, jobs).place([(2, 1), (0, 1)])] == ["small", "vast"]


def test_a_shard_without_nodes_fits_nothing():
    shard = shard_of("defrag", {}, [{"gpu": 1}])
    assert (shard.fitting(), shard.place([(0, 1)])) == ([], [])
