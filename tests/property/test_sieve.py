"""The sieve repeats the rules of `policy/` in arrays. These tests hold the two together, before every round."""

from collections import Counter
from functools import partial
from itertools import compress, count
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from apportion_engine import Mode, Scheduler, settle
from apportion_engine.actions import attempt, backfill, hold, timed_holds
from apportion_engine.actions.place import place_increment
from apportion_engine.policy.backfill import may_borrow
from apportion_engine.policy.holds import fits_fair_share_but_for_overtakers, hold_gives_way, is_due_a_hold
from apportion_engine.policy.preemptor import Preemptor
from apportion_engine.policy.victim_order import victim_order
from apportion_engine.session import Session
from apportion_engine.sieve import Moves, Sieve, Way
from tests.support.engine.clusters import cluster_of, cluster_of_uneven_shares
from tests.support.engine.people import cluster_with_people
from tests.support.engine.regimes import GREEDY
from tests.support.engine.runs import state_of
from tests.support.engine.states import rebuilt
from tests.support.engine.time_fields import aged_cluster_of
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds
from tests.support.timed import properties as timed
from tests.support.timed.replays import CheckedReplay

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN
WAYS = {"allocate": Way.HELD, "consolidate": Way.CONSOLIDATE, "reclaim": Way.RECLAIM, "preempt": Way.PREEMPT}
OVER_TIME = "backfill", "lend", "timedHold"


def passed(session, sieve):
    """By what they would do, the ids of the first jobs of the groups that pass."""
    has_in_quota_reclaim = session.state.settings.in_quota_reclaim != "disabled"
    ways = WAYS | ({"reclaim": Way.IN_QUOTA_MOVING_ANYONE} if has_in_quota_reclaim else {})
    keys = {rule: sieve.hopeful(session, way, Moves.ANYWHERE).by_leaf() for rule, way in ways.items()}
    keys["fit"] = sieve.fitting(session, counts_stopping_as_free=True).by_leaf()
    with patch.object(backfill, "_serve", lambda _, __, shortlist, borrows: shortlist.by_leaf().items()):
        for what in ("backfill", "lend"):
            keys[what] = dict(getattr(backfill, what)(session, SimpleNamespace(sieve=sieve)))
    held = {"hold": {job.id for job in sieve.due_a_hold(session, None)}}
    held["timedHold"] = {job.id for of_leaf in sieve.first_within_fair_share(session) for job in of_leaf}
    groups, jobs = session.backlog.by_leaf, session.state.jobs
    return {
        what: {jobs.by_rank(groups[leaf][key].first_rank).id for leaf in by_leaf for key in by_leaf[leaf]}
        for what, by_leaf in keys.items()
    } | held


def succeeds(session, tools, job, what):
    """Without asking the sieve which groups to try."""
    if what == "fit":
        return place_increment(session, tools.scorer, job)
    if what in OVER_TIME:
        return succeeds_on_any_node(session, job, what) and not place_anyway(session, tools, job)
    if what != "hold":
        decision = attempt.Attempts.ordinary(session, tools).try_rules(job, [what])
        return decision and (decision.victims or (what == "allocate" and not place_anyway(session, tools, job)))
    in_leaf = [holder for holder in session.state.holds if holder.queue is job.queue]
    return (
        is_due_a_hold(session, job)
        and all(holder is not job and hold_gives_way(session, holder, job) for holder in in_leaf)
        and fits_fair_share_but_for_overtakers(session, job)
        and list(hold._hold(session, tools.sieve, job, must_replace=bool(in_leaf)))
    )


def succeeds_on_any_node(session, job, what):
    nodes = [node for node in session.layout.nodes if node not in session.closed_to(job)]
    tools = SimpleNamespace(sieve=SimpleNamespace(nodes_with_room=lambda *_, **__: nodes))
    if what == "timedHold":
        session.lift_hold(job)
        return is_due_a_hold(session, job) and timed_holds._find(session, tools, job)
    may_try = session.state.holds and job not in session.state.holds and (what != "lend" or may_borrow(session, job))
    decision = may_try and backfill._try(session, tools, job, borrows=what == "lend")
    return decision and decision.rule == what


def place_anyway(session, tools, job):
    session.roll_back(0)
    return place_increment(session, tools.scorer, job)


class Checking(Scheduler):
    def __init__(self, state, mode, tally):
        super().__init__(state, mode, limits=GREEDY.limits)
        self._tally = tally

    def preemption_round(self, now_ms):
        state, copy = self.state, rebuilt(self.state)
        with Session(state, now_ms) as session:
            kept = passed(session, self.tools.sieve)
            assert kept == passed(Session(copy, now_ms), Sieve(copy)), "a sieve that was kept differs from a new one"
            for job in [state.jobs.by_rank(group.first_rank) for group in session.backlog.groups()]:
                for what in kept if session.layout.fit(job.shape).could_ever_fit(job.increment) else ():
                    could = bool(succeeds(session, self.tools, job, what))
                    session.roll_back(0)
                    self._tally[what, "passed" if job.id in kept[what] else "dropped", "could" if could else "not"] += 1
        return super().preemption_round(now_ms)


def check(tally, exercised):
    """For reclaim, one of the sieve's tests is stricter than the rule. See `rights._access_to_a_borrower`."""
    for what in ("fit", "hold", *WAYS, *OVER_TIME):
        lost, served = tally[what, "dropped", "could"], tally[what, "passed", "could"]
        assert lost <= (0.01 * served if what == "reclaim" else 0), (what, tally)
        assert what not in exercised or (served and 2 * tally[what, "dropped", "not"] > tally[what, "passed", "not"])


@pytest.mark.parametrize(
    "cluster",
    [
        cluster_of,
        lambda seed: cluster_of_uneven_shares(Random(seed)),
        aged_cluster_of,
        lambda seed: cluster_with_people(Random(seed)),
    ],
    ids=["", "uneven", "aged", "people"],
)
def test_it_drops_many_hopeless_groups_of_a_plan_and_no_others(cluster):
    tally = Counter()
    for seed in seeds(150 if cluster is aged_cluster_of else 300):
        ids = count(1)
        settle(Checking(state_of(cluster(seed), ids), Mode.INSTANT, tally), ids)
    check(tally, exercised=["consolidate", "reclaim", "preempt"])


@pytest.mark.parametrize(
    ("case_of", "count", "exercised"),
    [
        (timed.Case.of_seed, 30, ["fit", "hold", *WAYS]),
        (timed.Case.of_seed_with_times, 16, ["backfill", "lend"]),
        (timed.Case.of_seed_with_people, 16, ["fit", "reclaim"]),
    ],
    ids=["", "with times", "with people"],
)
def test_it_drops_many_hopeless_groups_of_a_replay_and_no_others(case_of, count, exercised):
    tally = Counter()
    regime = SimpleNamespace(scheduler=partial(Checking, tally=tally), is_live=False)
    for seed in seeds(count):
        CheckedReplay(case_of(seed).timeline, regime).play()
    check(tally, exercised)
    assert tally["timedHold", "passed", "could"] or case_of == timed.Case.of_seed


def test_it_knows_exactly_which_requests_fit():
    """If it thought that one fitted already, it would find no victims for it."""
    for seed in seeds(500):
        state = state_of(cluster_of(seed) if seed % 3 else cluster_of_uneven_shares(Random(seed)))
        scheduler, shapes = Scheduler(state, Mode.INSTANT), list(state.jobs.shapes.values())
        fitting = list(compress(shapes, scheduler.tools.sieve.may_fit(shapes, counts_stopping_as_free=True)))
        assert fitting == scheduler.scorer.fitting(shapes), seed


@pytest.mark.parametrize("seed", range(20))
def test_it_takes_victims_in_victim_order(seed):
    """The owner needs the whole of the one node, so every job is taken."""
    random, leaves = Random(seed), [f"t{n}" for n in range(9)]
    queues = [{"name": "owner", "resources": {"gpu": {"quota": 60}}}]
    for name, parent in [*((f"d{n}", None) for n in range(3)), *((it, f"d{random.randrange(3)}") for it in leaves)]:
        bounds = {"gpu": {"quota": random.randrange(3) if parent else 0}}
        queues.append({"name": name, "parent": parent, "priority": random.choice((50, 100)), "resources": bounds})
    jobs = [
        {
            "name": f"j{n}",
            "queue": random.choice(leaves),
            "priority": random.randrange(3),
            "resources": {"gpu": 1 + n % 2},
            "running": [{"node": "n"}],
        }
        for n in range(40)
    ]
    jobs.append({"name": "all", "queue": "owner", "resources": {"gpu": 60}})
    state = state_of({"queues": queues, "nodes": [{"name": "n", "resources": {"gpu": 60}}], "jobs": jobs})
    session, job = Session(state, 0), state.jobs[40]
    running = list(session.backlog.running)
    expected = [it.job.name for it in victim_order(session, Preemptor(session, job, "reclaim", running), running)]
    taken = Sieve(state).take_in_order(session, job, Way.RECLAIM, min_nodes=0, moves=Moves.NONE)
    assert [each.job.name for each, _ in taken] == expected
    assert [has_made_room for _, has_made_room in taken] == [False] * 39 + [True]
