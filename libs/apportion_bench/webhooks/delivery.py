"""How fast a webhook gets a burst of events, and how long a command takes meanwhile.

The events are those of submitting jobs that fit nowhere. The receiver hangs until all are submitted.
"""

import asyncio
from itertools import count
from statistics import median
from time import perf_counter

from apportion.cluster import Cluster, Job, Node, Queue, Webhook
from apportion.errors import ApportionError
from apportion.model import Output
from apportion_bench.webhooks.receiver import Receiver
from apportion_ops.temporary_cluster import temporary_cluster

_JOBS_PER_SUBMISSION = 2000
_PROBES, _BETWEEN_PROBES_S = 20, 0.1
_STALLED_AFTER_S = 120


class Delivery(Output):
    """`submissionMs` has the median time to submit a job to another queue, by what the webhook does meanwhile."""

    events: int
    seconds: float
    events_per_second: float
    submission_ms: dict[str, float]

    def lines(self) -> list[str]:
        return [
            f"{self.events:,} events in {self.seconds:,.1f} s: {self.events_per_second:,.0f} a second.",
            *(f"A submission while the webhook {does}: {ms:.1f} ms." for does, ms in self.submission_ms.items()),
        ]


async def measure(events: int) -> Delivery:
    receiver, numbers = Receiver(), count()
    async with (
        await asyncio.start_server(receiver.serve, "127.0.0.1", 0) as server,
        temporary_cluster([Node(name="node")], scoring="cpu") as client,
    ):

        def job(queue: str) -> Job:
            return Job(name=f"job-{next(numbers)}", queue=queue, require={"class": ["none"]})

        async def probe() -> float:
            await asyncio.sleep(_BETWEEN_PROBES_S)
            started_s = perf_counter()
            await client.submit([job("probes")])
            return (perf_counter() - started_s) * 1000

        webhook = Webhook(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", secret="bench")
        await client.apply(Cluster(queues=[Queue(name="probes"), Queue(name="told", webhook=webhook)]))
        for at in range(0, events, _JOBS_PER_SUBMISSION):
            await client.submit([job("told") for _ in range(min(_JOBS_PER_SUBMISSION, events - at))])
        hanging = [await probe() for _ in range(_PROBES)]
        receiver.awake.set()
        awake_s, receiving = perf_counter(), [await probe()]
        while len(receiver.accepted) < events:
            receiving.append(await probe())
            if perf_counter() - next(reversed(receiver.accepted.values()), awake_s) > _STALLED_AFTER_S:
                raise ApportionError(f"the webhook got only {len(receiver.accepted):,} of {events:,} events")
        idle = [await probe() for _ in range(_PROBES)]
    seconds = max(receiver.accepted.values()) - min(receiver.accepted.values())
    medians = {"hangs": median(hanging), "receives": median(receiving), "is idle": median(idle)}
    return Delivery(events=events, seconds=seconds, events_per_second=(events - 1) / seconds, submission_ms=medians)
