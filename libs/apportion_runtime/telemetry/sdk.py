"""OpenTelemetry's SDK. It reads its own variables, and sends from its own threads, so nothing waits for a collector."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version

from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider, export
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import set_tracer_provider

from apportion.errors import BadInputError
from apportion_runtime.telemetry import metrics, traces

_LAST_EXPORT_WITHIN_S = 0.5
_CUMULATIVE = export.AggregationTemporality.CUMULATIVE
_SAMPLE = Decision.RECORD_AND_SAMPLE


class _Ids(RandomIdGenerator):
    def generate_trace_id(self) -> int:
        return own.trace_id if (own := traces.root.get()) else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return own.span_id if (own := traces.root.get()) else super().generate_span_id()


class _Histograms(export.MetricProducer):
    def __init__(self) -> None:
        self._since_ns = time.time_ns()

    def produce(self, timeout_millis: float = 10_000) -> list[export.ScopeMetrics]:
        found = [
            export.Metric(it.name, it.description, "s", export.Histogram(list(self._points(it)), _CUMULATIVE))
            for it in metrics.HISTOGRAMS
            if it.counts
        ]
        return [export.ScopeMetrics(InstrumentationScope("apportion.histograms"), found, "")]

    def _points(self, histogram: metrics.Histogram) -> Iterator[export.HistogramDataPoint]:
        for labels, live in histogram.counts.copy().items():
            counts, times = tuple(live), (self._since_ns, time.time_ns())
            yield export.HistogramDataPoint(
                dict(labels), *times, sum(counts), histogram.sums[labels], counts, histogram.bounds, None, None
            )


class _Reader(export.PeriodicExportingMetricReader):
    def __init__(self, observations: metrics.Observations) -> None:
        self._observations, self._pid = observations, os.getpid()
        super().__init__(OTLPMetricExporter(), metric_producers=[_Histograms()])

    def collect(self, timeout_millis: float = 10_000) -> None:  # type: ignore[misc]
        if os.getpid() != self._pid:  # The SDK restarts its thread in a forked child, whose figures are stale.
            return
        self._observations.take()
        super().collect(timeout_millis)


@contextmanager
def running(service: str, *, with_traces: bool, with_metrics: bool) -> Iterator[None]:
    own = {
        "service.name": f"apportion-{service}",
        "service.version": version("apportion"),
        "service.instance.id": f"{socket.gethostname()}-{secrets.token_hex(4)}",
    }
    resource = Resource.create(own).merge(OTELResourceDetector().detect())
    starts = [_start_tracing] * with_traces + [_start_metrics] * with_metrics
    try:
        stops = [start(resource) for start in starts]
    except ValueError as error:
        raise BadInputError(f"an OTEL_* variable is wrong: {error}") from None
    try:
        yield
    finally:
        threads = [threading.Thread(target=stop, daemon=True) for stop in stops]
        give_up_s = time.monotonic() + _LAST_EXPORT_WITHIN_S
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(give_up_s - time.monotonic())


def _start_tracing(resource: Resource) -> Callable[[], None]:
    provider = TracerProvider(resource=resource, id_generator=_Ids(), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    set_tracer_provider(provider)
    if isinstance(sampler := provider.sampler, TraceIdRatioBased):  # A fast path, since every job is checked.
        mask, bound = sampler.TRACE_ID_LIMIT, sampler.bound
        traces.sampler = lambda trace_id: trace_id & mask < bound
    else:
        traces.sampler = lambda trace_id: sampler.should_sample(None, trace_id, "").decision is _SAMPLE
    return provider.shutdown


def _start_metrics(resource: Resource) -> Callable[[], None]:
    observations = metrics.Observations()
    provider = MeterProvider([_Reader(observations)], resource, AlwaysOffExemplarFilter(), shutdown_on_exit=False)
    observations.declare(provider.get_meter("apportion"))
    return provider.shutdown
