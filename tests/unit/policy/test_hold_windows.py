"""Live, a round looks for holds among at most 5,000 pending groups and 16 jobs, and among other ones each second."""

from itertools import count

from apportion_engine import Applier, Decision, Mode, Observer, Scheduler
from apportion_engine.records.decisions import Placement
from tests.support.engine.runs import state_of

DUE_S = 120


def job(name, gpus, node, queue="q0", **more):
    return {"name": name, "queue": queue, "resources": {"gpu": gpus}, "require": {"name": [node]}, **more}


def overtaken(leaves, ahead=(), behind=()):
    """In each leaf, `large` waits for a node of its own, on which `small` started a second later."""
    nodes = [{"name": f"n{n}", "resources": {"gpu": 2}, "labels": {"name": f"n{n}"}} for n in range(leaves)]
    full = {"name": "full", "resources": {"gpu": 1, "memory": 1000}, "labels": {"name": "full"}}
    jobs = [job("old", 1, "full", "other", running=[{"node": "full"}], preemptible=False), *ahead]
    jobs += [job(f"large{n}", 2, f"n{n}", f"q{n}") for n in range(leaves)] + list(behind)
    jobs += [job(f"small{n}", 1, f"n{n}", f"q{n}", preemptible=False) for n in range(leaves)]
    queues = [{"name": name} for name in ("other", *(f"q{n}" for n in range(leaves)))]
    state = state_of({"queues": queues, "nodes": [full, *nodes], "jobs": jobs})
    applier = Applier(state, count(1000), Observer())
    applier.now_ms = 1000
    small = range(len(jobs) - leaves, len(jobs))
    plan = [Decision("allocate", it, (Placement(f"n{n}", (0,), False),)) for n, it in enumerate(small)]
    assert applier.commit_plan(plan) == leaves
    return state


def never_fitting(groups):
    return [job(f"never{n}", 100 + n, "full") for n in range(groups)]


def holds_proposed(state, second, mode=Mode.LIVE):
    plan = Scheduler(state, mode).preemption_round(1000 * second)
    return {state.jobs[decision.job].name for decision in plan if decision.rule == "hold"}


def test_a_round_searches_for_16_jobs_and_the_next_seconds_for_the_others():
    state = overtaken(40)
    rounds = [holds_proposed(state, DUE_S + n) for n in range(3)]
    assert list(map(len, rounds)) == [16, 16, 16]
    assert set.union(*rounds) == {f"large{n}" for n in range(40)}


def test_a_simulated_round_searches_for_every_job():
    assert len(holds_proposed(overtaken(40), DUE_S, Mode.SIMULATED)) == 40


def test_a_job_behind_5000_groups_has_its_turn_every_fourth_second():
    state = overtaken(1, ahead=never_fitting(5000))
    assert [n for n in range(8) if holds_proposed(state, DUE_S + n)] == [3, 7]
    assert holds_proposed(state, DUE_S, Mode.SIMULATED) == {"large0"}


def test_every_job_of_a_page_has_its_turn():
    """The second page comes up every 4 seconds, and has 64 jobs, so each has its turn within 16 seconds."""
    due = [job(f"due{n}", 1, "full", "other", resources={"gpu": 1, "memory": n + 1}) for n in range(63)]
    state = overtaken(1, ahead=never_fitting(5000), behind=due)
    assert any(holds_proposed(state, DUE_S + n) for n in range(16))
