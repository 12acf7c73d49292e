"""The files to which an attempt's output is written, for its agent and for those who may read that output."""

from collections.abc import Sequence

import msgspec

from apportion.jobs.output_paths import PathValues, patterns_in, resolve
from apportion.messages import OutputFiles
from apportion_ledger.machine.rows import AllocationRow
from apportion_ledger.reads.tables import TableReader
from apportion_protocol.node_messages import ArrayPlace, OutputFile

_LOOK_UP = """
    SELECT to_json(a), json_build_object(
        'output', spec -> 'output', 'errorOutput', spec -> 'errorOutput', 'workdir', spec -> 'workdir',
        'script', left(spec ->> 'script', 1)
    )
    FROM allocations a JOIN jobs ON jobs.id = job_id
    WHERE a.id = ANY($1) AND coalesce(spec ->> 'output', spec ->> 'errorOutput') IS NOT NULL ORDER BY a.id
"""


class Paths(msgspec.Struct, rename="camel"):
    """These fields of a job's spec."""

    output: str | None = None
    error_output: str | None = None
    workdir: str | None = None
    script: str | None = None


_decode_row, _decode_paths = msgspec.json.Decoder(AllocationRow).decode, msgspec.json.Decoder(Paths).decode


def output_files(spec: Paths, row: AllocationRow, replicas: int, array: ArrayPlace | None) -> list[OutputFile]:
    """Both streams go to `output`, unless `errorOutput` names another file. All of a script's output is replica 0's."""
    if spec.script:
        if row.replica:
            return []
        replicas = 1
    index, array_id = (array.index, array.id) if array else (0, row.job_id)
    values = PathValues(row.job, index, row.replica, row.job_id, array_id, row.node, row.user_name)
    files: dict[str, OutputFile] = {}
    for stream, pattern in (("stdout", spec.output), ("stderr", spec.error_output or spec.output)):
        if pattern:
            path, letters = resolve(pattern, spec.workdir, values), patterns_in(pattern)
            is_shared = (replicas > 1 and "r" not in letters) or bool(array and letters.isdisjoint("jai"))
            files.setdefault(path, OutputFile(path, [], is_shared)).streams.append(stream)
    return list(files.values())


async def look_up(tables: TableReader, allocations: Sequence[int]) -> list[tuple[AllocationRow, OutputFiles]]:
    found = []
    for allocation, paths in await tables.fetch(_LOOK_UP, allocations):
        row = _decode_row(allocation)
        by_stream = {each: it.path for it in output_files(_decode_paths(paths), row, 1, None) for each in it.streams}
        found.append((row, OutputFiles(allocation=row.id, stdout=by_stream.get("stdout"), stderr=by_stream["stderr"])))
    return found
