"""Placement: after every change to a shard, propose the pending jobs that fit in the free resources."""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from apportion_engine import Decision, Mode, Scheduler, Scoring, describe_backend, warm_up
from apportion_protocol import internal
from apportion_runtime.bus import Bus
from apportion_runtime.clock import SYSTEM_CLOCK, Clock
from apportion_runtime.follower import Follower, FollowerTimers, OnRound, follow

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timers(FollowerTimers):
    replan_after_s: float = 0.5  # When the ledger has committed nothing of a plan, and the log stays silent.


TIMERS = Timers()


async def serve(
    bus: Bus,
    *,
    shards: Collection[str],
    scoring: Scoring,
    clock: Clock = SYSTEM_CLOCK,
    timers: Timers = TIMERS,
    on_round: OnRound | None = None,
) -> None:
    """Place the jobs of these shards, or of all if none is named."""
    await asyncio.to_thread(warm_up, scoring)

    async def place(follower: Follower) -> NoReturn:
        scheduler = Scheduler(follower.state, Mode.LIVE, scoring, time.perf_counter)
        while True:
            await follower.catch_up()
            if follower.state is not scheduler.state:
                scheduler = Scheduler(follower.state, Mode.LIVE, scoring, time.perf_counter)
            if not follower.has_lease:
                await follower.wait_for_change()
                continue
            decisions = []
            if follower.state.may_have_pending_jobs or follower.state.nominated:
                decisions = await follower.run_round(partial(_round, follower.shard, scheduler, clock))
            if not decisions:
                if follower.state.backlog.by_shape:
                    await bus.publish(internal.blocked(follower.shard))
                await follower.wait_for_change()
            elif not await follower.propose(decisions):
                await follower.wait_for_change(timers.replan_after_s)

    async def announce_ready(nodes: int) -> None:
        await bus.announce_ready("placement", describe_backend(scoring, nodes))

    await follow(bus, "placement", shards, place, announce_ready, clock, timers, on_round)


def _round(shard: str, scheduler: Scheduler, clock: Clock = SYSTEM_CLOCK) -> list[Decision]:
    """One round, with a line in the log if scoring has switched between the CPU and the GPU."""
    scorer = scheduler.scorer
    backend, problem = scorer.backend, scorer.problem
    decisions = scheduler.placement_round(clock.now_ms())
    if scorer.problem != problem:
        _log.warning("shard %s: scoring on the CPU from now on: %s", shard, scorer.problem)
    elif scorer.backend != backend:
        nodes = len(scheduler.state.nodes)
        _log.info("shard %s: scoring on the %s, with %d nodes", shard, scorer.backend.upper(), nodes)
    return decisions
