"""The soak's load. It can run for ever, uses every common feature, and keeps the number of live jobs bounded."""

import asyncio
import itertools
import random
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from nats.aio.client import Client as Connection
from nats.aio.msg import Msg

from apportion import subjects
from apportion.client import Client
from apportion.cluster import Cluster, Job, Node, Queue
from apportion.errors import NotFoundError
from apportion.messages import Submit
from apportion_audit.sources.live import survey_live

REAL = "real"  # A shard, its queue and its node.
TEAMS = [f"team-{number}" for number in range(6)]
_SUBMIT_EVERY_S = 0.25
_RUSH_S = 10  # For this long one team submits most jobs, and borrows what the next will reclaim.
_CANCEL_AFTER_S = 30
_REAL_EVERY_S = 2


class SoakLoad:
    """`events` counts the job events of each kind, and `real_jobs` the real jobs that gave the right output."""

    def __init__(self, connection: Connection, rate: int, seed: int) -> None:
        self._connection, self._client = connection, Client(connection)
        self._rate, self._rng = rate, random.Random(seed)
        self._names = (f"job-{number}" for number in itertools.count())
        self._recent: deque[tuple[float, str]] = deque()
        self._fraction_left = 0.0
        self.events = Counter[str]()
        self.real_jobs = 0

    @staticmethod
    def nodes(rate: int) -> list[Node]:
        """Nodes with slightly fewer GPUs than jobs at this rate need."""
        like = {"resources": {"gpu": 8, "cpu": 96, "memory": "1Ti"}, "sharedCpu": {"cores": 16, "overcommit": 4}}
        return [Node.model_validate({"name": f"n{n}", "class": "ab"[n % 2], **like}) for n in range(2 + rate * 3 // 5)]

    async def run(self, length_s: float) -> None:
        """Returns once every job has ended."""
        await self._client.apply(Cluster.model_validate({"shards": [{"name": REAL}], "queues": self._queues()}))
        counting = await self._connection.subscribe(subjects.ALL_EVENTS, cb=self._count)
        until_s = time.monotonic() + length_s
        tasks = {
            self._submit: _SUBMIT_EVERY_S,
            self._cancel: 1,
            self._run_real: _REAL_EVERY_S,
            self._ask: 5,
            self._edit: 20,
        }
        await asyncio.gather(*(_every(period_s, task, until_s) for task, period_s in tasks.items()))
        await self._client.uncordon(it.name for it in self.nodes(self._rate))
        while live := [it.name for it in await self._client.jobs() if it.ended_at is None]:
            await self._client.cancel(live)
            await asyncio.sleep(1)
        await counting.unsubscribe()

    async def _count(self, message: Msg) -> None:
        self.events[message.data.partition(b'"apportion.job.')[2].partition(b'"')[0].decode()] += 1

    def _queues(self) -> list[dict[str, Any]]:
        quota = 8 * len(self.nodes(self._rate)) // len(TEAMS)
        teams = [
            {"name": name, "parent": f"lab-{n % 2}", "resources": {"gpu": {"quota": quota, "weight": weight}}}
            for n, name in enumerate(TEAMS)
            for weight in [self._rng.randint(1, 4)]
        ]
        labs = [{"name": f"lab-{n}", "resources": {"gpu": {"quota": 3 * quota}}} for n in range(2)]
        return [*labs, *teams, {"name": REAL, "shard": REAL}]

    def _job(self) -> Job:
        rng = self._rng
        team = int(time.monotonic() / _RUSH_S) % len(TEAMS) if rng.random() < 0.7 else rng.randrange(len(TEAMS))
        memory_mib = rng.choice((4096, rng.randint(1, 65_536)))  # So that half of the shapes never come again.
        resources = {"gpu": rng.choice((0, 0.25, 0.5, 1, 1, 1, 2, 4)), "cpu": 2, "memory": f"{memory_mib}Mi"}
        usual = {"name": next(self._names), "queue": TEAMS[team], "resources": resources, "gpuUsage": (1 + team) / 8}
        usual |= {"duration": f"{rng.randint(500, 7000)}ms", "env": {"SEED": str(rng.getrandbits(64))}}
        variations: list[dict[str, Any]] = [
            {"replicas": 3},
            {"replicas": 4, "minReplicas": 1},
            {"priority": rng.randint(0, 100)},
            {"preemptible": False},
            {"cpuMode": "shared"},
            {"require": {"class": "a"}},
            {"prefer": {"class": "b"}},
            {"exitCode": 1, "retries": 1},
            {"timeLimit": "1s"},
        ]
        never = {"require": {"class": usual["name"]}}
        return Job.model_validate(usual | rng.choices([{}, never, *variations], [63, 1, *[4] * len(variations)])[0])

    async def _submit(self) -> None:
        count, self._fraction_left = divmod(self._fraction_left + self._rate * _SUBMIT_EVERY_S, 1)
        if jobs := [self._job() for _ in range(int(count))]:
            if self._rng.random() < 0.1:
                await self._connection.jetstream().publish(subjects.INBOX, Submit(jobs=jobs).to_json().encode())
            else:
                await self._client.submit(jobs)
            self._recent.extend((time.monotonic(), it.name) for it in jobs)

    async def _cancel(self) -> None:
        """Cancel one job at random and all that are too old, and delete one of the old ones."""
        old = []
        while self._recent and self._recent[0][0] < time.monotonic() - _CANCEL_AFTER_S:
            old.append(self._recent.popleft()[1])
        if self._recent:
            with suppress(NotFoundError):  # It is still in the inbox.
                await self._client.cancel([self._rng.choice(self._recent)[1]])
        if old:
            await self._client.cancel(old)
            await self._client.delete(jobs=[it.name for it in await self._client.jobs(old[:1]) if it.ended_at])

    async def _run_real(self) -> None:
        name, command = next(self._names), ["sh", "-c", "echo $APPORTION_JOB; sleep 0.5"]
        await self._client.submit([Job(name=name, queue=REAL, command=command)])
        if (await self._client.wait(name)).state == "succeeded":
            output = await self._client.logs((await self._client.history(job=name))[-1])
            self.real_jobs += output.data == f"{name}\n".encode()

    async def _ask(self) -> None:
        client, job = self._client, self._recent[0][1] if self._recent else "none"
        await asyncio.gather(client.jobs(state="pending"), client.queues(), client.nodes(), client.history(job=job))
        await asyncio.gather(client.snapshot(), survey_live(timedelta(hours=1)))
        async for _ in client.events(job=job):
            pass

    async def _edit(self) -> None:
        nodes = [it.name for it in self.nodes(self._rate)]
        await self._client.apply(Cluster(queues=list(map(Queue.model_validate, self._queues()))))
        await self._client.uncordon(nodes)
        await self._client.drain([self._rng.choice(nodes)], "a drill")


async def _every(period_s: float, task: Callable[[], Awaitable[None]], until_s: float) -> None:
    due_s = time.monotonic()
    while max(due_s, time.monotonic()) < until_s:
        await asyncio.sleep(due_s - time.monotonic())
        await task()
        due_s += period_s
