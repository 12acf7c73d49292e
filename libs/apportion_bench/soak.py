"""Memory and stored data under a steady load, and then a backup that is restored into a new home."""

import asyncio
import difflib
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
from nats.aio.client import Client as Connection

from apportion import home, subjects
from apportion.client import Client
from apportion.cluster import Cluster
from apportion.errors import ApportionError
from apportion.model import Output
from apportion.wire import transport
from apportion_bench.cluster_state import read_state
from apportion_bench.soak_load import REAL, SoakLoad
from apportion_bench.timings import machine
from apportion_ops import child_process
from apportion_ops.backup.operations import back_up, restore
from apportion_ops.supervisor import Component, Supervisor
from apportion_ops.temporary_cluster import temporary_components
from apportion_reports.terminal import note, table
from apportion_runtime import database
from apportion_runtime.settings import KEEP_EVENTS, KEEP_HISTORY, KEEP_SAMPLES

SHORTEST_S = 3
_SAMPLES = 180
_MIB = 1 << 20
_SETTLES_WITHIN_S = 60
_SIZES = """
    SELECT sum(pg_total_relation_size(relid))::bigint, pg_total_relation_size('ledger.command_keys')
    FROM pg_stat_user_tables WHERE relname != 'command_keys'
"""


class Growth(Output):
    """In MiB. `early` is the median of the first sixth of the run after the warm-up, and `late` of the last sixth."""

    name: str
    early: float
    late: float
    per_hour: float
    samples: list[float]


class Soak(Output):
    """`differences` names the reports in which the restored cluster differs from the original."""

    seconds: float
    kept_seconds: int
    events: dict[str, int]
    real_jobs: int
    cores: float
    memory: list[Growth]
    stored: list[Growth]
    backup_bytes: int
    backup_seconds: float
    restore_seconds: float
    compared: dict[str, int]
    differences: list[str]
    machine: str


async def measure(length_s: float, rate: int, seed: int) -> Soak:
    kept_s = round(min(max(length_s / 15, 60), 3600))
    with tempfile.TemporaryDirectory(prefix="apportion-") as name:
        folder, file = Path(name), Path(name, "backup")
        with temporary_components(SoakLoad.nodes(rate), scoring="cpu", stop_delay="200ms") as components:
            os.environ.update(dict.fromkeys((KEEP_HISTORY, KEEP_SAMPLES, KEEP_EVENTS), f"{kept_s}s"))
            async with _running(components, folder) as connection:
                load, cpu_s = SoakLoad(connection, rate, seed), _cpu_s()
                _, samples = await asyncio.gather(load.run(length_s), _sample(connection, length_s))
                cores = (_cpu_s() - cpu_s) / length_s
                before, backup_s = await _back_up_at_rest(Client(connection), file)
            shutil.move(home.home() / "agent", folder)  # It stands for another machine, which keeps its folder.
        with temporary_components(SoakLoad.nodes(rate), scoring="cpu") as components:
            shutil.move(folder / "agent", home.home())
            started_s = time.monotonic()
            await restore(file, replace=False)
            restore_s = time.monotonic() - started_s
            async with _running(components, folder) as connection:
                differences = await _differences(Client(connection), before)
        memory, stored = ([_growth(it, kind, length_s) for it in kind[0]] for kind in samples)
        return Soak(
            seconds=length_s,
            kept_seconds=kept_s,
            events=load.events,
            real_jobs=load.real_jobs,
            cores=cores,
            memory=memory,
            stored=stored,
            backup_bytes=file.stat().st_size,
            backup_seconds=backup_s,
            restore_seconds=restore_s,
            compared={it: len(before[it]) for it in ("jobs", "history")},
            differences=differences,
            machine=machine(),
        )


def lines(it: Soak) -> list[str]:
    def tabled(title: str, rows: list[Growth]) -> list[str]:
        cells = ([row.name, f"{row.early:.1f}", f"{row.late:.1f}", f"{row.per_hour:+.1f}"] for row in rows)
        return [*table([f"{title}, MiB", "AFTER THE WARM-UP", "AT THE END", "TREND AN HOUR"], cells), ""]

    verdict = f"DIFFERS in: {', '.join(it.differences)}" if it.differences else "gives the same answers"
    return [
        *tabled("PRIVATE MEMORY", it.memory),
        *tabled("STORED", it.stored),
        f"Events in {it.seconds:.0f} s: {', '.join(f'{count:,} {kind}' for kind, count in it.events.items())}.",
        f"{it.real_jobs:,} real jobs gave their output. The cluster took {it.cores:.2f} cores, and kept the past for "
        f"{it.kept_seconds} s.",
        f"A backup of {it.backup_bytes / _MIB:.1f} MiB took {it.backup_seconds:.1f} s, and its restore into a new home "
        f"{it.restore_seconds:.1f} s.",
        f"The restored cluster {verdict} (snapshot, audit, queues, nodes, actions, {it.compared['jobs']:,} jobs, "
        f"{it.compared['history']:,} allocations).",
        f"Machine: {it.machine}.",
    ]


@asynccontextmanager
async def _running(components: list[Component], folder: Path) -> AsyncIterator[Connection]:
    """Run the cluster with a real agent too, whose offer is fixed so that this machine's load cannot change it."""
    settings = {"name": REAL, "shard": REAL, "user": os.geteuid(), "workDir": str(folder / "work")}
    offer = {"resources": {"cpu": 1, "memory": "4Gi", "disk": "4Gi"}, "pressure": {"load": 0, "disk": 0, "memory": 0}}
    (file := folder / "agent.json").write_text(json.dumps(settings | offer | {"containerEngine": "none"}))
    real = Component("real-agent", ["agent", "--config", str(file), "--stop-jobs-on-exit"], f"agent.{REAL}")
    async with (
        Supervisor.running([*components, real], any_port=True),
        transport.connected(home.nats_url()) as connection,
    ):
        yield connection


async def _sample(connection: Connection, length_s: float) -> tuple[list[dict[str, int]], list[dict[str, int]]]:
    memory, stored, started_s = [], [], time.monotonic()
    count = min(_SAMPLES, 6 * round(length_s / SHORTEST_S))
    async with database.connect("public") as tables:
        for number in range(1, count + 1):
            await asyncio.sleep(started_s + length_s * number / count - time.monotonic())
            memory.append({name: sum(map(_private_bytes, them)) for name, them in _processes().items()})
            [(others, keys)] = await tables.fetch(_SIZES)
            events = (await connection.jetstream().stream_info(subjects.EVENTS_STREAM)).state.bytes
            stored.append({"tables": others, "command keys": keys, "events": events})
            if number % (count // 6) == 0:
                note(f"{number * 100 // count}%: {sum(memory[-1].values()) / _MIB:.0f} MiB of memory in all")
    return memory, stored


def _processes() -> dict[str, list[psutil.Process]]:
    """The cluster's processes by name. It fails if one has ended or restarted, since that would hide a leak."""
    found = {name: [psutil.Process(pid)] for name, pid in child_process.running(home.home()).items()}
    for name, [process] in found.items():
        log = (home.home() / "logs" / f"{name}.log").read_text(errors="replace")
        if process.status() == psutil.STATUS_ZOMBIE or "starting again" in log:
            raise ApportionError("\n".join([f"{name} ended or restarted during the run", *log.splitlines()[-20:]]))
    found["postgres"] += found["postgres"][0].children()
    return found


def _private_bytes(process: psutil.Process) -> int:
    """Resident memory, without mapped files and Postgres's shared buffers, whose size is fixed."""
    with suppress(psutil.NoSuchProcess):  # Postgres's workers come and go.
        memory = process.memory_info()
        return memory.rss - memory.shared
    return 0


def _cpu_s() -> float:
    total = 0.0
    for process in (each for them in _processes().values() for each in them):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])  # Its own, and that of its children that have ended.
    return total


def _growth(name: str, samples: list[dict[str, int]], length_s: float) -> Growth:
    sizes, sixth = [it[name] / _MIB for it in samples], len(samples) // 6
    steady = sizes[2 * sixth :]
    slope = statistics.linear_regression(range(len(steady)), steady).slope * len(sizes) * 3600 / length_s
    early, late = statistics.median(steady[:sixth]), statistics.median(steady[-sixth:])
    return Growth(name=name, early=early, late=late, per_hour=slope, samples=[round(it, 2) for it in sizes])


async def _back_up_at_rest(client: Client, file: Path) -> tuple[dict[str, Any], float]:
    """Back up a cluster that does not change: one queue has every GPU and idles, and another cannot reclaim yet."""
    gpus = 8 * (len(await client.nodes()) - 1)
    # The audit shows the end of a 6h minRuntime as a time of day. A longer one would show as a changing countdown.
    queues = [{"name": "holder", "minRuntime": "6h"}, {"name": "owed", "resources": {"gpu": {"quota": 8}}}]
    holding = {"name": "holding", "queue": "holder", "replicas": gpus, "resources": {"gpu": 1}, "gpuUsage": 0.0625}
    await client.apply(Cluster.model_validate({"queues": queues, "jobs": [holding]}))
    async with asyncio.timeout(_SETTLES_WITHIN_S):
        while (await client.job("holding")).state != "running":
            await asyncio.sleep(0.1)
        waiting = {"name": "waiting", "queue": "owed", "resources": {"gpu": 8}}
        await client.apply(Cluster.model_validate({"jobs": [waiting]}))
        await client.cordon([REAL], "until the backup is done")
        while True:  # Until the utilisation is in, and no history was removed meanwhile.
            before, started_s = await read_state(client), time.monotonic()
            if before["audit"]["idle"]:
                await back_up(file)
                seconds = time.monotonic() - started_s
                if await read_state(client) == before:
                    return before, seconds
            await asyncio.sleep(0.5)


async def _differences(client: Client, before: dict[str, Any]) -> list[str]:
    """The reports that still differ after the agents have had time to reconnect."""
    deadline_s = time.monotonic() + _SETTLES_WITHIN_S
    while (after := await read_state(client)) != before and time.monotonic() < deadline_s:
        await asyncio.sleep(0.5)
    if differences := [name for name in before if after[name] != before[name]]:
        texts = (json.dumps(it[differences[0]], indent=1).splitlines() for it in (before, after))
        note(*islice(difflib.unified_diff(next(texts), next(texts), "backed up", "restored", lineterm=""), 60))
    return differences
