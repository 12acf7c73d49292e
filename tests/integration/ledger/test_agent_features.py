"""What agents are told of output files and time limits, and what happens if they are too old for that."""

import pytest

from apportion_ledger.api.assignments import AgentTooOldError, desired
from apportion_protocol.node_messages import Feature, OutputFile, Sync
from tests.support.ledger_rig import AGENT


@pytest.fixture
def place(rig):
    async def place(**fields):
        await rig.batch(rig.apply(queues=[{"name": "q"}]), rig.node("n", simulated=False, resources={"gpu": 4}))
        await rig.batch(rig.apply(jobs=[{"name": "j", "queue": "q", "command": ["true"]} | fields]))
        await rig.batch(rig.plan())

    return place


async def assigned(rig, features=tuple(Feature)):
    return (await desired(rig.ledger, rig.store, Sync(AGENT, features=list(features)))).nodes["n"]


async def test_an_older_agent_is_not_given_a_job_with_an_output_file(rig, place):
    await place(output="/out")
    with pytest.raises(AgentTooOldError) as raised:
        await assigned(rig, [Feature.ACCOUNTS])
    [end] = raised.value.ends
    assert end.message == "the agent of node n is too old to write a job's output to a file; upgrade it"


async def test_a_shared_file_is_marked_only_for_a_replica_that_has_run_before(rig, place):
    await place(array="0-1", workdir="/w", output="all", errorOutput="%a.err")
    first, _ = await assigned(rig)
    files = [OutputFile("/w/all", ["stdout"], True), OutputFile("/w/0.err", ["stderr"], False)]
    assert (first.launch.terms.output_files, first.launch.terms.is_repeat) == (files, False)
    await rig.batch(rig.report(first.allocation, "started"))
    await rig.batch(rig.change("requeue", "j.0"))
    await rig.batch(rig.report(first.allocation, "exited", 143))
    await rig.batch(rig.plan())
    assert [(it.launch.job, it.launch.terms.is_repeat) for it in await assigned(rig)] == [("j.1", False), ("j.0", True)]


@pytest.mark.parametrize("is_old", [False, True])
async def test_a_new_time_limit_is_sent_and_an_older_agent_is_warned_of(rig, place, is_old):
    await place(timeLimit="1h")
    [before] = await assigned(rig, () if is_old else Feature)
    await rig.batch(rig.report(before.allocation, "started"))
    [answer] = await rig.batch(rig.change("update", "j", timeLimit="2h"))
    assert ["agent of its node is too old" in it for it in answer.warnings] == [True] * is_old
    assert [it.time_limit_ms for it in (before, *await assigned(rig))] == [3_600_000, 7_200_000]


async def test_an_older_agent_runs_the_members_of_an_array(rig, place):
    await place(array="3-4", env={"APPORTION_ARRAY_INDEX": "of the submitter's own job"})
    assert [it.launch.terms.env["APPORTION_ARRAY_INDEX"] for it in await assigned(rig, ())] == ["3", "4"]
