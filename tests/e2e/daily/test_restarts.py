"""A pipeline with a throttled array and a gang, on real processes, while each part of the cluster is killed in turn.

A job writes down its own start and end, and runs until the test lets it go. So one ends during each outage.
"""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import accumulate

import pytest
import uvloop
from psutil import NoSuchProcess

from apportion.client import Client
from apportion.cluster import Job
from tests.support.up import Up
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(600)
PARTS = "ledger", "registry", "placement", "preemption", "agent", "nats", "postgres"
MEMBERS = [f"sweep.{index}" for index in range(len(PARTS) + 2)]
FLAKY = "sweep.3-0", "gang-1"  # These replicas fail the first time.
SCRIPT = """
    me=$APPORTION_JOB-$APPORTION_REPLICA; cd "$0"; echo start $me >> marks
    until test -e go/$me -o -e go/all; do sleep 0.05; done
    echo end $me >> marks; ! rm flaky/$me 2>/dev/null
"""
JOBS = {
    "alert": {"afterFailure": ["sweep"]},
    "archive": {"after": ["publish"]},
    "publish": {"after": ["sweep"]},
    "report": {"afterAny": ["sweep"]},
    "peek": {"after": ["sweep.1"]},
    "sweep": {"after": ["prepare"], "array": f"0-{len(MEMBERS) - 1}%2"},
    "held": {"paused": True},
    "gang": {"replicas": 2, "retries": 1, "restartAll": True},
    "prepare": {},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory, needs_servers):
    with Up(tmp_path_factory.mktemp("restarts")) as up, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        up.start("--scoring", "cpu", "--config", up.agent_file())
        up.apply({"queues": [{"name": "q"}]})
        run = _Run(up)
        try:
            runner.run(run.play())
        finally:
            run.let_go("all")
        return run


class _Run:
    def __init__(self, up):
        self._up, self._folder = up, up.folder / "jobs"
        for name in ("go", "flaky"):
            (self._folder / name).mkdir(parents=True)
        for name in ("marks", *(f"flaky/{it}" for it in FLAKY)):
            (self._folder / name).touch()

    @property
    def marks(self):
        return [tuple(line.split()) for line in (self._folder / "marks").read_text().splitlines()]

    def let_go(self, replica):
        (self._folder / "go" / replica).touch()

    async def play(self):
        common = {"queue": "q", "command": ["sh", "-c", SCRIPT, str(self._folder)]}
        common["resources"] = {"cpu": "10m", "memory": "64Mi", "disk": "1Mi"}
        async with Client.connect(self._up.nats_url, retry_s=120) as client:
            await client.submit(Job.model_validate({"name": name, **common, **it}) for name, it in JOBS.items())
            await self._until_started("prepare-0", "gang-0", "gang-1")
            self.let_go("gang-0")
            await eventually(lambda: self._has_a_success(client, "gang"))
            self._kill("ledger")
            self.let_go("prepare-0")
            for at, part in enumerate(PARTS):
                await self._until_started(*(f"{it}-0" for it in MEMBERS[: at + 2]))
                pid = self._kill(part)
                self.let_go(f"{MEMBERS[at]}-0")
                await eventually(lambda part=part, pid=pid: self._is_back(part, pid), 120)
            await self._until_started(f"{MEMBERS[-1]}-0")
            self.marks_before_the_end = self.marks
            self.let_go("all")
            await client.resume(["held"])
            self.first = {name: await client.wait(name) for name in JOBS}
            await client.rerun(["archive", "publish", "sweep"])
            self._kill("ledger")
            self.last = {name: await client.wait(name) for name in JOBS}
            self.history = await client.history()
            self.events = await eventually(lambda: self._events_once_complete(client), 60)

    def _kill(self, part):
        process = self._up.child(part)
        process.kill()
        return process.pid

    def _is_back(self, part, old_pid):
        with suppress(NoSuchProcess, FileNotFoundError, IndexError):
            return self._up.child(part).pid != old_pid

    async def _until_started(self, *replicas):
        await eventually(lambda: {("start", it) for it in replicas} <= set(self.marks), 120)

    async def _has_a_success(self, client, job):
        return any(it.outcome == "succeeded" for it in await client.history(job=job))

    async def _events_once_complete(self, client):
        kinds = defaultdict(list)
        async for event in client.events():
            if event.kind in ("submitted", "succeeded", "failed", "cancelled"):
                kinds[event.subject].append(event.kind)
        return "succeeded" in kinds["archive"] and kinds


def test_only_what_can_never_start_is_cancelled_and_a_rerun_makes_up_for_it(run):
    unsuccessful = {name: (it.state, it.reason) for name, it in run.first.items() if it.state != "succeeded"}
    assert unsuccessful == {
        "sweep": ("failed", "1 of its 9 jobs failed: sweep.3"),
        "publish": ("cancelled", "it waited for job sweep to succeed, which has failed"),
        "archive": ("cancelled", "it waited for job publish to succeed, which was cancelled"),
    }
    assert {it.state for it in run.last.values()} == {"succeeded"}


def test_each_replica_runs_once_a_run_and_the_gang_restarts_whole(run):
    once = {f"{name}-0": 1 for name in (*JOBS.keys() - {"sweep"}, *MEMBERS)}
    expected = once | {"sweep.3-0": 2, "gang-0": 2, "gang-1": 2}
    assert Counter(f"{it.job}-{it.replica}" for it in run.history) == expected
    assert Counter(run.marks) == {(what, who): count for who, count in expected.items() for what in ("start", "end")}
    assert [(it.run, it.outcome) for it in run.history if it.job == "sweep.3"] == [(1, "failed"), (2, "succeeded")]


def test_no_job_is_placed_before_what_it_waits_for_has_ended(run):
    for name, fields in JOBS.items():
        for other in (*fields.get("after", ()), *fields.get("afterAny", ()), *fields.get("afterFailure", ())):
            placed_at = min(it.placed_at for it in run.history if it.job.split(".")[0] == name)
            awaited = [it for it in run.history if other in (it.job, it.job.split(".")[0])]
            if run.last[name].run == 1:
                awaited = [it for it in awaited if it.run == 1]
            assert placed_at >= max(it.ended_at for it in awaited), f"{name} after {other}"


def test_the_array_runs_two_at_a_time_and_the_paused_job_waits(run):
    members = [it for it in run.history if it.job in MEMBERS]
    placed = sorted([*((it.placed_at, 1) for it in members), *((it.ended_at, -1) for it in members)])
    assert max(accumulate(step for _, step in placed)) == 2
    assert max(accumulate(1 if what == "start" else -1 for what, who in run.marks if who.startswith("sweep"))) == 2
    assert ("start", "held-0") not in run.marks_before_the_end


def test_each_run_is_submitted_once_and_ends_once_in_the_events(run):
    again = ["submitted", "succeeded"]
    expected = dict.fromkeys(JOBS, again) | {name: ["succeeded"] for name in MEMBERS}
    expected |= {name: ["submitted", "cancelled", *again] for name in ("publish", "archive")}
    assert run.events == expected | {"sweep": ["submitted", "failed", *again], "sweep.3": ["failed", *again]}
