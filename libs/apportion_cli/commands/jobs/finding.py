"""Finding jobs by their names, by patterns, and by the filters of `get jobs`."""

from collections.abc import Collection, Sequence
from itertools import product
from typing import get_args

from apportion import home
from apportion.client import Client
from apportion.errors import NotFoundError
from apportion.jobs import patterns
from apportion.views import JobState, LiveJobView
from apportion.wire.connection import caller_of
from apportion_reports.terminal import note

_MAX_MEMBERS_SHOWN = 200


def own_user() -> str:
    """The `user` of the jobs that the caller submits."""
    return caller_of(home.nats_url()).job_user


def each_value(values: Collection[str]) -> Collection[str | None]:
    """The values of a filter, for one query each. An empty filter needs one query too."""
    return values or [None]


async def resolved(client: Client, given: Sequence[str]) -> list[str]:
    """The names, with those that each pattern matches in its place. Raises NotFoundError if one matches nothing."""
    names = []
    for each in given:
        found = [job.name for job in await client.jobs(each, fold=True)] if patterns.is_pattern(each) else [each]
        if not found:
            raise NotFoundError(f"no job matches {each!r}")
        names += found
    return list(dict.fromkeys(names))


async def find_jobs(
    client: Client,
    names: Sequence[str],
    queues: Collection[str],
    users: Collection[str],
    states: Collection[str],
    *,
    active: bool,
    fold: bool | None,
) -> list[LiveJobView]:
    """An unknown name is an error, but a name that a filter leaves out is not.

    Where `fold` is None, arrays are folded, and one that is named is followed by its members.
    """
    exact, _ = patterns.split(names)
    named = {job.name: job for job in await client.jobs(exact, fold=True)} if exact else {}
    if unknown := [name for name in exact if name not in named]:
        raise NotFoundError(f"unknown job {unknown[0]!r}")
    # States are read in the order in which a job goes through them, so that one that moves on meanwhile is not missed.
    in_order = [state for state in get_args(JobState) if state in states]

    async def find(wanted: Sequence[str], folds: bool, limit: int | None = None) -> list[LiveJobView]:
        found = {}
        for queue, user, state in product(each_value(queues), each_value(users), in_order or [None]):
            for job in await client.jobs(
                wanted or None, queue=queue, state=state, user=user, active=active, fold=folds, limit=limit
            ):
                found[job.name] = job
        return sorted(found.values(), key=lambda job: job.submitted_at)[:limit]

    listed = []
    for job in await find(names, fold is not False):
        listed.append(job)
        if fold is None and job.array and job.name in named:
            members = await find([job.name], False, _MAX_MEMBERS_SHOWN + 1)
            listed += sorted(members[:_MAX_MEMBERS_SHOWN], key=lambda it: (len(it.name), it.name))
            if members[_MAX_MEMBERS_SHOWN:]:
                note(f"only {_MAX_MEMBERS_SHOWN} jobs of array {job.name} are shown; add --state, or --no-fold for all")
    return list({job.name: job for job in listed}.values())
