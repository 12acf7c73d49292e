"""The files to which an attempt's output is written, for its agent and for those who may read that output."""

from typing import Protocol

from apportion.jobs.output_paths import PathValues, patterns_in, resolve
from apportion_ledger.machine.rows import AllocationRow
from apportion_protocol.node_messages import ArrayPlace, OutputFile


class Paths(Protocol):
    """The fields of a job's spec."""

    output: str | None
    error_output: str | None
    workdir: str | None


def output_files(spec: Paths, row: AllocationRow, replicas: int, array: ArrayPlace | None) -> list[OutputFile]:
    """Both streams go to `output`, unless `errorOutput` names another file."""
    index, array_id = (array.index, array.id) if array else (0, row.job_id)
    values = PathValues(row.job, index, row.replica, row.job_id, array_id, row.node, row.user_name)
    files: dict[str, OutputFile] = {}
    for stream, pattern in (("stdout", spec.output), ("stderr", spec.error_output or spec.output)):
        if pattern:
            path, letters = resolve(pattern, spec.workdir, values), patterns_in(pattern)
            is_shared = (replicas > 1 and "r" not in letters) or bool(array and letters.isdisjoint("jai"))
            files.setdefault(path, OutputFile(path, [], is_shared)).streams.append(stream)
    return list(files.values())
