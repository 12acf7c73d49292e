"""Placement: after every change to a shard, propose what fits in the room that is free."""

import asyncio
import logging
import time
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from apportion_engine.model.decisions import Decision
from apportion_engine.model.state import State
from apportion_engine.scheduler import placement_round
from apportion_engine.scoring import Scoring, describe_choice, warm_up
from apportion_engine.scoring.scorer import Scorer
from apportion_protocol import internal
from apportion_runtime.bus import Bus
from apportion_runtime.follower import Replica, follow
from apportion_runtime.service import now_ms

_log = logging.getLogger(__name__)
_RETRY_S = 0.5


async def serve(bus: Bus, *, shards: Collection[str], scoring: Scoring) -> None:
    await asyncio.to_thread(warm_up, scoring)

    async def place(replica: Replica) -> NoReturn:
        state, scorer = replica.state, Scorer(replica.state, scoring, clock=time.perf_counter)
        while True:
            await replica.catch_up()
            if replica.state is not state:
                state, scorer = replica.state, Scorer(replica.state, scoring, clock=time.perf_counter)
            if not replica.has_turn:
                await replica.wait_for_news()
                continue
            decisions = []
            if state.backlog.touched or state.backlog.by_shape or state.reserved:
                decisions = await replica.decide(partial(_round, replica.shard, state, scorer))
            if not decisions:
                if state.backlog.by_shape:
                    await bus.publish(internal.blocked(replica.shard))
                await replica.wait_for_news()
            elif not await replica.propose(decisions):
                await replica.wait_for_news(_RETRY_S)

    await follow(
        bus, "placement", shards, place, lambda nodes: bus.announce_ready("placement", describe_choice(scoring, nodes))
    )


def _round(shard: str, state: State, scorer: Scorer) -> list[Decision]:
    path, problem = scorer.path, scorer.problem
    decisions = placement_round(state, scorer, now_ms())
    if scorer.problem != problem:
        _log.warning("shard %s: scoring on the CPU from now on: %s", shard, scorer.problem)
    elif scorer.path != path:
        _log.info("shard %s: scoring on the %s, with %d nodes", shard, scorer.path.upper(), len(state.nodes))
    return decisions
