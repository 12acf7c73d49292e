"""Users, who go through the public API and record all that they are told."""

import asyncio
import json
from contextlib import suppress

import nats

from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import UnavailableError
from tests.chaos.workload import must_fail

_TIMEOUT_S = 3
_POLL_S = 1


class Observations:
    def __init__(self):
        self.submissions, self.cancels, self.seen_jobs, self.seen_nodes = [], [], [], []


async def ask_once(ask, timeout_s=_TIMEOUT_S):
    """The answer, or None if it does not come in time."""
    with suppress(UnavailableError, TimeoutError, nats.errors.Error):
        async with asyncio.timeout(timeout_s):
            return await ask()


async def retry(ask, timeout_s=_TIMEOUT_S):
    while (found := await ask_once(ask, timeout_s)) is None:
        await asyncio.sleep(0.5)
    return found


def as_json(views):
    return [view.model_dump(mode="json") for view in views]


class User:
    def __init__(self, connection, observed):
        self._connection, self._client, self._observed = connection, Client(connection, retry_s=0), observed

    async def submit(self, jobs, behaviour="retries"):
        """One who `gives up` asks once, and may never learn the answer. One who `waits` leaves it to the client."""
        note = {"jobs": [job | {"mustFail": must_fail(job)} for job in jobs], "acknowledged": False}
        self._observed.submissions.append(note)

        def send():
            if behaviour == "uses the inbox":
                return self._connection.jetstream().publish("apportion.v1.inbox", json.dumps({"jobs": jobs}).encode())
            return self._client.submit(map(Job.model_validate, jobs))

        ask = ask_once if behaviour == "gives up" else retry
        note["acknowledged"] = bool(await ask(send, None if behaviour == "waits" else _TIMEOUT_S))
        if behaviour == "cancels":
            await asyncio.sleep(0.5)
            await retry(lambda: self._client.cancel([jobs[0]["name"]]))
            self._observed.cancels.append(jobs[0]["name"])

    async def keep_polling(self, rng):
        while True:
            await asyncio.sleep(_POLL_S)
            recent = [job["name"] for note in self._observed.submissions[-100:] for job in note["jobs"]]
            names = rng.sample(recent, min(len(recent), 50))
            self._observed.seen_jobs += as_json(await ask_once(lambda names=names: self._client.jobs(names)) or [])
            self._observed.seen_nodes += as_json(await ask_once(self._client.nodes) or [])
