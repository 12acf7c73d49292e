"""Records which command, plan or decision caused each change of a batch, through the ledger's `Hooks`.

The result is the batch's *log*. For a submission and then a plan with one decision, it is:

    CommandBegins, JobAdded, PlanBegins, DecisionBegins, Stopping, Placed
"""

from dataclasses import dataclass

from apportion_engine import Applier, State
from apportion_ledger.machine.hooks import Hooks
from tests.fault_simulation.workload import Command


@dataclass
class CommandBegins:
    command: Command
    is_accepted: bool = False


@dataclass
class PlanBegins:
    decisions: list


@dataclass
class DecisionBegins:
    """Only for a decision that is committed."""

    decision: object


class LedgerHooks(Hooks):
    def __init__(self, checker, commands_by_key):
        self._checker, self._commands_by_key, self._ledger = checker, commands_by_key, None
        self.causes = []  # Each with the number of changes that came before it in the batch.

    @property
    def changes(self):
        return self._ledger.builder.batch.changes.get("default", ())

    def loaded(self, ledger):
        self._ledger = ledger
        self._checker.loaded(ledger)

    def new_applier(self, ids, observer):
        return _RecordingApplier(ids, observer, self)

    def command_begins(self, key):
        self.causes.append((len(self.changes), CommandBegins(self._commands_by_key[key])))

    def command_accepted(self):
        _, command = self.causes[-1]
        command.is_accepted = True

    def batch_finished(self, batch):
        log = list(self.changes)
        while self.causes:
            log.insert(*self.causes.pop())
        self._checker.batch_finished(self._ledger, batch, log)


class _RecordingApplier(Applier):
    def __init__(self, ids, observer, hooks):
        super().__init__(State(), ids, observer)
        self._hooks = hooks

    def commit_plan(self, decisions):
        self._hooks.causes.append((len(self._hooks.changes), PlanBegins(decisions)))
        return super().commit_plan(decisions)

    def commit(self, decision, shares=None):
        before = len(self._hooks.changes)
        evictions = super().commit(decision, shares)  # It raises if the decision is refused.
        self._hooks.causes.append((before, DecisionBegins(decision)))
        return evictions
