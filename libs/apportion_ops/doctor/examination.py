"""Deciding which checks apply on this machine with this credential, and running them all at once."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextlib import suppress
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from apportion import home
from apportion.callers import OWNER, Caller
from apportion.errors import ApportionError
from apportion.wire.connection import caller_of
from apportion_ops import launcher
from apportion_ops.doctor import clocks, cluster, installation, nats_servers, postgres
from apportion_ops.doctor.clocks import Offset
from apportion_ops.doctor.installation import has_address, has_nats_address
from apportion_runtime.checkup.findings import Check, Finding
from apportion_runtime.checkup.probes import Outcome, Probe, cause_and_advice, stopping_probes

T = TypeVar("T")
SETTINGS, SCORING = Check("agent-settings"), Check("scoring")
_SERVICES = "ledger", "registry", "placement", "preemption"
_STUCK_NETWORK = "check that this machine can look up the server's name, and that the server is not frozen"
_COMPILE_WITHIN_S = 120


class AgentSettings(NamedTuple):
    """The agent's file and flags, and words for where they are from."""

    file: str | None
    flags: dict[str, object]
    origin: str


class Request(NamedTuple):
    """`node` is None if that is left to the credential. Only with `trial` is anything started."""

    node: bool | None
    cluster: bool
    agent: AgentSettings
    timeout_s: float
    trial: bool = False
    image: str | None = None


def examine(request: Request) -> list[Finding]:
    caller, is_alone = OWNER, True
    with suppress(ApportionError, ValueError):  # The check of NATS says what is wrong with its address.
        caller, is_alone = caller_of(home.nats_url()), nats_servers.is_on_this_machine(home.nats_url())
    of_node, node = _node_checks(request, caller)
    with stopping_probes():
        servers = _Servers(request, caller, node.node_name if node else None) if request.cluster else None
        of_node += [*node.examine(), *_scoring(request)] if node else []
        of_servers, of_offsets = servers.results() if servers else ([], [])
        if node and request.trial:
            of_node += node.try_jobs(request.image)
    return [*of_node, *of_servers, clocks.synchronised(is_alone), *of_offsets]


def _node_checks(request: Request, caller: Caller) -> tuple[list[Finding], launcher.NodeChecks | None]:
    if request.node is False:
        return [], None
    if sys.platform != "linux":
        return [Check("node").skipped("agents run only on Linux")], None
    if request.node is None and caller is not OWNER and caller.role != "agent":
        why = f"the role {caller.role} runs no agent; `apportion doctor node` checks this machine all the same"
        return [Check("node").skipped(why)], None
    try:
        # The first call of NVML takes some seconds where the driver is not kept loaded.
        checks = launcher.NodeChecks(request.agent.file, request.agent.flags, 2 * request.timeout_s)
    except ApportionError as error:
        refused = SETTINGS.problem(*cause_and_advice(error, "correct that, since the agent refuses to start with it"))
        return [refused, Check("node").skipped("the other checks of a node need its settings")], None
    return [SETTINGS.ok(request.agent.origin)], checks


def _scoring(request: Request) -> list[Finding]:
    """This is only information. Trying CuPy out writes its cache and opens a GPU, so it is left to a trial."""
    if not find_spec("cupy"):
        return [SCORING.skipped("CuPy is not installed, so a placement service here would score on the CPU")]
    if not request.trial:
        return [SCORING.skipped("CuPy is installed; --run-trial-jobs tries whether it can score on a GPU")]

    def work() -> Outcome[None]:
        from apportion_engine import gpu_problem

        cause = gpu_problem()
        return [
            SCORING.skipped(f"on the CPU only: {cause}") if cause else SCORING.ok("its kernels load on a GPU")
        ], None

    findings, _ = Probe(SCORING, work, _COMPILE_WITHIN_S, "use --scoring cpu").result()
    return [it._replace(status="warning") if it.status == "problem" else it for it in findings]


class _Servers:
    """The checks of the servers and the services. They run while the node is checked."""

    def __init__(self, request: Request, caller: Caller, node: str | None) -> None:
        self._timeout_s, self._node, self._role = request.timeout_s, node, caller.role
        self._needs_cluster = request.node is False or installation.is_the_units()
        self._has_database = has_address(home.DATABASE_URL_VARIABLE, home.DATABASE_URL_FILE)
        self._programs: Probe[None] = Probe(
            installation.PROGRAMS,
            lambda: (list(installation.server_programs()), None),
            2 * request.timeout_s,
            "see whether `nats-server --version` or `postgres --version` hangs too",
        )
        self._probes = self._start(nats_servers.NATS, self._nats), self._start(postgres.POSTGRES, self._postgres)

    def results(self) -> tuple[list[Finding], list[Finding]]:
        """The findings, and apart from them those of the clocks."""
        (of_nats, of_services), (of_postgres, of_databases) = (probe.result() for probe in self._probes)
        runs_services = self._has_database or self._role in _SERVICES
        offsets = clocks.offsets(of_services or [], of_databases or [], runs_services)
        return [*self._programs.result()[0], *of_postgres, *of_nats], list(offsets)

    def _start(self, check: Check, work: Callable[[], Coroutine[None, None, Outcome[T]]]) -> Probe[T]:
        """Each has up to three steps that time out by themselves.

        `asyncio.run` is not used, because it would wait for a thread that is stuck in looking up a name.
        """
        timeout_s = 3 * self._timeout_s + 2
        return Probe(check, lambda: asyncio.new_event_loop().run_until_complete(work()), timeout_s, _STUCK_NETWORK)

    async def _nats(self) -> Outcome[list[Offset]]:
        if not has_nats_address():
            check, advice = nats_servers.NATS, f"start one with `apportion up`, or set {home.NATS_URL_VARIABLE}"
            if self._needs_cluster:
                return [check.problem("there is no address of a cluster", advice)], []
            return [check.skipped(f"there is no cluster yet; {advice}")], []
        findings, usable = await nats_servers.examine(home.nats_url(), self._node, self._timeout_s)
        if not usable:
            return [*findings, *(it.skipped("there is no connection to NATS") for it in cluster.CHECKS)], []
        of_cluster, offsets = await cluster.examine(usable, self._timeout_s)
        return [*findings, *of_cluster], offsets

    async def _postgres(self) -> Outcome[list[Offset]]:
        """A service may have a user of its own, with no rights in the other's schema."""
        known = launcher.schema_versions()
        if not self._has_database and self._role not in known:
            return [postgres.POSTGRES.skipped("it has no address here; only the ledger and the registry need one")], []
        own: dict[str, int] = {schema: version for schema, version in known.items() if schema == self._role}
        return await postgres.examine(home.database_url(), own or known, self._timeout_s)
