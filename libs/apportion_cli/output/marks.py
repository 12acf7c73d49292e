"""Saying whose output follows. The marks go to standard error, so that standard output has only the job's bytes."""

from collections import Counter
from collections.abc import Sequence

from apportion.messages import Stream
from apportion.views import AllocationView, LiveJobView
from apportion_cli.output.node_logs import Sink
from apportion_reports.terminal import note


class Marks:
    """A sink that passes everything on. A job gets no marks while each of its replicas has had only one attempt."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._counts: Counter[tuple[str, int, int]] = Counter()
        self._numbers: dict[int, int] = {}
        self._is_needed = self._has_replicas = self._has_runs = False
        self._current, self._ends_a_line = 0, True

    def learn(self, job: LiveJobView, new: Sequence[AllocationView]) -> None:
        for it in new:
            key = it.job, it.run, it.replica
            self._counts[key] += 1
            self._numbers[it.id] = self._counts[key]
            self._has_runs |= it.run > 1 and (it.job, it.run - 1, it.replica) in self._counts
            self._is_needed |= self._counts[key] > 1 or self._has_runs or job.array is not None
        self._has_replicas = job.replicas > 1

    def __call__(self, attempt: AllocationView, stream: Stream, data: bytes) -> None:
        if self._is_needed and attempt.id != self._current:
            note(*[""] * (not self._ends_a_line), f"--- {self._describe(attempt)} ---")
        self._current, self._ends_a_line = attempt.id, data.endswith(b"\n")
        self._sink(attempt, stream, data)

    def _describe(self, it: AllocationView) -> str:
        parts = [it.job]
        parts += [f"run {it.run}"] * self._has_runs
        parts += [f"replica {it.replica}"] * self._has_replicas
        parts.append(f"attempt {self._numbers[it.id]} on {it.node}")
        return ", ".join(parts) + (f" ({it.outcome})" if it.outcome else "")
