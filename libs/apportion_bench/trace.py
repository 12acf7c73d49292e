"""The node and pod lists of Alibaba's cluster-trace-gpu-v2023, as a cluster with one queue."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from apportion.amounts import MILLI
from apportion.cluster import Cluster, Job, Node
from apportion.clusterfile import blaming
from apportion.errors import BadInputError
from apportion.model import build

T = TypeVar("T")
_Row = dict[str, str]
_QUEUE = "all"


def read_trace(nodes: Path, pods: Path) -> Cluster:
    """The pods keep their order, and are never evicted."""
    return build(Cluster, queues=[{"name": _QUEUE}], nodes=_read(nodes, _node), jobs=_read(pods, _job))


def _read(path: Path, convert: Callable[[_Row], T]) -> list[T]:
    items = []
    with blaming(path), path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        try:
            header = [name.lower() for name in next(rows, [])]
            for row in rows:
                items.append(convert(dict(zip(header, row, strict=False))))
        except KeyError as error:
            raise BadInputError(f"line {reader.line_num}: has no column {error}") from None
        except UnicodeDecodeError:
            raise BadInputError("is not UTF-8 text") from None
        except (ValueError, OverflowError, csv.Error, BadInputError) as error:
            raise BadInputError(f"line {reader.line_num}: {error}") from None
        if not items:
            raise BadInputError("has no rows")
    return items


def _node(row: _Row) -> Node:
    resources = {**_cpu_and_memory(row), "gpu": int(row["gpu"])}
    return build(Node, name=row["sn"], node_class=row["model"] or None, resources=resources)


def _job(row: _Row) -> Job:
    resources = {**_cpu_and_memory(row), "gpu": int(row["num_gpu"]) * int(row["gpu_milli"]) / MILLI}
    require = {"class": sorted(set(row["gpu_spec"].split("|")))} if row.get("gpu_spec") else {}
    return build(Job, name=row["name"], queue=_QUEUE, preemptible=False, resources=resources, require=require)


def _cpu_and_memory(row: _Row) -> dict[str, float]:
    return {"cpu": int(row["cpu_milli"]) / MILLI, "memory": int(row["memory_mib"]) << 20}
