"""The rules for a job, a queue and a node. Each yields the causes of its warnings."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta

from apportion.amounts import CPU, DISK, GPU, GPU_MEMORY, KNOWN_RESOURCES, MILLI, NETWORK, UNLIMITED, ZERO, Amount
from apportion.cluster import Job, Node, Queue
from apportion.durations import Unitless, write_duration
from apportion.mistakes.offered import Offered
from apportion.mistakes.resources import in_bytes, in_millicores, lacks_unit, not_offered, standard_name, wrong_name
from apportion.mistakes.spelling import misspelling_of
from apportion.resources import Bounds
from apportion.slurm.directives import has_directives

_SHORT_FOR_A_TIME_LIMIT = timedelta(minutes=10)
_SHORT_FOR_A_CHECKPOINT = timedelta(minutes=1)


def in_job(job: Job) -> Iterator[str]:
    """What can be told without knowing the nodes."""
    if cause := _meant_in_minutes("timeLimit", limit := job.time_limit):
        yield cause
    elif limit and job.checkpoint_every and job.checkpoint_every > limit:
        every = write_duration(job.checkpoint_every)
        yield f"checkpointEvery {every} is longer than timeLimit {write_duration(limit)}, so nothing is ever saved"
    if isinstance(short := job.checkpoint_every, Unitless) and short < _SHORT_FOR_A_CHECKPOINT:
        meant = write_duration(short * 60)
        yield f"checkpointEvery {short.written} is {write_duration(short)}; did you mean {meant}?"
    if job.burst_cpu and job.cpu_mode != "shared":
        yield "burstCpu has no effect on dedicated cores; did you mean to add cpuMode: shared?"
    elif job.burst_cpu and (cause := in_bytes(CPU, job.burst_cpu.value)):
        yield f"burstCpu {cause}"
    if job.script and "SLURM_JOB_NAME" not in job.env and has_directives(job.script):
        yield "the #SBATCH lines of its script are not read here; `apportion submit` turns them into a job's fields"
    # It does not quote the command, which may hold a secret.
    if job.command and not job.script and _has_arguments(job.command[0].strip()):
        yield "its program's name has spaces, and no shell splits it; give each argument by itself, or use sh -c"


def _meant_in_minutes(field: str, limit: timedelta | None) -> str | None:
    if isinstance(limit, Unitless) and (limit < _SHORT_FOR_A_TIME_LIMIT or _is_in_minutes(limit)):
        return f"{field} {limit.written} is {write_duration(limit)}; did you mean {write_duration(limit * 60)}?"
    return None


def _is_in_minutes(limit: Unitless) -> bool:
    """1440 is a day in Slurm's minutes, and no round number of seconds."""
    return limit.written.isdecimal() and int(limit.written) % 720 == 0 and int(limit.written) % 300 != 0


def _has_arguments(program: str) -> bool:
    """A path may have spaces of its own."""
    return (" -" if program.startswith(("/", ".")) else " ") in program


def in_request(
    amounts: Iterable[tuple[str, tuple[int, bool]]], selectors: Iterable[tuple[str, Sequence[str]]], offered: Offered
) -> Iterator[str]:
    """A job's resources, and the labels that it requires or prefers."""
    for resource, (amount, is_percentage) in amounts:
        if amount and (cause := wrong_name(resource, offered)):
            yield cause
        elif not is_percentage and (cause := _wrong_amount(resource, amount, offered, of_a_queue=False)):
            yield f"{resource} {cause}"
    for key, values in selectors:
        if cause := misspelt_label(key, values, offered):
            yield cause


def in_queues(edited: Collection[str], queues: Mapping[str, Queue], offered: Offered) -> Iterator[tuple[str, str]]:
    """Each (queue, cause) of the `edited` queues, and those that their edits bring about in the rest of the tree."""
    for name in edited:
        yield from ((name, cause) for cause in _in_queue(queues[name], offered) if cause)
    if edited:
        yield from _unlimited_children(edited, queues)


def in_node(node: Node, requested: Mapping[str, int]) -> Iterator[str]:
    """`requested` has the largest request for each resource."""
    for resource, (amount, _) in (*node.resources.items(), (GPU_MEMORY, node.gpu_memory or ZERO)):
        meant = None if resource in KNOWN_RESOURCES else standard_name(resource)
        # Another maker's GPUs, such as amd.com/gpu, can only be a custom resource. A `scratch` in use may be one.
        is_its_own = "/" in resource and not resource.startswith("nvidia.com/")
        is_its_own |= meant in (DISK, NETWORK) and resource in requested
        if meant and meant not in node.resources and not is_its_own:
            yield f"{resource!r} is a custom resource; did you mean {meant!r}?"
        elif cause := in_bytes(resource, amount) or lacks_unit(resource, amount, requested.get(resource, 0)):
            yield f"{resource} {cause}"


def _wrong_amount(resource: str, amount: int, offered: Offered, *, of_a_queue: bool) -> str | None:
    if cause := in_bytes(resource, amount):
        return cause
    if resource == CPU and of_a_queue:
        # A small cluster is often given the quotas of the large one that it will be.
        return in_millicores(amount, offered.total(CPU), above=max(10 * offered.total(CPU), 999 * MILLI))
    if resource == CPU:
        return in_millicores(amount, offered.largest(CPU), above=offered.largest(CPU))
    return lacks_unit(resource, amount, offered.largest(resource))


def _in_queue(queue: Queue, offered: Offered) -> Iterator[str | None]:
    for resource, bounds in queue.resources.items():
        yield from _in_bounds(resource, bounds, offered)
    for resource, (amount, is_percentage) in queue.per_user.resources.items() if queue.per_user else ():
        wrong = None if is_percentage else _wrong_amount(resource, amount, offered, of_a_queue=True)
        yield wrong_name(resource, offered) or (wrong and f"the {resource} of perUser {wrong}")
    classes = offered.labels.get("class", ())
    # Queues are often applied before any node has joined.
    for name in (it for it in queue.gpu_classes if offered.nodes and it not in classes):
        meant = misspelling_of(name, classes)
        hint = f"; did you mean {meant!r}?" if meant else ""
        yield f"no node has the class {name!r}, so its gpuClasses entry has no effect yet{hint}"
    yield _meant_in_minutes("maxTimeLimit", queue.max_time_limit)
    yield _meant_in_minutes("defaultTimeLimit", queue.default_time_limit)


def _in_bounds(resource: str, bounds: Bounds, offered: Offered) -> Iterator[str]:
    # Queues are often given GPUs before the nodes that have them join. Every agent offers CPU and memory.
    cause = not_offered(resource, offered) if resource in (DISK, NETWORK) else wrong_name(resource, offered)
    if cause:
        yield cause
        return
    for setting, amount in bounds._asdict().items():
        is_plain = isinstance(amount, Amount) and not amount.percent
        if is_plain and (cause := _wrong_amount(resource, amount.value, offered, of_a_queue=True)):
            yield f"the {resource} {setting} {cause}"


def misspelt_label(key: str, values: Sequence[str], offered: Offered) -> str | None:
    """Only a near miss counts, since nodes with another label may be yet to join."""
    if key not in offered.labels:
        meant = misspelling_of(key, offered.labels)
        return meant and f"no node has the label {key!r}; did you mean {meant!r}?"
    known = offered.labels[key]
    if any(value in known for value in values):
        return None
    meant = misspelling_of(values[0], known)
    return meant and f"no node has the {key} {values[0]!r}; did you mean {meant!r}?"


def _unlimited_children(edited: Collection[str], queues: Mapping[str, Queue]) -> Iterator[tuple[str, str]]:
    """A child that leaves a resource out has an unlimited quota of it, so it never gives any back to a sibling."""
    children: defaultdict[str | None, list[Queue]] = defaultdict(list)
    for queue in queues.values():
        children[queue.parent].append(queue)
    # Each parent, with the resources of which an ancestor has a quota, and whether an ancestor is being edited.
    to_visit: list[tuple[Queue, list[str], bool]] = [(queue, [], False) for queue in children[None]]
    for parent, above, is_below_an_edit in to_visit:
        own = [it for it, bounds in parent.resources.items() if bounds.quota != UNLIMITED and it not in above]
        siblings, bounded = children.get(parent.name, []), above + own
        is_affected = is_below_an_edit or parent.name in edited
        to_visit += [(child, bounded, is_affected) for child in siblings if child.name in children]
        if len(siblings) < 2 or not (is_affected or any(child.name in edited for child in siblings)):
            continue
        # Siblings that divide only the GPUs have left the rest out on purpose.
        divided = {GPU, *(resource for child in siblings for resource in child.resources)}
        for child in siblings:
            at_stake = divided if child.resources else bounded
            if left_out := [it for it in bounded if it in at_stake and it not in child.resources]:
                resource = GPU if GPU in left_out else left_out[0]
                yield (
                    child.name,
                    f"no {resource} quota means an unlimited one, so it can starve its siblings under {parent.name!r}; "
                    f"did you mean resources: {{{resource}: {{quota: 0}}}}?",
                )
