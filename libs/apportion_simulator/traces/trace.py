"""What a trace says, whatever its format."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from apportion.words import counted

Format = Literal["swf", "sacct"]
Owner = Literal["account", "user", "partition", "qos", "none"]
"""What of a job chooses its queue."""

Skip = Literal[
    "step",
    "neverStarted",
    "partial",
    "repeated",
    "unreadable",
    "noResources",
    "tooLarge",
    "aboveQuota",
    "aboveTimeLimit",
]
MAX_SECONDS = 36_500 * 86_400
MAX_LINE_CHARACTERS = 65_536
_SKIPS: dict[Skip, tuple[str, str]] = {
    "step": ("job step", ""),
    "neverStarted": ("job", " that never started"),
    "partial": ("partial run", " of a job that is listed whole"),
    "repeated": ("repeated line", ""),
    "unreadable": ("unreadable line", ""),
    "noResources": ("job", " whose AllocTRES or processors name nothing that the nodes offer"),
    "tooLarge": ("job", " too large for the nodes"),
    "aboveQuota": ("job", " larger than the queue's quota, which only --preemptible allows"),
    "aboveTimeLimit": ("job", " with a limit above the queue's maxTimeLimit"),
}


class Size(NamedTuple):
    """What all of a job used together. `nodes` is None if its processors may lie anywhere, and memory is in bytes."""

    gpus: int
    cpus: int = 0
    memory: int = 0
    nodes: int | None = None
    gpu_type: str | None = None


class TracedJob(NamedTuple):
    """One run of a job. Times are seconds, and `owner` and `user` are empty if they are unknown."""

    id: str
    owner: str
    arrival: float
    wait: float | None
    run: float
    limit: float | None
    size: Size
    title: str | None = None
    is_running: bool = False
    user: str = ""


@dataclass
class Trace:
    """With `has_dates`, arrivals count from the Unix epoch. `processors` and `nodes` are the machine's, if stated."""

    format: Format
    jobs: list[TracedJob] = field(default_factory=list)
    skipped: Counter[Skip] = field(default_factory=Counter)
    examples: dict[Skip, str] = field(default_factory=dict)
    has_dates: bool = False
    processors: int | None = None
    nodes: int | None = None

    def skip(self, why: Skip, example: str = "") -> None:
        self.skipped[why] += 1
        if example:
            self.examples.setdefault(why, example)

    def skips(self) -> Iterator[str]:
        """Such as "2 unreadable lines (first: line 7, ...)"."""
        for why, (noun, rest) in _SKIPS.items():
            if count := self.skipped[why]:
                example = f" ({'first: ' * (count > 1)}{self.examples[why]})" if why in self.examples else ""
                yield f"{counted(count, noun)}{rest}{example}"

    def drop_repeats(self) -> None:
        """Exports of overlapping periods list a run twice. The longer is the later, since the job was still running."""
        runs: dict[tuple[str, float, float | None], TracedJob] = {}
        for job in self.jobs:
            key = job.id, job.arrival, job.wait
            if key in runs:
                self.skip("repeated")
            runs[key] = max(job, runs.get(key, job), key=lambda it: it.run)
        self.jobs = list(runs.values())
