"""Which agent runs which node, and which of its nodes have news for it."""

from collections.abc import Collection
from itertools import takewhile

from apportion_engine import Allocation
from apportion_ledger.machine.journal import Journal
from apportion_protocol import internal


class Postings:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.agent_of: dict[str, str] = {}
        self.simulators: set[str] = set()
        # By agent: the batch that last changed each of its nodes, with the latest at the end.
        self._changed_in: dict[str, dict[str, int]] = {}

    def assign(self, node: str, agent: str | None, simulated: bool) -> None:
        if former := self.agent_of.pop(node, None):
            del self._changed_in[former][node]
            if not self._changed_in[former]:
                del self._changed_in[former]
                self.simulators.discard(former)
        if agent:
            self.agent_of[node] = agent
            (self.simulators.add if simulated else self.simulators.discard)(agent)
            self._changed_in.setdefault(agent, {})[node] = self._journal.number

    def touch(self, node: str, *, nudge: bool) -> None:
        if agent := self.agent_of.get(node):
            nodes = self._changed_in[agent]
            del nodes[node]
            nodes[node] = self._journal.number
            if nudge:
                subject = internal.nudge_simulator(agent) if agent in self.simulators else internal.nudge(node)
                self._journal.batch.nudged.add(subject)

    def call_peers(self, allocation: Allocation) -> None:
        """It has started, or never will. If it is a gang's first, those that waited for its rendezvous may go ahead."""
        if allocation.replica == 0:
            for peer in allocation.job.active.values():
                if peer is not allocation and not peer.node.spec.simulated:
                    self.touch(peer.node.name, nudge=True)

    def nodes_of(self, agent: str) -> Collection[str]:
        return self._changed_in.get(agent, ())

    def changed_after(self, agent: str, batch: int) -> list[str]:
        nodes = self._changed_in.get(agent, {})
        return list(takewhile(lambda node: nodes[node] > batch, reversed(nodes)))
