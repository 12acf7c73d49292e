"""Follows a run decision by decision, and raises ViolationError at the first broken invariant."""

from collections import Counter

from tests.support.checker import search
from tests.support.checker.room import Room, could_ever_run
from tests.support.checker.rules import Rules
from tests.support.checker.shares import Shares
from tests.support.checker.world import RESOURCES, World, charge_of, within


class ViolationError(AssertionError):
    def __init__(self, invariant, what):
        super().__init__(f"{invariant}: {what}")
        self.invariant = invariant


def require(condition, invariant, what):
    if not condition:
        raise ViolationError(invariant, what)


class Judge:
    def __init__(self, cluster):
        self.world = World(cluster)
        self.possible = could_ever_run(self.world)
        self.counts = Counter()

    def shares(self):
        return Shares(self.world, self.possible)

    def follow(self, decisions):
        """One plan. The shares of its start hold for all of it."""
        shares = self.shares() if any(decision.victims for decision in decisions) else None
        for decision in decisions:
            job = self.world.jobs[decision.job]
            if decision.rule == "brokenGang":
                self._release(job)
            else:
                self._step(job, decision, shares)
            self.counts[decision.rule] += 1

    def _release(self, job):
        require(0 < len(self.world.replicas_of(job)) < job.minimum, "gang", f"{job.name} was not broken")
        self.world.running = [each for each in self.world.running if each.job is not job]

    def _step(self, job, decision, shares):
        world = self.world
        require(len(decision.placements) == world.step_of(job) > 0, "gang", f"{job.name} did not take one whole step")
        units = [self._unit(victim) for victim in decision.victims]
        gone = {each for unit in units for each in unit}
        stays = [each for each in world.running if each not in gone]
        room, taken = Room(world, stays), {each.number for each in world.replicas_of(job)}
        numbers = [number for number in range(job.replicas) if number not in taken]
        started = [self._start(room, job, *pair) for pair in zip(numbers, decision.placements, strict=False)]
        step, lost, moved = charge_of(started), [], []
        for unit, victim in zip(units, decision.victims, strict=True):
            (moved if victim.moves_to else lost).append(unit)
            require(len(victim.moves_to) in (0, len(unit)), "gang", "part of a unit moved")
            started += [
                self._start(room, e.job, e.number, seat) for e, seat in zip(unit, victim.moves_to, strict=False)
            ]
        if units:
            self._judge_victims(Rules(world, shares, job, decision.rule), step, lost, moved)
        world.running = stays + started

    def _unit(self, victim):
        job = self.world.jobs[victim.job]
        running = {(each.number, each.node.name): each for each in self.world.replicas_of(job)}
        require(running.keys() >= set(victim.replicas), "futile eviction", f"{job.name} does not run there")
        whole = min(job.minimum, len(running))
        sizes = (1, whole) if len(running) > job.minimum else (whole,)
        require(len(victim.replicas) in sizes, "gang", f"that is no unit of {job.name}")
        return tuple(running[pair] for pair in victim.replicas)

    def _start(self, room, job, number, seat):
        node = self.world.nodes[seat.node]
        cost = job.cost_on(node, seat.pooled)
        require((node, cost) in job.options, "futile eviction", f"{job.name} may not run on {node.name}")
        has_room = room.has_amounts(node, cost) and room.has_devices(node, cost, seat.gpus)
        require(has_room, "capacity", f"{job.name} overbooks {node.name}")
        require(room.admits(job, cost.charge), "quota", f"{job.name} passes a bound of its queues")
        replica = self.world.replica(job, number, node, seat.gpus, cost)
        room.enter(replica)
        return replica

    def _judge_victims(self, rules, step, lost, moved):
        name = rules.job.name
        require(not search.breaks_a_gang(self.world, lost), "gang", f"{name} leaves a gang below its minimum")
        objection = rules.objection(step, lost, moved)
        require(not objection, "entitlement", f"{rules.rule} for {name}: {objection}")
        for unit in lost if self.world.mode == "disabled" else ():
            # Above its limit, a branch is above its entitlement whatever its quota, so the rules make it liable.
            if pair := rules.branches(unit[0].job):
                safe = within(rules.held[pair[1]], map(min, pair[1].quota, pair[1].limit))
                require(not safe, "entitlement", f"{pair[1].name} lost work within its quota")
        spare = search.needless_victim(rules, lost, moved)
        require(not spare, "over-eviction", f"{name} could do without {spare and spare[0].job.name}")
        self.counts.update({"lost units": len(lost), "moved units": len(moved)})

    def conclude(self, places, queues):
        """`places` has each job's (node, devices) by replica, and `queues` each one's allocation and fair share."""
        world, shares, room = self.world, self.shares(), Room(self.world, self.world.running)
        for job in world.jobs:
            runs = {each.number: (each.node.name, each.gpus) for each in world.replicas_of(job)}
            require(runs == places[job.name], "books", f"{job.name} does not run where it was put")
            require(not 0 < len(runs) < job.minimum, "gang", f"{job.name} is left below its minimum")
            step = world.step_of(job) if job in self.possible else 0
            waits_in_vain = step and room.count(job, step) == step and room.can_seat([job] * step)
            require(not waits_in_vain, "starvation", f"{job.name} waits, though it fits")
        for queue in world.queues.values():
            allocated, fair = ([each.get(name, 0) for name in RESOURCES] for each in queues[queue.name])
            require(allocated == room.held[queue], "books", f"{queue.name} is booked at {allocated}")
            require(fair == shares.fair[queue], "shares", f"{queue.name} has {fair}, not {shares.fair[queue]}")
            require(min(fair) >= 0 and within(fair, shares.want[queue]), "shares", f"{queue.name} is out of bounds")
        families = [(world.tops, shares.pot), *((q.children, shares.fair[q]) for q in world.queues.values())]
        for siblings, pot in families:
            for r, most in enumerate(pot):
                fits = sum(shares.fair[queue][r] for queue in siblings) <= most
                require(fits or shares.is_oversold(siblings, r, most), "shares", "siblings get more than their parent")

    def missed(self):
        """The waiting jobs that some legal eviction would start, each with that eviction."""
        shares = self.shares()
        waiting = (job for job in self.world.jobs if job in self.possible and self.world.step_of(job))
        return {job.name: way for job in waiting if (way := search.legal_way(self.world, shares, job))}
