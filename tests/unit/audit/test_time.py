"""The audit and the explanations under holds, reservations, failures, lost work and past usage."""

from datetime import UTC, datetime, timedelta

from apportion.cluster import Cluster
from apportion.model import build
from apportion.views import AllocationView
from apportion_audit.audit import audit
from apportion_audit.explain.job import explain_job
from apportion_audit.explain.queue import explain_queue
from apportion_audit.sources.engine_states import survey_states
from apportion_audit.survey import Evictions
from apportion_engine import Observer
from apportion_reports.audit import text
from apportion_simulator.replay import replays
from tests.support.audit.clusters import audited, job, node, queue, surveyed
from tests.support.engine.states import contents

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)
TWO_NODES = [node("n", 8), node("m", 8)]


def after(minutes, cluster):
    """The survey of a cluster that has run for so long, with the holds and backoffs that no file can show."""
    replay = replays(build(Cluster, **cluster))["default"]
    list(replay.moments(Observer(), minutes * 60_000))
    survey = survey_states({"default": replay.state}, "a replay", minutes * 60_000)
    survey.at = NOON
    return survey


def one(name, gpu, **more):
    return job("a", 1, gpu=gpu, name=name, **{"preemptible": False, "gracePeriod": 0} | more)


def held(**late):
    jobs = [one("first", 6, timeLimit="3h"), one("wide", 8, arrival="1m"), one("late", 2, arrival="5m", **late)]
    return after(10, {"queues": [queue("a", 8)], "nodes": [node("n", 8)], "jobs": jobs})


def test_a_held_job_is_told_when_it_starts():
    it = explain_job(held(), "wide")
    assert (it.expected_start, it.jobs_ahead) == (NOON + timedelta(minutes=170), 0)
    assert "It is expected to start in 2h50m." in it.status
    assert it.remedies[0].startswith("No action needed: room is held for it")


def test_a_job_behind_it_is_told_the_limit_with_which_it_would_backfill():
    it = explain_job(held(timeLimit="5h"), "late")
    assert (it.expected_start, it.jobs_ahead, "Its queue has 1 job ahead of it." in it.status) == (None, 1, True)
    assert (
        "Submit it now with a timeLimit of 2h49m or less: it would start in room that is held for a later start."
    ) in it.remedies


def test_a_job_in_lent_room_is_told_so():
    assert "lent from the hold of wide" in explain_job(held(preemptible=True), "late").status


def reserving(*jobs, **reservation):
    entry = {"name": "r", "nodes": ["m"], "from": "0s", "until": "4h"} | reservation
    return {"queues": [queue("a", 16), queue("b", 0)], "nodes": TWO_NODES, "jobs": jobs, "reservations": [entry]}


def test_maintenance_is_listed_and_is_the_cause_of_starvation():
    cluster = reserving(job("a", 16, 8))
    report = audited(cluster)
    assert [(it.kind, it.gpus) for it in report.unpaired] == [("reservation", 8)]
    (it,) = report.reservations
    assert (it.message, it.state, it.idle_gpus) == ("r keeps 8 GPUs on m for maintenance. It ends in 4h.", "active", 8)
    assert ("Reservations keep 8 GPUs idle." in report.summary, report.idle) == (True, [])
    assert "Wait 4h for the end of reservation r: " in explain_job(surveyed(cluster), "a-job").remedies[0]
    assert "reserved by r" in explain_queue(surveyed(cluster), "a").conclusion[0]


def test_a_queue_on_its_reserved_nodes_is_no_borrower():
    report = audited(reserving(job("a", 16, 8), job("b", 8, 8, on="m"), queues=["b"]))
    assert (report.pairs, [it.kind for it in report.unpaired]) == ([], ["reservation"])


def test_but_it_is_one_to_another_queue_of_the_reservation():
    (pair,) = audited(reserving(job("a", 16, 8), job("b", 8, 8, on="m"), queues=["a", "b"])).pairs
    assert pair.reclaimable == 8


def test_before_a_reservation():
    cluster = reserving(job("a", 16, 8, preemptible=False), job("b", 8, 8, on="m"), **{"from": "2h"})
    report = audited(cluster)
    assert [it.kind for it in report.pairs[0].blockers] == ["reservation"]
    assert report.reservations[0].details == ["It stops b-job, unless that has ended by then."]
    assert "Reservation r stops it in 2h" in explain_job(surveyed(cluster), "b-job").status
    cluster = reserving(job("a", 8, 8), one("new", 8), **{"from": "2h"})
    remedies = explain_job(surveyed(cluster), "new").remedies
    assert "Submit it now with a timeLimit of 1h59m or less: it would start on free resources." in remedies


def test_a_job_that_keeps_failing_evicts_nobody():
    jobs = [job("b", 1, gpu=8, gracePeriod=0), one("bad", 8, arrival="1m", duration="1s", exitCode=1, retries=99)]
    cluster = {"queues": [queue("a", 8), queue("b", 0)], "nodes": [node("n", 8)], "jobs": jobs}
    assert [it.kind for it in audit(after(30, cluster)).pairs[0].blockers] == ["failing"]
    (remedy,) = explain_job(after(30, cluster), "bad").remedies
    assert remedy.startswith("Fix what makes it fail")


def test_a_move_that_would_lose_too_much():
    running = [job("a", 1, 1, gpu=4, on=on, age="7h", name=on) for on in "nm"]
    cluster = {"queues": [queue("a", 16)], "nodes": TWO_NODES, "jobs": [*running, job("a", 1, gpu=8)]}
    assert "maxMoveLoss to 4h: it would start by moving" in explain_job(surveyed(cluster), "a-job").remedies[0]


def test_shrinking_for_a_job_that_waits():
    cluster = {"queues": [queue("a", 8)], "nodes": [node("n", 8)], "jobs": [job("a", 8, 8), job("a", 1, name="new")]}
    assert (
        "Set shrinkForWaiting on a: it would start by evicting a-job." in explain_job(surveyed(cluster), "new").remedies
    )


def test_waiting_for_known_ends_instead_of_evicting():
    jobs = [job("b", 1, 1, gpu=8, age="59m30s", timeLimit="1h"), job("a", 1, gpu=8)]
    survey = surveyed({"queues": [queue("a", 8), queue("b", 0)], "nodes": [node("n", 8)], "jobs": jobs})
    before = contents(survey.states["default"])
    (pair,) = audit(survey).pairs
    assert ([(it.kind, it.gpus) for it in pair.blockers], pair.suggestion[:16]) == (
        [("knownEnds", 8)],
        "No action needed",
    )
    assert contents(survey.states["default"]) == before
    it = explain_job(survey, "a-job")
    assert "expected to start in 1m" in it.status
    assert it.remedies == [
        "No action needed: time limits free its room about as soon as it could start by evicting b-job."
    ]


def test_how_past_usage_changed_a_share():
    cluster = {
        "shards": [{"name": "default", "usageHalfLife": "7d"}],
        "queues": [queue("a", 0, usedGpuHours=300), queue("b", 0, usedGpuHours=100)],
        "nodes": TWO_NODES,
        "jobs": [job("a", 16), job("b", 16)],
    }
    it = explain_queue(surveyed(cluster), "a")
    assert it.divisions[0].steps[2] == (
        "Lately a has used 300 GPU hours, 75% of what these queues used, with 50% of their weight. "
        "So its weight of 1 counts as 0.615."
    )
    assert (it.fair_share, it.conclusion[0]) == (
        4,
        "Past usage counts, and halves every 7d. Without it, the fair share would be 8.",
    )
    assert any("PAST GPU H  COUNTS AS" in line for line in text.queue_explanation(it))


def test_the_new_rules_of_eviction_have_advice_of_their_own():
    for rule, word in (("reservation", "reserv"), ("backfill", "lent")):
        survey = surveyed(reserving(job("a", 1, 1)))
        survey.evictions = [Evictions(rule, 1, "a")]
        assert word in audit(survey).activity[0].suggestion
        stop = AllocationView.model_construct(rule=rule, outcome="evicted", reason="Stopped.", ended_at=None)
        assert word in explain_job(survey, "a-job", history=[stop]).remedies[0]


def test_a_job_that_puts_off_a_move_while_others_keep_ending():
    running = [job("a", 1, 1, gpu=4, on=on, age="50m", name=on) for on in "nm"]
    brief = [job("a", 1, name=f"brief-{index}", duration="1s") for index in range(8)]
    cluster = {
        "queues": [queue("a", 16)],
        "nodes": TWO_NODES,
        "jobs": [*running, *brief, job("a", 1, gpu=8, arrival="1m")],
    }
    (remedy,) = explain_job(after(1, cluster), "a-job").remedies
    assert remedy.startswith("No action needed: unless room comes free first, it starts by moving")
