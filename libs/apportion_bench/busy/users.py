"""The case `users`: how long one job waits for the real services, behind the backlogs of a thousand users."""

from collections.abc import Iterator
from random import Random

from apportion.amounts import GPU
from apportion.cluster import Job
from apportion.errors import ApportionError
from apportion.model import build
from apportion.words import counted
from apportion_bench.busy import workloads
from apportion_bench.busy.live import Flood, Waits, filled, pause
from apportion_bench.busy.workloads import ONLY_QUEUE, Entry, Size
from apportion_bench.live_cluster import encoded
from apportion_reports.terminal import progress

METHOD = (
    "Every user has as many jobs waiting in one queue, of ten shapes. Under `full`, a job runs on every GPU, and the "
    "probe needs none. Under `perUser`, half of the GPUs are free, every user is at the queue's cap, and the probe "
    "needs a GPU. A probe is a new user's job. It is timed from before its submission until its `placed` event "
    "arrives, and is then cancelled. The first follows the last submission at once, and is given apart."
)

_SHAPES, _PAUSE_S = 10, 0.1


class BehindUsers(Flood):
    regime: str
    users: int

    @property
    def obstacle(self) -> str:
        return f"{self.regime}, behind {counted(self.waiting, 'job')} of {counted(self.users, 'user')}"


async def measure(size: Size, seed: int, probes: int) -> list[BehindUsers]:
    return [await _behind_users(size, seed, probes, is_capped) for is_capped in (False, True)]


async def _behind_users(size: Size, seed: int, probes: int, is_capped: bool) -> BehindUsers:
    nodes, users, random = size.nodes(), size.of(1000), Random(seed)
    depth = users * size.of(1000)
    file = workloads.one_queue(nodes, workloads.on_every_gpu(nodes))
    running = [job | {"user": f"user-{number % users}"} for number, job in enumerate(file["jobs"])]
    if is_capped:
        each = len(running) // 2 // users
        running, file["queues"][0]["perUser"] = running[: each * users], {"running": each}
    bodies = list(encoded(_waiting(depth, users, random)))
    probe = build(Job, name="probe", queue=ONLY_QUEUE, resources={GPU if is_capped else "cpu": 1})
    async with filled(file["nodes"], file["queues"], running, 1) as live:
        with progress(f"submitting {counted(depth, 'job')}"):
            await live.submit_encoded(bodies)
        waits_s = []
        with progress(f"timing jobs behind {counted(users, 'user')}"):
            for number in range(1 + probes):
                waits_s.append(
                    await live.probe(probe.model_copy(update=dict.fromkeys(("name", "user"), f"new-{number}")))
                )
                await pause(random, _PAUSE_S)
        peaks, (queue,) = live.peak_memory(), await live.client.queues()
    if (waiting := sum(it.waiting for it in queue.users if it.name.startswith("user-"))) != depth:
        raise ApportionError(f"{waiting:,} jobs waited while the probes were timed, instead of {depth:,}")
    return BehindUsers(
        regime="perUser" if is_capped else "full",
        nodes=nodes,
        users=users,
        waiting=depth,
        first_ms=1000 * waits_s[0],
        waits=Waits.of(waits_s[1:]),
        peak_bytes=peaks,
    )


def _waiting(depth: int, users: int, random: Random) -> Iterator[Entry]:
    """Each user submits all their jobs at once."""
    for number in range(depth):
        shape = random.randrange(_SHAPES)
        resources = {GPU: 1 << shape % 3, "cpu": 1 + shape}
        yield {
            "name": f"w{number}",
            "queue": ONLY_QUEUE,
            "user": f"user-{number * users // depth}",
            "resources": resources,
        }
