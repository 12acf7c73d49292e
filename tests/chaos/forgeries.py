"""Faults to plant in a correct record, to test the checker. Each returns the parts that it has changed."""

from tests.chaos import checker

FORGERIES = []


def caught(check, finding):
    def register(forge):
        FORGERIES.append((forge, check, finding))
        return forge

    return register


def _first(items, **fields):
    return next(it for it in items if fields.items() <= it.items())


def _edited(record, part, old, **changes):
    return {part: [it | changes if it is old else it for it in record[part]]}


def _success(record, shard):
    """An allocation that had whole GPUs for a while, and whose job succeeded."""
    jobs = {job["name"] for job in record["jobs"] if job["state"] == "succeeded" and job["name"].startswith(shard)}
    found = (it for it in record["history"] if it["job"] in jobs and it["outcome"] == "succeeded")
    return next(it for it in found if it["resources"]["gpu"] >= 1 and it["startedAt"] != it["endedAt"])


def _marks(record):
    allocation = _success(record, "real")
    last = _first(reversed(record["marks"]), job=allocation["job"], replica=allocation["replica"])
    return [it for it in record["marks"] if (it["attempt"], it["pid"]) == (last["attempt"], last["pid"])]


def _event(record, kind):
    return _first(record["events"], type=f"apportion.job.{kind}")


@caught(checker.no_job_is_lost, "were acknowledged")
def an_acknowledged_job_is_gone(record):
    name = _first(record["submissions"], acknowledged=True)["jobs"][0]["name"]
    return {"jobs": [job for job in record["jobs"] if job["name"] != name]}


@caught(checker.no_job_is_lost, "a submission that was taken")
def half_of_a_submission_is_taken(record):
    old = _first(record["submissions"], acknowledged=True)
    return _edited(record, "submissions", old, acknowledged=False, jobs=[*old["jobs"], {"name": "other-half"}])


@caught(checker.each_job_has_one_outcome, "is pending")
def a_job_never_ends(record):
    return _edited(record, "jobs", record["jobs"][0], state="pending")


@caught(checker.each_job_has_one_outcome, "its events are")
def a_job_ends_twice(record):
    return {"events": [*record["events"], _event(record, "succeeded") | {"id": "again"}]}


@caught(checker.each_job_has_one_outcome, "seen to end otherwise")
def an_outcome_is_taken_back(record):
    return {"seen_jobs": [_first(record["jobs"], state="succeeded") | {"state": "failed"}]}


@caught(checker.each_job_has_one_outcome, "has succeeded with replicas")
def a_job_succeeds_without_a_replica(record):
    return _edited(record, "history", _success(record, "sim"), outcome="lost")


@caught(checker.the_events_are_those_of_the_history, "only an event says")
def a_placement_is_announced_and_never_committed(record):
    return {"history": record["history"][1:]}


@caught(checker.the_events_are_those_of_the_history, "no event says")
def an_event_is_lost(record):
    lost = _event(record, "started")["id"]
    return {"events": [it for it in record["events"] if it["id"] != lost]}


@caught(checker.the_events_are_those_of_the_history, "two different events")
def two_leaders_use_one_id(record):
    return {"events": [*record["events"], _event(record, "started") | {"subject": "other"}]}


@caught(checker.no_replica_runs_twice, "has allocations")
def a_replica_has_two_allocations(record):
    return {"history": [*record["history"], _success(record, "sim") | {"id": 0, "node": "elsewhere"}]}


@caught(checker.no_replica_runs_twice, "elsewhere at once")
def a_replica_runs_on_two_nodes(record):
    return {"marks": record["marks"] + [it | {"pid": 0, "node": "elsewhere"} for it in _marks(record)]}


@caught(checker.no_replica_runs_twice, "found the lock")
def a_job_finds_its_lock_taken(record):
    return {"marks": [*record["marks"], _marks(record)[0] | {"what": "clash", "over": "its replica"}]}


@caught(checker.each_process_has_an_allocation_of_its_own, "no allocation covers")
def a_process_outlives_its_allocation(record):
    return _edited(record, "marks", _marks(record)[-1], time=record["ended"] + 100)


@caught(checker.each_process_has_an_allocation_of_its_own, "no allocation covers")
def an_allocation_is_started_twice(record):
    return {"marks": record["marks"] + [it | {"pid": 0} for it in _marks(record)]}


@caught(checker.each_process_has_an_allocation_of_its_own, "never ran")
def a_success_is_made_up(record):
    job = _success(record, "real")["job"]
    return {"marks": [it for it in record["marks"] if it["job"] != job]}


@caught(checker.nothing_is_overbooked, "started: twin takes")
def a_gpu_is_given_out_twice(record):
    return {"history": [*record["history"], _success(record, "sim") | {"job": "twin"}]}


@caught(checker.nothing_is_overbooked, "'cpu')")
def more_threads_are_promised_than_a_node_has(record):
    return _edited(record, "history", _success(record, "sim"), startedAt=None, resources={"gpu": 1, "cpu": 25})


@caught(checker.nothing_is_overbooked, "running:")
def two_processes_use_one_gpu(record):
    return {"marks": record["marks"] + [it | {"pid": 0, "replica": 9} for it in _marks(record)]}


@caught(checker.nothing_is_overbooked, "('sim-b', 'gpu')")
def a_queue_exceeds_its_limit(record):
    return _edited(record, "queues", _first(record["queues"], name="sim-b"), limit={"gpu": 0.1})


@caught(checker.all_usage_returns_to_zero, "node")
def a_node_keeps_nominated_resources(record):
    return _edited(record, "nodes", record["nodes"][0], reserved={"gpu": 0.25})


@caught(checker.all_usage_returns_to_zero, "queue")
def a_queue_keeps_a_charge(record):
    return _edited(record, "queues", record["queues"][0], allocated={"cpu": 1})


@caught(checker.all_usage_returns_to_zero, "is still")
def an_allocation_never_ends(record):
    return _edited(record, "history", record["history"][0], endedAt=None)
