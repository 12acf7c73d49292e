"""Where the state machine can be watched from outside.

A batch shows what changed, but not which command or decision changed it, nor what was refused. The fault simulation
needs those to judge each change, so it passes `Core.start` a subclass. The service uses this class, which adds nothing.
"""

from collections.abc import Iterator

from apportion_engine import Applier, Observer, State
from apportion_ledger.machine.batch import Batch


class Hooks:
    def new_applier(self, ids: Iterator[int], observer: Observer) -> Applier:
        """For a shard that is created or loaded."""
        return Applier(State(), ids, observer)

    def command_begins(self, key: str | None) -> None:
        """It is about to be checked. A repeat that only gets its first receipt does not count."""

    def command_accepted(self) -> None:
        """The command that began last has made its changes."""

    def batch_finished(self, batch: Batch) -> None:
        """It is complete, but not committed yet."""


NO_HOOKS = Hooks()
