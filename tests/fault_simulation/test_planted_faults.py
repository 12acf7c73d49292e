"""Each breaks the product in one place, and the simulation must notice."""

from math import inf

import pytest

from apportion_agent.sync import agent
from apportion_engine import Applier, Gates, Unit, changes, views
from apportion_engine.applier import backoff, gates, stops
from apportion_engine.model.entities import Node
from apportion_ledger.api.endpoints import Endpoints
from apportion_ledger.commit_loop import CommitLoop
from apportion_ledger.machine.catalog import Catalog
from apportion_ledger.machine.fleet import Fleet
from apportion_ledger.machine.jobs.gate_rows import GateRecorder
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.machine.reservations import Reservations
from apportion_ledger.machine.standing import StandingEntries
from apportion_protocol.node_messages import Terms
from apportion_registry.directory import NodeDirectory
from apportion_runtime.follower import Follower
from tests.fault_simulation.cluster import Cluster
from tests.fault_simulation.stores import MemoryLedgerStore
from tests.fault_simulation.workload import Workload
from tests.support.checker.plan_checker import ViolationError

MAX_SEEDS = 200


def around(patch, owner, name):
    """The decorated function replaces one of the product's, which it gets as its first argument."""

    def install(function):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments, **options: function(real, *arguments, **options))

    return install


def no_fencing(patch):
    """The fence is the store's. test_stores.py shows that the real one refuses the same commits."""
    patch.setattr(MemoryLedgerStore, "_require_lead", lambda *_, **__: None)


def acknowledging_before_the_commit(patch):
    """Only submissions. An early answer to a run's closing `cancel` would show at once, without any lost job."""

    def answer_early(write, commit_loop, act, *rest):
        def act_and_answer():
            answer.set_result(outcome := act())
            return outcome

        answer = write(commit_loop, act_and_answer, *rest)
        return answer

    @around(patch, Endpoints, "enqueue")
    def _(enqueue, *arguments):
        with pytest.MonkeyPatch.context() as meanwhile:
            around(meanwhile, CommitLoop, "write")(answer_early)
            return enqueue(*arguments)


def a_lease_that_never_ends(patch):
    patch.setattr(Terms, "stop_after_s", 10**9)


def renewing_the_lease_of_a_node_that_is_being_lost(patch):
    patch.setattr(NodeDirectory, "agents_losing_jobs", lambda *_: set())


def acting_on_an_answer_from_before_a_freeze(patch):
    @around(patch, agent.Agent, "_ask")
    async def _(ask, self, *arguments):
        answer = await ask(self, *arguments)
        self._sync_valid_until_s = inf
        return answer


def handing_over_a_busy_node(patch):
    patch.setattr(Fleet, "_require_empty", lambda *_: None)


def leaving_jobs_on_gpus_that_are_gone(patch):
    patch.setattr(views, "on_missing_gpus", lambda _: {})


def starting_before_the_victims_have_gone(patch):
    patch.setattr(Node, "free_now", lambda node: (node.free, node.devices))
    patch.setattr(Node, "can_launch", lambda *_: True)


def losing_failures_in_a_restart(patch):
    _losing_in_a_restart(patch, changes.Backoff)

    @around(patch, Ledger, "restore_jobs")
    def _(restore, ledger, jobs, _failed, closed):
        restore(ledger, jobs, (), closed)


def no_backoff(patch):
    patch.setattr(backoff, "FIRST_BACKOFF_MS", 0)


def editing_a_busy_queue(patch):
    patch.setattr(Catalog, "busy_queues", lambda *_: [])


def _losing_in_a_restart(patch, kind):
    @around(patch, StandingEntries, "restore")
    def _(restore, standing, state, entries):
        restore(standing, state, [it for it in entries if not isinstance(it, kind)])


def losing_holds_in_a_restart(patch):
    _losing_in_a_restart(patch, changes.HoldSet)


def losing_past_usage_in_a_restart(patch):
    _losing_in_a_restart(patch, changes.UsageSet)


def losing_reservations_in_a_restart(patch):
    patch.setattr(Reservations, "restore", lambda *_: None)


def leaving_jobs_on_reserved_nodes(patch):
    patch.setattr(stops, "on_reserved_nodes", lambda *_: ())


@pytest.mark.parametrize(
    ("plant", "faults", "invariants"),
    [
        (no_fencing, ["lose_lock"], {"duplicate run", "books", "capacity", "past usage", "gates"}),
        (acknowledging_before_the_commit, ["interrupt_a_write"], {"duplicate run"}),
        (a_lease_that_never_ends, ["lose_node_at_launch"], {"duplicate run"}),
        (renewing_the_lease_of_a_node_that_is_being_lost, ["lose_node_at_launch"], {"duplicate run"}),
        (acting_on_an_answer_from_before_a_freeze, ["lose_node_at_launch"], {"duplicate run"}),
        (handing_over_a_busy_node, ["reinstall"], {"duplicate run"}),
        (leaving_jobs_on_gpus_that_are_gone, ["shrink"], {"node"}),
        (starting_before_the_victims_have_gone, ["crash"], {"capacity"}),
        (losing_failures_in_a_restart, ["restart_postgres"], {"books"}),
        (no_backoff, ["crash"], {"poison job"}),
        (editing_a_busy_queue, ["crash"], {"tree"}),
        (losing_holds_in_a_restart, ["restart_postgres"], {"books"}),
        (losing_past_usage_in_a_restart, ["restart_postgres"], {"past usage"}),
        (losing_reservations_in_a_restart, ["restart_postgres"], {"reservation"}),
        (leaving_jobs_on_reserved_nodes, ["crash"], {"reservation"}),
    ],
)
def test_it_is_caught_on_a_seed_that_passes_without_it(plant, faults, invariants):
    rare = {renewing_the_lease_of_a_node_that_is_being_lost: [171]}  # Trying such a seed first only saves time.
    _catch(plant, faults, invariants, [*rare.get(plant, ()), *range(MAX_SEEDS)])


def _editing_answers(patch, method, edit):
    @around(patch, MemoryLedgerStore, method)
    async def _(real, store):
        return list(map(edit, await real(store)))


def starting_after_any_outcome(patch):
    patch.setattr(gates, "is_met", lambda *_: True)


def cancelling_what_waits_for_any_outcome(patch):
    @around(patch, gates, "is_met")
    def _(is_met, condition, outcome):
        return is_met("after" if condition == "afterAny" else condition, outcome)


def losing_dependencies_in_a_restart(patch):
    _editing_answers(patch, "units", lambda it: it._replace(awaited=[]))


def losing_pauses_in_a_restart(patch):
    _editing_answers(patch, "gates", lambda it: it._replace(paused_by=None))


def losing_failed_members_in_a_restart(patch):
    _editing_answers(patch, "units", lambda it: it._replace(unsuccessful={}))


def one_turn_too_many(patch):
    @around(patch, Gates, "add")
    def _(add, self, unit, dependencies):
        unit.parallel = unit.parallel and unit.parallel + 1
        add(self, unit, dependencies)


def a_paused_member_keeping_its_turn(patch):
    patch.setattr(Gates, "_give_turn_back", lambda *_: None)


def a_follower_that_loads_no_gates(patch):
    @around(patch, Follower, "_load")
    def _(load, follower, pages):
        load(follower, pages)
        follower.state.apply(changes.Gated(tuple(follower.state.jobs), None))


def an_array_that_never_fails(patch):
    @around(patch, Unit, "ending")
    def _(ending, unit):
        return ending(unit)._replace(outcome="succeeded")


def telling_twice_that_an_array_has_ended(patch):
    @around(patch, GateRecorder, "array_ended")
    def _(array_ended, *arguments):
        array_ended(*arguments)
        array_ended(*arguments)


def keeping_successes_when_a_gang_restarts(patch):
    patch.setattr(Applier, "_restart_if_incomplete", lambda *_: False)


@pytest.mark.parametrize(
    ("plant", "invariants"),
    [
        (starting_after_any_outcome, {"dependency"}),
        (cancelling_what_waits_for_any_outcome, {"dependency"}),
        (losing_dependencies_in_a_restart, {"gates"}),
        (losing_pauses_in_a_restart, {"gates"}),
        (losing_failed_members_in_a_restart, {"ending", "events", "dependency"}),
        (one_turn_too_many, {"parallel"}),
        (a_paused_member_keeping_its_turn, {"blocked"}),
        (a_follower_that_loads_no_gates, {"gates"}),
        (an_array_that_never_fails, {"ending", "events", "dependency"}),
        (telling_twice_that_an_array_has_ended, {"events"}),
        (keeping_successes_when_a_gang_restarts, {"restartAll"}),
    ],
)
def test_a_broken_promise_to_arrays_or_pipelines_is_caught(plant, invariants):
    seeds = (seed for seed in range(MAX_SEEDS) if Workload.random(seed).has_pipelines)
    _catch(plant, ["restart_postgres"], invariants, seeds)


def _catch(plant, faults, invariants, seeds):
    for seed in seeds:
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            try:
                Cluster(seed).run(faults)
                continue
            except ViolationError as violation:
                print(f"seed {seed}: {violation}")
                caught_as = violation.invariant
        assert caught_as in invariants
        Cluster(seed).run(faults)
        return
    pytest.fail(f"no seed below {MAX_SEEDS} shows it")
