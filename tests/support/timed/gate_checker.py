"""Checks the gates of all the shards of a replay: dependencies, the turns of arrays, and pauses."""

from tests.support.checker.gates import Pipelines
from tests.support.checker.plan_checker import require


class GateChecker:
    """Each shard's checker tells it what happens. `shown` has the gate that the log has given each present job."""

    def __init__(self, cluster, counts):
        self.model, self.shown, self.cancelled_by_users = Pipelines(cluster), {}, set()
        self.checkers, self._counts = [], counts

    def added(self, name):
        self.shown.setdefault(name, None)

    def gated(self, name, reason):
        if self.shown[name] and not reason:
            self._counts[f"opened: {' '.join(self.shown[name].split()[:2])}"] += 1
        self.shown[name] = reason

    def is_gated(self, name):
        return bool(self.shown[name])

    def starts(self, name, what):
        """It gets an allocation, also by a move, or a hold."""
        model = self.model
        require(not model.waits(name) and not model.dooms(name), "dependency", f"{name} {what} too soon")
        require(name not in model.paused_by, "pause", f"{name} {what}, though it is paused")
        require(not self.shown[name], "explanation", f"{name} {what}, and is said to be gated")
        if (array := model.specs[name].get("of")) in model.parallel:
            others = (self._with_allocations() - {name}).intersection(model.members[array])
            require(len(others) < model.parallel[array], "parallel", f"{name} {what} beside {sorted(others)}")

    def finished(self, name, ending):
        model = self.model
        if ending.outcome == "cancelled" and name not in self.cancelled_by_users:
            require(model.dooms(name), "dependency", f"{name} is cancelled, though it could still start")
            require(ending.reason in model.dooms(name), "explanation", f"{name} is cancelled: {ending.reason}")
            self._counts["cancelled by a dependency"] += 1
        model.outcomes[name] = ending.outcome
        model.paused_by.pop(name, None)
        del self.shown[name]

    def at_rest(self):
        model = self.model
        for name, shown in self.shown.items():
            require(not model.dooms(name), "dependency", f"{name} can never start, and is not cancelled")
            paused, waits = model.why_paused(name), model.waits(name)
            require(shown or not paused, "pause", f"{name} is paused, and has no gate")
            require(shown or not waits, "dependency", f"{name} has no gate, though {waits}")
            true = {paused} if paused else waits or {None, model.why_not_its_turn(name)}
            require(shown in true, "explanation", f"{name} is said to be {shown!r}")
        for array, parallel in model.parallel.items():
            present, busy = [it for it in model.members[array] if it in self.shown], self._with_allocations()
            turns = sum(not self.shown[it] or it in busy for it in present)
            require(turns <= parallel, "parallel", f"{turns} jobs of {array} have a turn")
            if in_line := [it for it in present if self.shown[it] == model.why_not_its_turn(it)]:
                require(turns == parallel, "parallel", f"{in_line[0]} waits, though a turn is free")
                require(busy.isdisjoint(in_line), "explanation", f"a job of {array} runs, and is said to wait")
                self._counts["moments with a line for turns"] += 1

    def _with_allocations(self):
        return {each.job for checker in self.checkers for each in checker.attempts.values()}
