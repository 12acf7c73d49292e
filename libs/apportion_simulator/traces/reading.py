"""The files of a simulation: cluster files, and traces. Each is read once, since it may be a pipe."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from apportion import assembly, documents
from apportion.cluster import Cluster
from apportion.clusterfile import MAX_FILE_BYTES, blaming
from apportion.errors import BadInputError
from apportion_simulator.traces import sacct, swf
from apportion_simulator.traces.trace import Format, Owner, Trace

MAX_TRACE_BYTES, MAX_LINES = 256 << 20, 1_000_000
_HEAD_BYTES, _FIRST_LINE_CHARACTERS = 1 << 16, 2000
_GZIP = b"\x1f\x8b"


def read(paths: Sequence[str], owner: Owner = "account") -> tuple[Cluster, Trace | None]:
    """All the cluster files as one, and all the traces as one. Raises BadInputError."""
    parts: list[Cluster] = []
    traces: list[Trace] = []
    lines_left = MAX_LINES
    for path in paths:
        with blaming(path):
            content = _unpacked(documents.read_bytes(path, MAX_FILE_BYTES))
            if (form := _format(path, content)) is None:
                is_json = Path(path).suffix.lower() == ".json"
                found = [documents.read_json(content)] if is_json else documents.read_yaml(content)
                parts += (assembly.as_cluster(document) for document in found if document is not None)
                continue
            lines_left -= content.count(b"\n") or content.count(b"\r")
            _require_small(content, lines_left)
            traces.append((swf if form == "swf" else sacct).read(_lines(content), owner))
    with blaming(*paths):
        return assembly.joined(parts), _joined(traces) if traces else None


def _unpacked(content: bytes) -> bytes:
    if not content.startswith(_GZIP):
        return content
    try:
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_TRACE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInputError(f"cannot be unpacked: {error}") from None
    _require_small(content, 0)
    return content


def _require_small(content: bytes, lines_left: int) -> None:
    advice = "export a shorter period, and give sacct --allocations to leave out job steps"
    if len(content) > MAX_TRACE_BYTES:
        raise BadInputError(f"is larger than {MAX_TRACE_BYTES >> 20} MiB, the maximum for a trace; {advice}")
    if lines_left < 0:
        raise BadInputError(f"has more than {MAX_LINES:,} lines, the maximum for all traces together; {advice}")


def _lines(content: bytes) -> Iterator[str]:
    """Job names may be in any encoding, and PowerShell saves UTF-16. Files that were joined have a BOM each."""
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    return (line.strip("\ufeff \t\n") for line in io.TextIOWrapper(io.BytesIO(content), encoding, "replace"))


def _format(path: str, content: bytes) -> Format | None:
    first = next((line for line in _lines(content[:_HEAD_BYTES]) if not sacct.is_remark(line)), "")
    if Path(path).suffix.lower() == ".swf" or swf.begins(first[:_FIRST_LINE_CHARACTERS]):
        return "swf"
    return "sacct" if sacct.begins(first[:_FIRST_LINE_CHARACTERS]) else None


def _joined(traces: list[Trace]) -> Trace:
    whole, *others = traces
    for trace in others:
        if (trace.format, trace.has_dates) != (whole.format, whole.has_dates):
            raise BadInputError("the traces differ in their format or their clock; replay one at a time")
        whole.jobs += trace.jobs
        whole.skipped += trace.skipped
        whole.examples = trace.examples | whole.examples
        whole.processors, whole.nodes = whole.processors or trace.processors, whole.nodes or trace.nodes
    whole.drop_repeats()
    return whole
