"""Placement: after every change to a shard, propose what fits in the room that is free."""

import asyncio
import logging
import time
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from apportion_engine import Decision, Mode, Scheduler, Scoring, describe_backend, warm_up
from apportion_protocol import internal
from apportion_runtime.bus import Bus
from apportion_runtime.follower import Replica, follow
from apportion_runtime.service import now_ms

_log = logging.getLogger(__name__)
_RETRY_S = 0.5


async def serve(bus: Bus, *, shards: Collection[str], scoring: Scoring) -> None:
    await asyncio.to_thread(warm_up, scoring)

    async def place(replica: Replica) -> NoReturn:
        scheduler = Scheduler(replica.state, Mode.LIVE, scoring, time.perf_counter)
        while True:
            await replica.catch_up()
            if replica.state is not scheduler.state:
                scheduler = Scheduler(replica.state, Mode.LIVE, scoring, time.perf_counter)
            if not replica.has_turn:
                await replica.wait_for_news()
                continue
            decisions = []
            if replica.state.may_have_pending_jobs or replica.state.nominated:
                decisions = await replica.decide(partial(_round, replica.shard, scheduler))
            if not decisions:
                if replica.state.backlog.by_shape:
                    await bus.publish(internal.blocked(replica.shard))
                await replica.wait_for_news()
            elif not await replica.propose(decisions):
                await replica.wait_for_news(_RETRY_S)

    await follow(
        bus, "placement", shards, place, lambda nodes: bus.announce_ready("placement", describe_backend(scoring, nodes))
    )


def _round(shard: str, scheduler: Scheduler) -> list[Decision]:
    scorer = scheduler.scorer
    backend, problem = scorer.backend, scorer.problem
    decisions = scheduler.placement_round(now_ms())
    if scorer.problem != problem:
        _log.warning("shard %s: scoring on the CPU from now on: %s", shard, scorer.problem)
    elif scorer.backend != backend:
        nodes = len(scheduler.state.nodes)
        _log.info("shard %s: scoring on the %s, with %d nodes", shard, scorer.backend.upper(), nodes)
    return decisions
