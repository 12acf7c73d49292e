"""What the sieve and the bound on a round must not lose. Steps and rounds are counted, and nothing is timed."""

from itertools import count

import pytest
from msgspec.structs import replace

from apportion.cluster import Job
from apportion.model import build
from apportion_engine import Applier, Decision, Mode, Observer, Placement, Scheduler, settle, translate
from apportion_engine.actions.search_limits import SearchLimits
from apportion_engine.session import Session
from apportion_engine.sieve import Sieve
from tests.support.engine.regimes import NO_CHAINS
from tests.support.engine.runs import state_of


def borrowed(nodes, waiting, ids=None):
    """`guest` runs on every GPU. `owner` is owed half of them, and `equal` only what it could borrow as well."""
    quotas = {"equal": 0, "owner": nodes // 2, "guest": 0}
    jobs = [{"name": f"g{n}", "queue": "guest", "running": [{"node": f"n{n}"}]} for n in range(nodes)]
    jobs += [{"name": f"{queue}{n}", "queue": queue} for queue in ("equal", "owner") for n in range(waiting)]
    cluster = {
        "queues": [{"name": name, "resources": {"gpu": {"quota": quota}}} for name, quota in quotas.items()],
        "nodes": [{"name": f"n{n}", "resources": {"gpu": 1}} for n in range(nodes)],
        "jobs": [job | {"resources": {"gpu": 1}} for job in jobs],
    }
    return state_of(cluster, ids)


def test_successful_searches_end_a_round_too_and_those_owed_most_come_first():
    ids = count(1)
    state = borrowed(400, 200, ids)
    scheduler = Scheduler(state, Mode.LIVE, limits=SearchLimits(work_per_rule=2000))
    applier, rounds = Applier(state, ids, Observer()), []
    while decisions := scheduler.preemption_round(0):
        rounds.append([state.jobs[each.job].queue.name for each in decisions])
        assert applier.commit_plan(decisions) == len(decisions)
    assert max(map(len, rounds)) < 50
    assert [queue for served in rounds for queue in served] == ["owner"] * 200 + ["equal"] * 100
    assert not scheduler.has_unsearched_jobs


def test_lifting_a_hold_that_is_gone_is_no_progress():
    """Otherwise a plan whose other decisions are refused would be proposed again at once, for ever."""
    state = borrowed(2, 1)
    assert Applier(state, count(9), Observer()).commit_plan([Decision("lift", 2, ())]) == 0


def test_with_the_sieve_a_protected_job_moves_into_the_place_of_an_evicted_one():
    one, only_a = {"resources": {"gpu": 1}}, {"require": {"name": ["a"]}}
    queues = [("urgent", 200, 1), ("peer", 200, 1), ("low", 50, 1)]
    cluster = {
        "shards": [{"name": "default", "inQuotaReclaim": "withinQuota"}],
        "queues": [{"name": name, "priority": p, "resources": {"gpu": {"quota": n}}} for name, p, n in queues],
        "nodes": [{"name": name, "labels": {"name": name}, **one} for name in "ab"],
        "jobs": [
            {"name": "moved", "queue": "peer", "running": [{"node": "a"}], **one},
            {"name": "evicted", "queue": "low", "running": [{"node": "b"}], **one},
            {"name": "waiting", "queue": "urgent", **one, **only_a},
        ],
    }
    (decision,) = NO_CHAINS.scheduler(state_of(cluster), Mode.INSTANT).preemption_round(0)
    assert {it.job: [to.node for to in it.moves_to] for it in decision.victims} == {0: ["b"], 1: []}


def nodes(number, first=0, **fields):
    return [{"name": f"n{n}", "resources": {"gpu": 8, "cpu": 96}, **fields} for n in range(first, first + number)]


def queue(name, priority=100, **gpu):
    return {"name": name, "priority": priority, "resources": {"gpu": gpu}}


def job(name, queue, gpu=1, on=(), **fields):
    running = [{"node": f"n{n}"} for n in on]
    return {
        "name": name,
        "queue": queue,
        "resources": {"gpu": gpu},
        "replicas": len(on) or 1,
        "running": running,
    } | fields


def filling(queue, first, last):
    return [job(f"{queue}{n}", queue, on=[n // 8]) for n in range(8 * first, 8 * last)]


def running(state, name):
    return next(len(each.active) for each in state.jobs.values() if each.name == name)


def starts(cluster, name="new"):
    ids = count(1)
    state = state_of(cluster, ids)
    settle(Scheduler(state, Mode.INSTANT), ids)
    return running(state, name)


def test_a_queue_at_its_floor_does_not_hide_the_victims_behind_it():
    queues = [queue("low", 50, quota=240, floor=240), queue("mid", quota=80), queue("high", 150, quota=8)]
    jobs = [*filling("low", 0, 30), *filling("mid", 30, 40), job("new", "high")]
    shards = [{"name": "default", "inQuotaReclaim": "strictPriority"}]
    assert starts({"shards": shards, "queues": queues, "nodes": nodes(40), "jobs": jobs})


@pytest.mark.parametrize("protection", ["floor", "one young replica"])
def test_a_protected_gang_does_not_hide_the_victims_behind_it(protection):
    gang, by_floor = job("gang", "low", 8, on=range(32)), protection == "floor"
    gang["running"][0] |= {} if by_floor else {"age": "1m"}
    shard = {"inQuotaReclaim": "strictPriority"} if by_floor else {"minRuntime": "1h"}
    queues = [queue("low", 50, quota=560 * by_floor, floor=544 * by_floor), queue("high", 150, quota=8)]
    jobs = [*filling("low", 32, 70), gang, job("new", "high")]
    assert starts({"shards": [{"name": "default", **shard}], "queues": queues, "nodes": nodes(70), "jobs": jobs})


def test_a_job_at_its_queues_limit_gets_as_many_victims_as_it_needs():
    jobs = [*filling("q", 0, 40), job("new", "q", 8, replicas=33, priority=90)]
    assert starts({"queues": [queue("q", quota=320, limit=320)], "nodes": nodes(100), "jobs": jobs}) == 33


def test_victims_that_use_none_of_a_limit_do_not_hide_those_that_do():
    without_gpus = [job(f"c{n}", "q", on=[50 + n % 50], priority=5, resources={"cpu": 1}) for n in range(300)]
    jobs = [*filling("q", 0, 1), *without_gpus, job("new", "q", priority=90)]
    assert starts({"queues": [queue("q", quota=8, limit=8)], "nodes": nodes(100), "jobs": jobs})


def submit(applier, id, spec):
    applier.apply(translate.job_added(build(Job, **spec), id, applier.now_ms))


def test_gangs_of_one_shape_that_were_too_large_start_when_nodes_join():
    """As in placement, nothing here asks for fair shares, which would count the gangs again."""
    cluster = {"queues": [queue("q")], "nodes": nodes(1), "jobs": [job("two", "q", 8, replicas=2)]}
    shards = {"shards": [{"name": "default", "placement": "binpack"}]}
    state = state_of(cluster | shards)
    applier, scheduler = Applier(state, count(9), Observer()), Scheduler(state, Mode.LIVE)
    assert not scheduler.placement_round(0)
    submit(applier, 1, job("eight", "q", 8, replicas=8))
    for number in range(1, 12):
        assert applier.commit_plan(scheduler.placement_round(0)) == (number in (2, 10))
        applier.set_node(replace(state.nodes["n0"].spec, name=f"n{number}"))
    assert running(state, "eight") == 8


def test_a_job_uses_its_hold_although_an_equal_one_has_come_before_it():
    full = [job(f"f{n}", "q", 8, on=[n]) for n in range(2, 20)]
    jobs = [job("older", "q", 8, on=[0]), job("holder", "q", 8), job("small", "q"), *full]
    ids = count(1)
    state = state_of({"queues": [queue("q")], "nodes": nodes(20), "jobs": jobs}, ids)
    applier, scheduler = Applier(state, ids, Observer()), Scheduler(state, Mode.LIVE)
    applier.now_ms = 1000
    applier.commit(Decision("allocate", 2, (Placement("n1", (0,), False),)))
    applier.now_ms = 3_600_000
    applier.commit_plan(scheduler.preemption_round(applier.now_ms))
    assert [each.name for each in state.holds] == ["holder"]
    applier.set_node(replace(state.nodes["n0"].spec, state="cordoned"))
    applier.drain(list(state.nodes["n0"].allocations), "a drain")
    applier.exited(state.jobs[2].active[0], 0)
    applier.commit_plan(scheduler.preemption_round(applier.now_ms))
    assert running(state, "holder") == 1


@pytest.fixture
def in_a_long_sweep():
    """1,000 shapes of `owner` want a node that cannot be freed, and the sieve has no time to find that out."""
    hopeless = [job(f"w{n}", "owner", (n + 1) / 1000, require={"class": "rare"}) for n in range(1000)]
    jobs = [job("fixed", "fixed", 8, on=[40], preemptible=False), *filling("guest", 0, 40), *hopeless]
    queues = [queue("guest", quota=0), queue("fixed", quota=8), queue("owner", quota=160), queue("busy", quota=160)]
    ids = count(10_000)
    state = state_of(
        {"queues": queues, "nodes": [*nodes(40), *nodes(1, 40, labels={"class": "rare"})], "jobs": jobs}, ids
    )
    scheduler = Scheduler(state, Mode.LIVE, limits=SearchLimits(runs_per_sifting=0, work_per_rule=1000))
    assert not scheduler.preemption_round(0)
    return Applier(state, ids, Observer()), scheduler


def test_a_new_job_does_not_wait_for_a_sweep_through_hopeless_ones(in_a_long_sweep):
    applier, scheduler = in_a_long_sweep
    submit(applier, 5000, job("new", "owner"))
    assert 5000 in [each.job for _ in range(8) for each in scheduler.preemption_round(0)]
    assert scheduler.has_unsearched_jobs


def test_a_stream_of_reclaims_does_not_keep_a_job_from_preempting(in_a_long_sweep):
    applier, scheduler = in_a_long_sweep
    submit(applier, 5000, job("urgent", "guest", priority=90))
    for id in range(5001, 5004):
        submit(applier, id, job(f"j{id}", "busy"))
        applier.commit_plan(scheduler.preemption_round(0))
    assert running(applier.state, "urgent")


@pytest.mark.parametrize("request_", [{"resources": {"cpu": 1}, "cpuMode": "shared"}, {"resources": {"cpu": "10%"}}])
def test_the_sieve_drops_a_request_that_exceeds_a_limit_on_every_node_with_room(request_):
    small = {"name": "n0", "resources": {"cpu": 1}}
    queues = [{"name": "q", "resources": {"cpu": {"quota": 0.2, "limit": 0.2}}}, queue("other")]
    jobs = [job("full", "other", on=[0], resources={"cpu": 1}), job("new", "q") | request_]
    state = state_of({"queues": queues, "nodes": [small, *nodes(2, 1, sharedCpu={"cores": 8})], "jobs": jobs})
    assert not Sieve(state).fitting(Session(state, 0), counts_stopping_as_free=False)
