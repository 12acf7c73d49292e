"""Agents with the real registry, NATS and Postgres."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from apportion import subjects
from apportion.cluster import Node
from apportion.errors import BadInputError
from apportion.messages import LogsQuery, LogsReply
from apportion_agent.fingerprint import health
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.service import serve_machine, serve_simulated
from apportion_agent.sync.agent import Timers
from apportion_protocol import internal
from apportion_protocol.node_messages import HEARTBEAT_S, Heartbeat, Offer, Report
from apportion_registry.service import serve as serve_registry
from tests.support.agent_rig import settings
from tests.support.registry_rig import Ledger, launch, running, until

NODE = "gpu-01.example.org"


@pytest.fixture
async def ledger(nats_url, database_url, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    async with Ledger.serving() as ledger, running(serve_registry, "registry"):
        yield ledger


def machine(status=f"agent.{NODE}", stop_jobs_on_exit=False, heartbeat_s=HEARTBEAT_S, **more):
    chosen = settings(name=NODE, resources={"gpu": 2}, labels={"rack": "r1"}, work_dir=str(Path.cwd()), **more)
    timers = Timers(heartbeat_s=heartbeat_s, retry_s=0.02)
    return running(serve_machine, status, stop_jobs_on_exit=stop_jobs_on_exit, settings=chosen, timers=timers)


def simulator(*names, status="agent.simulated", heartbeat_s=HEARTBEAT_S):
    nodes, timers = [Node(name=name) for name in names], Timers(heartbeat_s=heartbeat_s, retry_s=0.02)
    return running(serve_simulated, status, nodes=nodes, stop_delay_ms=20, timers=timers)


async def waiting_job(ledger, tmp_path, name="job"):
    """A job that notes each start, and exits with 7 once the file NAME.go exists."""
    script = f"echo x >> {name}.starts; until [ -e {name}.go ]; do sleep 0.01; done; exit 7"
    allocation = await ledger.assign(NODE, launch("sh", "-c", script, workdir=str(tmp_path)))
    await until(lambda: (tmp_path / f"{name}.starts").exists() and ledger.state(allocation) == "running")
    return allocation


async def test_a_machine_waits_for_the_ledger_then_runs_a_job_and_serves_its_output(ledger, capsys):
    ledger.away = True
    async with machine(status=None):
        await until(lambda: ledger.unanswered > 2)
        assert not capsys.readouterr().out
        ledger.away = False
        await until(lambda: capsys.readouterr().out.startswith(f"offering node {NODE}: cpu "))
        assert ledger.facts[NODE].spec.labels["rack"] == "r1"
        job = await ledger.assign(NODE, launch("sh", "-c", "echo hi $CUDA_VISIBLE_DEVICES; exit 5", gpus=[1]))
        assert await ledger.end_of(job) == Report(job, "exited", 5)
        output = await ledger.bus.ask(subjects.logs(NODE), LogsQuery(allocation=job))
        assert output == LogsReply(data=b"hi 1\n", complete=True)


async def test_the_next_agent_adopts_running_jobs_and_reports_the_exits_it_missed(ledger, tmp_path, home):
    async with machine():
        first, second = [await waiting_job(ledger, tmp_path, name) for name in ("first", "second")]
    (tmp_path / "first.go").touch()
    await until((home / "agent" / NODE / "live" / str(first) / "end").exists)
    async with machine():
        assert await ledger.end_of(first) == Report(first, "exited", 7)
        assert ledger.state(second) == "running"
        await ledger.stop(second)
        assert await ledger.end_of(second) == Report(second, "exited", 143)
    assert (tmp_path / "second.starts").read_text() == "x\n"


async def test_a_job_and_its_exit_outlast_a_restart_of_nats(ledger, nats_server, tmp_path):
    async with machine():
        job = await waiting_job(ledger, tmp_path)
        ledger.away = True
        await asyncio.to_thread(nats_server.stop)
        await asyncio.to_thread(nats_server.start)
        (tmp_path / "job.go").touch()
        await until(lambda: ledger.unanswered)
        ledger.away = False
        assert await ledger.end_of(job) == Report(job, "exited", 7)


async def test_an_agent_that_stops_its_jobs_hands_them_back_after_closing_its_node(ledger, tmp_path):
    async with machine(stop_jobs_on_exit=True):
        job = await waiting_job(ledger, tmp_path)
    assert (ledger.ends[job].event, ledger.presence_at_end[job]) == ("lost", "silent")


async def test_a_machine_whose_name_was_taken_stops_its_jobs_and_ends(ledger, tmp_path, home):
    async with machine(heartbeat_s=0.2) as task:
        job = await waiting_job(ledger, tmp_path)
        while ledger.facts[NODE].agent != "other":
            await ledger.bus.ask(internal.HEARTBEAT, Heartbeat(agent=ledger.facts[NODE].agent, leaving=True))
            with suppress(BadInputError):  # A heartbeat came in between.
                await ledger.bus.ask(internal.OFFER, Offer(agent="other", nodes=[Node(name=NODE)]))
        with pytest.RaisesGroup(pytest.RaisesExc(BadInputError, match="already offered")):
            await task
    assert await until((home / "agent" / NODE / "live" / str(job) / "end").exists)


async def test_a_machine_that_runs_short_says_so_until_it_has_recovered(ledger, monkeypatch):
    real = psutil.virtual_memory()
    async with machine(heartbeat_s=0.05):
        assert not ledger.facts[NODE].status.condition.pressure
        monkeypatch.setattr(psutil, "virtual_memory", lambda: real._replace(available=1 << 20))
        [cause] = await until(lambda: ledger.facts[NODE].status.condition.pressure)
        assert cause.startswith("short of memory")
        monkeypatch.setattr(psutil, "virtual_memory", lambda: real)
        await until(lambda: not ledger.facts[NODE].status.condition.pressure)
    assert ledger.presence() == {NODE: "silent"}


async def test_a_gpu_that_fails_leaves_the_offer_and_returns_when_it_works(ledger, monkeypatch):
    monkeypatch.setattr(health, "_GPU_CHECK_INTERVAL_S", 0)
    faults = {}
    monkeypatch.setattr(Gpus, "faults", lambda _: dict(faults))
    async with machine(heartbeat_s=0.05):
        faults |= {1: "it is lost", 2: "this one was never offered"}
        await until(lambda: ledger.facts[NODE].spec.failed_gpus == [1])
        assert ledger.facts[NODE].status.condition.faults == ("GPU 1 failed: it is lost",)
        faults.clear()
        await until(lambda: not ledger.facts[NODE].spec.failed_gpus)


async def test_simulated_jobs_end_stop_and_survive_their_agent(ledger):
    async with simulator("a", "b"):
        short, endless = await ledger.assign("a", launch(duration_ms=10)), await ledger.assign("b", launch())
        assert await ledger.end_of(short) == Report(short, "exited", 0)
        await until(lambda: ledger.state(endless) == "running")
        identity = ledger.facts["a"].agent
    assert ledger.presence() == {"a": "silent", "b": "silent"}
    async with simulator("b", "a"):
        assert (ledger.facts["a"].agent, ledger.facts["a"].presence) == (identity, "ready")
        await ledger.stop(endless)
        assert await ledger.end_of(endless) == Report(endless, "exited", 143)


async def test_an_older_simulator_gives_way_to_newer_ones(ledger, caplog):
    quick = partial(simulator, heartbeat_s=0.1)
    async with quick("a", "b") as older, quick("b", "c", status=None):
        await until(lambda: "covers only 1 of 2 nodes" in caplog.text)
        async with quick("a", status=None):
            with pytest.RaisesGroup(pytest.RaisesExc(match="taken over")):
                await older
            assert ledger.facts["b"].agent == ledger.facts["c"].agent != ledger.facts["a"].agent
