"""Which rows of `jobs` a `JobsQuery` means, as conditions of SQL."""

from typing import Any, get_args

from apportion.jobs import patterns
from apportion.messages import JobsQuery
from apportion.views import JobOutcome
from apportion_ledger.api.arrays import arrays_among
from apportion_ledger.reads.tables import TableReader
from apportion_ledger.storage.array_sql import member_of

_IS_ARRAY = "array_size IS NOT NULL"
# The members of an array may be in several queues, since those that run stay where they are when it moves.
_IN_QUEUE_FOLDED = f"""(queue = {{0}} OR id = ANY(ARRAY(
    SELECT id FROM jobs head WHERE array_size IS NOT NULL AND ended_ms IS NULL
    AND EXISTS (SELECT FROM jobs WHERE {member_of("head.name")} AND queue = {{0}} AND ended_ms IS NULL)
)))"""
# The OFFSET keeps the planner from a join, which would read the whole table.
_NAMED_OR_MEMBERS = f"""id = ANY(ARRAY(
    SELECT id FROM jobs WHERE name = ANY({{0}}) UNION ALL
    SELECT id FROM unnest({{0}}::text[]) head, LATERAL (SELECT id FROM jobs WHERE {member_of("head")} OFFSET 0) _
))"""
# Names and patterns are both given to LIKE. A member is folded into its array if that matches too.
_MATCHES = "(name LIKE ANY({0}) OR array_name LIKE ANY({0}))"
_MATCHES_FOLDED = "name LIKE ANY({0}) AND (array_name LIKE ANY({0})) IS NOT TRUE"


async def job_filters(tables: TableReader, query: JobsQuery) -> tuple[dict[str, Any], list[str]]:
    """The conditions that have an argument, each with its value, and those that have none."""
    filters: dict[str, Any] = {_IN_QUEUE_FOLDED if query.fold else "queue = {}": query.queue}
    fixed = ["ended_ms IS NULL"] * query.active + [f"NOT {_IS_ARRAY}"] * (not query.fold)
    if query.names is None:
        fixed += ["array_name IS NULL"] * query.fold
    elif any(map(patterns.is_pattern, query.names)):
        filters[_MATCHES_FOLDED if query.fold else _MATCHES] = list(map(patterns.as_sql, query.names))
    elif not query.fold and await arrays_among(tables, query.names):
        filters[_NAMED_OR_MEMBERS] = query.names
    else:
        filters["name = ANY({})"] = query.names
    if query.state in get_args(JobOutcome):
        filters[f"(ended_ms IS NOT NULL AND outcome = {{}}{f' OR {_IS_ARRAY}' * query.fold})"] = query.state
    elif query.state:
        fixed.append("ended_ms IS NULL")
    return filters, fixed
