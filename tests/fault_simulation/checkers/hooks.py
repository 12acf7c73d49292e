"""Records which command, plan or decision caused each change of a batch, through the ledger's `Hooks`.

The result is the batch's *log*, in which each item comes with its shard, and a command with None. An array is added
member by member. For a submission and then a plan with one decision, the items are:

    CommandBegins, JobAdded, PlanBegins, DecisionBegins, Stopping, Placed
"""

from dataclasses import dataclass

from apportion_engine import Applier, State, changes
from apportion_ledger.machine.hooks import Hooks


@dataclass
class CommandBegins:
    command: object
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
        self.log, self._command = [], None  # Each item comes after its applier.

    def loaded(self, ledger):
        self._ledger, self.log = ledger, []
        self._checker.loaded(ledger)

    def new_applier(self, ids, observer):
        return _RecordingApplier(ids, observer, self)

    def command_begins(self, key):
        self._command = CommandBegins(self._commands_by_key[key])
        self.log.append((None, self._command))

    def command_accepted(self):
        self._command.is_accepted = True

    def batch_finished(self, batch):
        shard_of = {applier: shard for shard, applier in self._ledger.catalog.appliers.items()}
        log, self.log = [(applier and shard_of[applier], item) for applier, item in self.log], []
        self._checker.batch_finished(self._ledger, batch, log)


class _RecordingApplier(Applier):
    def __init__(self, ids, observer, hooks):
        super().__init__(State(), ids, observer)
        self._hooks = hooks

    def apply(self, change):
        self._hooks.log += [(self, it) for it in _one_by_one(change)]
        super().apply(change)

    def commit_plan(self, decisions):
        self._hooks.log.append((self, PlanBegins(decisions)))
        return super().commit_plan(decisions)

    def commit(self, decision, shares=None):
        before = len(self._hooks.log)
        evictions = super().commit(decision, shares)  # It raises if the decision is refused.
        self._hooks.log.insert(before, (self, DecisionBegins(decision)))
        return evictions


def _one_by_one(it):
    if not isinstance(it, changes.ArrayAdded):
        return [it]
    numbered = enumerate(it.indices, it.first_id)
    return [changes.JobAdded(job, f"{it.name}.{index}", it.queue, it.record, it.at_ms) for job, index in numbered]
