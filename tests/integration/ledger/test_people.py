"""Whose a job is, who may see and change it, and whom it runs as."""

import json

import msgspec
import pytest

from apportion.callers import OWNER, Caller
from apportion.errors import BadInputError, ForbiddenError
from apportion.messages import HistoryQuery, JobsQuery, Query
from apportion.model import HIDDEN
from apportion.views import AllocationView, LiveJobView
from apportion_ledger.api.assignments import AgentTooOldError, desired
from apportion_protocol.audit_messages import MeasuredAttempt, MeasuredAttempts
from apportion_protocol.bodies import decode
from apportion_protocol.node_messages import Sync
from tests.support.ledger_rig import AGENT

ANN = Caller("submitter", "ann-laptop", ("lab",), account="ann")
BOB = Caller("submitter", "bob", ("lab",), account="bob")
LEAD = Caller("submitter", "lea", ("lab",), account="lea", is_lead=True)
OTHER_LEAD = Caller("submitter", "olga", ("other",), account="olga", is_lead=True)
TEAM = Caller("submitter", "team", ("lab",))
SHARED_ANN = Caller("submitter", "ann", ("lab",))
REISSUED = Caller("submitter", "ann-laptop", ("lab",), account="mallory")
ADMIN = Caller("admin", "carol", account="carol")
VIEWER = Caller("viewer", "ann")
TREE = [{"name": "lab"}, {"name": "q", "parent": "lab"}, {"name": "other"}]
JOB = {"name": "j", "queue": "q", "command": ["train", "secret"], "env": {"TOKEN": "t"}, "resources": {"gpu": 1}}
NODE = {"resources": {"gpu": 4}, "class": "h100", "simulated": False}


@pytest.fixture(autouse=True)
async def lab(rig):
    await rig.batch(rig.apply(queues=TREE), rig.node("n", **NODE))


async def run(rig, caller, **fields):
    """Submit the job and place it. Returns its allocation."""
    await rig.batch(rig.apply(caller, jobs=[JOB | fields]))
    await rig.batch(rig.plan())
    return max(rig.ledger.allocations.rows)


async def launch(rig, knows_accounts=True):
    [assignment] = (await desired(rig.ledger, rig.store, Sync(AGENT, knows_accounts=knows_accounts))).nodes["n"]
    return assignment.launch


async def events(rig):
    rows = await rig.connection.fetch("SELECT events FROM outbox ORDER BY id")
    return [body for (events,) in rows for _, _, body in msgspec.json.decode(events)]


@pytest.mark.parametrize(
    ("caller", "named", "user", "account"),
    [
        (ANN, None, "ann", "ann"),
        (ANN, "ann", "ann", "ann"),
        (TEAM, None, "team", None),
        (SHARED_ANN, "ann", "ann", None),
        (OWNER, None, "owner", None),
        (OWNER, "ann", "ann", None),
        (ADMIN, None, "carol", "carol"),
        (ADMIN, "ann", "ann", None),
    ],
)
async def test_the_user_is_everywhere_and_only_a_credential_gives_an_account(rig, caller, named, user, account):
    allocation = await run(rig, caller, user=named)
    await rig.restart()
    assert (await launch(rig)).terms.account == account
    assert [job.record.user for job in rig.states["default"].jobs.values()] == [user]
    assert [it.user for it in await rig.query("jobs", LiveJobView, JobsQuery(user=user))] == [user]
    assert not await rig.query("jobs", LiveJobView, JobsQuery(user="nobody"))
    assert json.loads(await rig.snapshot(users=True))["jobs"][0].get("user", "owner") == user
    assert "user" not in json.loads(await rig.snapshot())["jobs"][0]

    await rig.batch(rig.report(allocation, "started"), rig.report(allocation, "exited", 0), rig.delete(["j"]))
    [past] = await rig.query("history", AllocationView, HistoryQuery(user=user))
    assert (past.user, past.gpu_class) == (user, "h100")
    assert [it["data"]["user"] for it in await events(rig)] == [user] * 6


@pytest.mark.parametrize("caller", [ANN, LEAD, TEAM])
async def test_only_an_admin_names_another_user(rig, caller):
    [refusal] = await rig.batch(rig.apply(caller, jobs=[JOB | {"name": "first"}, JOB | {"user": "bob"}]))
    assert isinstance(refusal, ForbiddenError)
    assert "job 'j' as the user 'bob'; only an admin" in str(refusal)
    assert not rig.states["default"].jobs


@pytest.mark.parametrize(
    ("caller", "may_change", "sees_command"),
    [
        *((it, True, True) for it in (ANN, ANN._replace(name="ann-desktop"), LEAD, ADMIN)),
        *((it, True, False) for it in (TEAM, SHARED_ANN)),
        *((it, False, False) for it in (BOB, REISSUED, OTHER_LEAD, VIEWER)),
    ],
)
async def test_who_may_change_a_person_s_job_and_see_its_command(rig, caller, may_change, sees_command):
    await rig.batch(rig.apply(ANN, jobs=[JOB]))
    [view] = await rig.query("jobs", LiveJobView, JobsQuery(names=["j"]), caller)
    [listed] = json.loads(await rig.snapshot(caller))["jobs"]
    assert (view.command, listed["command"]) == ((JOB["command"],) * 2 if sees_command else (None, [HIDDEN]))
    assert listed["env"] == {"TOKEN": "t" if caller is ADMIN else HIDDEN}
    outcomes = await rig.batch(rig.cancel("j", caller=caller), rig.delete(["j"], caller=caller))
    assert [isinstance(it, ForbiddenError) for it in outcomes] == [not may_change] * 2
    assert len(rig.states["default"].jobs) == (not may_change)


@pytest.mark.parametrize("caller", [BOB, REISSUED, LEAD, TEAM, SHARED_ANN])
async def test_a_guess_at_another_s_job_gets_the_same_answer_whether_it_is_right_or_wrong(rig, caller):
    await rig.batch(rig.apply(ANN, jobs=[JOB]))
    guesses = JOB, JOB | {"user": "ann"}, JOB | {"command": ["train", "x"]}, JOB | {"env": {"TOKEN": "x"}}
    answers = await rig.batch(*(rig.apply(caller, jobs=[it]) for it in guesses))
    assert all(isinstance(it, BadInputError) for it in answers)
    assert set(map(str, answers)) == {"job 'j' already exists, and belongs to ann; choose another name"}


@pytest.mark.parametrize("submitter", [ANN, TEAM])
async def test_the_same_file_and_the_cluster_s_snapshot_are_unchanged(rig, submitter):
    await rig.batch(rig.apply(submitter, jobs=[JOB]))
    await rig.restart()
    for caller in submitter, OWNER:
        for jobs in [JOB], json.loads(await rig.snapshot(caller, users=True, hide_env=True))["jobs"]:
            [[result]] = await rig.batch(rig.apply(caller, jobs=jobs))
            assert result.effect == "unchanged"
    [refusal] = await rig.batch(rig.apply(jobs=[JOB | {"user": "bob"}]))
    assert "its user differs" in str(refusal)


async def test_a_cancelled_job_says_by_whom_also_after_a_restart(rig):
    allocation = await run(rig, ANN)
    await rig.batch(rig.cancel("j", caller=LEAD), rig.cancel("j", caller=ANN))
    await rig.restart()
    [stopping] = await rig.query("jobs", LiveJobView, JobsQuery())
    assert (stopping.state, stopping.reason) == ("stopping", "The job was cancelled by lea.")
    await rig.batch(rig.report(allocation, "exited", 143))
    [ended] = await rig.query("jobs", LiveJobView, JobsQuery())
    assert (ended.state, ended.reason, ended.cancelled_by) == ("cancelled", "cancelled by lea", "lea")
    [attempt] = await rig.query("history", AllocationView, HistoryQuery())
    assert attempt.reason == "The job was cancelled by lea."
    last = (await events(rig))[-1]["data"]
    assert (last["message"], last["cancelledBy"], last["user"]) == ("Cancelled by lea.", "lea", "ann")
    assert not rig.ledger.commands.updates.cancelled_by


async def test_an_older_agent_is_never_given_a_personal_job(rig):
    await run(rig, TEAM, name="shared")
    await run(rig, ANN)
    with pytest.raises(AgentTooOldError) as raised:
        await launch(rig, knows_accounts=False)
    await rig.batch(lambda: rig.ledger.fleet.report(Sync(AGENT, None, raised.value.ends)))
    assert (await launch(rig, knows_accounts=False)).job == "shared"
    [failed] = await rig.query("jobs", LiveJobView, JobsQuery(state="failed"))
    assert (failed.name, failed.exit_code) == ("j", 126)
    assert failed.reason == "the agent of node n is too old to run a job as its user; upgrade it"


@pytest.mark.parametrize(
    ("shard", "job", "keeps_running"),
    [("stop", None, False), ("keepRunning", None, True), ("keepRunning", "stop", False), ("stop", "keepRunning", True)],
)
async def test_a_job_s_own_setting_for_a_disconnect_goes_before_its_shard_s(rig, shard, job, keeps_running):
    await rig.batch(rig.apply(shards=[{"name": "default", "onDisconnect": shard}]))
    await run(rig, OWNER, onDisconnect=job)
    assert (await launch(rig)).terms.keeps_running == keeps_running


async def test_measures_come_only_from_the_node_s_agent_and_add_up_over_attempts(rig):
    async def shown(name, view, query):
        return [(it.cpu_seconds, it.peak_memory, it.gpu_utilisation) for it in await rig.query(name, view, query)]

    first = await run(rig, ANN, retries=1)
    await rig.batch(rig.report(first, "started"), rig.measure(first, "stranger", cpu_ms=9))
    assert await shown("jobs", LiveJobView, JobsQuery()) == [(None, None, None)]
    await rig.batch(rig.measure(first, cpu_ms=500, peak_memory=70, gpu_utilisation=0.1))
    assert rig.ledger.builder.batch.only_progress == {first}
    await rig.restart()
    assert await shown("jobs", LiveJobView, JobsQuery()) == [(0.5, 70, 0.1)]

    rig.now_ms += 1000
    await rig.batch(rig.measure(first, cpu_ms=1500), rig.report(first, "exited", 1), rig.measure(first, cpu_ms=1))
    rig.now_ms += 600_000
    await rig.batch()
    await rig.batch(rig.plan())
    [second] = rig.ledger.allocations.rows
    await rig.batch(rig.measure(second, cpu_ms=250, peak_memory=60, gpu_utilisation=0.9), rig.report(second, "started"))
    rig.now_ms += 3000
    assert await shown("history", AllocationView, HistoryQuery()) == [(1.5, 70, 0.1), (0.25, 60, 0.9)]
    assert await shown("jobs", LiveJobView, JobsQuery()) == [(1.75, 70, 0.7)]
    measured = decode(MeasuredAttempts, await rig.queries.measured_attempts(Query()))
    assert measured.attempts == [MeasuredAttempt("j", "q", "ann", 1000, 3000, 0.9)]
