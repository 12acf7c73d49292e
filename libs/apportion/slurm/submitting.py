"""Submitting a script's job. Slurm's names need not be unique, so one that is taken gets a suffix."""

import secrets
from collections.abc import Awaitable, Callable

from apportion.cluster import Job
from apportion.errors import BadInputError
from apportion.messages import Receipt, ScriptJob


async def submit_anew(
    read: ScriptJob, submit: Callable[[Job], Awaitable[Receipt]], exists: Callable[[str], Awaitable[object]]
) -> ScriptJob:
    """It tries the name before it looks it up, so that two submissions at the same moment make two jobs."""
    job = read.job
    try:
        receipt = await submit(job)
        if receipt.results[0].effect == "created":
            return ScriptJob(job=job, warnings=[*read.warnings, *receipt.warnings])
    except BadInputError:
        if not await exists(job.name):
            raise
    renamed = job.model_copy(update={"name": f"{job.name}-{secrets.token_hex(4)}"})
    taken = f"the name {job.name} is taken, so this job is {renamed.name}; --replace reuses that of an ended job"
    return ScriptJob(job=renamed, warnings=[*read.warnings, taken, *(await submit(renamed)).warnings])
