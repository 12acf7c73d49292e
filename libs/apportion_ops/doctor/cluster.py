"""Checking the four services and the nodes, as far as the credential may ask."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from apportion import subjects
from apportion.amounts import CPU, MEMORY
from apportion.callers import OWNER
from apportion.errors import ApportionError, ForbiddenError
from apportion.messages import Query
from apportion.subjects import Subject
from apportion.views import NodeView
from apportion.wire import transport
from apportion.wire.connection import NatsConnection
from apportion.words import counted
from apportion_ops.doctor import clocks, webhooks
from apportion_ops.doctor.clocks import Offset
from apportion_protocol import internal, roles
from apportion_protocol.bodies import decode
from apportion_protocol.checkup_messages import RELEASE, Checkup
from apportion_runtime.checkup.findings import Check, Finding, listed
from apportion_runtime.checkup.probes import Outcome

Reply = TypeVar("Reply")
LEADERS = {"ledger": internal.LEDGER_CHECKUP, "registry": internal.REGISTRY_CHECKUP}
PROPOSERS = {"placement": "no job starts there", "preemption": "nothing is reclaimed or preempted there"}
RELEASES, NODES = Check("releases"), Check("nodes")
CHECKS = *map(Check, (*LEADERS, *PROPOSERS)), RELEASES, NODES
_EARLIER = "an earlier one"
_LEASE_ASKED_WITHIN_S = 1.5  # A new shard, or a ledger that has just started, has no proposers for this long.
_START = "start `apportion service {0}`, or see why it has stopped or waits; under `up`, in the home's logs/{0}.log"
_ON_THE_NODE = "run `apportion doctor` on the node"


class _Leader(NamedTuple):
    """Without a `checkup`, it does not answer, or is of a release that has none."""

    finding: Finding
    checkup: Checkup | None = None
    offset: Offset | None = None


async def examine(url: str, timeout_s: float) -> Outcome[list[Offset]]:
    async with transport.connected(url) as connection:
        cluster = _Cluster(connection, timeout_s)
        if not cluster.may_ask(internal.LEDGER_CHECKUP):
            return [it.skipped(f"the role {connection.caller.role} may not ask") for it in CHECKS], []
        ledger, registry, nodes = await asyncio.gather(
            cluster.leader("ledger"), cluster.leader("registry"), cluster.nodes()
        )
        proposers = await asyncio.gather(*(cluster.proposer(service, ledger) for service in PROPOSERS))
    findings = [ledger.finding, registry.finding, *proposers, _releases(ledger, registry), *nodes]
    findings += webhooks.findings(ledger.checkup.webhooks if ledger.checkup else [])
    return findings, [*filter(None, (ledger.offset, registry.offset)), *_offsets_of_proposers(ledger)]


class _Cluster(NamedTuple):
    connection: NatsConnection
    timeout_s: float

    def may_ask(self, subject: str) -> bool:
        return self.connection.caller is OWNER or self.connection.caller.role in roles.senders(subject)

    async def ask(self, subject: Subject[Query, Reply]) -> Reply:
        return decode(subject.reply, await transport.request(self.connection, subject, b"{}", timeout_s=self.timeout_s))

    async def leader(self, service: str) -> _Leader:
        check, answers = Check(service), []

        async def read_s() -> float:
            answers.append(await self.ask(LEADERS[service]))
            return answers[-1].now_ms / 1000

        try:
            offset = await clocks.measure(f"the {service}", read_s)
            if any(len(it) < len(PROPOSERS) for it in answers[-1].proposers.values()):
                await asyncio.sleep(_LEASE_ASKED_WITHIN_S)
                await read_s()
        except ForbiddenError:
            advice = "upgrade the cluster; if it is, restart `apportion up` or issue any credential, which renews them"
            return _Leader(check.warning("cannot ask it, since NATS's users are from an earlier release", advice))
        except ApportionError as error:
            if "no service listens" not in str(error):
                advice = f"see whether it is frozen or overloaded; under `up`, its log is the home's logs/{service}.log"
                return _Leader(check.problem(f"it gave no answer within {self.timeout_s:g} s", advice))
            if await self._has_status(service):
                return _Leader(check.ok("it answers"))
            return _Leader(check.problem("none is running, or none has become the leader", _START.format(service)))
        return _Leader(check.ok(f"it answers in {max(offset.error_s * 2000, 1):,.0f} ms"), answers[-1], offset)

    async def proposer(self, service: str, ledger: _Leader) -> Finding:
        """The ledger knows who has each shard's lease. Where it names no shard, the owner can ask the service."""
        check = Check(service)
        shards = ledger.checkup.proposers if ledger.checkup else {}
        if without := [shard for shard, proposers in shards.items() if service not in proposers]:
            advice = f"{_START.format(service)}; one with --shard serves only the shards that it names"
            return check.problem(f"none serves the shard {listed(without)}, so {PROPOSERS[service]}", advice)
        if shards:
            return check.ok(f"it serves {counted(len(shards), 'shard')}: {listed(shards)}")
        if ledger.finding.status != "ok":
            return check.skipped("only the ledger can say who proposes")
        if self.connection.caller is not OWNER:
            return check.skipped("there is no shard yet")
        if await self._has_status(service):
            return check.ok("it answers")
        return check.problem("none is running", _START.format(service))

    async def nodes(self) -> list[Finding]:
        if not self.may_ask(subjects.NODES):
            return [NODES.skipped(f"the role {self.connection.caller.role} may not list them")]
        try:
            return list(_nodes((await self.ask(subjects.NODES)).items))
        except ApportionError:
            return [NODES.skipped("the ledger has not listed them")]

    async def _has_status(self, service: str) -> bool:
        """Every release answers this, but only to the owner."""
        with suppress(ApportionError):
            await transport.request(self.connection, internal.status(service), b"", timeout_s=self.timeout_s)
            return True
        return False


def _releases(*leaders: _Leader) -> Finding:
    services: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for finding, checkup, _ in leaders:
        if finding.status == "ok":
            services[checkup.release if checkup else _EARLIER][finding.check] = None
        for proposers in checkup.proposers.values() if checkup else ():
            for service, proposer in proposers.items():
                services[proposer.release or _EARLIER][service] = None
    if not services:
        return RELEASES.skipped("no service has told its release")
    if set(services) == {RELEASE}:
        return RELEASES.ok(f"this command and the services that answer are all {RELEASE}")
    each = "; ".join(f"{', '.join(names)}: {release}" for release, names in services.items())
    advice = "upgrade the older ones, and restart the services"
    if LEADERS.keys() & services.get(_EARLIER, {}):  # A service that may not subscribe to the question looks the same.
        advice += "; if they are upgraded, NATS's users are not, so issue any credential and let NATS reload them"
    return RELEASES.warning(f"this command: {RELEASE}; {each}", advice)


def _offsets_of_proposers(ledger: _Leader) -> Iterator[Offset]:
    """The furthest of each service."""
    if ledger.checkup and ledger.offset:
        for service in PROPOSERS:
            serving = (it[service] for it in ledger.checkup.proposers.values() if service in it)
            if known := [it.ahead_ms for it in serving if it.ahead_ms is not None]:
                yield Offset(service, ledger.offset.ahead_s + max(known, key=abs) / 1000, ledger.offset.error_s)


def _nodes(nodes: list[NodeView]) -> Iterator[Finding]:
    if not nodes:
        yield NODES.warning("there are none, so no job can start", "start `apportion agent` on each machine")
        return
    states = Counter(node.state for node in nodes)
    if states["ready"]:
        yield NODES.ok(", ".join(f"{count:,} {state}" for state, count in states.most_common()))
    else:
        advice = "`apportion get nodes` says why; `apportion uncordon NODE` ends a cordon or a drain"
        yield NODES.warning("none is ready, so no job can start", advice)
    away = f"{_ON_THE_NODE} and start its agent, or remove it with `apportion delete node NAME`"
    for state, harm in (("lost", "their jobs were requeued"), ("silent", "they get no new jobs")):
        if names := [node.name for node in nodes if node.state == state]:
            yield NODES.problem(f"{state}, so {harm}: {listed(names)}", away)
    present = [node for node in nodes if node.state not in ("lost", "silent")]
    failed = {it.name: it for it in present if re.search(r"GPU \S+ failed", it.reason or "")}
    if failed:
        advice = f"{_ON_THE_NODE}; `apportion drain NODE` empties it for a reset"
        yield NODES.problem(f"with failed GPUs: {listed(map(_with_reason, failed.values()))}", advice)
    if pressured := [it for it in present if it.state == "pressured"]:
        advice = f"free what is short, or {_ON_THE_NODE}"
        yield NODES.warning(f"pressured, so they get no new jobs: {listed(map(_with_reason, pressured))}", advice)
    if faulty := [it for it in present if it.state == "ready" and it.reason and it.name not in failed]:
        yield NODES.warning(f"with other faults: {listed(map(_with_reason, faulty))}", _ON_THE_NODE)
    if lax := [it.name for it in present if not it.simulated and not _has_limits(it)]:
        advice = f"{_ON_THE_NODE}; its agent needs root, or a systemd unit that has Delegate=yes"
        yield NODES.warning(f"without cgroup limits on cpu and memory: {listed(lax)}", advice)


def _has_limits(node: NodeView) -> bool:
    return all(node.enforces.get(limit, "").startswith("cgroup") for limit in (CPU, MEMORY))


def _with_reason(node: NodeView) -> str:
    return f"{node.name} ({node.reason:.200})" if node.reason else node.name
