"""The compose file's path from OTLP to PromQL: a stand-in for the Collector, and a real Prometheus."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from urllib.parse import urlencode

import yaml

from apportion.durations import parse_duration
from apportion_ops.child_process import Child
from tests.support.monitoring_files import COLLECTOR, INFRA
from tests.support.otlp import plain
from tests.support.waiting import wait_until

_UNITS = {"": "", "s": "_seconds", "By": "_bytes"}  # Any other fails here: "1" would add `_ratio` to a gauge's name.
_CUMULATIVE = 2


def samples(group):
    """The name, labels and value that the Collector's `prometheus` exporter gives each point, with its defaults."""
    resource = plain(group.resource.attributes)
    for scope in group.scope_metrics:
        common = {"job": resource["service.name"], "instance": resource["service.instance.id"]}
        common |= {"otel_scope_name": scope.scope.name, "otel_scope_version": scope.scope.version}
        for metric in scope.metrics:
            name, kind = metric.name + _UNITS[metric.unit], metric.WhichOneof("data")
            data = getattr(metric, kind)
            assert not {"seconds", "bytes", "total"} & set(metric.name.split("_")), "it would not be added again"
            assert kind == "gauge" or data.aggregation_temporality == _CUMULATIVE
            for point in data.data_points:
                labels = plain(point.attributes) | common
                if kind == "histogram":
                    bounds = [*point.explicit_bounds, "+Inf"]
                    for bound, count in zip(bounds, accumulate(point.bucket_counts), strict=True):
                        yield f"{name}_bucket", labels | {"le": str(bound)}, count
                    yield f"{name}_sum", labels, point.sum
                    yield f"{name}_count", labels, point.count
                else:
                    suffix = "_total" if kind == "sum" and data.is_monotonic else ""
                    yield name + suffix, labels, getattr(point, point.WhichOneof("value"))


@contextmanager
def exporter(receiver):
    """Serves the last value of each series until it expires, as the Collector does. Yields its address."""
    settings = COLLECTOR["exporters"]["prometheus"]
    assert settings.keys() == {"endpoint", "metric_expiration"}, "another setting may change the names"
    assert COLLECTOR["service"]["pipelines"]["metrics"]["processors"] == ["memory_limiter"]
    lasts_s, last = parse_duration(settings["metric_expiration"]).total_seconds(), {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            while receiver.metrics:
                for group in receiver.metrics.pop(0).resource_metrics:
                    for name, labels, value in samples(group):
                        pairs = ",".join(f"{key}={json.dumps(text)}" for key, text in sorted(labels.items()))
                        last[f"{name}{{{pairs}}}"] = value, time.monotonic() + lasts_s
            lines = [f"{series} {value}\n" for series, (value, until_s) in last.items() if until_s > time.monotonic()]
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(lines).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def prometheus(folder, target, every="500ms"):
    """With the shipped configuration and rules, at a quicker pace. Yields a function that calls its API."""
    config = yaml.safe_load((INFRA / "prometheus" / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": every, "evaluation_interval": every}
    config["rule_files"] = [str(INFRA / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target]}]
    (folder / "prometheus.yml").write_text(json.dumps(config))
    places = f"--config.file={folder / 'prometheus.yml'}", f"--storage.tsdb.path={folder / 'data'}"
    child = Child(folder, "prometheus")
    child.start(["prometheus", *places, "--web.listen-address=127.0.0.1:0"])

    def ask(path, **parameters):
        connection = HTTPConnection(address, timeout=30)
        connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
        with connection.getresponse() as response:
            answer = json.load(response)
        connection.close()
        assert answer["status"] == "success", (answer, parameters)
        return answer["data"]

    try:
        wait_until(lambda: child.status is not None or "ready to receive" in child.output())
        address = wait_until(lambda: re.search(r'"Listening on" .*address=(\S+)', child.output()), 5)[1]
        yield ask
    finally:
        child.stop()
