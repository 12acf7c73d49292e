"""Preemption: for the jobs that do not fit, propose what to evict or move, or which resources to hold.

A round starts as soon as placement reports a job that does not fit. Rounds also run on a timer, because that message
may be lost, and because time alone can make a victim or a hold legal.

A round that achieves nothing is followed by a pause in proportion to its length, so a backlog that cannot be helped
costs a small part of a core. After a fruitless round of 0.1 s, the next starts 0.3 s later. A change to the shard ends
that pause after 0.25 s at most. If the shard has not changed and every job has been searched, the pause is 5 s.
"""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from apportion_engine import Mode, Scheduler, warm_up_preemption
from apportion_protocol import internal
from apportion_runtime.bus import Bus
from apportion_runtime.clock import SYSTEM_CLOCK, Clock
from apportion_runtime.follower import Follower, FollowerTimers, OnRound, follow
from apportion_runtime.waiting import wait_at_most

# With this many new allocations in one tick, placement is still working through the backlog. A round would spend its
# time on the jobs that placement is about to start.
_PLACEMENT_IS_BUSY_FROM = 500
_SHORT_PAUSE, _LONG_PAUSE = 3, 50  # Multiples of a round's length.
_MAX_DEAF_S = 0.25


@dataclass(frozen=True)
class Timers(FollowerTimers):
    tick_s: float = 1
    max_counted_round_s: float = 3  # Without this, a round during which the process froze would earn hours of pause.


TIMERS = Timers()


async def serve(
    bus: Bus,
    *,
    shards: Collection[str],
    clock: Clock = SYSTEM_CLOCK,
    timers: Timers = TIMERS,
    on_round: OnRound | None = None,
) -> None:
    """Make room in these shards, or in all if none is named."""
    await asyncio.to_thread(warm_up_preemption)

    async def make_room(follower: Follower) -> NoReturn:
        wake = asyncio.Event()
        follower.on_lease_change = wake.set
        await bus.listen(internal.blocked(follower.shard), lambda _: wake.set())
        scheduler, tried_head, retry_at_s = Scheduler(follower.state, Mode.LIVE), None, 0.0
        while True:
            was_woken, allocations_before = wake.is_set(), len(follower.state.allocations)
            wake.clear()
            await follower.catch_up()
            if follower.state is not scheduler.state:
                scheduler = Scheduler(follower.state, Mode.LIVE)
            new_allocations = len(follower.state.allocations) - allocations_before
            placement_is_busy = not was_woken and new_allocations >= _PLACEMENT_IS_BUSY_FROM
            is_due = follower.head != tried_head or clock.monotonic_s() >= retry_at_s
            if follower.has_lease and is_due and not placement_is_busy:
                tried_head, started_s = follower.head, clock.monotonic_s()
                decisions = await follower.run_round(partial(scheduler.preemption_round, clock.now_ms()))
                took_s = min(clock.monotonic_s() - started_s, timers.max_counted_round_s)
                if decisions and await follower.propose(decisions):
                    continue
                pause = _SHORT_PAUSE if scheduler.has_unsearched_jobs else _LONG_PAUSE
                retry_at_s = clock.monotonic_s() + pause * took_s
                await asyncio.sleep(min(_SHORT_PAUSE * took_s, _MAX_DEAF_S))
                if scheduler.has_unsearched_jobs:
                    await wait_at_most(wake, max(retry_at_s - clock.monotonic_s(), 0))
                    retry_at_s = 0
                    continue
            await wait_at_most(wake, timers.tick_s)

    await follow(
        bus, "preemption", shards, make_room, lambda _: bus.announce_ready("preemption"), clock, timers, on_round
    )
