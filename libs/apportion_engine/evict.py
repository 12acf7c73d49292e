"""The actions that disturb running work: consolidate, reclaim and preempt, and last the release of broken gangs."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

from apportion.views import Rule
from apportion_engine.allocate import place_step
from apportion_engine.claims import Claim, Outcome, fair_bound, step_price
from apportion_engine.columns import plus
from apportion_engine.decisions import Decision, Victim
from apportion_engine.holds import yielding_to
from apportion_engine.jobs import ID_MASK, Job
from apportion_engine.line import Line
from apportion_engine.order import within
from apportion_engine.puzzle import Puzzle, is_small
from apportion_engine.room import find_room
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.state import State
from apportion_engine.trial import Trial, seat_of

_ACTIONS: tuple[Rule, ...] = ("consolidate", "reclaim", "preempt")
_MOST_REBOUNDS = 3
_PUZZLE_BUDGET = 2000

_Find = Callable[[Claim], Outcome | None]


def make_room(trial: Trial, scorer: Scorer) -> Iterator[Decision]:
    """Each decision stays in the trial. The shares must have been updated before the trial began."""
    state, mark, find = trial.state, trial.mark(), partial(find_room, trial, scorer)
    for rule in ("allocate", *_ACTIONS) if state.holds else _ACTIONS:
        yield from _serve(trial, scorer, rule, find)
    yield from _release_broken_gangs(trial)
    if trial.mark() == mark and is_small(state):
        # A last resort, for one step: after any change, the ordinary actions come first again.
        puzzle = Puzzle(trial, _PUZZLE_BUDGET)
        yield from islice(chain.from_iterable(_serve(trial, scorer, rule, puzzle.search) for rule in _ACTIONS), 1)


def _release_broken_gangs(trial: Trial) -> Iterator[Decision]:
    backlog = trial.state.backlog
    backlog.sync()
    for job in sorted(backlog.broken, key=lambda job: job.id):
        allocations = [job.held[replica] for replica in sorted(job.held)]
        trial.stop_all(allocations)
        victim = Victim(job.id, tuple((each.replica, each.node.name) for each in allocations))
        yield Decision("brokenGang", job.id, (), (victim,))


def _serve(trial: Trial, scorer: Scorer, rule: Rule, find: _Find) -> Iterator[Decision]:
    state = trial.state
    state.backlog.sync()
    groups = (group for needs in state.backlog.by_leaf.values() for group in needs.values())
    line = Line(state, [group for group in groups if state.layout.fit(group.need.shape).holds(group.need.least)])
    while job := line.first:
        mark, holders = trial.mark(), yielding_to(state, job, trial.now_ms)
        for holder in holders:
            trial.lift(holder)
        if found := _step(trial, scorer, job, rule, find, bool(holders)):
            yield _decision(job, *found, lifts=tuple(holder.id for holder in holders if holder is not job))
            line.update(job)
            for leaf in {unit.job.queue for unit in found[1].disturbed}:
                line.reconsider(leaf)
        else:
            trial.roll_back(mark)
            line.pass_over(job, alone=_is_damped(state, job))


def _step(
    trial: Trial, scorer: Scorer, job: Job, rule: Rule, find: _Find, has_held_room: bool
) -> tuple[Rule, Outcome] | None:
    """Placement sees held room as taken, so a job that may use some is placed here."""
    if rule == "allocate" and has_held_room and (started := place_step(trial, scorer, job)):
        return rule, Outcome(started, {})
    for claim in _claims(trial, job, rule):
        if outcome := find(claim):
            return claim.rule, outcome
    return None


def _claims(trial: Trial, job: Job, rule: Rule) -> Iterator[Claim]:
    """The claims to try, in order. The quick refusals here only save the work of making one."""
    state, leaf = trial.state, job.queue
    if _is_damped(state, job):
        return
    if rule == "consolidate" and job.preemptible and _has_room_in_total(state, job):
        yield Claim(state, job, rule, trial.now_ms)
    elif rule == "reclaim" and within(plus(leaf.allocated, step_price(state, job)), fair_bound(leaf)):
        yield Claim(state, job, rule, trial.now_ms)
        if state.settings.in_quota_reclaim != "disabled":
            claim = Claim(state, job, "inQuotaReclaim", trial.now_ms)
            if any(claim.outranks(other, claim.price) for other in state.backlog.running):
                yield claim
                yield Claim(state, job, "inQuotaReclaim", trial.now_ms, moves_anyone=True)
    elif rule == "preempt":
        state.backlog.sync()
        running = state.backlog.running.get(leaf)
        if running and state.jobs[running[-1] & ID_MASK].priority < job.priority:
            yield Claim(state, job, rule, trial.now_ms)


def _is_damped(state: State, job: Job) -> bool:
    """Evictions can only go on for ever if some job is in turn a victim and a taker, so that is rationed."""
    return job.id in state.ousted and state.rebounds.get(job.id, 0) >= _MOST_REBOUNDS


def _has_room_in_total(state: State, job: Job) -> bool:
    """Moves free nothing, unless some replica could be charged less elsewhere."""
    layout = state.layout
    if layout.unusable or any(not layout.fit(shape).uniform for shape in state.shapes.values()):
        return True
    tops = state.tree.root.children
    return all(
        sum(queue.allocated[column] for queue in tops) + amount <= layout.capacity[column]
        for column, amount in step_price(state, job)
    )


def _decision(job: Job, rule: Rule, outcome: Outcome, lifts: tuple[int, ...]) -> Decision:
    victims = tuple(
        Victim(
            unit.job.id, tuple((each.replica, each.node.name) for each in unit.allocations), tuple(map(seat_of, new))
        )
        for unit, new in outcome.disturbed.items()
    )
    return Decision(rule if victims else "allocate", job.id, tuple(map(seat_of, outcome.started)), victims, lifts)
