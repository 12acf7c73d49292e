"""The arrays of a cluster file as the jobs that they stand for, which is what `plan` and `simulate` schedule."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, get_args

from apportion.cluster import Cluster, Job
from apportion.errors import BadInputError, did_you_mean
from apportion.jobs.indices import Indices, member_name, parse_indices
from apportion.pipelines import dependencies
from apportion.views import ArrayView, JobOutcome, JobState

MAX_MEMBERS_IN_A_FILE = 2_000_000


class Member(Job):
    """One job of the array `of`."""

    of: Job


class Expanded(Cluster):
    """A cluster in which each array is replaced by the members that have not ended. `arrays` has them as written."""

    arrays: list[Job]

    def ended(self) -> Iterator[tuple[Job, str, JobOutcome]]:
        """Each member that had ended already, after its array."""
        for job in self.arrays:
            assert job.array
            failed = set(_indices(job.array.failed))
            for index in _indices(job.array.ended):
                yield job, member_name(job.name, index), "failed" if index in failed else "succeeded"


def expanded(cluster: Cluster) -> Expanded:
    """Raises BadInputError for a name that is taken twice, an unknown dependency, or a cycle."""
    if isinstance(cluster, Expanded):
        return cluster
    arrays, array_of, jobs = [job for job in cluster.jobs if job.array], dict[str, str](), cluster.jobs
    for job in arrays:
        assert job.array
        array_of.update((member_name(job.name, index), job.name) for index in parse_indices(job.array.indices))
        if len(array_of) > MAX_MEMBERS_IN_A_FILE:
            raise BadInputError(f"its arrays have more than {MAX_MEMBERS_IN_A_FILE:,} jobs together")
    if arrays:
        if taken := next((job.name for job in jobs if job.name in array_of), None):
            raise BadInputError(name_is_taken(taken, array_of[taken]))
        jobs = [each for job in jobs for each in (_members(job) if job.array else (job,))]
    if waiting := {job.name: named for job in cluster.jobs if (named := dependencies.of_job(job))}:
        units = {job.name: job.name for job in cluster.jobs} | array_of
        dependencies.require_sound(waiting, units.get, lambda name: did_you_mean(name, list(units)[:10_000]))
    return Expanded.model_construct(**{**dict(cluster), "jobs": jobs, "arrays": arrays})


def array_views(cluster: Expanded, members: Iterable[tuple[str, JobState]]) -> dict[str, ArrayView]:
    """`members` has the array and the state of each member that had not ended."""
    counts = Counter[tuple[str, str]](members) + Counter((job.name, outcome) for job, _, outcome in cluster.ended())
    return {
        job.name: ArrayView(
            indices=job.array.indices,
            parallel=job.array.parallel,
            size=len(Indices(job.array.indices)),
            **{state: counts[job.name, state] for state in ("pending", "running", *get_args(JobOutcome))},
        )
        for job in cluster.arrays
        if job.array
    }


def as_written(job: Job) -> Job:
    """The array of a member, or else the job itself."""
    return job.of if isinstance(job, Member) else job


def name_is_taken(name: str, array: str) -> str:
    return f"the name {name!r} is that of a job, and also of one in the array {array!r}; rename one of them"


def _members(job: Job) -> Iterator[Member]:
    assert job.array
    ended, differences = set(_indices(job.array.ended)), {it.index: it for it in job.array.members}
    fields: dict[str, Any] = {**dict(job), "array": None, "of": job}
    template = Member.model_construct(set(job.model_fields_set), **fields)
    for index in parse_indices(job.array.indices):
        if index not in ended:
            own = {key: it for key, it in differences.get(index, ()) if it is not None and key != "index"}
            member = template.model_copy(update={"name": member_name(job.name, index), **own})
            if len(member.running) + member.succeeded > job.replicas:
                raise BadInputError(f"job {member.name!r} lists more replicas than the {job.replicas} that it has")
            yield member


def _indices(text: str | None) -> list[int]:
    return parse_indices(text) if text else []
