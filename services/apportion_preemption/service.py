"""Preemption: for the jobs that do not fit, propose whom to stop or move, or what room to hold.

Placement's word that a job does not fit starts a round at once. Rounds also run by the clock, because that word may be
lost, and because time alone can make a victim or a hold legal. A round that achieves nothing is followed by a rest in
proportion to its length, so a hopeless backlog costs a small part of a core.
"""

import asyncio
import time
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from apportion_engine import Mode, Scheduler, warm_up
from apportion_protocol import internal
from apportion_runtime.bus import Bus
from apportion_runtime.follower import Replica, follow
from apportion_runtime.service import now_ms
from apportion_runtime.waiting import wait_at_most

_TICK_S = 1
_FILLING = 500  # With so many placements in a tick, placement has more to come, and a round would only assume them.
_REST_AFTER_CHANGE = 3
_REST_WITHOUT_CHANGE = 50
_LONGEST_COUNTED_S = 3  # Of a round. One that a freeze or a starved machine drew out must not earn an hour's rest.


async def serve(bus: Bus, *, shards: Collection[str]) -> None:
    await asyncio.to_thread(warm_up, "cpu")

    async def make_room(replica: Replica) -> NoReturn:
        blocked = asyncio.Event()
        replica.on_turn = blocked.set
        await bus.listen(internal.blocked(replica.shard), lambda _: blocked.set())
        scheduler, tried, again_s = Scheduler(replica.state, Mode.LIVE), None, 0.0
        while True:
            is_wanted, allocations = blocked.is_set(), len(replica.state.allocations)
            blocked.clear()
            await replica.catch_up()
            if replica.state is not scheduler.state:
                scheduler = Scheduler(replica.state, Mode.LIVE)
            is_filling = not is_wanted and len(replica.state.allocations) - allocations >= _FILLING
            if replica.has_turn and not is_filling and (replica.head != tried or time.monotonic() >= again_s):
                tried, started_s = replica.head, time.monotonic()
                decisions = await replica.decide(partial(scheduler.preemption_round, now_ms()))
                took_s = min(time.monotonic() - started_s, _LONGEST_COUNTED_S)
                if decisions and await replica.propose(decisions):
                    continue
                again_s = (
                    time.monotonic()
                    + (_REST_AFTER_CHANGE if scheduler.has_unsearched_jobs else _REST_WITHOUT_CHANGE) * took_s
                )
                await asyncio.sleep(_REST_AFTER_CHANGE * took_s)
            await wait_at_most(blocked, _TICK_S)

    await follow(bus, "preemption", shards, make_room, lambda _: bus.announce_ready("preemption"))
