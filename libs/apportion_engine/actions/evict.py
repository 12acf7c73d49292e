"""The actions that disturb running work: consolidate, reclaim and preempt, and last the release of broken gangs."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from operator import sub

from apportion.views import Rule
from apportion_engine.actions.allocate import place_step
from apportion_engine.actions.exhaustive_search import Puzzle, is_small
from apportion_engine.actions.search_budget import Sweep
from apportion_engine.actions.victim_search import find_room
from apportion_engine.model.backlog import Group
from apportion_engine.model.columns import UNBOUNDED
from apportion_engine.model.decisions import Decision, Victim
from apportion_engine.model.jobs import ID_MASK, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.policy.holds import yielding_to
from apportion_engine.policy.job_order import Line
from apportion_engine.policy.preemptor import Claim, Outcome, fair_bound, may_reclaim, step_price
from apportion_engine.scoring.scorer import Scorer
from apportion_engine.session import Trial, seat_of

_ACTIONS: tuple[Rule, ...] = ("consolidate", "reclaim", "preempt")
_MOST_REBOUNDS = 3
_PUZZLE_BUDGET = 2000
_FEW_GROUPS = 500

_Find = Callable[[Claim], Outcome | None]
_Leaves = Collection[Queue] | None  # None stands for all.


def make_room(trial: Trial, scorer: Scorer, sweep: Sweep | None = None) -> Iterator[Decision]:
    """Each decision stays in the trial. The shares must have been updated before the trial began.

    Without a sweep, it searches for every job that waits.
    """
    state, mark, find = trial.state, trial.mark(), partial(find_room, trial, scorer)
    if sweep:
        sweep.partial.clear()
    for rule in ("allocate", *_ACTIONS) if state.holds else _ACTIONS:
        yield from _serve(trial, scorer, rule, find, sweep=None if rule == "allocate" else sweep)
    yield from _release_broken_gangs(trial, scorer, sweep.partial if sweep else (), find)
    if trial.mark() == mark and is_small(state):
        # A last resort, for one step: after any change, the ordinary actions come first again.
        puzzle = Puzzle(trial, _PUZZLE_BUDGET)
        yield from islice(chain.from_iterable(_serve(trial, scorer, rule, puzzle.search) for rule in _ACTIONS), 1)


def reclaim_between(
    trial: Trial, scorer: Scorer, takers: Collection[Queue], givers: Collection[Queue]
) -> Iterator[Decision]:
    """Reclaim for the jobs of some leaves alone, and only from certain others. The cost is that of those leaves."""
    return _serve(trial, scorer, "reclaim", partial(find_room, trial, scorer), takers, givers)


def step_of(trial: Trial, scorer: Scorer, job: Job) -> Decision | None:
    """How the job would take its next step, if it were first in line."""
    if started := place_step(trial, scorer, job):
        return _decision(job, "allocate", Outcome(started, {}), ())
    finds: list[_Find] = [partial(find_room, trial, scorer)]
    if is_small(trial.state):
        finds.append(Puzzle(trial, _PUZZLE_BUDGET).search)
    rules: tuple[Rule, ...] = ("allocate", *_ACTIONS)
    return next(filter(None, (_first_step(trial, scorer, job, rules, find) for find in finds)), None)


def _release_broken_gangs(trial: Trial, scorer: Scorer, left_out: Sequence[Rule], find: _Find) -> Iterator[Decision]:
    """Each first gets a try at repair under the rules that have `left_out` jobs in this round."""
    backlog = trial.state.backlog
    for job in sorted(backlog.broken, key=lambda job: job.id) if left_out else ():
        if job.is_broken and job.step and (repair := _first_step(trial, scorer, job, left_out, find)):
            yield repair
    backlog.sync()
    for job in sorted(backlog.broken, key=lambda job: job.id):
        allocations = [job.held[replica] for replica in sorted(job.held)]
        trial.stop_all(allocations)
        victim = Victim(job.id, tuple((each.replica, each.node.name) for each in allocations))
        yield Decision("brokenGang", job.id, (), (victim,))


def _serve(
    trial: Trial,
    scorer: Scorer,
    rule: Rule,
    find: _Find,
    takers: _Leaves = None,
    givers: _Leaves = None,
    sweep: Sweep | None = None,
) -> Iterator[Decision]:
    state = trial.state
    state.backlog.sync()
    by_leaf = state.backlog.by_leaf
    groups = [group for leaf in takers or by_leaf for group in by_leaf.get(leaf, {}).values()]
    if len(groups) > _FEW_GROUPS:
        groups = _hopeful(state, rule, groups)
    # A job that an earlier rule has left out must not be served by a harsher one first.
    left_out = sweep.partial.copy() if sweep else []
    groups = sweep.begin(state, rule, groups) if sweep else groups
    line = Line(state, [group for group in groups if state.layout.fit(group.need.shape).holds(group.need.step)])
    searched: list[Claim] = []

    def search(claim: Claim) -> Outcome | None:
        searched.append(claim)
        return find(claim)

    while job := line.first:
        searched.clear()
        rules = [*left_out, rule] if left_out and any(_claims(trial, job, rule, givers)) else [rule]
        if decision := _first_step(trial, scorer, job, rules, search, givers):
            yield decision
            line.update(job)
            for leaf in {state.jobs[victim.job].queue for victim in decision.victims}:
                line.reconsider(leaf)
        else:
            # A job cannot move its own replicas, but the next of its shape can.
            line.pass_over(job, alone=_is_damped(state, job) or (bool(job.held) and is_small(state)))
            if sweep and searched and not sweep.failed(rule, job):
                return


def _hopeful(state: State, rule: Rule, groups: list[Group]) -> list[Group]:
    """The quick refusals of `_claims`, for all at once. One that the action's victims would lift lasts a round."""
    running, holders = state.backlog.running, {holder.queue for holder in state.holds}
    if rule == "allocate":
        by_priority = state.settings.in_quota_reclaim != "disabled"
        return [group for group in groups if by_priority or group.need.queue in holders]
    if rule == "preempt":
        last = {leaf: state.jobs[ranks[-1] & ID_MASK].priority for leaf, ranks in running.items()}
        heads = (
            (group, state.jobs[group.read_after(None)[0] & ID_MASK]) for group in groups if group.need.queue in last
        )
        return [group for group, job in heads if last[job.queue] < job.priority]
    if rule == "consolidate":
        rooms = dict.fromkeys(state.backlog.by_leaf, _room_in_total(state))
    else:
        rooms = {leaf: list(map(sub, fair_bound(leaf), leaf.allocated)) for leaf in state.backlog.by_leaf}
    prices = {shape: state.layout.fit(shape).price for shape in state.backlog.by_shape}
    hopeful = []
    for group in groups if running else ():
        shape, leaf, step, _, _ = group.need
        room = rooms[leaf]
        for column, amount in prices[shape]:
            if amount * step > room[column]:
                break
        else:
            hopeful.append(group)
    return hopeful


def _first_step(
    trial: Trial, scorer: Scorer, job: Job, rules: Sequence[Rule], find: _Find, givers: _Leaves = None
) -> Decision | None:
    return next(filter(None, (_step(trial, scorer, job, rule, find, givers) for rule in rules)), None)


def _step(trial: Trial, scorer: Scorer, job: Job, rule: Rule, find: _Find, givers: _Leaves = None) -> Decision | None:
    mark, holders = trial.mark(), yielding_to(trial.state, job, trial.now_ms)
    lifts = tuple(holder.id for holder in holders if holder is not job)
    for holder in holders:
        trial.lift(holder)
    # Placement sees held room as taken, so a job that may use some is placed here.
    if rule == "allocate" and holders and (started := place_step(trial, scorer, job)):
        return _decision(job, rule, Outcome(started, {}), lifts)
    for claim in _claims(trial, job, rule, givers):
        if outcome := find(claim):
            return _decision(job, claim.rule, outcome, lifts)
    trial.roll_back(mark)
    return None


def _claims(trial: Trial, job: Job, rule: Rule, givers: _Leaves) -> Iterator[Claim]:
    """The claims to try, in order. The quick refusals here only save the work of making one."""
    state, leaf, running = trial.state, job.queue, trial.state.backlog.running

    def among() -> list[Queue]:
        state.backlog.sync()
        return [giver for giver in givers or running if giver in running]

    if _is_damped(state, job):
        return
    if rule == "consolidate" and job.preemptible and _has_room_in_total(state, job):
        yield Claim(state, job, rule, trial.now_ms, among())
    elif rule == "reclaim" and may_reclaim(state, job):
        yield Claim(state, job, rule, trial.now_ms, leaves := among())
        if state.settings.in_quota_reclaim != "disabled":
            claim = Claim(state, job, "inQuotaReclaim", trial.now_ms, leaves)
            if any(claim.outranks(other, claim.price) for other in leaves):
                yield claim
                yield Claim(state, job, "inQuotaReclaim", trial.now_ms, leaves, moves_anyone=True)
    elif rule == "preempt":
        state.backlog.sync()
        if leaf in running and state.jobs[running[leaf][-1] & ID_MASK].priority < job.priority:
            yield Claim(state, job, rule, trial.now_ms, [leaf])


def _is_damped(state: State, job: Job) -> bool:
    """Evictions can only go on for ever if some job is in turn a victim and a taker, so that is rationed."""
    return job.id in state.ousted and state.rebounds.get(job.id, 0) >= _MOST_REBOUNDS


def _has_room_in_total(state: State, job: Job) -> bool:
    room = _room_in_total(state)
    return all(amount <= room[column] for column, amount in step_price(state, job))


def _room_in_total(state: State) -> list[int]:
    """Moves free nothing, unless some replica could be charged less elsewhere."""
    layout = state.layout
    if layout.unusable or any(not layout.fit(shape).uniform for shape in state.shapes.values()):
        return [UNBOUNDED] * len(layout.capacity)
    tops = state.tree.root.children
    return [whole - sum(queue.allocated[column] for queue in tops) for column, whole in enumerate(layout.capacity)]


def _decision(job: Job, rule: Rule, outcome: Outcome, lifts: tuple[int, ...]) -> Decision:
    victims = tuple(
        Victim(
            unit.job.id, tuple((each.replica, each.node.name) for each in unit.allocations), tuple(map(seat_of, new))
        )
        for unit, new in outcome.disturbed.items()
    )
    return Decision(rule if victims else "allocate", job.id, tuple(map(seat_of, outcome.started)), victims, lifts)
