"""One chaos run: start a cluster, inject faults while users submit, let it finish, and gather the record."""

import asyncio
import itertools
import json
import random
import time
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from apportion.client import Client
from apportion.cluster import Cluster
from apportion.wire import transport
from tests.chaos import faults, workload
from tests.chaos.clients import Observations, User, as_json, retry
from tests.chaos.rig import CLIENTS, MACHINES, SERVICES, Rig

_BEHAVIOURS = {"retries": 10, "waits": 5, "gives up": 1, "cancels": 2, "uses the inbox": 2}
_START_TIMEOUT_S = 150
_POLL_S = 0.5


class Size(NamedTuple):
    """`jobs` counts the `real` ones too. The `outage` is one more fault, and needs a run of several minutes."""

    seed: int = 0
    faults: int = 10
    jobs: int = 300
    real: int = 20
    seconds: int = 10
    outage: int = 0


FULL = Size(faults=200, jobs=21_000, real=800, seconds=660, outage=1)


def size_of(words):
    """From words like "full seed=3 faults=300"."""
    changes = dict(word.split("=") for word in words.split() if word != "full")
    return (FULL if "full" in words.split() else Size())._replace(**{key: int(it) for key, it in changes.items()})


async def run(folder, size):
    """The record, which is also left in the folder beside the logs."""
    (folder / "locks").mkdir()
    for name in ("marks", "running"):
        (folder / name).touch()
    async with Rig.running(folder, workload.NODES, workload.MACHINE) as rig, AsyncExitStack() as stack:
        stack.callback((folder / "running").unlink)  # Ends the jobs, which would outlive their agents.
        urls = [rig.nats_url, *(rig.links[name, "nats"].url for name in CLIENTS)]
        direct, *connections = [await stack.enter_async_context(transport.connected(url)) for url in urls]
        record = await _Run(rig, size, Client(direct, retry_s=60), connections).run()
    (folder / "record.json").write_text(json.dumps(record))
    return record


class _Run:
    def __init__(self, rig, size, client, connections):
        self._rig, self._size, self._client = rig, size, client
        self._rng, self._observed = random.Random(size.seed), Observations()
        self._users = [User(connection, self._observed) for connection in connections]
        self._injected = []

    async def run(self):
        async with asyncio.timeout(_START_TIMEOUT_S):
            await self._until(self._has_every_node)
            await self._until(self._has_every_service)
            await retry(lambda: self._client.apply(Cluster.model_validate(workload.CLUSTER)))
            await self._users[0].submit(workload.opening())
            await self._until(lambda: self._client.jobs(state="running"))
        began = time.time()
        with suppress(TimeoutError):  # The checker will say what has not finished.
            async with asyncio.timeout(2 * self._size.seconds + 120):
                await self._submit_under_faults()
                await self._until(self._is_idle)
        return {"size": self._size._asdict(), "began": began, "ended": time.time(), **await self._gather()}

    async def _submit_under_faults(self):
        rng, size = self._rng, self._size
        outage = faults.plan_outage(rng, size.seconds) if size.outage else None
        planned = faults.plan(rng, size.faults, size.seconds, outage)
        batches = list(workload.batches(rng, size.jobs, size.real, self._rig.folder))
        async with asyncio.TaskGroup() as pollers:
            polling = pollers.create_task(self._users[0].keep_polling(random.Random(size.seed)))
            async with asyncio.TaskGroup() as tasks:
                for fault in planned:
                    tasks.create_task(self._inject(fault))
                if outage:
                    tasks.create_task(self._keep_away(outage))
                for batch in batches:
                    behaviour, at_s = (
                        rng.choices(list(_BEHAVIOURS), _BEHAVIOURS.values())[0],
                        rng.uniform(0, size.seconds),
                    )
                    tasks.create_task(_after(at_s, rng.choice(self._users).submit, batch, behaviour))
            polling.cancel()

    async def _inject(self, fault):
        await asyncio.sleep(fault.at_s)
        await self._during(fault, asyncio.sleep, fault.for_s)

    async def _keep_away(self, outage):
        """From when jobs run on its node until they have been requeued, and have finished on the other."""
        await asyncio.sleep(outage.at_s)
        for round_ in itertools.count():
            long_running_jobs = workload.long_running_jobs(outage.target, round_, self._rig.folder)
            names = [job["name"] for job in long_running_jobs]
            await self._users[0].submit(long_running_jobs)
            await self._until(self._are_past, names, ("pending", "starting"))
            jobs = await retry(lambda names=names: self._client.jobs(names))
            if [replica.node for job in jobs for replica in job.running] == [outage.target] * len(jobs):
                break
            await retry(lambda names=names: self._client.cancel(names))
            self._observed.cancels += names
        await self._during(outage, self._until, self._are_past, names, ("pending", "starting", "running", "stopping"))

    async def _during(self, fault, wait, *arguments):
        async with faults.injected(self._rig, fault):
            began = time.time()
            await wait(*arguments)
            self._injected.append(fault._asdict() | {"began": began, "ended": time.time()})

    async def _until(self, probe, *arguments):
        while not await retry(lambda: probe(*arguments)):
            await asyncio.sleep(_POLL_S)

    async def _has_every_node(self):
        return [it.state for it in await self._client.nodes()] == ["ready"] * (len(workload.NODES) + len(MACHINES))

    async def _has_every_service(self):
        logs = self._rig.logs()
        return all("leading" in logs[name] or "standing by" in logs[name] for name in SERVICES)

    async def _are_past(self, names, states):
        return not any(job.state in states for job in await self._client.jobs(names))

    async def _is_idle(self):
        queues = await self._client.queues()
        return not any(any(queue.requested.values()) or any(queue.allocated.values()) for queue in queues)

    async def _gather(self):
        """Jobs may still come from the inbox, and events from the outbox, so it asks until the two agree."""
        client, deadline_s = self._client, time.monotonic() + 60
        promised = {job["name"] for note in self._observed.submissions if note["acknowledged"] for job in note["jobs"]}
        while True:
            jobs, events = await client.jobs(), [event async for event in client.events()]
            ended = {event.subject for event in events if event.kind in ("succeeded", "failed", "cancelled")}
            if promised <= ended == {job.name for job in jobs if job.ended_at} or time.monotonic() > deadline_s:
                break
            await asyncio.sleep(_POLL_S)
        views = {"jobs": jobs, "events": events, "history": await client.history()}
        views |= {"nodes": await client.nodes(), "queues": await client.queues()}
        return {
            **vars(self._observed),
            **{name: as_json(found) for name, found in views.items()},
            "marks": [json.loads(line) for line in (self._rig.folder / "marks").read_text().splitlines()],
            "faults": self._injected,
            "exits": {name: process.exits for name, process in self._rig.processes.items()},
            "logs": self._rig.logs(),
        }


async def _after(seconds, act, *arguments):
    await asyncio.sleep(seconds)
    await act(*arguments)
