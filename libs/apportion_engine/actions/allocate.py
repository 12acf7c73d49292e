"""The allocate action: start what fits, in order.

The order depends on what each queue holds, but not on where. So a batch of steps is charged to the queues as if all
will fit, and the scorer then seats the whole batch in one call. Where a step does not fit, the rest is undone.
"""

from collections.abc import Iterator
from itertools import islice

from apportion_engine.model.columns import Footprint
from apportion_engine.model.decisions import Decision
from apportion_engine.model.jobs import Allocation, Job, Shape
from apportion_engine.policy.admission import admitted_groups, breach, cheapest_first
from apportion_engine.policy.fairshare import update_shares
from apportion_engine.policy.job_order import Line
from apportion_engine.scoring.scorer import MOST_ASKS, Ask, Scorer
from apportion_engine.session import Trial, seat_of

_FIRST_BATCH = 16


def allocate(trial: Trial, scorer: Scorer, most_replicas: int) -> list[Decision]:
    """Stops after the step that reaches `most_replicas`. Call it before any other move of the trial."""
    state = trial.state
    state.backlog.sync()
    fitting = set(scorer.fitting(list(state.backlog.by_shape)))
    groups = [
        group
        for leaf in dict.fromkeys(need.queue for shape in fitting for need in state.backlog.by_shape[shape])
        for group in admitted_groups(state, leaf)
        if group.need.shape in fitting
        and (group.need.step == 1 or state.layout.fit(group.need.shape).holds(group.need.step))
    ]
    if len({group.need.queue for group in groups}) > 1:
        update_shares(state)
    return _Round(trial, scorer, Line(state, groups), most_replicas).run()


def reseat(trial: Trial, scorer: Scorer) -> Iterator[Decision]:
    """A job that waits for slow victims takes room that has come free meanwhile."""
    state = trial.state
    jobs = [job for job in state.reserved if job not in state.stopping and not job.is_broken]
    fitting = set(scorer.fitting(list(dict.fromkeys(job.shape for job in jobs))))
    for job in sorted((job for job in jobs if job.shape in fitting), key=lambda job: job.id):
        mark = trial.mark()
        trial.stop_all(state.reserved[job])
        if started := place_replicas(trial, scorer, job, sorted(each.replica for each in state.reserved[job])):
            yield Decision("reseat", job.id, tuple(map(seat_of, started)))
        else:
            trial.roll_back(mark)


def place_replicas(trial: Trial, scorer: Scorer, job: Job, replicas: list[int]) -> list[Allocation] | None:
    """Start all of these replicas, each on the best node where it is admitted, or none."""
    fit = trial.state.layout.fit(job.shape)
    if fit.uniform:
        return _place_as(trial, scorer, job, replicas, fit.footprints)
    # A charge that depends on the node changes what is admitted, so these replicas go one at a time.
    started = _place_each(trial, scorer, job, replicas, [fit.footprints])
    if not started and replicas[1:] and (cheapest := cheapest_first(job, fit.footprints, len(replicas))):
        return _place_each(trial, scorer, job, replicas, [(footprint,) for footprint in cheapest])
    return started


def _place_each(
    trial: Trial, scorer: Scorer, job: Job, replicas: list[int], choices: list[tuple[Footprint, ...]]
) -> list[Allocation] | None:
    """Each choice of footprints takes as many replicas as it can."""
    mark, started = trial.mark(), list[Allocation]()
    for footprints in choices:
        while one := _place_as(trial, scorer, job, [replicas[len(started)]], footprints):
            started += one
            if len(started) == len(replicas):
                return started
    trial.roll_back(mark)
    return None


def _place_as(
    trial: Trial, scorer: Scorer, job: Job, replicas: list[int], footprints: tuple[Footprint, ...]
) -> list[Allocation] | None:
    admitted = [each for each in footprints if not breach(job.queue, job.preemptible, each.charge, len(replicas))]
    barred = frozenset(trial.state.layout.fit(job.shape).footprints).difference(admitted)
    spots = scorer.place([(Ask(job.shape, barred), len(replicas))]) if admitted else []
    if len(spots) < len(replicas):
        return None
    return [
        trial.seat(trial.charge(job, footprint, replica), node, gpus)
        for replica, (node, footprint, gpus) in zip(replicas, spots, strict=True)
    ]


def place_step(trial: Trial, scorer: Scorer, job: Job) -> list[Allocation] | None:
    return place_replicas(trial, scorer, job, list(islice(job.idle_replicas(), job.step)))


class _Round:
    def __init__(self, trial: Trial, scorer: Scorer, line: Line, most_replicas: int) -> None:
        self._trial, self._scorer, self._line = trial, scorer, line
        self._replicas_left = most_replicas
        self._batch_size = _FIRST_BATCH
        self._too_many: dict[Shape, int] = {}  # The smallest step of each shape that found no room.
        self._decisions: list[Decision] = []

    def run(self) -> list[Decision]:
        while self._replicas_left > 0 and (job := self._line.first):
            if batch := self._charge_batch():
                self._seat_batch(batch)
            elif not self._trial.state.layout.fit(job.shape).uniform and (
                started := place_step(self._trial, self._scorer, job)
            ):
                self._decide(job, started)
                self._line.update(job)
            else:
                self._line.pass_over(job)
        return self._decisions

    def _charge_batch(self) -> list[tuple[Job, int, list[Allocation]]]:
        """Ends before the first step that is not sure to be admitted."""
        trial, layout = self._trial, self._trial.state.layout
        batch: list[tuple[Job, int, list[Allocation]]] = []
        replicas_left = self._replicas_left
        while replicas_left > 0 and len(batch) < self._batch_size and (job := self._line.first):
            footprint, step = layout.fit(job.shape).uniform, job.step
            if not footprint or step >= self._too_many.get(job.shape, step + 1):
                break
            if breach(job.queue, job.preemptible, footprint.charge, step):
                break
            batch.append((job, trial.mark(), [trial.charge(job, footprint) for _ in range(step)]))
            replicas_left -= step
            self._line.update(job)
        return batch

    def _seat_batch(self, batch: list[tuple[Job, int, list[Allocation]]]) -> None:
        spots = self._scorer.place([(Ask(job.shape), len(step)) for job, _, step in batch])
        seated = 0
        for index, (job, mark, step) in enumerate(batch):
            if seated + len(step) > len(spots):
                self._too_many[job.shape] = len(step)
                self._trial.roll_back(mark)
                for undone in dict.fromkeys(job for job, _, _ in batch[index:]):
                    self._line.update(undone)
                self._batch_size = max(self._batch_size // 4, 1)
                return
            for allocation in step:
                node, _, gpus = spots[seated]
                self._trial.seat(allocation, node, gpus)
                seated += 1
            self._decide(job, step)
        self._batch_size = min(self._batch_size * 2, MOST_ASKS)

    def _decide(self, job: Job, started: list[Allocation]) -> None:
        self._decisions.append(Decision("allocate", job.id, tuple(map(seat_of, started))))
        self._replicas_left -= len(started)
