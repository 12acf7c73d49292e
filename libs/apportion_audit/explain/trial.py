"""Asking the real scheduler whether a pending job would start after some change."""

from msgspec.structs import replace

from apportion.words import some
from apportion_engine import Decision, Job, State, WhatIf, as_added, changes

Tried = tuple[str, str | None]
"""A change in words, and how the job would start after it, which is None if it would not."""


class Trial:
    """`with_job` replaces the job in the state. So try it last: `job` is no longer part of the state then."""

    def __init__(self, state: State, job: Job, now_ms: int) -> None:
        self.state, self.job, self.now_ms = state, job, now_ms
        self.settings, self._added = state.settings, as_added(job)

    def with_settings(self, settings: changes.Configured) -> str | None:
        self.state.apply(settings)
        how = self.how_it_starts()
        self.state.apply(self.settings)
        return how

    def with_job(self, **fields: object) -> str | None:
        added = replace(self._added, record=replace(self._added.record, **fields))
        for change in (changes.HoldLifted(added.id), changes.JobRemoved(added.id), added):
            self.state.apply(change)
        return self.how_it_starts()

    def how_it_starts(self, later_ms: int = 0) -> str | None:
        state, job = self.state, self.state.jobs[self._added.id]
        with WhatIf(state, self.now_ms + later_ms) as what_if:
            decision = what_if.start_first(job)
        return None if decision is None else self.how(decision)

    def how(self, decision: Decision) -> str:
        if decision.rule == "backfill":
            return "in room that is held for a later start"
        if decision.rule == "lend":
            return "in room that is held for another job, and be stopped when that can start"
        state, ways = self.state, []
        for verb, moves in (("evicting", False), ("moving", True)):
            if names := [state.jobs[it.job].name for it in decision.victims if bool(it.moves_to) == moves]:
                ways.append(f"{verb} {some(list(dict.fromkeys(names)))}")
        return f"by {' and '.join(ways)}" if ways else "on free resources"
