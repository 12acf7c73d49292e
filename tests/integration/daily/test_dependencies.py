"""Jobs that wait for others, in the ledger. Each step of `lab` also restarts it."""

import json

import pytest

from apportion.errors import BadInputError

FOLLOWERS = [{"name": condition, condition: "a"} for condition in ("after", "afterAny", "afterFailure")]


async def test_a_job_that_waits_is_no_demand_and_says_for_what(lab):
    await lab.submit({"name": "c", "after": ["a", "b"]}, {"name": "a"}, {"name": "b", "queue": "far"})
    assert (lab.running, lab.requested()) == (["a", "b"], 1)
    assert (await lab.job("c")).reason == "waiting for job a to succeed"
    await lab.end("a")
    assert (await lab.job("c")).reason == "waiting for job b to succeed"
    await lab.end("b")
    assert lab.running == ["c"]


@pytest.mark.parametrize("when", ["before", "in the same batch", "after"])
@pytest.mark.parametrize(
    ("exit_code", "runs", "doomed", "reason"),
    [
        (0, "after", "afterFailure", "it waited for job a to fail, which has succeeded"),
        (1, "afterFailure", "after", "it waited for job a to succeed, which has failed"),
        (143, "afterFailure", "after", "it waited for job a to succeed, which was cancelled"),
    ],
)
async def test_each_condition(lab, when, exit_code, runs, doomed, reason):
    await lab.submit({"name": "a"})
    if when == "before":
        await lab.submit(*FOLLOWERS)
    if exit_code == 143:
        await lab.change("cancel", "a")
    assert lab.running == (["a"] if exit_code != 143 else [])
    await lab.do(*lab.exiting("a", exit_code), *[lab.submitting(*FOLLOWERS)] * (when == "in the same batch"))
    if when == "after":
        await lab.submit(*FOLLOWERS)
    assert lab.running == sorted([runs, "afterAny"])
    assert ((await lab.job(doomed)).state, (await lab.job(doomed)).reason) == ("cancelled", reason)


async def test_a_failure_cancels_a_long_chain_in_one_batch(lab):
    await lab.submit({"name": "j0"}, *({"name": f"j{at + 1}", "after": f"j{at}"} for at in range(2000)))
    await lab.end("j0", exit_code=1)
    assert await lab.names(active=True) == []
    assert (await lab.job("j2000")).reason == "it waited for job j1999 to succeed, which was cancelled"


async def test_a_retry_or_an_eviction_is_no_end(lab):
    await lab.submit({"name": "a", "retries": 1}, *FOLLOWERS)
    await lab.end("a", exit_code=1)
    await lab.do(lambda: None)
    await lab.change("requeue", "a")
    await lab.end("a", exit_code=143)
    assert (lab.running, len(await lab.names(active=True))) == (["a"], 4)


async def test_an_array_counts_once_all_of_it_has_ended(lab):
    await lab.submit({"name": "a", "array": "0-1"}, *FOLLOWERS, {"name": "one", "after": "a.1", "array": "0-1%1"})
    await lab.end("a.0", exit_code=1)
    assert lab.running == ["a.1"]
    await lab.end("a.1")
    assert lab.running == ["afterAny", "afterFailure", "one.0"]


async def test_an_array_that_can_never_start_is_cancelled_whole(lab):
    await lab.submit({"name": "a"}, {"name": "s", "after": "a", "array": "0-9"}, {"name": "z", "afterAny": "s"})
    assert (await lab.job("s")).reason == "waiting for job a to succeed"
    await lab.end("a", exit_code=1)
    array = await lab.job("s")
    assert (array.state, array.array.cancelled) == ("cancelled", 10)
    assert (array.reason, lab.running) == ("it waited for job a to succeed, which has failed", ["z"])


async def test_deleting_a_pending_job_counts_as_cancelling_it(lab):
    await lab.submit({"name": "a", "paused": True}, *FOLLOWERS)
    await lab.do(lab.rig.delete(["a"]), lab.submitting({"name": "a", "paused": True}))
    assert lab.running == ["afterAny", "afterFailure"]


@pytest.mark.parametrize(
    ("jobs", "cause"),
    [
        ([{"name": "a", "after": "nobody"}], "job 'a': after names the unknown job 'nobody'"),
        ([{"name": "a", "array": "0-3"}, {"name": "b", "afterAny": "a.4"}], "unknown job 'a.4'"),
        ([{"name": "a", "afterAny": "a"}], "'a' would wait for itself"),
        ([{"name": "a", "array": "0-3", "after": "a.1"}], "'a' would wait for itself"),
        ([{"name": "a", "after": "b"}, {"name": "b", "afterFailure": "a"}], "cycle: a after b after a"),
        ([{"name": "a", "after": "b", "afterFailure": "b"}, {"name": "b"}], "cannot both succeed and fail"),
    ],
)
async def test_what_is_refused_submits_nothing(lab, jobs, cause):
    with pytest.raises(BadInputError, match=cause):
        await lab.submit({"name": "fine"}, *jobs)
    assert await lab.names() == []


async def test_a_snapshot_leaves_out_what_a_stopping_job_dooms(lab):
    chain = {"name": "train", "array": "0-1", "after": "prepare"}, {"name": "test", "after": "train"}
    await lab.submit({"name": "prepare"}, *chain, {"name": "tidy", "afterAny": "test"})
    await lab.change("cancel", "prepare")
    assert [it["name"] for it in json.loads(await lab.rig.snapshot())["jobs"]] == ["tidy"]


async def test_a_waiting_array_s_rows_are_written_only_when_it_may_start(lab):
    async def versions():
        return await lab.rig.connection.fetch("SELECT xmin::text FROM jobs WHERE array_name = 's' ORDER BY id")

    await lab.submit({"name": "a"}, {"name": "b"}, {"name": "s", "array": "0-2", "after": "a,b"})
    before = await versions()
    await lab.end("a")
    assert ({it.reason for it in await lab.jobs("s")}, await versions()) == ({"waiting for job b to succeed"}, before)


async def test_nothing_is_kept_of_a_job_that_was_deleted_while_it_waited(lab):
    await lab.submit({"name": "a"}, {"name": "b", "after": "a"}, {"name": "s", "array": "0-2", "after": "a"})
    await lab.rig.batch(lab.rig.delete(["b", "s"]))
    assert not lab.rig.ledger.gates._waiting_for
