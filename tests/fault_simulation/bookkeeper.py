"""Follows what the ledger commits, step by step and in books of its own, and judges each step.

Of a change it reads who, where and when. How an attempt ended it reads from the tables.
"""

from collections import Counter, namedtuple

from apportion_engine import changes
from tests.fault_simulation.books import Attempt, Books, Entry
from tests.support.checker import search
from tests.support.checker.rules import Rules
from tests.support.checker.world import RESOURCES, SCALES, charge_of, within

PlanBegins = namedtuple("PlanBegins", "decisions")
Taken = namedtuple("Taken", "decision")
# An apply or a delete. `busy` are the queues that it submits to, and `gone` the jobs that it deletes.
Edit = namedtuple("Edit", "shards queues deleted busy gone is_refused")


class Bookkeeper:
    def __init__(self, workload, tables, hold_to):
        self.books, self._workload, self._tables, self._hold_to = Books(), workload, tables, hold_to
        self.on_placed = lambda attempt: None
        self._built_as = {node["name"]: node for node in workload.nodes}
        self._shares, self._decision, self._evictions = None, None, Counter()

    def restart(self, epoch):
        """Drop what a new ledger does not restore, as docs/architecture.md lists it."""
        books = self.books
        books.head, books.holds = (epoch, 0), {}
        for entry in books.entries.values():
            entry.is_paused, entry.down_ms, entry.strikes = False, float("-inf"), 0
        for attempt in books.among("overdue"):
            attempt.phase = "stopping"
        self._evictions.clear()

    def follow(self, notes, batch, now_ms):
        """`notes` are a batch's changes, with the plans and commands that made them in between."""
        books = self.books
        books.now_ms, books.head = now_ms, (books.head[0], books.head[1] + bool(batch.changes))
        self._launched, self._unreserved, self._excused = {}, {}, set()
        self._has_upset = bool(batch.nodes or batch.queues or batch.shards)
        for note in notes:
            self._enter(note)
        for entry in self._unreserved:
            is_excused = self._has_upset or entry in self._excused or entry.is_closed
            self._hold_to(is_excused, "loop", f"{entry.name} loses the room that was freed for it")
        for entry in self._launched:
            runs = len(books.among("live", "stopping", "overdue", of=entry))
            is_whole = entry in self._excused or self._has_upset or runs >= books.job(entry).minimum
            self._hold_to(is_whole, "gang", f"{entry.name} starts with less than its minimum")
        if batch.queues or batch.new_jobs:
            self._check_stored_tree()

    def _enter(self, note):
        books = self.books
        match note:
            case PlanBegins():
                self._shares = books.judge().shares() if any(it.victims for it in note.decisions) else None
            case Taken():
                self._take(note.decision)
            case Edit():
                self._edit(note)
            case changes.JobAdded():
                books.entries[note.id] = Entry(self._workload.jobs[note.name])
            case changes.JobClosed():
                books.entries[note.job].is_closed = True
            case changes.JobRemoved():
                self._finish(note.job)
            case changes.Backoff():
                books.entries[note.job].is_paused = note.until_ms is not None
            case changes.Placed():
                self._place(note)
            case changes.Launched():
                self._launch(books.attempts[note.allocation])
            case changes.Stopping():
                attempt = books.attempts[note.allocation]
                self._hold_to(attempt.phase == "live", "loop", f"{attempt.entry.name} loses promised room")
                attempt.phase = "stopping"
                self._excused.add(attempt.entry)
            case changes.Overdue():
                books.attempts[note.allocation].phase, self._has_upset = "overdue", True
            case changes.Released():
                self._release(books.attempts.pop(note.allocation))
            case changes.HoldSet():
                entry = books.entries[note.job]
                books.holds[entry] = [self._attempt(0, entry, None, *place) for place in note.placements]
            case changes.HoldLifted():
                books.holds.pop(books.entries[note.job], None)
            case changes.NodeSet():
                sizes = {name: size // SCALES[RESOURCES.index(name)] for name, size in note.hardware.resources}
                found = {"resources": sizes, "cordoned": note.state != "ready", "state": note.state}
                books.nodes[note.name] = self._built_as[note.name] | found
                books.rearrange()
            case changes.NodeRemoved():
                del books.nodes[note.name]
                books.rearrange()
        if isinstance(note, _FROM_OUTSIDE):
            self._evictions.clear()

    def _attempt(self, id, entry, number, node, gpus, holding):
        cost = self.books.job(entry).cost_on(self.books.world.nodes[node], holding.pool is not None)
        return Attempt(id, entry, number, node, gpus, cost, "reserved", self.books.now_ms)

    def _place(self, placed):
        books, hold_to, entry = self.books, self._hold_to, self.books.entries[placed.job]
        attempt = self._attempt(placed.id, entry, placed.replica, placed.node, placed.gpus, placed.resources)
        job, node, cost, name = books.job(entry), books.world.nodes[placed.node], attempt.cost, entry.name
        hold_to(node.usable, "node", f"{name} is placed on {node.name}, which takes no work")
        hold_to((node, cost) in job.options, "futile eviction", f"{name} may not run on {node.name}")
        charged = tuple(self._tables.allocations[placed.id]["resources"].get(it, 0) for it in RESOURCES)
        hold_to(charged == cost.charge, "arithmetic", f"{name} is charged {charged}, not {cost.charge}")
        room = books.room("reserved", "live")
        hold_to(room.admits(job, cost.charge), "quota", f"{name} passes a bound of its queues")
        room = books.room("reserved", "live", "overdue") if books.among("overdue") else room
        hold_to(_fits(room, node, attempt), "capacity", f"{name} is promised room that is taken")
        others = [it.number for it in books.among("reserved", "live", of=entry)]
        is_new = not entry.is_closed and placed.replica not in (*others, *entry.done)
        hold_to(is_new, "duplicate run", f"replica {placed.replica} of {name} is placed again")
        if entry.strikes and self._decision.job == placed.job and self._decision.rule != "rebind":
            hold_to(books.now_ms >= entry.backs_off_until_ms, "poison job", f"{name} does not back off")
        books.attempts[placed.id] = attempt
        self.on_placed(attempt)
        if not placed.nominated:
            self._launch(attempt)

    def _launch(self, attempt):
        books, name, occupying = self.books, attempt.entry.name, ("live", "stopping", "overdue")
        fits = _fits(books.room(*occupying), books.world.nodes[attempt.node], attempt)
        self._hold_to(fits, "capacity", f"{name} is launched in occupied room")
        twins = [it for it in books.among(*occupying, of=attempt.entry) if it.number == attempt.number]
        self._hold_to(not twins, "duplicate run", f"a replica of {name} has two current attempts")
        attempt.phase, attempt.since_ms = "live", books.now_ms
        self._launched[attempt.entry] = None

    def _release(self, attempt):
        entry, row, now_ms = attempt.entry, self._tables.allocations[attempt.id], self.books.now_ms
        if attempt.phase == "reserved":
            self._unreserved[entry] = None
            return
        self._excused.add(entry)
        if row["outcome"] == "succeeded":
            entry.done.add(attempt.number)
        if row["outcome"] == "failed":
            entry.failures += 1
            if now_ms >= entry.backs_off_until_ms:
                entry.down_ms, entry.strikes = now_ms, entry.strikes + 1
        if attempt.phase != "stopping" or row["outcome"] == "succeeded":
            self._evictions.clear()

    def _finish(self, job):
        books = self.books
        entry, outcome = books.entries.pop(job), self._tables.jobs.get(job, {}).get("outcome", "cancelled")
        holds_room = entry in books.holds or any(it.entry is entry for it in books.attempts.values())
        self._hold_to(not holds_room, "books", f"{entry.name} ends while it holds room")
        if outcome == "succeeded":
            self._hold_to(not books.job(entry).replicas, "gang", f"{entry.name} succeeds with work left")
        if entry.failures and outcome != "cancelled":
            spent = entry.failures - entry.spec["retries"]
            self._hold_to(spent == 1 if outcome == "failed" else spent < 1, "poison job", f"{entry.name}'s retries")
        self._launched.pop(entry, None)

    def _take(self, decision):
        """Its placements are judged one by one. Only a plan that is up to date must have no needless victim."""
        books, entry, self._decision = self.books, self.books.entries[decision.job], decision
        if decision.rule in ("rebind", "brokenGang"):
            self._excused.add(entry)
        if decision.rule == "brokenGang":
            self._hold_to(books.is_broken(entry), "gang", f"{entry.name} is stopped as broken, and is whole")
            self._evictions.clear()
        elif decision.victims:
            is_whole = len(decision.placements) == books.step_of(entry) > 0
            self._hold_to(is_whole, "futile eviction", f"{entry.name} evicts for less than a whole step")
            self._check_victims(books.job(entry), decision)

    def _check_victims(self, job, decision):
        books, world, lost, moved = self.books, self.books.world, [], []
        world.running = list(map(books.replica, books.among("reserved", "live")))
        for victim in decision.victims:
            own = world.replicas_of(books.job(books.entries[victim.job]))
            unit = tuple(it for it in own if (it.number, it.node.name) in victim.replicas)
            (moved if victim.moves_to else lost).append(unit)
        self._hold_to(not search.breaks_a_gang(world, lost), "gang", f"{job.name} leaves a gang below its minimum")
        costs = (job.cost_on(world.nodes[seat.node], seat.pooled) for seat in decision.placements)
        step = charge_of(world.replica(job, None, None, (), cost) for cost in costs)
        rules = Rules(world, self._shares, job, decision.rule)
        objection = rules.objection(step, lost, moved)
        self._hold_to(not objection, "entitlement", f"{decision.rule} for {job.name}: {objection}")
        for loser in dict.fromkeys(unit[0].job for unit in lost):
            if world.mode == "disabled" and (pair := rules.branches(loser)):
                is_safe = within(rules.held[pair[1]], map(min, pair[1].quota, pair[1].limit))
                self._hold_to(not is_safe, "entitlement", f"{pair[1].name} loses work within its quota")
            self._evictions[job.name, loser.name] += 1
            is_answer = self._evictions[loser.name, job.name]
            self._hold_to(not is_answer, "loop", f"{job.name} and {loser.name} evict each other")

    def _edit(self, edit):
        books = self.books
        queues = {name: it for name, it in books.queues.items() if name not in edit.deleted}
        queues |= {it["name"]: it for it in edit.queues}
        busy = [*edit.busy, *(it.spec["queue"] for it in books.entries.values() if it.name not in edit.gone)]
        is_legal = books.queues.keys() >= set(edit.deleted) and is_sound(queues, busy)
        if not edit.gone:  # A delete of jobs may be refused because of one of them.
            self._hold_to(is_legal != edit.is_refused, "tree", f"{edit} is answered wrongly")
        if not edit.is_refused and (edit.shards or edit.queues or edit.deleted):
            books.shard, books.queues = (edit.shards or [books.shard])[0], queues
            books.rearrange()

    def _check_stored_tree(self):
        tables = self._tables
        stored = {name: row["spec"] for name, row in tables.queues.items()}
        busy = [job["queue"] for job in tables.jobs.values() if job.get("ended_ms") is None]
        parents = [{name: it.get("parent") for name, it in tree.items()} for tree in (stored, self.books.queues)]
        self._hold_to(is_sound(stored, busy) and parents[0] == parents[1], "tree", f"the tables hold {stored}")


_FROM_OUTSIDE = (
    changes.JobAdded
    | changes.JobClosed
    | changes.JobRemoved
    | changes.Backoff
    | changes.Overdue
    | changes.NodeSet
    | changes.NodeRemoved
    | changes.Configured
)


def is_sound(queues, busy):
    """Whether they form a forest, in which the busy ones are leaves."""
    rooted = {None}
    for _ in queues:
        rooted |= {name for name, it in queues.items() if it.get("parent") in rooted}
    leaves = queues.keys() - {it.get("parent") for it in queues.values()}
    return rooted >= queues.keys() and leaves >= set(busy)


def _fits(room, node, attempt):
    return room.has_amounts(node, attempt.cost) and room.has_devices(node, attempt.cost, attempt.gpus)
