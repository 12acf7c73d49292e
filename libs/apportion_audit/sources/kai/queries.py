"""The PromQL queries. The only outside text in one is a metric's name, which is checked to be a plain word."""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING

from apportion.errors import BadInputError
from apportion_audit.sources.kai import series
from apportion_audit.sources.kai.dcgm import DEVICE_LABELS, POD_LABELS, PodGpuTime
from apportion_audit.sources.kai.evictions import COUNTER_LABELS
from apportion_audit.sources.kai.gauges import QUEUE_LABELS
from apportion_audit.sources.kai.series import Sample

if TYPE_CHECKING:
    from apportion_audit.sources.kai.prometheus import PrometheusClient, Range

DEFAULT_WINDOW, MIN_WINDOW, MAX_WINDOW = timedelta(days=7), timedelta(minutes=1), timedelta(days=400)
_DCGM_POINTS = 672
_RECENT = "15m"


class Queries:
    """Over a window that ends now, by the server's clock."""

    def __init__(self, client: "PrometheusClient", window: timedelta) -> None:
        if not MIN_WINDOW <= window <= MAX_WINDOW:
            raise BadInputError(f"the window must be from 1m to {MAX_WINDOW.days}d for Prometheus")
        self._client = client
        self.window_s = int(window.total_seconds())
        self.end = client.now()
        self._names = defaultdict[str | None, list[str]](list)
        for name in client.names(series.NAMES, self.end - self.window_s, self.end):
            if re.fullmatch(series.NAMES, name, re.ASCII):
                self._names[series.metric_of(name)].append(name)

    def present(self) -> dict[str, list[Sample]]:
        """Gauges as they stand, recent utilisation, and what the counters gained in the window."""
        window = f"[{self.window_s}s]"
        most, before = f"max_over_time(@{window})", f"last_over_time(@[1h] offset {self.window_s}s)"
        # increase() would miss most evictions: a pod group's counter first appears above 0, and often stays there.
        gained = f"(round(increase(@{window})) and resets(@{window}) > 0 and {before}) or ({most} - {before}) or {most}"
        queries = {metric: self._max(metric, QUEUE_LABELS) for metric in series.OF_QUEUES}
        queries |= {metric: self._max(metric, COUNTER_LABELS, gained) for metric in series.COUNTERS}
        recent = f"(avg_over_time(@[{_RECENT}]) and @)"
        queries |= {metric: self._max(metric, DEVICE_LABELS + POD_LABELS, recent) for metric in series.FULL_SCALE}
        return {metric: self._instant(query) for metric, query in queries.items()}

    def peaks(self, metric: str) -> list[Sample]:
        return self._instant(self._max(metric, QUEUE_LABELS, f"max_over_time(@[{self.window_s}s])"))

    def timeline(self, metric: str, start: int, step_s: int) -> list["Range"]:
        query = self._max(metric, QUEUE_LABELS)
        return self._client.range(query, start, self.end, step_s) if query else []

    def gpu_times(self) -> list[PodGpuTime]:
        """Readings on an even grid, so that each stands for the same GPU time however often it was scraped."""
        readings = " or ".join(
            f"{query} / {scale}"
            for metric, scale in series.FULL_SCALE.items()
            if (query := self._max(metric, DEVICE_LABELS + POD_LABELS, f"(@ >= 0 <= {scale})"))
        )
        if not readings:
            return []
        step_s = max(self.window_s // _DCGM_POINTS, 15)
        grid, pod_labels = f"({readings})[{self.window_s}s:{step_s}s]", ", ".join(POD_LABELS)
        counts, sums = (
            {
                frozenset(each.labels.items()): each.value
                for each in self._instant(f"sum by ({pod_labels}) ({total}({grid}))")
            }
            for total in ("count_over_time", "sum_over_time")
        )
        hours = step_s / 3600
        return [PodGpuTime(dict(key), counts[key] * hours, busy * hours) for key, busy in sums.items() if key in counts]

    def _max(self, metric: str, labels: Iterable[str], expression: str = "@") -> str:
        """The expression with each of the metric's names for @, deduplicated. Empty if the server lacks the metric."""
        each = " or ".join(
            f"({expression.replace('@', name)})" for name in sorted(self._names[metric], key=len, reverse=True)
        )
        return each and f"max by ({', '.join(labels)}) ({each})"

    def _instant(self, query: str) -> list[Sample]:
        return self._client.instant(query, self.end) if query else []
