"""Each entry of past usage equals the GPU time of everything that has run, with each moment faded by its age."""

from collections import Counter
from math import log

from tests.support.checker.shard_model import GPU

_LEAST_PERIOD_MS = 1000


class PastUsage:
    """The half-life must stay the same. The sums start from the model's `used` at the time that this is made."""

    def __init__(self, history, check):
        self._history, self._check = history, check
        self._first_ms, self._first = history.clock(), {it.name: it.used for it in history.model.queues.values()}
        self._ended, self._error = [], Counter()
        self._unstored = Counter()  # Of the replicas that have ended within a second of the last entry.
        self._unfaded = Counter()  # That much is not faded for the time between its end and the next entry.
        self._entries, self._last_ms = 0, self._first_ms

    def ended(self, attempt):
        if attempt.phase != "nominated":
            queue, gpu, _, until_ms = run = self._run(attempt)
            self._ended.append(run)
            since_entry_ms = until_ms - self._last_ms
            self._unstored[queue] += gpu * since_entry_ms * (since_entry_ms < _LEAST_PERIOD_MS)

    def restart(self):
        """Entries are at least a second apart. So a new ledger may lack the last second of a replica that has ended."""
        self._error += self._unstored

    def forget(self, queue):
        """A queue of this name may come back, with or without its past."""
        self._error[queue] = float("inf")

    def entered(self, entry):
        history, self._entries, self._last_ms = self._history, self._entries + 1, entry.at_ms
        self._unfaded += self._unstored
        half_life_ms = 1000 * history.model.half_life

        def left(at_ms):
            return 2 ** ((max(at_ms, self._first_ms) - entry.at_ms) / half_life_ms)

        sums = Counter({queue: used * left(self._first_ms) for queue, used in self._first.items()})
        runs = [*self._ended, *map(self._run, history.attempts_in("live", "stopping", "overdue"))]
        for queue, gpu, since_ms, until_ms in runs:
            sums[queue] += gpu * half_life_ms / log(2) * (left(until_ms) - left(since_ms))
        for queue in history.model.queues:
            given, rounding = entry.by_queue.get(queue, 0), self._entries * (1 + len(runs)) + 1e-9 * sums[queue]
            is_right = -rounding - self._unfaded[queue] <= sums[queue] - given <= rounding + self._error[queue]
            self._check(is_right, "past usage", f"{queue} has used {sums[queue]:.0f}, not {given}")
        self._unstored.clear()

    def _run(self, attempt):
        return attempt.job.spec["queue"], attempt.footprint.charge[GPU], attempt.since_ms, self._history.clock()
