"""Bounding a round of preemption, however many jobs wait.

Each rule may do so much work in a round, whether its searches fail or succeed. It serves jobs in order, so those that
are owed most come first. Where it stops, the round returns what it has found, and the next one begins again from the
top. The scheduling keys that have failed sit out until every other key has had its turn, which ends that *sweep*.

Say 25 keys wait, none can start, and 9 failures use up a round. The first round tries 9, the second the next 9, and the
third the last 7. A key that is new does not sit out, and neither does one whose first job now has a higher priority.
And after a round that was spent on failures alone, the newest keys get a turn first, so that a job which has just been
submitted need not wait for a sweep through thousands of hopeless ones.
"""

from dataclasses import dataclass, field

from apportion.views import Rule
from apportion_engine.model.backlog import PendingGroup
from apportion_engine.model.entities import Job
from apportion_engine.model.ranks import PRIORITY_SHIFT
from apportion_engine.model.shapes import SchedulingKey
from apportion_engine.session import Session

_LEAST_REST_MS, _RESTS_PER_WAIT = 30_000, 16


@dataclass(slots=True)
class Sweep:
    """`failed` has each key that has failed, with the negated priority of its first job."""

    since_version: int
    failed: dict[SchedulingKey, int] = field(default_factory=dict)
    is_stuck: bool = False  # Whether its last round was spent on failures alone.

    def sits_out(self, group: PendingGroup) -> bool:
        return group.key in self.failed and group.first_rank >> PRIORITY_SHIFT >= self.failed[group.key]

    def count_failure(self, group: PendingGroup) -> None:
        """The job that failed may not be the group's first, if that one was passed over by itself."""
        self.failed[group.key] = group.first_rank >> PRIORITY_SHIFT


class Rests:
    """On a large shard, a patient job whose search has failed is not searched for again at once. It is waiting anyway.

    It rests for a sixteenth of its wait, and at least 30 s.
    """

    def __init__(self) -> None:
        self._until_ms: dict[tuple[Rule, int, str | None], int] = {}
        self._sweep_at = 0

    def has(self, session: Session, job: Job, rule: Rule) -> bool:
        return self._until_ms.get((rule, job.id, session.gpu_class), session.now_ms) > session.now_ms

    def begin(self, session: Session, job: Job, rule: Rule) -> None:
        now_ms = session.now_ms
        if len(self._until_ms) >= self._sweep_at:
            self._until_ms = {key: until_ms for key, until_ms in self._until_ms.items() if until_ms > now_ms}
            self._sweep_at = 2 * len(self._until_ms) + 1024
        rest_ms = max((now_ms - job.waiting_since_ms) // _RESTS_PER_WAIT, _LEAST_REST_MS)
        self._until_ms[rule, job.id, session.gpu_class] = now_ms + rest_ms


class SearchBudget:
    """It belongs to one state, and lasts from round to round. A *version* is that of the state."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules_cut_short: list[Rule] = []  # The rules that have left some jobs out in this round.
        self._rules, self._version = rules, 0
        self._sweeps: dict[Rule, Sweep] = {}
        self._done_for = dict.fromkeys(rules, 0)  # The version at which each rule's last whole sweep began.

    @property
    def is_unfinished(self) -> bool:
        """Whether some keys have not had a turn at this version, so that another round could succeed on it."""
        return any(self._done_for.get(rule) != self._version for rule in self._rules)

    def begin_round(self, version: int) -> None:
        if not self.is_unfinished:
            self._done_for.clear()  # Time alone can make a victim legal.
        self._version = version
        self.rules_cut_short.clear()

    def begin_rule(self, rule: Rule) -> Sweep | None:
        """None if the rule has nothing to do but wait for the others to end their sweeps."""
        if self._done_for.get(rule) == self._version:
            return None
        return self._sweeps.setdefault(rule, Sweep(self._version))

    def end_rule(self, rule: Rule, has_ended_its_sweep: bool) -> None:
        if has_ended_its_sweep:
            self._done_for[rule] = self._sweeps.pop(rule).since_version
        if self._done_for.get(rule) != self._version:
            self.rules_cut_short.append(rule)
