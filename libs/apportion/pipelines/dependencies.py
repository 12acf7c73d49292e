"""`after`, `afterAny` and `afterFailure`: what each asks of the job that it names, and which lists are refused."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Literal

from apportion.cluster import Job
from apportion.errors import BadInputError, NotFoundError
from apportion.views import JobOutcome

Condition = Literal["after", "afterAny", "afterFailure"]
Dependencies = Sequence[tuple[Condition, str]]

VERBS: dict[Condition, str] = {"after": "succeed", "afterAny": "end", "afterFailure": "fail"}
_MAX_NAMES_OF_A_CYCLE = 8


def of_job(job: Job) -> Dependencies:
    if not (job.after or job.after_any or job.after_failure):
        return ()
    lists = zip(VERBS, (job.after, job.after_any, job.after_failure), strict=True)
    return tuple((condition, name) for condition, names in lists for name in dict.fromkeys(names))


def is_met(condition: Condition, outcome: JobOutcome) -> bool:
    """As in Slurm, a job that was cancelled counts as one that failed."""
    return condition == "afterAny" or (outcome == "succeeded") == (condition == "after")


def require_sound(
    by_job: Mapping[str, Dependencies], unit_of: Callable[[str], str | None], hint: Callable[[str], str] = lambda _: ""
) -> None:
    """Raises BadInputError for an unknown name or a cycle, among jobs and arrays that are submitted together.

    `unit_of` gives the name itself, or for a member of an array that array's, or None if there is no such job.
    """

    def units(job: str) -> Iterator[str]:
        conditions: dict[str, set[Condition]] = {}
        for condition, name in by_job[job]:
            if (unit := unit_of(name)) is None:
                raise NotFoundError(f"job {job!r}: {condition} names the unknown job {name!r}{hint(name)}")
            conditions.setdefault(name, set()).add(condition)
            if {"after", "afterFailure"} <= conditions[name]:
                raise BadInputError(f"job {job!r}: {name!r} cannot both succeed and fail; use afterAny for either")
            yield unit

    try:
        TopologicalSorter({job: list(units(job)) for job in by_job}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        if len(cycle) == 2:
            raise BadInputError(f"job {cycle[0]!r} would wait for itself, which is a cycle") from None
        shown = cycle if len(cycle) <= _MAX_NAMES_OF_A_CYCLE else [*cycle[:4], "...", *cycle[-2:]]
        raise BadInputError(f"jobs would wait for each other in a cycle: {' after '.join(shown)}") from None
