"""What is kept up to date as nodes change equals what is worked out afresh, one node and one request at a time."""

from itertools import count
from random import Random

import numpy as np
from msgspec.structs import replace

from apportion_engine import Applier, Mode, Observer, Scheduler, changes, views
from apportion_engine.model.columns import plus
from apportion_engine.model.free_resources import count_in, when_empty
from apportion_engine.model.layout.fit import DEDICATED, POOLED
from tests.support.engine.clusters import cluster_of, cluster_of_uneven_shares
from tests.support.engine.runs import state_of
from tests.support.engine.states import rebuilt
from tests.support.sweep import NO_TIMEOUT_IN_A_LONG_RUN, seeds

pytestmark = NO_TIMEOUT_IN_A_LONG_RUN


def changed_states(seed):
    """One state, again after each change. New hardware and labels are those of another cluster's nodes."""
    random, ids = Random(seed), count(1)
    state = state_of(cluster_of(seed) if seed % 3 else cluster_of_uneven_shares(random), ids)
    others = [node.spec for node in state_of(cluster_of(seed + 1)).nodes.values()]
    applier, scheduler = Applier(state, ids, Observer()), Scheduler(state, Mode.LIVE)
    for step in range(10 if state.nodes and others else 0):
        yield state, scheduler
        node, other = random.choice(list(state.nodes.values())), random.choice(others)
        match random.choice(("state", "labels", "hardware", "join", "leave", "place")):
            case "state":
                applier.set_node(replace(node.spec, state="cordoned" if node.spec.state == "ready" else "ready"))
            case "labels":
                applier.set_node(replace(node.spec, labels=other.labels))
            case "hardware":
                applier.lose_node(node, "it was rebuilt")
                applier.set_node(replace(node.spec, hardware=other.hardware))
            case "leave" if len(state.nodes) > 1:
                applier.lose_node(node, "it has left")
                applier.apply(changes.NodeRemoved(node.name))
            case "place":
                applier.commit_plan(scheduler.placement_round(0))
            case _:
                applier.set_node(replace(other, name=f"new{step}"))


def shares_of(state):
    names = state.columns.names
    return {
        (queue.name, name): amounts
        for queue, share in views.current_shares(state).items()
        for name, *amounts in zip(names, share.demand, share.fair_share, strict=False)
        if any(amounts)
    }


def test_shares_and_starts_are_those_of_a_rebuilt_state():
    """`defrag` renews its mix at other times than a new scheduler would, so it may choose other nodes."""
    for seed in seeds(150):
        for state, scheduler in changed_states(seed):
            copy = rebuilt(state)
            assert shares_of(state) == shares_of(copy), seed
            kept, new = scheduler.placement_round(0), Scheduler(copy, Mode.LIVE).placement_round(0)
            if state.settings.placement == "defrag":
                kept, new = ([it.job for it in plan[:1]] for plan in (kept, new))
            assert kept == new, seed


def test_the_count_on_the_empty_shard_is_the_sum_over_its_nodes():
    for seed in seeds(150):
        for state, _ in changed_states(seed):
            layout = state.layout
            for fit in map(layout.fit, state.jobs.shapes.values()):
                empty = [(fit.options_on(it), *when_empty(it.spec.hardware, state.columns)) for it in layout.nodes]
                total = sum(count_in(*each) for each in empty)
                assert [fit.could_ever_fit(n) for n in (1, 3, 9)] == [total >= n for n in (1, 3, 9)], seed


def test_resolving_on_all_kinds_at_once_gives_each_nodes_footprints():
    compared = 0
    for seed in seeds(150):
        for state, _ in changed_states(seed):
            layout, zeros = state.layout, [0] * state.layout.width
            for fit in map(layout.fit, state.jobs.shapes.values()):
                for node in layout.nodes:
                    resolved, kind = fit.on_kinds(), layout.kind_of[node.row]
                    for it in fit.options_on(node):
                        at = kind, POOLED if it.is_pooled else DEDICATED
                        found = [np.asarray(field[at]).tolist() for field in (*resolved, resolved.per_device)]
                        assert found == [
                            True,
                            plus(zeros, it.charge),
                            plus(zeros, it.on_node),
                            it.extra_parts,
                            it.per_device,
                        ], seed
                        compared += 1
    assert compared > 1000
