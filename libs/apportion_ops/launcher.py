"""Running a service in this process. No other module knows the services, and each is imported only when it is run."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from importlib.resources import files
from typing import TYPE_CHECKING

from apportion.cluster import Node

if TYPE_CHECKING:
    from apportion_engine import Scoring
    from apportion_runtime.bus import Bus
    from apportion_runtime.checkup.findings import Finding


def schema_versions() -> dict[str, int]:
    """The schemas in Postgres, each with the number of the last migration that this release has."""
    folders = {schema: files(f"apportion_{schema}") / "migrations" for schema in ("ledger", "registry")}
    return {schema: sum(it.name.endswith(".sql") for it in folder.iterdir()) for schema, folder in folders.items()}


def ledger() -> None:
    from apportion_ledger.service import serve
    from apportion_runtime.settings import LedgerSettings

    LedgerSettings.read()  # Check them here, or a standby would find a bad value only when it has to lead.
    _run("ledger", serve)


def registry() -> None:
    from apportion_registry.service import serve
    from apportion_runtime.settings import RetentionSettings

    RetentionSettings.read()
    _run("registry", serve)


def placement(shards: Collection[str], scoring: "Scoring") -> None:
    from apportion_placement.service import serve

    _run("placement", partial(serve, shards=shards, scoring=scoring))


def preemption(shards: Collection[str]) -> None:
    from apportion_preemption.service import serve

    _run("preemption", partial(serve, shards=shards))


def issuer() -> None:
    from apportion_ops.issuer import serve

    _run("credentials", serve)


def node_name(file: str | None, flags: dict[str, object]) -> str:
    """The node name of an agent with these settings. Raises BadInputError if the settings are invalid."""
    from apportion_agent.settings import read_settings

    return read_settings(file, flags).node_name


class NodeChecks:
    """What `doctor` asks of the agent. Raises BadInputError if the settings are invalid."""

    def __init__(self, file: str | None, flags: dict[str, object], timeout_s: float) -> None:
        from apportion_agent.checkup import node
        from apportion_agent.settings import read_settings

        settings = read_settings(file, flags)
        self.node_name = settings.node_name
        self.examine: Callable[[], list[Finding]] = partial(node.examine, settings, timeout_s)
        self.try_jobs: Callable[[str | None], list[Finding]] = partial(node.try_jobs, settings, timeout_s=timeout_s)


def agent(file: str | None, flags: dict[str, object], stop_jobs_on_exit: bool) -> None:
    from apportion_agent.service import serve_machine
    from apportion_agent.settings import read_settings

    _run("agent", partial(serve_machine, settings=read_settings(file, flags), stop_jobs_on_exit=stop_jobs_on_exit))


def simulating_agent(nodes: list[Node], stop_delay_ms: int) -> None:
    from apportion_agent.service import serve_simulated

    _run("agent", partial(serve_simulated, nodes=nodes, stop_delay_ms=stop_delay_ms))


def _run(name: str, main: Callable[["Bus"], Awaitable[None]]) -> None:
    from apportion_runtime import health, service

    service.run(name, partial(health.showing, main))
