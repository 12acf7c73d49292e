"""Which agent runs which node, and which of its nodes have changed since it last synced."""

from collections.abc import Collection
from itertools import takewhile

from apportion_engine import Allocation, Job
from apportion_ledger.machine.batch import BatchBuilder
from apportion_protocol import internal


class NodeAssignments:
    def __init__(self, builder: BatchBuilder) -> None:
        self._builder = builder
        self.agent_of: dict[str, str] = {}
        self.simulators: set[str] = set()
        self.keep_time_limits: set[str] = set()  # The agents that are too old to change one, as of their last sync.
        # By agent: the batch that last changed each of its nodes, with the latest at the end.
        self._changed_in: dict[str, dict[str, int]] = {}

    def assign(self, node: str, agent: str | None, simulated: bool) -> None:
        if former := self.agent_of.pop(node, None):
            del self._changed_in[former][node]
            if not self._changed_in[former]:
                del self._changed_in[former]
                self.simulators.discard(former)
                self.keep_time_limits.discard(former)
        if agent:
            self.agent_of[node] = agent
            (self.simulators.add if simulated else self.simulators.discard)(agent)
            self._changed_in.setdefault(agent, {})[node] = self._builder.number

    def touch(self, node: str, *, nudge: bool) -> None:
        """Note that the node has changed. With `nudge`, its agent is told to sync once the batch has committed."""
        if agent := self.agent_of.get(node):
            nodes = self._changed_in[agent]
            del nodes[node]
            nodes[node] = self._builder.number
            if nudge:
                subject = internal.nudge_simulator(agent) if agent in self.simulators else internal.nudge(node)
                self._builder.batch.nudged.add(subject)

    def wake_gang(self, allocation: Allocation) -> None:
        """Call it once the allocation has started, or has ended without. A gang waits for that of its first replica."""
        if allocation.replica == 0:
            for peer in allocation.job.active.values():
                if peer is not allocation and not peer.node.spec.simulated:
                    self.touch(peer.node.name, nudge=True)

    def keeps_time_limit(self, job: Job) -> bool:
        """Whether it runs under an agent that would not follow a new limit."""
        return any(self.agent_of.get(it.node.name) in self.keep_time_limits for it in job.active.values())

    def nodes_of(self, agent: str) -> Collection[str]:
        return self._changed_in.get(agent, ())

    def changed_after(self, agent: str, batch: int) -> list[str]:
        nodes = self._changed_in.get(agent, {})
        return list(takewhile(lambda node: nodes[node] > batch, reversed(nodes)))
