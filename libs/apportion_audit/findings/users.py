"""The findings about users who are starved within a leaf.

Users take turns only when room comes free, so one who came first with long jobs keeps a teammate waiting.

The *equal part* divides the GPUs that the leaf uses among its users, and gives nobody more than they ask for. With 8
GPUs in use, of which cat wants 2, and ann and bob want many, it is 3. A user is starved who holds less than that, has
a job that could run, and would take their turn before a teammate who holds more than that, rounded up to a whole GPU.
So with 5 and 4 of 9 GPUs nobody is starved.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import timedelta
from itertools import count, islice, takewhile

from apportion.amounts import GPU, MILLI, plain
from apportion.words import counted, some
from apportion_audit.demand import WaitingGroup, waiting_groups
from apportion_audit.fairness import equal_part
from apportion_audit.report import Holder, StarvedUser
from apportion_audit.survey import Survey
from apportion_audit.wording import gpus, number, span
from apportion_engine import GPU_COLUMN, Job, Node, Queue, WhatIf, turn_of_user

_MAX_HOLDERS = 10
_MAX_DRY_RUNS = 50  # In a shard. The jobs beyond those are taken to wait on.


def starved_user_findings(survey: Survey, shard: str) -> list[StarvedUser]:
    if (state := survey.states.get(shard)) is None:
        return []
    shared = [it for it in state.tree.top_down if not it.children and len(it.users) > 1 and it.allocated[GPU_COLUMN]]
    if not shared:
        return []
    with WhatIf(state, survey.now_ms) as what_if:
        dry_runs = count()
        return [it for leaf in shared for it in _Team(survey, what_if, leaf, dry_runs).findings(shard)]


class _Team:
    def __init__(self, survey: Survey, what_if: WhatIf, leaf: Queue, dry_runs: Iterator[int]) -> None:
        self._survey, self._what_if, self._leaf, self._dry_runs = survey, what_if, leaf, dry_runs
        self._state = state = what_if.state
        self._nodes = defaultdict[str, set[Node]](set)
        for each in (it for it in state.running[leaf] if it.footprint.gpu):
            self._nodes[each.job.record.user].add(each.node)
        self._held = {user: load.allocated[GPU_COLUMN] for user, load in leaf.users.items()}
        self._waiting = defaultdict[str, list[WaitingGroup]](list)
        for it in waiting_groups(state, leaf):
            if it.gpus and it.could_ever_fit and self._is_within_bounds(it.job):
                self._waiting[it.job.record.user].append(it)
        self._demands = {
            user: has + sum(it.gpus for it in self._waiting.get(user, ())) for user, has in self._held.items()
        }
        self._part = equal_part(leaf.allocated[GPU_COLUMN], self._demands.values())
        self._by_size = sorted(self._held, key=lambda user: (-self._held[user], user))

    def findings(self, shard: str) -> Iterator[StarvedUser]:
        by_kind: dict[object, list[str]] = {}  # Equal jobs of different users have the same teammates in their way.
        for user in (it for it in self._waiting if self._held[it] < max(self._part, 1)):
            turn = turn_of_user(self._state, self._leaf, user)
            for job in sorted((it.job for it in self._waiting[user]), key=self._state.waits_since_ms):
                if (kind := job.key._replace(user="")) not in by_kind:
                    by_kind[kind] = self._in_its_way(job)
                holders = [it for it in by_kind[kind] if turn_of_user(self._state, self._leaf, it) > turn]
                if holders:
                    yield self._finding(shard, job, holders)
                    break

    def _is_within_bounds(self, job: Job) -> bool:
        """Whether it would be admitted if its teammates ran nothing."""
        estimate, only_class = self._state.layout.estimate(job), job.shape.only_class
        in_class = self._leaf.by_class.get(only_class or "", self._leaf).path
        return all(
            amount <= queue.limit[column] and (job.record.preemptible or amount <= queue.for_non_preemptible[column])
            for queue in (*self._leaf.path, *in_class)
            for column, amount in estimate
        )

    def _in_its_way(self, job: Job) -> list[str]:
        """The users over the equal part whose GPUs keep it waiting: on nodes that it could use, or in its bounds."""
        fit = self._state.layout.fit(job.shape)
        step = min(fit.estimate_by_name[GPU], MILLI)
        rounded_up = -(-max(self._part, 1) // step) * step
        if self._held[self._by_size[0]] <= rounded_up or (obstacle := self._what_if.obstacle(job)) == "failing":
            return []
        if next(self._dry_runs) < _MAX_DRY_RUNS and self._what_if.could_start(job):
            return []
        over = takewhile(lambda user: self._held[user] > rounded_up, self._by_size)
        there = (user for user in over if obstacle == "bounds" or any(map(fit.options_on, self._nodes[user])))
        return list(islice(there, _MAX_HOLDERS))

    def _finding(self, shard: str, job: Job, holders: list[str]) -> StarvedUser:
        user, leaf, held, survey = job.record.user, self._leaf, self._held, self._survey
        wait = timedelta(milliseconds=max(survey.now_ms - self._state.waits_since_ms(job), 0)) if survey.at else None
        waits = "waits" if wait is None else f"has waited {span(wait)}"
        theirs = some([f"{it} holds {number(held[it])} in {counted(leaf.users[it].running, 'job')}" for it in holders])
        priority = max((it.job.record.priority for each in holders for it in self._waiting.get(each, ())), default=None)
        is_outranked = priority is not None and priority > job.record.priority
        return StarvedUser(
            shard=shard,
            message=f"{user} {waits} in {leaf.name} with {number(held[user])} of its "
            f"{gpus(leaf.allocated[GPU_COLUMN])}, while {theirs}. "
            f"With an equal part, {user} would have {number(min(self._part, self._demands[user]))}.",
            details=[
                f"Job {job.name} has priority {job.record.priority}, so their waiting jobs of {priority} go first."
                if is_outranked
                else f"Job {job.name} goes before theirs when room comes free, but no job is stopped for a turn."
            ],
            suggestion=self._suggestion(held[holders[0]], is_outranked),
            queue=leaf.name,
            user=user,
            job=job.name,
            allocated=plain(GPU, held[user]),
            equal_part=plain(GPU, self._part),
            waited_seconds=None if wait is None else wait.total_seconds(),
            holders=[Holder(user=it, gpus=plain(GPU, held[it])) for it in holders],
        )

    def _suggestion(self, most_held: int, is_outranked: bool) -> str:
        name, cap = self._leaf.name, next((it for it in self._leaf.user_caps if it.column == GPU_COLUMN), None)
        if cap and cap.most < most_held:
            first = f"The perUser cap of {gpus(cap.most)} stops no job that ran before it was set"
        elif cap:
            first = f"Lower the perUser cap of {cap.queue.name}, which is {gpus(cap.most)}"
        else:
            first = f"Cap what one user may hold in {name}, with `perUser: {{resources: {{gpu: N}}}}`"
        priorities = " A maxPriority keeps users from outranking each other." * is_outranked
        lower = " lower" * any(it.spec.max_time_limit_ms for it in self._leaf.path)
        return f"{first}. A{lower} maxTimeLimit on {name} makes room come free sooner.{priorities}"
