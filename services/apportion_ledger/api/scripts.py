"""The query that turns a batch script into a job. It changes nothing, and the caller then submits that job."""

import asyncio

from pydantic_core import to_json

from apportion.amounts import CPU, GPU, MILLI
from apportion.callers import Caller
from apportion.messages import Script
from apportion.slurm.targets import Site
from apportion.slurm.translation import translate
from apportion_ledger.reads.memory import Cost, Memory, MemoryReader


async def job_of_script(memory: MemoryReader, caller: Caller, script: Script) -> bytes:
    site = await memory.read(_site, caller, cost=Cost(queue=2, node=0.2))
    return await asyncio.to_thread(_answer, script, site)


def _site(memory: Memory, caller: Caller) -> Site:
    catalog = memory.ledger.catalog
    leaves = (it for it in catalog.definitions.queues if it not in catalog.definitions.child_of)
    labels = {key: set(counts) for key, counts in catalog.offered.labels.items()}
    largest = {it: catalog.offered.largest(it) // MILLI for it in (CPU, GPU)}
    return Site({it for it in leaves if caller.may_use(catalog.lineage(it))}, labels, bool(caller.queues), largest)


def _answer(script: Script, site: Site) -> bytes:
    """The job has only what differs from the defaults, since a queue treats a priority that is given differently."""
    read = translate(script, site)
    return b'{"job":%b,"warnings":%b}' % (read.job.to_json().encode(), to_json(read.warnings))
