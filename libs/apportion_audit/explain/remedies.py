"""What would start a pending job.

A change is named only if it works. Each candidate, such as a higher quota or a lower minReplicas, is applied to the
survey's state, and the real scheduler is asked whether the job would then start. What only an admin can change is
tried only for an admin.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from apportion.words import some
from apportion_audit.explain.admin_changes import AdminChanges
from apportion_audit.explain.own_changes import OwnChanges
from apportion_audit.explain.teammates import binding_caps, what_frees
from apportion_audit.explain.trial import Trial, Tried
from apportion_audit.survey import Survey
from apportion_engine import Job, State, WhatIf

_FAILING = (
    "Fix what makes it fail, and submit it again. After three failures in a row, a job waits for free room and evicts "
    "nobody, until an attempt runs for ten minutes."
)
_AWAITS_ENDS = "No action needed: time limits free its room about as soon as it could start {}."
_IS_PATIENT = "No action needed: unless room comes free first, it starts {}, once its wait outweighs the work lost."
_DAMPED = "Wait. It was in a loop of evictions, so for a while it takes only free room."
# By obstacle: the advice for the job's user, and for an admin.
_WITHOUT_REMEDY: dict[str | None, tuple[str, str]] = {
    "tooLarge": ("It would not fit even the empty shard, so change its request.", "Add nodes that it can use."),
    "bounds": (
        "It needs both room within its queue's limit or quota, and free resources on the nodes. "
        "Ask for less, or wait for other jobs to end.",
        "",
    ),
}
_WAIT = "It has to wait for other jobs to end.", "Add nodes."


class Remedy(NamedTuple):
    text: str
    needs_admin: bool = False


class RemedyFinder:
    """`remedies` changes the state."""

    def __init__(self, survey: Survey, state: State, job: Job) -> None:
        self._survey, self._state, self._job, self._now_ms = survey, state, job, survey.now_ms
        self._trial = Trial(state, job, survey.now_ms)
        self.starts_now = self._trial.how_it_starts()

    def remedies(self, is_certain: bool) -> list[Remedy]:
        state, job = self._state, self._job
        if how := self.starts_now:
            verdict = "No action needed:" if is_certain else "By what is modelled,"
            return [Remedy(f"{verdict} it can start now, {how}, unless a job ahead of it gets there first.")]
        with WhatIf(state, self._now_ms) as what_if:
            obstacle, postponed = what_if.obstacle(job), what_if.postponed(job)
        if postponed:
            advice = _AWAITS_ENDS if postponed.for_known_ends else _IS_PATIENT
            return [Remedy(advice.format(self._trial.how(postponed.decision)))]
        # Nothing is tried for these two, since any change would seem to help by clearing the job's record.
        if obstacle == "failing" or state.damping.denies_victims(job.id, self._now_ms):
            return [Remedy(_FAILING if obstacle == "failing" else _DAMPED)]
        found = list(self._other_shards() if obstacle == "tooLarge" else self._without_a_change())
        own, admin = OwnChanges(self._survey, self._trial), AdminChanges(self._survey, self._trial)
        found += _that_work(own.waits())
        zeroed = None if obstacle else admin.zeroed_quotas()
        found += _that_work(admin.tried(), needs_admin=True) if self._survey.is_for_an_admin else ()
        found += _that_work(own.submissions())
        if found:
            return found
        advice, for_admins = _WITHOUT_REMEDY.get(obstacle, _WAIT)
        if zeroed:
            for_admins += f" So that siblings share by weight, set `quota: 0` for {zeroed[0]}."
        what = "the job or its queue" if self._survey.is_for_an_admin else "the job"
        return [
            Remedy(advice if obstacle == "tooLarge" else f"No single change to {what} would start it. {advice}"),
            *[Remedy(for_admins, True)] * bool(for_admins),
        ]

    def _without_a_change(self) -> Iterator[Remedy]:
        state, job = self._state, self._job
        if (hold := state.holds.get(job)) and hold.start_ms is not None:
            yield Remedy("No action needed: room is held for it, and time limits say when that is free.")
        for cap, needed in binding_caps(state, job).items():
            yield Remedy(what_frees(state, job, cap, needed))

    def _other_shards(self) -> Iterator[Remedy]:
        """Those whose nodes it fits. A submitter is told only of queues that their credential allows."""
        job, reader = self._job, self._survey.reader
        for name, it in self._survey.states.items():
            if it is self._state or not it.layout.fit(job.shape).could_ever_fit(job.increment):
                continue
            leaves = [leaf.name for leaf in it.tree.root.leaves() if reader.may_use(each.name for each in leaf.path)]
            if self._survey.is_for_an_admin:
                yield Remedy(f"Submit it to a queue of shard {name}, whose nodes it fits.")
            elif leaves:
                yield Remedy(f"Submit it to a queue of shard {name}, whose nodes it fits. You may use {some(leaves)}.")


def _that_work(tried: Iterable[Tried], needs_admin: bool = False) -> list[Remedy]:
    return [Remedy(f"{change}: it would start {how}.", needs_admin) for change, how in tried if how]
