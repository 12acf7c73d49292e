"""What is asked of a Prometheus server. The only foreign text in a query is a metric's name, a plain word."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta

from apportion.errors import BadInputError
from apportion_audit.kai import series
from apportion_audit.kai.dcgm import DEVICE_LABELS, HOLDER_LABELS, Stint
from apportion_audit.kai.evictions import COUNTER_LABELS
from apportion_audit.kai.gauges import QUEUE_LABELS
from apportion_audit.kai.series import Sample
from apportion_audit.kai.server import Range, Server

DEFAULT_WINDOW, SHORTEST_WINDOW, LONGEST_WINDOW = timedelta(days=7), timedelta(minutes=1), timedelta(days=400)
_DCGM_POINTS = 672
_RECENT = "15m"


class Queries:
    """Over a window that ends now, by the server's clock."""

    def __init__(self, server: Server, window: timedelta) -> None:
        if not SHORTEST_WINDOW <= window <= LONGEST_WINDOW:
            raise BadInputError(f"a window on Prometheus is from 1m to {LONGEST_WINDOW.days}d long")
        self._server = server
        self.window_s = int(window.total_seconds())
        self.end = server.now()
        self._names = defaultdict[str | None, list[str]](list)
        for name in server.names(series.NAMES, self.end - self.window_s, self.end):
            if re.fullmatch(series.NAMES, name, re.ASCII):
                self._names[series.metric_of(name)].append(name)

    def present(self) -> dict[str, list[Sample]]:
        """Gauges as they stand, recent utilisation, and what the counters gained in the window."""
        window = f"[{self.window_s}s]"
        most, before = f"max_over_time(@{window})", f"last_over_time(@[1h] offset {self.window_s}s)"
        # increase() would miss most evictions: a pod group's counter is born with its first value, and stays there.
        gained = f"(round(increase(@{window})) and resets(@{window}) > 0 and {before}) or ({most} - {before}) or {most}"
        queries = {metric: self._max(metric, QUEUE_LABELS) for metric in series.OF_QUEUES}
        queries |= {metric: self._max(metric, COUNTER_LABELS, gained) for metric in series.COUNTERS}
        recent = f"(avg_over_time(@[{_RECENT}]) and @)"
        queries |= {metric: self._max(metric, DEVICE_LABELS + HOLDER_LABELS, recent) for metric in series.FULL_SCALE}
        return {metric: self._instant(query) for metric, query in queries.items()}

    def peaks(self, metric: str) -> list[Sample]:
        return self._instant(self._max(metric, QUEUE_LABELS, f"max_over_time(@[{self.window_s}s])"))

    def course(self, metric: str, start: int, step_s: int) -> list[Range]:
        query = self._max(metric, QUEUE_LABELS)
        return self._server.range(query, start, self.end, step_s) if query else []

    def stints(self) -> list[Stint]:
        """Readings on an even grid, so that each stands for the same GPU time however often it was scraped."""
        readings = " or ".join(
            f"{query} / {scale}"
            for metric, scale in series.FULL_SCALE.items()
            if (query := self._max(metric, DEVICE_LABELS + HOLDER_LABELS, f"(@ >= 0 <= {scale})"))
        )
        if not readings:
            return []
        step_s = max(self.window_s // _DCGM_POINTS, 15)
        grid, holders = f"({readings})[{self.window_s}s:{step_s}s]", ", ".join(HOLDER_LABELS)
        counts, sums = (
            {
                frozenset(each.labels.items()): each.value
                for each in self._instant(f"sum by ({holders}) ({total}({grid}))")
            }
            for total in ("count_over_time", "sum_over_time")
        )
        hours = step_s / 3600
        return [Stint(dict(key), counts[key] * hours, busy * hours) for key, busy in sums.items() if key in counts]

    def _max(self, metric: str, labels: Iterable[str], expression: str = "@") -> str:
        """The expression over each of the metric's names in place of @, without copies. Empty if it has no name."""
        each = " or ".join(
            f"({expression.replace('@', name)})" for name in sorted(self._names[metric], key=len, reverse=True)
        )
        return each and f"max by ({', '.join(labels)}) ({each})"

    def _instant(self, query: str) -> list[Sample]:
        return self._server.instant(query, self.end) if query else []
