"""Replaying each variant, and measuring them all over the same stretch of time."""

from collections.abc import Sequence
from datetime import timedelta

from apportion.durations import milliseconds, write_duration
from apportion_engine import NEVER
from apportion_simulator.replay import StopDelay, replays
from apportion_simulator.report import Run, Simulation
from apportion_simulator.summary import job_results, shard_result
from apportion_simulator.tally import Tally
from apportion_simulator.variants import Variant

_LONGEST_AFTER_ARRIVALS = timedelta(days=365)
_SHORTEST_TAIL_MS = 3_600_000


class Comparison:
    """Another thread may ask for its `status` while it runs."""

    def __init__(self, variants: Sequence[Variant], until_ms: int | None, stop_delay_ms: int | None) -> None:
        self._variants, self._until_ms = variants, until_ms
        self._stop_delay: StopDelay = None if stop_delay_ms is None else lambda _: stop_delay_ms
        self._at = 0, 0

    def status(self) -> str:
        index, now_ms = self._at
        clock = write_duration(timedelta(seconds=now_ms // 1000), most_parts=2)
        return f"replaying {self._variants[index].label} ({index + 1} of {len(self._variants)}), now at {clock}"

    def run(self) -> Simulation:
        """Raises BadInputError if the file's parts do not fit together."""
        runs = [self._replay(index) for index in range(len(self._variants))]
        end_ms = self._end_ms([tally for tallies in runs for tally in tallies.values()])
        return Simulation(
            seconds=end_ms / 1000,
            runs=[_run(variant, tallies, end_ms) for variant, tallies in zip(self._variants, runs, strict=True)],
        )

    @property
    def _limit_ms(self) -> int:
        last_arrival = max((job.arrival for job in self._variants[0].cluster.jobs), default=timedelta(0))
        return milliseconds(last_arrival + _LONGEST_AFTER_ARRIVALS) if self._until_ms is None else self._until_ms

    def _replay(self, index: int) -> dict[str, Tally]:
        self._at = index, 0
        by_shard = replays(self._variants[index].cluster, self._stop_delay)
        tallies = {shard: Tally(replay) for shard, replay in by_shard.items()}
        for tally in tallies.values():
            for now_ms in tally.replay.moments(tally, self._limit_ms):
                tally.sample()
                self._at = index, now_ms
        return tallies

    def _end_ms(self, tallies: list[Tally]) -> int:
        """Where endless jobs are left, it goes on a little past the last change, so that the final state shows."""
        if self._until_ms is not None or any(map(_is_cut_short, tallies)):
            return self._limit_ms
        last_ms = max((tally.last_change_ms for tally in tallies), default=0)
        is_busy = any(tally.replay.state.allocations for tally in tallies)
        return last_ms + max(last_ms // 10, _SHORTEST_TAIL_MS) if is_busy or not last_ms else last_ms


def _is_cut_short(tally: Tally) -> bool:
    return tally.replay.next_moment_ms() < NEVER


def _run(variant: Variant, tallies: dict[str, Tally], end_ms: int) -> Run:
    jobs = {job.name: job for tally in tallies.values() for job in job_results(tally, end_ms)}
    stops = sorted((stop for tally in tallies.values() for stop in tally.stops), key=lambda stop: stop.time_ms)
    return Run(
        label=variant.label,
        settings=variant.settings,
        as_written=variant.as_written,
        cut_short=any(map(_is_cut_short, tallies.values())),
        shards=[shard_result(shard, tally, end_ms) for shard, tally in tallies.items()],
        jobs=[jobs[job.name] for job in variant.cluster.jobs if job.name in jobs],
        evictions=[stop.view() for stop in stops],
    )
