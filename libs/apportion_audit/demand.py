"""What waits for GPUs, by the classes that it accepts, and how much of it the caps of `perUser` hold back.

The engine's own totals are estimates that are cheap to keep up. A finding needs more: if ann may hold 8 GPUs and has
6, her job of 4 cannot start, so her queue is starved of nothing, and not of 2.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from apportion.amounts import GPU
from apportion_engine import GPU_COLUMN, RUNNING, Job, Queue, State, UserCap, counted_by_cap

_Classes = tuple[str, ...] | None  # Those that a job accepts, where None is any.


class WaitingGroup(NamedTuple):
    """Equal jobs of one user, of which `job` is the first. `gpus` are within the user's caps, and `capped` are not."""

    job: Job
    gpus: int
    capped: int
    could_ever_fit: bool


def accepts(job: Job, gpu_class: str | None) -> bool:
    return _is_among(gpu_class, job.shape.classes)


def _is_among(gpu_class: str | None, classes: _Classes) -> bool:
    return gpu_class is None or classes is None or gpu_class in classes


def waiting_groups(state: State, queue: Queue, gpu_class: str | None = None) -> Iterator[WaitingGroup]:
    """Those in and below the queue that ask for GPUs, and accept the class. Earlier jobs use up a cap first."""
    for leaf in queue.leaves():
        taken = Counter[tuple[UserCap, str]]()
        for group in sorted(state.backlog.by_leaf.get(leaf, {}).values(), key=lambda it: it.first_rank):
            job, fit = state.jobs.by_rank(group.first_rank), state.layout.fit(group.key.shape)
            replicas, could_ever_fit = group.replicas, fit.could_ever_fit(job.min_remaining)
            if could_ever_fit and leaf.user_caps:
                replicas = _within_caps(job, len(group.ranks), replicas, dict(fit.least.charge), taken)
            if (gpus := fit.estimate_by_name.get(GPU, 0)) and accepts(job, gpu_class):
                yield WaitingGroup(job, gpus * replicas, gpus * (group.replicas - replicas), could_ever_fit)


def _within_caps(job: Job, jobs: int, waiting: int, charge: dict[int, int], taken: Counter[tuple[UserCap, str]]) -> int:
    """How many of a group's waiting replicas its user could start. They are added to `taken`."""
    user, replicas = job.record.user, waiting
    for cap in job.queue.user_caps:
        left = max(cap.most - counted_by_cap(job, cap, with_holds=False) - taken[cap, user], 0)
        if cap.column == RUNNING:
            replicas = min(replicas, waiting * (left + bool(job.active)) // jobs)
        elif charge.get(cap.column):
            replicas = min(replicas, left // charge[cap.column])
    if replicas < waiting and (replicas < job.increment or job.min_remaining == job.remaining):
        replicas -= replicas % job.increment
    started = max(-(-jobs * replicas // waiting) - bool(job.active), 0)
    for cap in job.queue.user_caps:
        taken[cap, user] += started if cap.column == RUNNING else charge.get(cap.column, 0) * replicas
    return replicas


class Demand:
    """The waiting GPUs of a shard's queues. What is taken for one class is gone for the others that its jobs accept."""

    def __init__(self, state: State) -> None:
        self._queues, self._classes = state.tree.by_name, state.classes
        self.capped, self.never_fitting = Counter[str](), Counter[str]()
        self._left = {name: Counter[_Classes]() for name in self._queues}
        for it in waiting_groups(state, state.tree.root):
            for name in (queue.name for queue in it.job.queue.path):
                self.capped[name] += it.capped
                if it.could_ever_fit:
                    self._left[name][it.job.shape.classes] += it.gpus
                else:
                    self.never_fitting[name] += it.gpus
        self.beyond_class_limits = Counter[str]()
        for leaf in state.backlog.by_leaf if state.classes.limited else ():
            for classes, gpus in self._left[leaf.name].items():
                beyond = max(gpus - state.classes.left_by_limits(leaf, classes), 0)
                self.beyond_class_limits.update(dict.fromkeys((it.name for it in leaf.path), beyond))

    def left(self, queue: str, gpu_class: str | None) -> int:
        return sum(gpus for classes, gpus in self._left[queue].items() if _is_among(gpu_class, classes))

    def within_limits_below(self, gpu_class: str) -> Counter[str]:
        """By queue: what is left for that class, without what the class's limits on the queues below it keep out."""
        waiting = Counter[str]()
        for copy in reversed(self._classes.trees[gpu_class].top_down):
            if not copy.children:
                waiting[copy.name] = self.left(copy.name, gpu_class)
            if copy.spec.parent:
                room = max(copy.limit[GPU_COLUMN] - copy.allocated[GPU_COLUMN], 0)
                waiting[copy.spec.parent] += min(waiting[copy.name], room)
        return waiting

    def take(self, queue: str, gpu_class: str, gpus: int) -> None:
        """The jobs that accept the fewest classes go first, since no other class can serve them."""
        parts = [(it, classes) for it in self._queues[queue].leaves() for classes in self._left[it.name]]
        for leaf, classes in sorted(parts, key=lambda part: (part[1] is None, len(part[1] or ()))):
            taken = min(gpus, self._left[leaf.name][classes]) * _is_among(gpu_class, classes)
            gpus -= taken
            for each in leaf.path:
                self._left[each.name][classes] -= taken
