"""Whether the standard variables ask for telemetry. The SDK is loaded only if they do."""

import os
import re
from contextlib import AbstractContextManager, nullcontext

from apportion.errors import BadInputError

_PROTOCOL = "http/protobuf"
_HEADER = re.compile(r'[\w!#$%&*+.^|~-]+\s*=[^";\\]*', re.ASCII)


def exporting(service: str) -> AbstractContextManager[object]:
    """Raises BadInputError."""
    traces, metrics = _is_wanted("TRACES"), _is_wanted("METRICS")
    if not traces and not metrics:
        return nullcontext()
    from apportion_runtime.telemetry.sdk import running

    return running(service, with_traces=traces, with_metrics=metrics)


def _is_wanted(signal: str) -> bool:
    exporter, own = _setting(f"OTEL_{signal}_EXPORTER"), f"OTEL_EXPORTER_OTLP_{signal}"
    has_endpoint = _setting(f"{own}_ENDPOINT") or _setting("OTEL_EXPORTER_OTLP_ENDPOINT")
    if _setting("OTEL_SDK_DISABLED") == "true" or exporter == "none" or not (exporter or has_endpoint):
        return False
    if exporter not in ("", "otlp"):
        raise BadInputError(f"OTEL_{signal}_EXPORTER: expected otlp or none, not {exporter!r:.60}")
    protocol = _setting(f"{own}_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL") or _PROTOCOL
    if protocol != _PROTOCOL:
        raise BadInputError(
            f"OTEL_EXPORTER_OTLP_PROTOCOL: only {_PROTOCOL} is supported, not {protocol!r:.60}; "
            "collectors take it on port 4318"
        )
    # The SDK would write these to the log, with any secret in them.
    if has_endpoint and not has_endpoint.startswith(("http://", "https://")):
        raise BadInputError("OTEL_EXPORTER_OTLP_ENDPOINT: expected an address that starts with http:// or https://")
    headers = (_setting(f"{own}_HEADERS") or _setting("OTEL_EXPORTER_OTLP_HEADERS")).split(",")
    if not all(_HEADER.fullmatch(it) for it in map(str.strip, headers) if it):
        raise BadInputError("OTEL_EXPORTER_OTLP_HEADERS: expected NAME=VALUE, with commas in between")
    return True


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip().lower()
