"""What is stored or sent does not depend on names in the code."""

from itertools import count
from typing import get_args

from msgspec import json, msgpack
from msgspec.structs import replace

from apportion.cluster import Cluster, Job
from apportion_engine import Change, JobRecord, State, changes, load, snapshot


def test_the_tags_of_the_log():
    assert {change.__struct_config__.tag for change in get_args(Change)} == {
        *("Configured", "NodeSet", "NodeRemoved", "JobAdded", "JobsAdded", "JobClosed", "JobRemoved", "Setback"),
        *("Held", "Lifted", "Placed", "Launched", "Stopping", "Overdue", "Released", "Rebounded"),
        *("ReservationsSet", "UsageSet", "HoldsPaused", "EndsRestored", "LeafRenamed", "LastStartsRestored"),
        *("ArrayAdded", "JobChanged", "Gated", "Restarted"),
    }


def test_a_stored_record_of_version_1_is_read():
    """A new field goes last and has a default, so this text never changes."""
    stored = '[1,70,false,4,2,[[["gpu",[2000,false]]],false,[["zone",["a"]]],[],false,[]],5000,3]'
    fields = {"priority": 70, "preemptible": False, "replicas": 4, "minReplicas": 2, "gracePeriod": "5s", "retries": 3}
    job = Job.model_validate({"name": "j", "queue": "q", "resources": {"gpu": 2}, "require": {"zone": "a"}, **fields})
    assert json.decode(stored, type=JobRecord) == replace(JobRecord.of(job), version=1)


def test_jobs_keep_their_own_records_through_a_snapshot_and_equal_ones_share_an_object():
    jobs = [{"name": f"j{n}", "queue": "q", "resources": {"gpu": 1}, "retries": n % 2} for n in range(4)]
    state, copy = load(Cluster.model_validate({"queues": [{"name": "q"}], "jobs": jobs}), count())["default"], State()
    for change in msgpack.decode(msgpack.encode(list(snapshot(state))), type=list[Change]):
        copy.apply(change)
    for each in (state, copy):
        assert [job.record.retries for job in each.jobs.values()] == [0, 1, 0, 1]
        assert (len({id(job.record) for job in each.jobs.values()}), len(each.jobs.shapes)) == (2, 1)
        for job in range(4):
            each.apply(changes.JobRemoved(job))
        assert not each.jobs.shapes
