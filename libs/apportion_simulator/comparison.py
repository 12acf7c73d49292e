"""Replaying each variant, and measuring them all over the same stretch of time."""

from collections.abc import Sequence
from datetime import timedelta

from apportion.durations import milliseconds, write_duration
from apportion.pipelines.arrays import expanded
from apportion_engine import NEVER, translate
from apportion_simulator.recorder import Recorder
from apportion_simulator.replay import StopDelay, moments_of_all, replays
from apportion_simulator.report import Run, Simulation
from apportion_simulator.summary import RealRuns, job_results, shard_result
from apportion_simulator.traces.workload import Workload
from apportion_simulator.variants import Variant

_MAX_AFTER_ARRIVALS = timedelta(days=365)
_MIN_TAIL_MS = 3_600_000


class Comparison:
    """Another thread may ask for its `status` while it runs.

    `unix_ms` is when the replays start on the calendar, unless the `workload` is of a trace with dates of its own.
    """

    def __init__(
        self,
        variants: Sequence[Variant],
        until_ms: int | None,
        stop_delay_ms: int | None,
        unix_ms: int = 0,
        workload: Workload | None = None,
    ) -> None:
        self._variants, self._until_ms = [it._replace(cluster=expanded(it.cluster)) for it in variants], until_ms
        self._traced = workload.traced if workload else {}
        self._trace = workload.summary if workload else None
        self._unix_ms = round(self._trace.start.timestamp() * 1000) if self._trace and self._trace.start else unix_ms
        self._stop_delay: StopDelay = None if stop_delay_ms is None else lambda _: stop_delay_ms
        self._progress = 0, 0

    def status(self) -> str:
        index, now_ms = self._progress
        clock = write_duration(timedelta(seconds=now_ms // 1000), max_parts=2)
        return f"replaying {self._variants[index].label} ({index + 1} of {len(self._variants)}), now at {clock}"

    def run(self) -> Simulation:
        """Raises BadInputError if the cluster is inconsistent."""
        runs = [self._replay(index) for index in range(len(self._variants))]
        end_ms = self._end_ms(runs)
        real = RealRuns(self._traced, NEVER if self._until_ms is None else end_ms)
        return Simulation(
            seconds=end_ms / 1000,
            runs=[
                _run(variant, recorders, end_ms, real) for variant, recorders in zip(self._variants, runs, strict=True)
            ],
            trace=self._trace,
        )

    @property
    def _limit_ms(self) -> int:
        if self._until_ms is not None:
            return self._until_ms
        cluster = self._variants[0].cluster
        last_arrival_ms = milliseconds(max((job.arrival for job in cluster.jobs), default=timedelta(0)))
        ends_ms = (translate.reservation(it, self._unix_ms).until_ms for it in cluster.reservations)
        return max([last_arrival_ms, *ends_ms]) + milliseconds(_MAX_AFTER_ARRIVALS)

    def _replay(self, index: int) -> dict[str, Recorder]:
        self._progress = index, 0
        by_shard = replays(self._variants[index].cluster, self._stop_delay, self._unix_ms)
        recorders = {shard: Recorder(replay) for shard, replay in by_shard.items()}
        by_replay = {recorder.replay: recorder for recorder in recorders.values()}
        for replay in moments_of_all(by_replay, self._limit_ms):
            by_replay[replay].sample()
            self._progress = index, replay.now_ms
        return recorders

    def _end_ms(self, runs: list[dict[str, Recorder]]) -> int:
        """If jobs without a duration still run, end a little after the last change, so that the plots show them."""
        if self._until_ms is not None or any(map(_is_cut_short, self._variants, runs)):
            return self._limit_ms
        recorders = [recorder for run in runs for recorder in run.values()]
        last_ms = max((recorder.last_change_ms for recorder in recorders), default=0)
        is_busy = any(recorder.replay.state.allocations for recorder in recorders)
        return last_ms + max(last_ms // 10, _MIN_TAIL_MS) if is_busy or not last_ms else last_ms


def _is_cut_short(variant: Variant, recorders: dict[str, Recorder]) -> bool:
    """Once every job has ended, a timer that is still set does not count."""
    ended = sum(it.ending is not None for recorder in recorders.values() for it in recorder.histories.values())
    return ended < len(variant.cluster.jobs) and any(it.replay.next_moment_ms() < NEVER for it in recorders.values())


def _run(variant: Variant, recorders: dict[str, Recorder], end_ms: int, real: RealRuns) -> Run:
    states = {shard: recorder.replay.state for shard, recorder in recorders.items()}
    jobs = {job.name: job for recorder in recorders.values() for job in job_results(recorder, end_ms, states, real)}
    evictions = sorted(
        (eviction for recorder in recorders.values() for eviction in recorder.evictions),
        key=lambda eviction: eviction.time_ms,
    )
    return Run(
        label=variant.label,
        settings=variant.settings,
        as_written=variant.as_written,
        cut_short=_is_cut_short(variant, recorders),
        shards=[
            shard_result(shard, recorder, end_ms, real)
            for shard, recorder in recorders.items()
            if states[shard].tree.top_down
        ],
        jobs=[jobs[job.name] for job in variant.cluster.jobs if job.name in jobs],
        evictions=[eviction.view() for eviction in evictions],
    )
