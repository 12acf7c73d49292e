"""A survey from files, which are told apart by their content, or from a Prometheus server."""

import io
import json
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from apportion import assembly, documents
from apportion.cluster import Cluster
from apportion.clusterfile import MAX_FILE_BYTES, blaming
from apportion.errors import BadInputError
from apportion.model import fold
from apportion_audit.sources.engine_states import survey_cluster
from apportion_audit.sources.kai.inputs import KaiFile, Prometheus
from apportion_audit.survey import Survey

__all__ = ["Prometheus", "read_survey"]

MAX_METRICS_LINES = 10_000_000
_HEAD_BYTES = 1 << 16
_JSON = re.compile(r'(?:\s*+(?://|```).*+)*+\s*+(\[\s*+)?\{\s*"')  # JSON, even below a comment or a code fence.
_METRICS = re.compile(
    r"(?:\s*+#.*+)*?\s*+(?:# (?:HELP|TYPE) \w+ (?:counter|gauge)\s|[\w:]++(?<!:)[ \t]*+(?:\{|[-+]?\d|NaN))"
)
_KUBERNETES_KEYS = {"apiversion", "kind", "items", "rawobjects"}


def read_survey(
    files: Sequence[str],
    prometheus: Prometheus | None = None,
    window: timedelta | None = None,
    shard_label: str = "kai.scheduler/node-pool",
    cluster_gpus: int = 0,
) -> Survey:
    """The file "-" is standard input. `cluster_gpus` is a KAI cluster's size in thousandths, if the user gave it.

    Raises BadInputError, or UnavailableError if the server does not answer.
    """
    if window is not None and prometheus is None:
        raise BadInputError("files describe one moment, so they have no window; leave it out, or add --prometheus URL")
    clusters: dict[str, list[Cluster]] = {}
    of_kai: list[KaiFile] = []
    for path in dict.fromkeys(files):
        with blaming(path):
            found = _read(path)
        if isinstance(found, KaiFile):
            of_kai.append(found)
        else:
            clusters[path] = found
    names = ", ".join("standard input" if path == "-" else path for path in dict.fromkeys(files))
    if not of_kai and prometheus is None:
        with blaming(*files):
            if not (parts := [part for each in clusters.values() for part in each]):
                raise BadInputError("is empty, so there is nothing to audit")
            return survey_cluster(assembly.joined(parts), names)
    for path, parts in clusters.items():
        with blaming(path):
            other = of_kai[0].path if of_kai else "--prometheus"
            mixed = f"is an Apportion cluster file, but {other} is for a KAI cluster; audit one at a time"
            raise BadInputError(mixed if parts else "is empty; export it again, or leave it out")

    from apportion_audit.sources.kai.reader import survey_kai  # Slow to import, and only KAI needs it.

    return survey_kai(of_kai, names, prometheus, window, shard_label, cluster_gpus)


def _read(path: str) -> KaiFile | list[Cluster]:
    content = documents.read_bytes(path, MAX_FILE_BYTES)
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return KaiFile(path, archive=content)
    if content.startswith(b"\x1f\x8b"):
        raise BadInputError("is compressed with gzip; unpack it first")
    encoding = json.detect_encoding(content)
    head = content[:_HEAD_BYTES].decode(encoding, "replace").replace("\r", "\n")
    if _METRICS.match(head):
        if max(map(content.count, b"\r\n")) > MAX_METRICS_LINES:
            raise BadInputError(f"has more than {MAX_METRICS_LINES:,} lines of metrics; split it")
        return KaiFile(path, metrics=io.TextIOWrapper(io.BytesIO(content), encoding, "replace"))
    is_json = _JSON.match(head) and Path(path).suffix.lower() not in (".yaml", ".yml")
    found = [documents.read_json(content)] if is_json else documents.read_yaml(content)
    found = [document for document in found if document is not None]
    if any(map(_is_kubernetes, found)):
        return KaiFile(path, documents=found)
    if any(isinstance(document, dict) and document.keys() >= {"status", "data"} for document in found):
        raise BadInputError("is an answer of Prometheus's API; give the server with --prometheus, or a /metrics page")
    if not all(isinstance(document, dict) for document in found):
        raise BadInputError(
            "is not a cluster file, KAI's Queue objects (kubectl get queues.scheduling.run.ai -o yaml), "
            "Prometheus text or a KAI snapshot"
        )
    return [assembly.as_cluster(document) for document in found]


def _is_kubernetes(document: object) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    return isinstance(first, dict) and not _KUBERNETES_KEYS.isdisjoint(map(fold, first))
