"""Arrays as the API shows them: as one item of `get jobs`, and to the agent of each member."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from apportion.jobs.indices import Indices, split_name
from apportion.views import ArrayView, JobState
from apportion_ledger.machine.jobs.known import ties_of
from apportion_ledger.reads.tables import TableReader
from apportion_ledger.storage.array_sql import member_of
from apportion_ledger.storage.store import StoredSpec
from apportion_protocol.node_messages import ArrayPlace

# A member with an outcome that has not ended is stopping, and so counts as running. A slash follows the dot in ASCII.
_SUMMARIES = f"""
    SELECT head.name, spec -> 'array' ->> 'indices', (spec -> 'array' ->> 'parallel')::integer, array_size,
           live, running, succeeded, failed, cancelled, paused_by, first_live,
           (SELECT queue FROM jobs WHERE id = first_live)
    FROM (SELECT name, spec, array_size FROM jobs WHERE name = ANY($1)) head, LATERAL (
        SELECT count(*) FILTER (WHERE ended_ms IS NULL) AS live, min(id) FILTER (WHERE ended_ms IS NULL) AS first_live,
               count(ended_ms) FILTER (WHERE outcome = 'succeeded') AS succeeded,
               count(ended_ms) FILTER (WHERE outcome = 'failed') AS failed,
               count(ended_ms) FILTER (WHERE outcome = 'cancelled') AS cancelled,
               CASE WHEN bool_and(paused_by IS NOT NULL) FILTER (WHERE ended_ms IS NULL)
                   THEN max(paused_by) FILTER (WHERE ended_ms IS NULL) END AS paused_by
        FROM jobs WHERE {member_of("head.name")}
    ) counts, LATERAL (
        SELECT count(DISTINCT job_id) AS running FROM allocations
        WHERE live > 0 AND ended_ms IS NULL AND launched_ms IS NOT NULL
            AND job > head.name || '.' AND job < head.name || '/'
            AND (SELECT array_name FROM jobs WHERE id = job_id) = head.name
    ) of_allocations
"""


class Summary(NamedTuple):
    """`first_live` is the id and the queue of its oldest live member. It is paused if all live ones are."""

    view: ArrayView
    paused_by: str | None
    first_live: tuple[int, str] | None

    def has(self, state: JobState) -> bool:
        return bool(getattr(self.view, state, 0))


async def summaries(tables: TableReader, names: Collection[str]) -> dict[str, Summary]:
    found = {}
    for name, indices, parallel, size, live, running, *ended, paused_by, first, queue in (
        await tables.fetch(_SUMMARIES, list(names)) if names else ()
    ):
        counts = dict(
            zip(
                ("pending", "running", "succeeded", "failed", "cancelled"),
                (live - running, running, *ended),
                strict=True,
            )
        )
        view = ArrayView(indices=indices, parallel=parallel, size=size, **counts)
        found[name] = Summary(view, paused_by, (first, queue) if first else None)
    return found


async def arrays_among(tables: TableReader, names: Collection[str]) -> list[str]:
    """Asked first, so that the query for one plain job keeps its simple plan."""
    rows = await tables.fetch("SELECT name, array_size FROM jobs WHERE name = ANY($1)", list(names)) if names else ()
    return [name for name, size in rows if size is not None]


def array_place(job: str, spec: StoredSpec) -> ArrayPlace | None:
    if spec.array_id is None or not (parts := split_name(job)):
        return None
    indices = _indices(spec.text)
    return ArrayPlace(parts[0], spec.array_id, parts[1], len(indices), indices.first, indices.last)


@lru_cache(maxsize=16)
def _indices(spec: str) -> Indices:
    array = ties_of(spec).array
    assert array
    return Indices(array.indices)
