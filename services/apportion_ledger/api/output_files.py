"""The files to which an attempt's output is written, for its agent and for those who may read that output."""

from collections.abc import Sequence

import msgspec

from apportion.jobs.indices import split_name
from apportion.jobs.output_paths import PathValues, patterns_in, resolve
from apportion.messages import OutputFiles
from apportion_ledger.machine.rows import AllocationRow
from apportion_ledger.reads.tables import TableReader
from apportion_protocol.node_messages import ArrayPlace, OutputFile

# A job that is run again keeps only its latest spec, which then stands for the earlier runs too.
_LOOK_UP = """
    SELECT to_json(a), json_build_object(
        'output', spec -> 'output', 'errorOutput', spec -> 'errorOutput', 'workdir', spec -> 'workdir',
        'script', left(spec ->> 'script', 1)
    ), array_id
    FROM allocations a, LATERAL (
        SELECT coalesce(head.spec, it.spec) AS spec, coalesce(head.first_id, head.id) AS array_id
        FROM jobs it LEFT JOIN jobs head ON head.name = it.array_name
        WHERE it.name = a.job AND a.job_id >= coalesce(it.first_id, it.id)
    ) of_job
    WHERE a.id = ANY($1) ORDER BY a.id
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
    for allocation, text, array_id in await tables.fetch(_LOOK_UP, allocations):
        row, spec = _decode_row(allocation), _decode_paths(text)
        member = split_name(row.job) if array_id else None
        array = member and ArrayPlace(member[0], array_id, member[1], 0, 0, 0)
        if spec.script and "N" not in patterns_in(f"{spec.output}{spec.error_output}"):
            row.replica = 0  # What ran on the other nodes is in that one's files.
        if paths := {stream: it.path for it in output_files(spec, row, 1, array) for stream in it.streams}:
            found.append((row, OutputFiles(allocation=row.id, stdout=paths.get("stdout"), stderr=paths["stderr"])))
    return found
