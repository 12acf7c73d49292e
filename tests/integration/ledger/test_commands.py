"""Commands that race in one batch, and what the tables refuse."""

import pytest

from apportion.errors import BadInputError, UnavailableError
from apportion_ledger.storage.postgres import PostgresStore

JOB = {"name": "j", "queue": "leaf", "resources": {"gpu": 1}}
TREE = [{"name": "top"}, {"name": "leaf", "parent": "top"}, {"name": "a"}, {"name": "b"}]
RACES = {
    "a cycle": (
        lambda rig: rig.apply(queues=[{"name": "a", "parent": "b"}]),
        lambda rig: rig.apply(queues=[{"name": "b", "parent": "a"}]),
    ),
    "a missing parent": (
        lambda rig: rig.delete(queues=["a"]),
        lambda rig: rig.apply(queues=[{"name": "c", "parent": "a"}]),
    ),
    "deleting a busy queue": (lambda rig: rig.apply(jobs=[JOB]), lambda rig: rig.delete(queues=["leaf"])),
    "a child under a busy leaf": (
        lambda rig: rig.apply(jobs=[JOB]),
        lambda rig: rig.apply(queues=[{"name": "c", "parent": "leaf"}]),
    ),
    "two jobs of one name": (lambda rig: rig.apply(jobs=[JOB]), lambda rig: rig.apply(jobs=[JOB | {"priority": 1}])),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("race", RACES)
async def test_of_two_edits_that_conflict_the_second_is_refused_alone(rig, race, order):
    await rig.batch(rig.apply(queues=TREE))
    first, second = (make(rig) for make in RACES[race][::order])
    outcomes = await rig.batch(first, second, rig.apply(queues=[{"name": "bystander"}]))
    assert [isinstance(outcome, BadInputError) for outcome in outcomes] == [False, True, False]
    definitions = rig.ledger.catalog.definitions
    await rig.restart()
    assert rig.ledger.catalog.definitions == definitions


async def test_the_same_job_again_is_no_change_however_it_is_written_and_even_after_its_end(rig):
    await rig.batch(rig.apply(queues=TREE, jobs=[JOB | {"resources": {"memory": "1Gi", "gpu": 1}}]), rig.cancel("j"))
    await rig.restart()
    [[result]] = await rig.batch(rig.apply(jobs=[JOB | {"resources": {"gpu": 1.0, "memory": 2**30}, "minReplicas": 1}]))
    assert result.effect == "unchanged"
    refusal, _, [result] = await rig.batch(rig.apply(jobs=[JOB]), rig.delete(["j"]), rig.apply(jobs=[JOB]))
    assert "its resources differs" in str(refusal)
    assert result.effect == "created"


async def test_a_stale_plan_and_stray_reports_change_nothing(rig):
    await rig.batch(rig.apply(queues=TREE, jobs=[JOB]), rig.node("n", resources={"gpu": 1}))
    plan = rig.plan()
    assert await rig.batch(plan, plan) == [1, 0]
    [old] = rig.ledger.allocations.rows
    await rig.batch(rig.node("n", "lost", resources={"gpu": 1}), rig.node("n", resources={"gpu": 1}))
    await rig.batch(rig.plan())
    [new] = rig.ledger.allocations.rows
    await rig.batch(rig.report(old, "exited", 0), rig.report(new, "exited", 0, agent="stranger"))
    assert list(rig.ledger.allocations.rows) == [new]


async def test_a_deposed_ledger_commits_nothing(rig):
    await PostgresStore(rig.connection).take_over(rig.now_ms)
    with pytest.raises(UnavailableError, match="taken over"):
        await rig.batch(rig.apply(queues=TREE))
    assert not await rig.connection.fetch("SELECT FROM queues")
