"""Changing, restarting and rerunning jobs, in the ledger. Each step of `lab` also restarts it."""

import pytest

from apportion.callers import Caller
from apportion.errors import BadInputError, ForbiddenError
from apportion.messages import Action, ActionsQuery
from tests.integration.daily.lab import ANN, BOB, LEAD, effects

WHOLE = {"resources": {"gpu": 4}}
GANG = {"name": "g", "replicas": 3, "retries": 1}


async def test_a_higher_priority_goes_first(lab):
    await lab.submit({"name": "a"} | WHOLE, {"name": "b"} | WHOLE, {"name": "c"} | WHOLE, caller=ANN)
    [result] = (await lab.change("update", "c", priority=60, caller=ANN)).results
    assert [(it.field, it.old, it.new) for it in result.values] == [("priority", 50, 60)]
    assert effects(await lab.change("update", "c", priority=60)) == {"c": "unchanged"}
    await lab.end("a")
    assert lab.running == ["c"]


async def test_a_running_job_with_a_new_priority_is_judged_by_it_at_once(lab):
    rig = lab.rig
    await lab.submit({"name": "a"} | WHOLE, {"name": "b"} | WHOLE)
    await rig.batch(rig.plan(evicting=True))
    assert lab.running == ["a"]
    await rig.batch(rig.change("update", "a", priority=10))
    await rig.batch(rig.plan(evicting=True))
    assert lab.running == ["b"]


async def test_only_an_admin_or_a_lead_raises_the_limit_of_a_running_job(lab):
    await lab.submit({"name": "a", "timeLimit": "2h"} | WHOLE, {"name": "b", "timeLimit": "2h"}, caller=ANN)
    await lab.change("update", "b", time_limit="3h", caller=ANN)
    await lab.change("update", "a", time_limit="1h", caller=ANN)
    with pytest.raises(ForbiddenError, match="only an admin or a lead"):
        await lab.change("update", "b", "a", time_limit="4h", caller=ANN)
    assert [it.time_limit_seconds for it in await lab.jobs()] == [3600, 3 * 3600]
    before = (await lab.job("b")).expected_start
    await lab.change("update", "a", time_limit="4h", caller=LEAD)
    assert ((await lab.job("b")).expected_start - before).total_seconds() == 3 * 3600


async def test_an_update_meets_the_terms_of_the_queue(lab):
    terms = {"maxPriority": 20, "maxTimeLimit": "1h", "perUser": {"waiting": 1}}
    await lab.do(lab.rig.apply(queues=[{"name": "r", "parent": "lab", **terms}]))
    await lab.submit({"name": "a", "paused": True}, {"name": "b", "paused": True}, caller=ANN)
    for fields, cause in (
        ({"queue": "r"}, "priority 50 is above 20"),
        ({"queue": "lab"}, "only leaves"),
        ({"queue": "far"}, "not allowed"),
        ({"queue": "r", "priority": 5, "time_limit": "2h"}, "timeLimit 2h is above 1h"),
    ):
        with pytest.raises(BadInputError, match=cause):
            await lab.change("update", "a", caller=ANN, **fields)
    with pytest.raises(BadInputError, match="too many waiting"):
        await lab.change("update", "a", "b", queue="r", priority=5, caller=ANN)
    await lab.change("update", "a", queue="r", priority=5, caller=ANN)
    assert [(it.queue, it.time_limit_seconds) for it in await lab.jobs()] == [("r", 3600), ("q", None)]


async def test_a_job_moves_to_another_shard_with_its_failures_and_its_gate(lab):
    await lab.submit({"name": "a", "retries": 1}, {"name": "b", "afterAny": "a"})
    with pytest.raises(BadInputError, match="runs, so its queue cannot change"):
        await lab.change("update", "a", queue="far")
    await lab.do(*lab.exiting("a", 1), lab.rig.change("update", "a", "b", queue="far"))
    await lab.do(lambda: None)
    assert [[it.node for it in job.running] for job in await lab.jobs()] == [["m"], []]
    await lab.end("a", exit_code=1)
    assert [(it.state, [each.node for each in it.running]) for it in await lab.jobs()] == [
        ("failed", []),
        ("starting", ["m"]),
    ]


async def test_an_array_moves_without_the_members_that_run(lab):
    await lab.submit({"name": "s", "array": "0-5"})
    answer = await lab.change("update", "s", queue="far")
    assert answer.warnings == ["job s.0 runs, and so stays in its queue; likewise s.1, s.2 and s.3"]
    assert [it.queue for it in await lab.jobs("s")] == ["q"] * 4 + ["far"] * 2
    assert await lab.names(queue="q", fold=True) == await lab.names(queue="far", fold=True) == ["s"]


async def test_a_pause_keeps_a_job_waiting_and_a_requeue_uses_no_retry(lab):
    await lab.submit({"name": "a"}, caller=ANN)
    assert "not stopped by a pause" in (await lab.change("pause", "a", caller=ANN)).warnings[0]
    assert effects(await lab.change("requeue", "a", caller=LEAD)) == {"a": "requeued"}
    await lab.end("a", exit_code=143)
    job, [attempt] = await lab.job("a"), await lab.history("a")
    assert (job.state, job.paused_by, lab.requested()) == ("pending", "ann", 0)
    assert (attempt.rule, attempt.reason.split(". ")[0]) == (None, "Stopped because lea requeued its job")
    await lab.change("resume", "a", caller=ANN)
    assert lab.running == ["a"]


async def test_patterns_and_filters_pass_over_the_jobs_of_others(lab):
    await lab.submit({"name": "t1"}, {"name": "t2", "queue": "r"}, {"name": "s", "array": "0-1%1"}, caller=ANN)
    await lab.submit({"name": "t3"}, caller=BOB)
    assert effects(await lab.change("pause", "t*", caller=ANN)) == {"t1": "paused", "t2": "paused"}
    assert effects(await lab.change("cancel", users=["ann"], caller=BOB)) == {}
    assert effects(await lab.change("cancel", queues=["lab"], state="pending", caller=LEAD)) == {"s.1": "cancelled"}
    assert effects(await lab.change("cancel", queues=["q"], users=["ann"])) == {"t1": "cancelled", "s": "cancelled"}
    assert effects(await lab.change("cancel")) == {}
    assert lab.running == ["t2", "t3"]


@pytest.mark.parametrize("verb", ["update", "pause", "resume", "requeue", "rerun", "replace"])
async def test_nobody_changes_the_job_of_another_person(lab, verb):
    await lab.submit({"name": "a"}, caller=ANN)
    if verb in ("rerun", "replace"):
        await lab.end("a")
    special = {
        "rerun": lambda: lab.rerun("a", caller=BOB),
        "replace": lambda: lab.submit({"name": "a"}, caller=BOB, replace=True),
        "update": lambda: lab.change(verb, "a", caller=BOB, priority=1),
    }
    with pytest.raises(ForbiddenError, match="belongs to ann"):
        await special.get(verb, lambda: lab.change(verb, "a", caller=BOB))()


async def test_a_rerun_keeps_its_user_its_settings_and_its_history(lab):
    await lab.submit({"name": "a", "timeLimit": "1h"}, caller=ANN)
    with pytest.raises(BadInputError, match="has not ended"):
        await lab.rerun("a")
    await lab.change("update", "a", priority=7)
    await lab.end("a", exit_code=124)
    assert effects(await lab.rerun("a", time_limit="2h", caller=LEAD)) == {"a": "resubmitted"}
    job = await lab.job("a")
    assert (job.run, job.user, job.priority, job.time_limit_seconds, job.exit_code) == (2, "ann", 7, 7200, None)
    assert await lab.rig.connection.fetchval("SELECT account FROM jobs") == "ann"
    await lab.end("a")
    with pytest.raises(BadInputError, match="belongs to ann, so a job of lea does not replace it"):
        await lab.submit({"name": "a"}, replace=True, caller=LEAD)
    assert effects(await lab.submit({"name": "a", "command": ["other"]}, replace=True, caller=ANN)) == {"a": "replaced"}
    assert [(it.run, it.outcome) for it in await lab.history("a", current=True)] == [
        (1, "failed"),
        (2, "succeeded"),
        (3, None),
    ]
    with pytest.raises(BadInputError, match="has not ended, so it is not replaced"):
        await lab.submit({"name": "a"}, replace=True)
    await lab.end("a")
    await lab.do(lab.rig.delete(["a"]), lab.submitting({"name": "a"}))
    assert [it.run for it in await lab.history("a", current=True)] == [1]


async def test_a_member_that_runs_again_in_time_saves_what_waits_for_its_array(lab):
    await lab.submit({"name": "s", "array": "0-2%1"}, {"name": "sum", "after": "s"})
    await lab.end("s.0", exit_code=1)
    assert effects(await lab.rerun("s")) == {"s.0": "resubmitted"}
    for name in ("s.1", "s.2", "s.0"):
        assert lab.running == [name]
        await lab.end(name)
    assert lab.running == ["sum"]
    assert "nothing runs again" in (await lab.rerun("s")).warnings[0]
    assert effects(await lab.rerun("s", all=True)) == {"s": "resubmitted"}


async def test_a_pipeline_is_made_again(lab):
    await lab.submit({"name": "a"}, {"name": "s", "array": "0-1", "after": "a"}, {"name": "z", "after": "s"})
    await lab.end("a", exit_code=1)
    assert "job z is cancelled at once" in (await lab.rerun("z")).warnings[0]
    await lab.rerun("z", "s", "a")
    assert lab.running == ["a"]
    await lab.end("a")
    await lab.end("s.0", "s.1", exit_code=1)
    await lab.rerun("s.1")
    await lab.end("s.1")
    assert (await lab.job("s")).reason == "1 of its 2 jobs failed: s.0"
    await lab.rerun("s", "z")
    await lab.end("s.0")
    assert (lab.running, (await lab.job("s")).state) == (["z"], "succeeded")


async def test_an_array_is_replaced_by_another(lab):
    await lab.submit({"name": "s", "array": "0-1"})
    await lab.end("s.0", "s.1")
    await lab.submit({"name": "s", "array": "1-2"}, replace=True)
    assert await lab.names() == ["s.1", "s.2"]
    assert [(it.job, it.run) for it in await lab.history("s", current=True)] == [("s.1", 1), ("s.1", 2), ("s.2", 2)]


@pytest.mark.parametrize(("restart_all", "again"), [(True, [0, 1, 2]), (False, [1, 2])])
@pytest.mark.parametrize("cause", ["failure", "requeue"])
async def test_a_gang_that_asks_for_it_restarts_also_what_had_succeeded(lab, restart_all, again, cause):
    await lab.submit(GANG | {"restartAll": restart_all})
    await lab.end("g", replica=0)
    await (lab.end("g", replica=1, exit_code=1) if cause == "failure" else lab.change("requeue", "g"))
    await lab.end("g", exit_code=143)
    await lab.do(lambda: None)
    assert [it.replica for it in await lab.history("g") if it.state != "ended"] == again
    await lab.end("g")
    assert (await lab.job("g")).state == "succeeded"


@pytest.mark.parametrize("queue", ["r", "far"])
async def test_a_member_that_is_named_beside_its_array_is_changed_once(lab, queue):
    await lab.submit({"name": "s", "array": "0-2", "paused": True})
    assert effects(await lab.change("update", "s.0", "s", "s.1", "s*", queue=queue)) == {"s": "updated"}
    assert {it.queue for it in await lab.jobs("s")} == {queue}


async def test_an_array_stays_its_user_s_when_the_queue_of_its_row_is_deleted(lab):
    await lab.submit({"name": "s", "array": "0-5"}, caller=ANN)
    await lab.change("update", "s", queue="r", caller=ANN)
    await lab.change("cancel", "s.4", "s.5")
    await lab.do(lab.rig.delete(queues=["r"]))
    with pytest.raises(ForbiddenError, match="belongs to ann"):
        await lab.change("cancel", "s", caller=BOB)
    assert effects(await lab.change("cancel", "s", caller=ANN)) == {"s": "cancelled"}


async def test_a_user_does_not_undo_the_pause_of_a_lead(lab):
    await lab.submit({"name": "a"}, {"name": "b", "user": "ann", "paused": True}, caller=ANN)
    await lab.submit({"name": "c", "user": "ann", "paused": True})
    await lab.change("pause", "a", caller=LEAD)
    assert (await lab.job("a")).reason == "paused by lea. Once it stops, it does not start again"
    with pytest.raises(ForbiddenError, match="lea has paused job 'a'"):
        await lab.change("resume", "b", "a", caller=ANN)
    assert effects(await lab.change("resume", "b", "c", caller=ANN)) == {"b": "resumed", "c": "resumed"}
    assert effects(await lab.change("resume", "a", caller=LEAD)) == {"a": "resumed"}


async def test_a_requeue_leaves_a_job_that_waits_for_its_victims(lab):
    await lab.submit({"name": "low", "priority": 1} | WHOLE)
    await lab.submit({"name": "high"} | WHOLE)
    await lab.rig.batch(lab.rig.plan(evicting=True))
    assert effects(await lab.change("requeue", "high")) == {"high": "unchanged"}
    assert [it.name for it in lab.rig.states["default"].nominated] == ["high"]


@pytest.mark.parametrize(("fields", "name"), [({}, "a"), ({"array": "0-0"}, "a"), ({"array": "0-0"}, "a.0")])
async def test_a_shared_credential_starts_nothing_under_a_person_s_account(lab, fields, name):
    await lab.submit({"name": "a"} | fields, caller=ANN)
    await lab.end("a", "a.0", exit_code=1)
    with pytest.raises(ForbiddenError, match="so the shared credential team may not rerun"):
        await lab.rerun(name, caller=Caller("submitter", "team", ("lab",)))


async def test_a_rerun_warns_of_its_stored_script_and_refuses_a_shell(lab):
    script = {"command": ["job.sh"], "script": "#!/bin/sh\n"}
    await lab.submit({"name": "a"} | script, {"name": "shell", "command": ["bash"], "stdin": True, "tty": True})
    await lab.end("a", "shell", exit_code=1)
    with pytest.raises(BadInputError, match="'shell' is interactive"):
        await lab.rerun("a", "shell")
    [warning] = (await lab.rerun("a")).warnings
    assert "submit --replace" in warning


async def test_a_client_of_an_earlier_release_is_sent_only_effects_that_it_knows(lab):
    await lab.submit({"name": "a"})
    for verb in ("pause", "resume", "requeue", "cancel"):
        await lab.change(verb, "a")
    some, every = [await lab.rig.query("actions", Action, ActionsQuery(name="a", all_effects=it)) for it in (0, 1)]
    assert [it.effect for it in some] == ["created", "cancelled"]
    assert [it.effect for it in every] == ["created", "paused", "resumed", "requeued", "cancelled"]
    assert Action.model_validate(some[0].model_dump() | {"effect": "teleported"}).effect == "teleported"
