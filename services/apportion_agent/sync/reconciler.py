"""The agent's state machine, without I/O. It compares the ledger's assignments with the attempts on this agent.

One sync is `request`, a round trip to the ledger, and `synced`, which returns instructions for the driver. The life of
allocation 7, from its placement to its eviction:

    reports sent   the ledger's reply   instruction
    (none)         7 is starting        Start(7)
    7 started      7 is running
    (none)         7 is stopping        Stop(7), after which the driver's report comes to `ended`
    7 exited       (7 is not listed)    Delete(7)

A report is repeated until a reply acknowledges it. An attempt is tracked until its end is acknowledged. That reply no
longer lists it, and replies come in order, so nothing is started twice.

A live attempt that the ledger does not list at all is an *orphan*, as when a lost node returns. The ledger counts its
GPUs as free, so nothing starts on that node until its orphans have ended.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from apportion_agent.sync.measures import MeasureSchedule
from apportion_protocol.node_messages import Assignment, Desired, Feature, Launch, Report, Sync


@dataclass(frozen=True, slots=True)
class Start:
    """Run an attempt. If `launch.started_ms` is set, a simulated node resumes one that an earlier agent started."""

    allocation: int
    launch: Launch


@dataclass(frozen=True, slots=True)
class Stop:
    """An orphan gets only a few seconds of grace, since its replacement may already run."""

    allocation: int
    is_orphan: bool = False


@dataclass(frozen=True, slots=True)
class Delete:
    """The ledger has acknowledged the attempt's end, so the driver can delete its record of it."""

    allocation: int


@dataclass(frozen=True, slots=True)
class SetTimeLimit:
    """The limit counts from the attempt's start, and 0 means none."""

    allocation: int
    limit_ms: int


Instruction = Start | Stop | Delete | SetTimeLimit


@dataclass(slots=True)
class _Attempt:
    node: str
    state: Literal["running", "stopping", "orphan", "ended"] = "running"
    time_limit_ms: int | None = None  # What the driver was last told, unless an earlier agent did that.


class Reconciler:
    """`adopts` is for simulated nodes: an unknown running attempt is resumed, where a real node reports it as lost."""

    def __init__(self, agent: str, *, adopts: bool, measures: MeasureSchedule | None = None) -> None:
        self._agent = agent
        self._adopts = adopts
        self._measures = measures or MeasureSchedule()
        self._attempts: dict[int, _Attempt] = {}
        self._live: defaultdict[str, set[int]] = defaultdict(set)
        self._reports: list[Report] = []
        self._stamp: tuple[int, int] | None = None
        self._needs_full_sync = True
        self._leaving = False

    @property
    def needs_sync(self) -> bool:
        return bool(self._reports) or self._needs_full_sync

    @property
    def has_live_attempts(self) -> bool:
        return any(self._live.values())

    def request(self) -> Sync:
        since, reports = None if self._needs_full_sync else self._stamp, list(self._reports)
        measures = self._measures.to_send(reports)
        return Sync(self._agent, since, reports, measures, knows_accounts=True, features=list(Feature))

    def request_full_sync(self) -> None:
        self._needs_full_sync = True

    def leave(self) -> None:
        """From now on, report each new assignment as lost, so that it is requeued."""
        self._leaving = True

    def started(self, node: str, allocation: int, rendezvous: str | None = None) -> None:
        self._track(node, allocation)
        self._reports.append(Report(allocation, "started", rendezvous=rendezvous))

    def set_rendezvous(self, allocation: int, rendezvous: str) -> None:
        """Add the rendezvous to the report of an attempt that `synced` has just started."""
        next(each for each in reversed(self._reports) if each.allocation == allocation).rendezvous = rendezvous

    def ended(self, report: Report) -> None:
        attempt = self._attempts[report.allocation]
        if attempt.state == "orphan":  # The starts that waited for it must be sent again.
            self.request_full_sync()
        attempt.state = "ended"
        self._live[attempt.node].remove(report.allocation)
        self._reports.append(report)

    def synced(self, request: Sync, desired: Desired) -> list[Instruction]:
        del self._reports[: len(request.reports)]
        self._measures.acknowledged(request)
        self._stamp = desired.stamp
        nodes = desired.nodes
        if desired.full:
            self._needs_full_sync = False
            nodes = {node: [] for node in self._live} | nodes
        instructions: list[Instruction] = []
        for node, assignments in nodes.items():
            instructions += self._stops(node, assignments)
            instructions += self._new_time_limits(assignments)
            has_orphans = any(self._attempts[each].state == "orphan" for each in self._live[node])
            for assignment in assignments:
                if assignment.allocation in self._attempts or (has_orphans and assignment.state == "starting"):
                    continue
                if start := self._accept(node, assignment):
                    instructions.append(start)
        for report in request.reports:
            if report.event != "started":
                del self._attempts[report.allocation]
                instructions.append(Delete(report.allocation))
        return instructions

    def _stops(self, node: str, assignments: list[Assignment]) -> Iterator[Stop]:
        listed = {assignment.allocation: assignment.state for assignment in assignments}
        for allocation in sorted(self._live[node]):
            attempt = self._attempts[allocation]
            if allocation not in listed and attempt.state != "orphan":
                attempt.state = "orphan"
                yield Stop(allocation, is_orphan=True)
            elif listed.get(allocation) == "stopping" and attempt.state == "running":
                attempt.state = "stopping"
                yield Stop(allocation)

    def _new_time_limits(self, assignments: list[Assignment]) -> Iterator[SetTimeLimit]:
        for assignment in assignments:
            attempt, limit_ms = self._attempts.get(assignment.allocation), assignment.time_limit_ms
            if attempt and attempt.state == "running" and limit_ms is not None and limit_ms != attempt.time_limit_ms:
                attempt.time_limit_ms = limit_ms
                yield SetTimeLimit(assignment.allocation, limit_ms)

    def _accept(self, node: str, assignment: Assignment) -> Start | None:
        """Handle an assignment that is not tracked yet."""
        allocation = assignment.allocation
        if assignment.state == "stopping":
            self._decline(node, Report(allocation, "exited"))
        elif assignment.state == "running" and not self._adopts:
            self._decline(node, Report(allocation, "lost", message="the node's agent has no record of it"))
        elif assignment.state == "starting" and self._leaving:
            self._decline(node, Report(allocation, "lost", message="the node's agent was stopped"))
        elif assignment.launch is None:
            self.request_full_sync()
        else:
            if assignment.state == "starting":
                self.started(node, allocation)
            else:
                self._track(node, allocation)
            self._attempts[allocation].time_limit_ms = assignment.time_limit_ms
            return Start(allocation, assignment.launch)
        return None

    def _decline(self, node: str, report: Report) -> None:
        self._track(node, report.allocation)
        self.ended(report)

    def _track(self, node: str, allocation: int) -> None:
        self._attempts[allocation] = _Attempt(node)
        self._live[node].add(allocation)
