"""A queue's terms in the ledger: what is refused, what a job is given, and what a later change leaves alone."""

import json

import pytest

from apportion import clusterfile
from apportion.callers import Caller
from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion.messages import JobsQuery
from apportion.views import LiveJobView
from apportion_engine import plan
from apportion_ledger.api.assignments import desired
from apportion_protocol.node_messages import Sync
from apportion_simulator.replay import replays
from tests.support.ledger_rig import AGENT

ANN, BOB = (Caller("submitter", name, ("lab",), account=name) for name in ("ann", "bob"))
LEAVES = [{"name": "a", "parent": "lab"}, {"name": "b", "parent": "lab"}]


def job(name, queue="a", **fields):
    return {"name": name, "queue": queue, "resources": {"gpu": 1}, "command": ["x"]} | fields


def lab(**terms):
    return [{"name": "lab", **terms}, *LEAVES]


async def granted(rig):
    return {it.name: (it.priority, it.time_limit_seconds) for it in await rig.query("jobs", LiveJobView, JobsQuery())}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"priority": 50}, "job 'bad': its priority 50 is above 10, the maxPriority of queue 'lab'"),
        ({"timeLimit": "25h"}, "job 'bad': its timeLimit 1d1h is above 1d, the maxTimeLimit of queue 'lab'"),
        ({"timeLimit": "25h", "accepted": True, "running": [{"node": "n"}]}, "the maxTimeLimit"),
    ],
)
async def test_a_job_above_a_maximum_is_refused_with_its_whole_command(rig, fields, cause):
    [refusal] = await rig.batch(
        rig.apply(queues=lab(maxPriority=10, maxTimeLimit="1d"), jobs=[job("good"), job("bad", **fields)])
    )
    assert cause in str(refusal)
    assert not rig.ledger.catalog.definitions.queues


async def test_a_job_keeps_what_it_was_given_and_stays_unchanged_when_the_terms_change(rig):
    jobs = [job("bare"), job("own", priority=5, timeLimit="1d")]
    await rig.batch(rig.apply(queues=lab(maxPriority=10, maxTimeLimit="1d", defaultTimeLimit="2h"), jobs=jobs))
    await rig.batch(rig.node("n", simulated=False, resources={"gpu": 1}))
    await rig.batch(rig.plan(), rig.apply(queues=lab(maxPriority=1, maxTimeLimit="1m")))
    await rig.restart()
    assert await granted(rig) == {"bare": (10, 7200), "own": (5, 86_400)}
    [assignment] = (await desired(rig.ledger, rig.store, Sync(AGENT))).nodes["n"]
    assert assignment.launch.terms.time_limit_ms == 7_200_000
    for again in jobs, json.loads(await rig.snapshot(users=True))["jobs"]:
        [results] = await rig.batch(rig.apply(jobs=again))
        assert [it.effect for it in results] == ["unchanged"] * 2


async def test_a_snapshot_plans_and_replays_as_the_cluster_is_after_the_terms_were_tightened(rig, tmp_path):
    jobs = [job("runs", priority=90), job("next", priority=80), job("endless"), job("fine", priority=1, timeLimit=60)]
    await rig.batch(rig.apply(ANN._replace(role="admin"), queues=lab(), jobs=jobs), rig.node("n", resources={"gpu": 1}))
    await rig.batch(rig.plan(), rig.apply(queues=lab(maxPriority=10, defaultTimeLimit="1h", perUser={"waiting": 1})))
    (file := tmp_path / "snapshot.yaml").write_text(
        clusterfile.dump(Cluster.model_validate_json(await rig.snapshot(users=True)))
    )
    cluster = clusterfile.load(file)
    assert [it.state for it in plan(cluster, "cpu").jobs] == ["running", "pending", "pending", "pending"]
    replay = replays(cluster)["default"]
    next(replay.moments(replay._observer, 0))
    assert [it.record for it in replay.state.jobs.values()] == [it.record for it in rig.states["default"].jobs.values()]


async def test_a_user_s_waiting_jobs_are_counted_over_the_subtree_of_the_queue_that_limits_them(rig):
    async def submit(caller, *jobs, **sections):
        [outcome] = await rig.batch(rig.apply(caller, jobs=list(jobs), **sections))
        return str(outcome) if isinstance(outcome, BadInputError) else None

    await rig.batch(rig.apply(queues=lab(perUser={"waiting": 2})), rig.node("n", resources={"gpu": 1}))
    assert "has 0, and submits 3 more" in await submit(ANN, job("1"), job("2", "b"), job("3"))
    assert not await submit(ANN, job("1"), job("2", "b"))
    await rig.restart()
    assert await submit(ANN, job("3")) == (
        "too many waiting jobs: ann may have 2 jobs waiting in queue 'lab' (its perUser.waiting), has 2, and submits "
        "1 more; submit fewer, or wait until some have started"
    )
    assert not await submit(ANN, job("1"), job("2", "b"))
    await rig.batch(rig.plan())
    [running] = rig.ledger.allocations.rows.values()
    await rig.batch(rig.cancel(running.job))  # It is stopping, and will never wait.
    assert not await submit(ANN, job("3"))
    assert not await submit(BOB, job("4"), job("5"))

    above = [{"name": "top", "perUser": {"waiting": 3}}, {"name": "lab", "parent": "top"}]
    admin = BOB._replace(role="admin")
    assert "'top' (its perUser.waiting), has 2" in await submit(admin, job("6"), job("7"), queues=above)
    assert not await submit(admin, job("6"), queues=above)


async def test_an_edit_of_the_terms_tells_each_value(rig):
    before = {"gpuClasses": {"h100": {"quota": 4}, "a100": {"quota": 1}}, "perUser": {"running": 5}}
    after = {
        "gpuClasses": {"h100": {"quota": 2, "limit": 8}},
        "perUser": {"running": 5, "resources": {"memory": "1Ti"}},
        "maxTimeLimit": "36h",
    }
    _, [result] = await rig.batch(*(rig.apply(queues=[{"name": "q", **it}]) for it in (before, after)))
    assert result.changed == ["gpuClasses", "perUser", "maxTimeLimit"]
    assert {it.field: (it.old, it.new) for it in result.values} == {
        "gpuClasses.h100.quota": (4, 2),
        "gpuClasses.h100.limit": (None, 8),
        "gpuClasses.a100.quota": (1, None),
        "perUser.resources.memory": (None, "1Ti"),
        "maxTimeLimit": (None, "1d12h"),
    }
