"""Follows the engine's plans decision by decision, and raises ViolationError at the first broken invariant."""

from collections import Counter

from tests.support.checker import search
from tests.support.checker.cheapest import cheaper_scenario
from tests.support.checker.gpu_classes import has_quota_for, rules_of
from tests.support.checker.known_ends import may_wait_for_ends, must_wait_for_ends
from tests.support.checker.occupancy import Occupancy, could_ever_run
from tests.support.checker.reservations import is_at_risk, is_closed, is_forbidden
from tests.support.checker.shard_model import GPU, RESOURCES, ShardModel, charge_of, within
from tests.support.checker.shares import Shares
from tests.support.checker.times import loss_of


class ViolationError(AssertionError):
    def __init__(self, invariant, what):
        super().__init__(f"{invariant}: {what}")
        self.invariant = invariant


def require(condition, invariant, what):
    if not condition:
        raise ViolationError(invariant, what)


class PlanChecker:
    """`possible` are the jobs without a gate whose minimum would fit the empty shard. `counts` is what it has seen."""

    allows_needless_victims = False
    """If so they are only counted, so that a test can bound their rate."""

    looks_for_cheaper_victims = False
    """If so, it counts the decisions that lose work, and those for which other victims would have lost less."""

    checks_known_ends = True

    def __init__(self, cluster, allows_needless_victims=False):
        self.model, self.allows_needless_victims = ShardModel(cluster), allows_needless_victims
        self.possible = {job for job in could_ever_run(self.model) if not job.gate}
        self.counts = Counter()
        self._clear_reserved_nodes()

    def shares(self):
        return Shares(self.model, self.possible)

    def follow(self, decisions):
        """Check one plan, and apply it to the model. The shares from before the plan apply to all of it."""
        shares = self.shares() if any(decision.victims for decision in decisions) else None
        for decision in decisions:
            job = self.model.jobs[decision.job]
            if decision.rule == "brokenGang":
                self._stop_broken_gang(job)
            else:
                self._start_increment(job, decision, shares)
            self.counts[decision.rule] += 1

    def check_at_rest(self, placements, queues):
        """Compare the engine's final state with the model, and check that nothing waits in vain.

        `placements` has each job's (node, devices) by replica, and `queues` has each queue's usage and fair share.
        Under (queue, class) it has those two of the class's GPUs.
        """
        model, shares, occupancy = self.model, self.shares(), Occupancy(self.model, self.model.running)
        for job in model.jobs:
            runs = {each.number: (each.node.name, each.gpus) for each in model.replicas_of(job)}
            require(runs == placements.get(job.name, {}), "books", f"{job.name} does not run where it was placed")
            require(not 0 < len(runs) < job.minimum, "gang", f"{job.name} is left below its minimum")
            increment = model.increment_of(job) if job in self.possible else 0
            fits = increment and occupancy.count(job, increment) == increment and occupancy.can_place([job] * increment)
            require(not fits, "starvation", f"{job.name} waits, though it fits")
        for queue in model.queues.values():
            usage, fair = ([each.get(name, 0) for name in RESOURCES] for each in queues[queue.name])
            require(usage == occupancy.usage[queue], "books", f"{queue.name} is charged {usage}")
            require(fair == shares.fair[queue], "shares", f"{queue.name} has {fair}, not {shares.fair[queue]}")
            require(min(fair) >= 0 and within(fair, shares.demand[queue]), "shares", f"{queue.name} is out of bounds")
        for name in model.classes:
            of_class = shares.in_class(name)
            for queue, it in ((queue, of_class.model.copy_of[queue]) for queue in model.queues.values()):
                expected = occupancy.in_class[queue, name], of_class.fair[it][GPU]
                require(
                    queues[queue.name, name] == expected, "shares", f"{queue.name} should have {expected} of {name}"
                )
        families = [(model.roots, shares.total), *((q.children, shares.fair[q]) for q in model.queues.values())]
        for siblings, of_parent in families:
            for r, total in enumerate(of_parent):
                fits = sum(shares.fair[queue][r] for queue in siblings) <= total
                require(fits or shares.is_oversold(siblings, r, total), "shares", "siblings get more than their parent")

    def missed(self, node_by_node=False):
        """The pending jobs that some legal scenario would start, each with that scenario."""
        model, shares = self.model, self.shares()
        pending = (job for job in model.jobs if job in self.possible and model.increment_of(job))
        pending = (job for job in pending if not may_wait_for_ends(model, job))
        return {job.name: it for job in pending if (it := search.legal_scenario(model, shares, job, node_by_node))}

    def _clear_reserved_nodes(self):
        """Others' work stops before any plan, and with it the rest of each gang that this breaks."""
        model = self.model
        stopped = {each for each in model.running if is_forbidden(model, each.job, each.node)}
        model.running = [each for each in model.running if each not in stopped]
        broken = {each.job for each in stopped if len(model.replicas_of(each.job)) < each.job.minimum}
        model.running = [each for each in model.running if each.job not in broken]
        self.counts["reservation"] += len(stopped)

    def _stop_broken_gang(self, job):
        require(0 < len(self.model.replicas_of(job)) < job.minimum, "gang", f"{job.name} was not broken")
        self.model.running = [each for each in self.model.running if each.job is not job]

    def _start_increment(self, job, decision, shares):
        model = self.model
        require(not job.gate, "gate", f"{job.name} starts, though it is {job.gate}")
        require(
            len(decision.placements) == model.increment_of(job) > 0, "gang", f"{job.name} starts no whole increment"
        )
        groups = [self._victim_group(victim) for victim in decision.victims]
        if not groups and any(is_at_risk(model, job, model.nodes[it.node]) for it in decision.placements):
            check_last_resort(model, Occupancy(model, model.running), job, len(decision.placements))
            self.counts["starts before a reservation"] += 1
        if shares is None:  # A plan with victims serves jobs by the rules that they need, and not only in order.
            self._check_turn(job)
            self._check_class(job, [model.nodes[it.node] for it in decision.placements])
        gone = {each for group in groups for each in group}
        stays = [each for each in model.running if each not in gone]
        occupancy, taken = Occupancy(model, stays), {each.number for each in model.replicas_of(job)}
        numbers = [number for number in range(job.replicas) if number not in taken]
        started = [self._start(occupancy, job, *pair) for pair in zip(numbers, decision.placements, strict=False)]
        charge, evicted, moved = charge_of(started), [], []
        for group, victim in zip(groups, decision.victims, strict=True):
            (moved if victim.moves_to else evicted).append(group)
            require(len(victim.moves_to) in (0, len(group)), "gang", "only part of a victim group is moved")
            for each, placement in zip(group, victim.moves_to, strict=False):
                started.append(self._start(occupancy, each.job, each.number, placement))
            classes = model.classes_of((*group, *started[len(started) - len(victim.moves_to) :]))
            require(not victim.moves_to or len(classes) < 2, "entitlement", "a move changes the class of GPU")
        if groups:
            on_its_class = all(
                decision.gpu_class in (None, each.node.gpu_class) for each in started[: len(decision.placements)]
            )
            require(on_its_class, "entitlement", f"{job.name} claims one class, and takes another")
            self.counts["claims in a class"] += bool(decision.gpu_class)
            self._check_victims(rules_of(model, shares, job, decision.rule, decision.gpu_class), charge, evicted, moved)
        model.running = stays + started

    def _check_turn(self, job):
        model, rivals = self.model, [it for it in self.possible if it.queue is job.queue and it.user != job.user]
        rivals = [it for it in rivals if it.priority == job.priority and not model.replicas_of(it)]
        if rivals and not model.half_life:
            occupancy = Occupancy(model, model.running)
            for rival in rivals:
                holds_less = occupancy.of_user[job.queue, rival.user, GPU] < occupancy.of_user[job.queue, job.user, GPU]
                is_passed = holds_less and not 0 < len(model.replicas_of(job)) < job.minimum
                require(
                    not (is_passed and occupancy.can_place([rival] * rival.minimum)),
                    "turns",
                    f"{job.name} passes {rival.name}",
                )
            self.counts["turns"] += 1

    def _check_class(self, job, nodes):
        model, gpus = self.model, job.estimate[GPU] * len(nodes)
        if not (model.classes and job.wants_gpus) or model.reservations:
            return
        occupancy = Occupancy(model, model.running)
        with_quota = {it for it in model.classes if has_quota_for(occupancy, job, it, gpus)}
        for name in with_quota if not with_quota >= {node.gpu_class for node in nodes} else ():
            occupancy.only_class = name
            require(
                not occupancy.can_place([job] * len(nodes)), "best right", f"{job.name} fits in its quota of {name}"
            )
        self.counts["starts within the quota of a class"] += not with_quota.isdisjoint(it.gpu_class for it in nodes)

    def _victim_group(self, victim):
        job = self.model.jobs[victim.job]
        running = {(each.number, each.node.name): each for each in self.model.replicas_of(job)}
        require(running.keys() >= set(victim.replicas), "futile eviction", f"{job.name} does not run there")
        whole = min(job.minimum, len(running))
        sizes = (1, whole) if len(running) > job.minimum else (whole,)
        require(len(victim.replicas) in sizes, "gang", f"those replicas are no victim group of {job.name}")
        return tuple(running[pair] for pair in victim.replicas)

    def _start(self, occupancy, job, number, placement):
        node = self.model.nodes[placement.node]
        footprint = job.footprint_on(node, placement.pooled)
        require((node, footprint) in job.options, "futile eviction", f"{job.name} may not run on {node.name}")
        require(not is_closed(self.model, job, node), "reservation", f"{node.name} is closed to {job.name}")
        fits = occupancy.has_amounts(node, footprint) and occupancy.has_devices(node, footprint, placement.gpus)
        require(fits, "capacity", f"{job.name} overbooks {node.name}")
        require(occupancy.admits(job, node, footprint), "quota", f"{job.name} exceeds a limit or quota of its queues")
        replica = self.model.replica(job, number, node, placement.gpus, footprint)
        occupancy.add(replica)
        return replica

    def _check_victims(self, rules, charge, evicted, moved):
        name = rules.job.name
        require(not search.breaks_a_gang(self.model, evicted), "gang", f"{name} leaves a gang below its minimum")
        objection = rules.objection(charge, evicted, moved)
        require(not objection, "entitlement", f"{rules.rule} for {name}: {objection}")
        for group in evicted if self.model.mode == "disabled" else ():
            if pair := rules.subtrees(group[0].job):
                # A subtree above its limit is above its entitlement whatever its quota, so it may be reclaimed from.
                is_protected = is_within_every_quota(rules.occupancy, pair[1], group)
                require(not is_protected, "entitlement", f"{pair[1].name} loses a job within its quota")
        if spare := search.needless_victim(rules, evicted, moved):
            require(self.allows_needless_victims, "over-eviction", f"{name} does not need {spare[0].job.name}")
            self.counts["needless victim"] += 1
        self.counts.update({"decisions with victims": 1, "evicted groups": len(evicted), "moved groups": len(moved)})
        self._check_cost(rules, evicted, moved)

    def _check_cost(self, rules, evicted, moved):
        job, victims = rules.job, [each for group in (*evicted, *moved) for each in group]
        if self.checks_known_ends and not 0 < len(self.model.replicas_of(job)) < job.minimum:
            must_wait = must_wait_for_ends(self.model, job, victims)
            require(not must_wait, "lost work", f"{job.name} has victims, though known ends make room as soon")
        self.counts["shrinks"] += rules.rule == "preempt" and any(it.job.priority == job.priority for it in victims)
        self.counts["moves that lose work"] += bool(loss_of(*moved))
        if self.looks_for_cheaper_victims and loss_of(victims) and search.is_small(self.model):
            self.counts["decisions that lose work"] += 1
            self.counts["cheaper victims"] += bool(cheaper_scenario(rules, evicted, moved))


def is_within_every_quota(occupancy, queue, replicas):
    """With classes, a quota of theirs protects these replicas, and the quota of `gpu` alone does not."""
    classes = {each.node.gpu_class for each in replicas if each.footprint.charge[GPU]}
    in_class = [
        occupancy.in_class[queue, it] <= min(queue.class_quota[it], queue.class_limit[it])
        for it in classes & queue.class_quota.keys()
    ]
    if classes and classes <= queue.classes_with_terms and all(each.footprint.charge[GPU] for each in replicas):
        return all(in_class)
    has_class_nodes = any(each.node.gpu_class in queue.class_quota for each in replicas)
    return not has_class_nodes and within(occupancy.usage[queue], map(min, queue.quota, queue.limit))


def check_last_resort(model, occupancy, job, increment):
    """For a job that starts where a reservation may stop it."""
    fits = occupancy.can_place([job] * increment, lambda new: not any(is_at_risk(model, job, it.node) for it in new))
    require(not fits, "reservation", f"{job.name} starts where it may be stopped, though it fits elsewhere")
