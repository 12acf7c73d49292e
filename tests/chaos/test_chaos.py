"""One run on real processes, which the checker judges as it is, and then with each kind of fault written into it.

    CHAOS="full seed=1" pytest -s tests/chaos

makes the long run. The other words are the fields of `Size`.
"""

import asyncio
import os
from collections import Counter

import pytest
import uvloop

from tests.chaos import checker
from tests.chaos.forgeries import FORGERIES
from tests.chaos.run import run, size_of

SIZE = size_of(os.environ.get("CHAOS", ""))
pytestmark = pytest.mark.timeout(2 * SIZE.seconds + 600)
_UNAVAILABLE = 3
_LOST_AFTER_S = 180


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chaos")
    print(f"\n{SIZE}, with its logs and its record in {folder}")
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(run(folder, SIZE))


@pytest.mark.parametrize("check", checker.CHECKS)
def test_the_promises_hold(record, check):
    assert list(check(record))[:10] == []


def test_no_process_fails_but_for_a_server_that_is_away(record):
    """A service starts afresh after a broken invariant, which would hide it from the checker."""
    exits = {(name, status) for name, statuses in record["exits"].items() for status in statuses}
    assert {it for it in exits if it[1] != _UNAVAILABLE} == set()
    lines = [(name, line) for name, log in record["logs"].items() for line in log.splitlines()]
    assert any('"level":"INFO"' in line for _, line in lines)
    assert [it for it in lines if '"level":"ERROR"' in it[1] or "Traceback" in it[1]][:5] == []


def test_the_run_was_as_hard_as_it_was_meant_to_be(record):
    history, processes = record["history"], checker.processes(record)
    tries = Counter(it["job"] for it in history if it["outcome"] == "failed")
    tally = Counter(
        {
            "seconds": round(record["ended"] - record["began"]),
            "faults": len(record["faults"]),
            "jobs": len(record["jobs"]),
            "jobs acknowledged": sum(len(it["jobs"]) for it in record["submissions"] if it["acknowledged"]),
            "jobs in gangs": sum(job["replicas"] > 1 for job in record["jobs"]),
            "jobs retried": sum(count > 1 for count in tries.values()),
            "jobs with real processes": len({it.job for it in processes}),
            "leaders deposed": sum(log.count("deposing it") for log in record["logs"].values()),
            "events": len(record["events"]),
            "allocations": len(history),
            "processes": len(processes),
            "processes killed": sum(it.status is None for it in processes),
        }
    )
    tally.update(f"faults: {it['kind']}" for it in record["faults"])
    tally.update(f"faults of {it['target'].partition('-')[0]}" for it in record["faults"])
    for name, log in record["logs"].items():
        tally[f"leads taken by {name.partition('-')[0]}"] += log.count("leading")
    tally.update(f"jobs {it['state']}" for it in record["jobs"])
    tally.update(f"allocations {it['outcome']}" for it in history)
    tally.update(f"evictions by {it['rule']}" for it in history if it["rule"])
    tally.update(f"processes on {it.node}" for it in processes)
    print("", *(f"{count:>9,} {what}" for what, count in sorted((+tally).items())), sep="\n")

    assert tally["faults"] == SIZE.faults + SIZE.outage
    assert tally["jobs acknowledged"] >= 0.85 * SIZE.jobs
    assert tally["jobs with real processes"] >= 0.7 * SIZE.real
    assert all(tally[what] for what in ("evictions by reclaim", "jobs in gangs", "jobs retried"))
    if SIZE.outage:
        outage = max(record["faults"], key=lambda it: it["ended"] - it["began"])
        lost = {it["job"] for it in history if it["outcome"] == "lost" and it["node"] == outage["target"]}
        stayed = {it.job for it in processes if it.ended - it.began > 100}
        assert outage["ended"] - outage["began"] > _LOST_AFTER_S - 10
        assert len(lost & stayed) >= 2


@pytest.mark.parametrize(("forge", "check", "finding"), FORGERIES)
def test_the_checker_catches_a_planted_fault(record, forge, check, finding):
    assert any(finding in it for it in check(record | forge(record)))
