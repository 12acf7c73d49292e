"""Running a service in this process. No other module knows the services, and each is imported only when it is run."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING

from apportion.cluster import Node
from apportion_runtime.service import run

if TYPE_CHECKING:
    from apportion_engine.scoring import Scoring


def ledger() -> None:
    from apportion_ledger.service import serve

    run(serve)


def registry() -> None:
    from apportion_registry.service import serve

    run(serve)


def placement(shards: Collection[str], scoring: "Scoring") -> None:
    from apportion_placement.service import serve

    run(partial(serve, shards=shards, scoring=scoring))


def preemption(shards: Collection[str]) -> None:
    from apportion_preemption.service import serve

    run(partial(serve, shards=shards))


def agent(name: str | None, shard: str, gpus: int | None, labels: dict[str, str], stop_jobs_on_exit: bool) -> None:
    from apportion_agent.service import serve_machine

    run(partial(serve_machine, name=name, shard=shard, gpus=gpus, labels=labels, stop_jobs_on_exit=stop_jobs_on_exit))


def simulating_agent(nodes: list[Node], stop_delay_ms: int) -> None:
    from apportion_agent.service import serve_simulated

    run(partial(serve_simulated, nodes=nodes, stop_delay_ms=stop_delay_ms))
