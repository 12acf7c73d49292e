"""The SQL for arrays, dependencies and paused jobs, which `postgres.py` runs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from apportion_ledger.machine.rows import NewJobRow

WHOLE_SPEC = "CASE WHEN array_name IS NULL THEN spec ELSE (SELECT spec FROM jobs head WHERE name = jobs.array_name) END"
"""The spec of a row of `jobs`, which for a member is that of its array."""


def member_of(array: str) -> str:
    """The condition on a row of `jobs`. It uses the index of names, as one of its own would slow down a submission.

    A slash follows the dot in ASCII.
    """
    return f"name > {array} || '.' AND name < {array} || '/' AND array_name = {array}"


GATES = """
    SELECT array_agg(id ORDER BY id), queue, array_name, coalesce(is_blocked, false), paused_by, ready_ms FROM jobs
    WHERE ended_ms IS NULL AND (array_name IS NOT NULL OR is_blocked OR paused_by IS NOT NULL OR ready_ms IS NOT NULL)
    GROUP BY 2, 3, 4, 5, 6 ORDER BY min(id)
"""
UNITS = f"""
    SELECT json_build_array(id, name, array_size, spec -> 'array' -> 'parallel', (
        SELECT coalesce(json_agg(it ORDER BY place), '[]')
        FROM json_array_elements(awaited) WITH ORDINALITY _ (it, place)
        WHERE (SELECT ended_ms IS NULL FROM jobs other WHERE other.id = (it ->> 0)::bigint)
    ), (
        SELECT coalesce(json_object_agg(name, json_build_array(outcome, exit_code, reason)), '{{}}') FROM jobs it
        WHERE jobs.array_size IS NOT NULL AND {member_of("jobs.name")}
            AND ended_ms IS NOT NULL AND outcome <> 'succeeded'
    ))
    FROM jobs WHERE ended_ms IS NULL AND (array_size IS NOT NULL OR is_blocked AND array_name IS NULL) ORDER BY id
"""

_OWN_COLUMNS = "id", "name", "first_id"
_SHARED_COLUMNS = [it for it in NewJobRow.__struct_fields__ if it not in _OWN_COLUMNS]
_MEMBERS_PER_PART = 5000

# EXECUTE plans these each time. A plan that was kept from when the table was small would read the whole table.
SET_GATES = """
    EXECUTE 'UPDATE jobs SET (is_blocked, paused_by, ready_ms)
                 = (new.is_blocked, new.paused_by, coalesce(new.ready_ms, jobs.ready_ms))
             FROM json_to_recordset($1) new (id bigint, is_blocked boolean, paused_by text, ready_ms bigint)
             WHERE jobs.id = new.id' USING $1
"""
SET_RECORDS = """
    EXECUTE 'UPDATE jobs SET record = new.record
             FROM json_to_recordset($1) new (id bigint, record json) WHERE jobs.id = new.id' USING $1
"""
VOID_SUCCESSES = """
    EXECUTE 'UPDATE allocations SET is_void = true FROM jobs
             WHERE jobs.id = ANY($1) AND job = jobs.name AND job_id = jobs.id AND allocations.outcome = ''succeeded'' '
    USING ARRAY(SELECT json_array_elements_text($1)::bigint)
"""
INSERT_MEMBERS = f"""
    INSERT INTO jobs ({", ".join((*_OWN_COLUMNS, *_SHARED_COLUMNS))})
    SELECT own.*, {", ".join(f"shared.{it}" for it in _SHARED_COLUMNS)}
    FROM json_to_recordset($1) _ (like_row json, ids text, names text, first_ids text),
         json_populate_record(NULL::jobs, like_row) shared,
         unnest(
             string_to_array(ids, ' ')::bigint[], string_to_array(names, ' '),
             string_to_array(first_ids, ' ', '')::bigint[]
         ) own
"""


def grouped_members(rows: Iterable[NewJobRow]) -> Iterator[dict[str, object]]:
    """The input of `INSERT_MEMBERS`: the rows that differ only in their ids and names are sent once.

    It groups a few thousand at a time, so that Postgres can begin before the rest are ready.
    """
    rest, shared = iter(rows), attrgetter(*set(_SHARED_COLUMNS) - {"spec"})
    while part := list(islice(rest, _MEMBERS_PER_PART)):
        groups = defaultdict[object, list[NewJobRow]](list)
        for row in part:
            groups[shared(row)].append(row)
        for some in groups.values():
            yield {
                "like_row": some[0],
                "ids": " ".join([str(it.id) for it in some]),
                "names": " ".join([it.name for it in some]),
                "first_ids": " ".join([str(it.first_id or "") for it in some]),
            }
