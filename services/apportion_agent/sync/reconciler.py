"""The agent's state machine: desired sets and ends of attempts in, instructions and reports out.

An attempt is known from the moment it is started until the ledger has acknowledged its end. The reply that does so no
longer lists it, and replies come in order, so nothing is started twice.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from apportion_protocol.node_messages import Assignment, Desired, Launch, Report, Sync


@dataclass(frozen=True, slots=True)
class Start:
    """Run an attempt. One that is adopted has `launch.started_ms`."""

    allocation: int
    launch: Launch


@dataclass(frozen=True, slots=True)
class Stop:
    allocation: int


@dataclass(frozen=True, slots=True)
class Forget:
    """The ledger has the attempt's end."""

    allocation: int


Instruction = Start | Stop | Forget


@dataclass(slots=True)
class _Attempt:
    node: str
    state: Literal["running", "stopping", "ended"] = "running"


class Reconciler:
    """With `adopts`, a running attempt that the agent does not know is carried on, and otherwise it is lost."""

    def __init__(self, agent: str, *, adopts: bool) -> None:
        self._agent = agent
        self._adopts = adopts
        self._attempts: dict[int, _Attempt] = {}
        self._live: defaultdict[str, set[int]] = defaultdict(set)
        self._reports: list[Report] = []
        self._stamp: tuple[int, int] | None = None
        self._wants_everything = True
        self._leaving = False

    @property
    def has_news(self) -> bool:
        return bool(self._reports) or self._wants_everything

    @property
    def has_live_attempts(self) -> bool:
        return any(self._live.values())

    def request(self) -> Sync:
        return Sync(self._agent, None if self._wants_everything else self._stamp, list(self._reports))

    def want_everything(self) -> None:
        self._wants_everything = True

    def leave(self) -> None:
        """From now on, hand back whatever is assigned."""
        self._leaving = True

    def started(self, node: str, allocation: int, rendezvous: str | None = None) -> None:
        self._track(node, allocation)
        self._reports.append(Report(allocation, "started", rendezvous=rendezvous))

    def meets_at(self, allocation: int, rendezvous: str) -> None:
        """Complete the report of an attempt that `synced` has just started."""
        next(each for each in reversed(self._reports) if each.allocation == allocation).rendezvous = rendezvous

    def ended(self, report: Report) -> None:
        attempt = self._attempts[report.allocation]
        attempt.state = "ended"
        self._live[attempt.node].remove(report.allocation)
        self._reports.append(report)

    def synced(self, request: Sync, desired: Desired) -> list[Instruction]:
        del self._reports[: len(request.reports)]
        self._stamp = desired.stamp
        nodes = desired.nodes
        if desired.full:
            self._wants_everything = False
            nodes = {node: [] for node in self._live} | nodes
        instructions: list[Instruction] = []
        for node, assignments in nodes.items():
            wanted = {assignment.allocation for assignment in assignments if assignment.state != "stopping"}
            for allocation in sorted(self._live[node] - wanted):
                if self._attempts[allocation].state == "running":
                    self._attempts[allocation].state = "stopping"
                    instructions.append(Stop(allocation))
            for assignment in assignments:
                if assignment.allocation not in self._attempts and (start := self._take_up(node, assignment)):
                    instructions.append(start)
        for report in request.reports:
            if report.event != "started":
                del self._attempts[report.allocation]
                instructions.append(Forget(report.allocation))
        return instructions

    def _take_up(self, node: str, assignment: Assignment) -> Start | None:
        allocation = assignment.allocation
        if assignment.state == "stopping":
            self._decline(node, Report(allocation, "exited"))
        elif assignment.state == "running" and not self._adopts:
            self._decline(node, Report(allocation, "lost", message="the node's agent has no record of it"))
        elif assignment.state == "starting" and self._leaving:
            self._decline(node, Report(allocation, "lost", message="the node's agent was stopped"))
        elif assignment.launch is None:
            self.want_everything()
        else:
            if assignment.state == "starting":
                self.started(node, allocation)
            else:
                self._track(node, allocation)
            return Start(allocation, assignment.launch)
        return None

    def _decline(self, node: str, report: Report) -> None:
        self._track(node, report.allocation)
        self.ended(report)

    def _track(self, node: str, allocation: int) -> None:
        self._attempts[allocation] = _Attempt(node)
        self._live[node].add(allocation)
