"""A queue with live jobs is given children."""

import json

import pytest

from apportion.callers import Caller
from apportion.errors import BadInputError, ForbiddenError
from apportion.messages import HistoryQuery, JobsQuery
from apportion.views import AllocationView, LiveJobView
from apportion_engine import changes
from apportion_ledger.api.assignments import desired
from apportion_protocol.node_messages import Sync
from tests.support.ledger_rig import AGENT

CHILDREN = [{"name": "rest", "parent": "lab"}, {"name": "new", "parent": "lab"}]
JOBS = [{"name": name, "queue": "lab", "resources": {"gpu": 1}} for name in ("ended", "runs", "waits")]


@pytest.fixture(autouse=True)
async def lab(rig):
    shards, queues = [{"name": "default", "usageHalfLife": "1d"}], [{"name": "lab"}, {"name": "other"}]
    await rig.batch(rig.apply(shards=shards, queues=queues, jobs=JOBS), rig.node("n", resources={"gpu": 2}))
    await rig.batch(rig.plan())
    ended, runs = rig.ledger.allocations.rows
    await rig.batch(rig.report(ended, "started"), rig.report(runs, "started"))
    rig.now_ms += 60_000
    pause = changes.HoldsPaused("lab", rig.now_ms + 9000)
    await rig.batch(rig.report(ended, "exited", 0), lambda: rig.ledger.shard("default").apply(pause))


async def test_live_jobs_move_undisturbed_with_all_that_is_theirs(rig):
    await rig.restart()  # The waiting job is now a row of an array.
    used, told = rig.states["default"].past_usage.by_queue["lab"], await desired(rig.ledger, rig.store, Sync(AGENT))
    [[*_, moved]] = await rig.batch(rig.apply(queues=CHILDREN, moveJobsTo=["rest"]))
    assert (moved.name, moved.effect, [dict(it) for it in moved.values]) == (
        *("lab", "updated"),
        [{"field": "jobs.queue", "old": "lab", "new": "rest"}],
    )
    events = [(it.subject, it.body.type) for it in rig.ledger.builder.batch.events]
    assert events == [(f"apportion.v1.events.rest.{it}", "apportion.job.reassigned") for it in ("runs", "waits")]
    assert not (await desired(rig.ledger, rig.store, Sync(AGENT, told.stamp))).nodes
    follower = rig.followers["default"]
    assert [it.queue.name for it in follower.jobs.values()] == ["rest", "rest"]
    assert follower.tree.by_name["lab"].gpus_in_use == follower.tree.by_name["rest"].gpus_in_use == 1000

    await rig.restart()
    state = rig.states["default"]
    assert (state.past_usage.by_queue, list(state.holds_paused_until_ms)) == ({"rest": used}, ["rest"])
    jobs = [(it.name, it.queue, it.state) for it in await rig.query("jobs", LiveJobView, JobsQuery())]
    assert jobs == [("ended", "lab", "succeeded"), ("runs", "rest", "running"), ("waits", "rest", "pending")]
    assert [it.queue for it in await rig.query("history", AllocationView, HistoryQuery())] == ["lab", "rest"]
    assert await rig.batch(rig.plan()) == [1]


async def test_the_command_the_first_file_and_a_snapshot_all_change_nothing_afterwards(rig):
    move = rig.apply(queues=CHILDREN, moveJobsTo=["rest"], jobs=[JOBS[1], JOBS[2] | {"queue": "rest"}])
    [first] = await rig.batch(move)
    assert [it.effect for it in first] == ["created", "created", "updated", "unchanged", "unchanged"]
    listed = json.loads(await rig.snapshot())["jobs"]
    assert [it["queue"] for it in listed] == ["rest", "rest"]
    again = await rig.batch(move, rig.apply(jobs=JOBS), rig.apply(jobs=listed))
    assert {it.effect for results in again for it in results} == {"unchanged"}


async def test_commands_before_and_after_it_in_one_batch_find_their_jobs(rig):
    late, move = JOBS[0] | {"name": "late"}, rig.apply(queues=CHILDREN, moveJobsTo=["rest"])
    *_, [cancelled] = await rig.batch(rig.apply(jobs=[late]), move, rig.cancel("waits"))
    assert cancelled.effect == "cancelled"
    await rig.restart()
    assert {it.name: it.queue.name for it in rig.states["default"].jobs.values()} == {"runs": "rest", "late": "rest"}


@pytest.mark.parametrize(
    ("more", "targets", "cause"),
    [
        ([], [], "name a new leaf below 'lab' for them, with `apportion apply --move-jobs-to LEAF`"),
        ([], ["rset"], "unknown queue 'rset'; did you mean 'rest'?"),
        ([], ["rest", "new"], "cannot move to both 'rest' and 'new'"),
        ([{"name": "deep", "parent": "rest"}], ["rest"], "queue 'rest' is a parent"),
        ([{"name": "root"}], ["root"], "not below a queue that has been a leaf so far"),
        ([{"name": "other", "parent": "lab"}], ["other"], "--move-jobs-to LEAF`, and 'other' is not one"),
    ],
)
async def test_a_refusal_names_its_cause_and_changes_nothing(rig, more, targets, cause):
    [refusal] = await rig.batch(rig.apply(queues=CHILDREN + more, moveJobsTo=targets))
    assert isinstance(refusal, BadInputError)
    assert cause in str(refusal)
    assert not rig.ledger.builder.batch.has_rows
    assert list(rig.states["default"].tree.by_name) == ["lab", "other"]


async def test_only_an_admin_moves_jobs(rig):
    [refusal] = await rig.batch(rig.apply(Caller("submitter", "team", ("lab",)), moveJobsTo=["other"]))
    assert isinstance(refusal, ForbiddenError)
