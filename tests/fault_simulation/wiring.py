"""What the simulation changes in the product while it runs: the clocks, the database, the polling, and the taps."""

import asyncio
import gc
import logging
import time
from contextlib import contextmanager

import pytest

from apportion.errors import BadInputError
from apportion_agent.sync import agent
from apportion_engine import Applier, Scheduler
from apportion_ledger import sequencer
from apportion_ledger import service as ledger
from apportion_ledger.api import proposer_leases as turns
from apportion_ledger.machine.commands import Commands
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.storage.store import Store
from apportion_placement import service as placement
from apportion_preemption import service as preemption
from apportion_registry import leases
from apportion_registry import service as registry
from apportion_runtime import database
from apportion_runtime import follower as replica
from tests.fault_simulation.bookkeeper import Edit, PlanBegins, Taken
from tests.fault_simulation.clock import UNIX_START_S

# Polling is slower than in the product, or it would take nearly all of a run. The timers that keep a promise (a lease,
# the loss of a node, grace periods, backoffs and timeouts) are the product's.
_SLOWER = [
    (agent, {"HEARTBEAT_S": 10, "_SYNC_S": 20, "_RETRY_S": 4}),
    (leases, {"SILENT_AFTER_S": 40}),
    (registry, {"_TICK_S": 5}),
    (sequencer, {"_HEADS_EVERY_S": 15}),
    (replica, {"_RETRY_S": 5, "_RENEW_EVERY_S": 15, "_CLAIM_EVERY_S": 15}),
    (turns, {"TURN_LASTS_S": 35}),
    (placement, {"_RETRY_S": 5}),
    (preemption, {"_TICK_S": 15}),
]


class _LeftOut:
    """Stands for the parts that only record or report: events, the inbox, and the figures of the audit."""

    def __init__(self, *_, **__):
        pass

    def __getattr__(self, _):
        return lambda *_: None

    async def run(self):
        await asyncio.get_running_loop().create_future()


async def _nothing(*_):
    pass


@contextmanager
def wired(cluster):

    clock = cluster.clock
    with pytest.MonkeyPatch.context() as patch:
        for module, timers in _SLOWER:
            for name, seconds in timers.items():
                patch.setattr(module, name, seconds)
        patch.setattr(time, "monotonic", lambda: clock.now)
        patch.setattr(time, "clock_gettime", lambda _: clock.now)
        patch.setattr(time, "time_ns", lambda: UNIX_START_S * 10**9 + int(clock.now * 1e9))
        patch.setattr(gc, "collect", lambda: 0)
        patch.setattr(logging.Logger, "isEnabledFor", lambda *_: False)
        patch.setattr(database, "connect", cluster.postgres.connect)
        patch.setattr(database, "lead", cluster.postgres.lead)
        for module, name in (ledger, "Outbox"), (ledger, "Inbox"), (ledger, "Chronicle"), (registry, "UsageBook"):
            patch.setattr(module, name, _LeftOut)
        patch.setattr(ledger, "ensure_streams", _nothing)
        patch.setattr(agent.Agent, "_keep_measuring", _nothing)
        for module in placement, preemption:
            patch.setattr(module, "warm_up", lambda _: None)
        _tap_the_ledger(patch, cluster.checker)
        _tap_the_proposers(patch, cluster.checker)
        yield


def around(patch, owner, name):
    """The function takes the place of one of the product's, which it gets as its first argument."""

    def install(function):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments, **options: function(real, *arguments, **options))

    return install


def _tap_the_ledger(patch, checker):
    """A batch's notes count once the tables have taken it. Other life cycles, such as the audit's, keep none."""

    def notes_of(life):
        return getattr(life._ids, "notes", [])

    @around(patch, Ledger, "begin")
    def _(begin, ledger, now_ms):
        begin(ledger, now_ms)
        ledger.journal.notes = []

    @around(patch, Ledger, "finish")
    def _(finish, ledger):
        checker.batch_made(ledger, batch := finish(ledger))
        return batch

    @around(patch, Store, "load")
    async def _(load, store, now_ms):
        checker.loaded(ledger := await load(store, now_ms))
        return ledger

    @around(patch, Applier, "apply")
    def _(apply, life, change):
        notes_of(life).append(change)
        apply(life, change)

    @around(patch, Applier, "commit_plan")
    def _(commit_plan, life, decisions):
        notes_of(life).append(PlanBegins(decisions))
        return commit_plan(life, decisions)

    @around(patch, Applier, "commit")
    def _(commit, life, decision, *shares):
        before = len(notes_of(life))
        evictions = commit(life, decision, *shares)
        notes_of(life).insert(before, Taken(decision))
        return evictions

    def edit(command, commands, arguments, *what):
        notes = commands._journal.notes
        notes.append(Edit(*what, is_refused=False))
        place = len(notes) - 1
        try:
            return command(commands, *arguments)
        except BadInputError:
            notes[place] = notes[place]._replace(is_refused=True)
            raise

    @around(patch, Commands, "apply")
    def _(apply, commands, shards, queues, submissions, *more):
        written = ([checker.as_written[it.to_json()] for it in each] for each in (shards, queues))
        busy = [it.added.queue for it in submissions if it.added.name not in commands.jobs]
        return edit(apply, commands, (shards, queues, submissions, *more), *written, (), busy, ())

    @around(patch, Commands, "delete")
    def _(delete, commands, jobs, queues, *more):
        return edit(delete, commands, (jobs, queues, *more), (), (), queues, (), jobs)


def _tap_the_proposers(patch, checker):
    def planned(service, state, decisions):
        if hasattr(state, "head"):  # The checker's own copies have none.
            checker.planned(service, state, decisions)
        return decisions

    @around(patch, replica.Replica, "catch_up")
    async def _(catch_up, copy):
        await catch_up(copy)
        copy.state.head = copy.head

    @around(patch, Scheduler, "placement_round")
    def _(one_round, scheduler, now_ms):
        return planned("placement", scheduler.state, one_round(scheduler, now_ms))

    @around(patch, Scheduler, "preemption_round")
    def _(one_round, scheduler, now_ms):
        return planned("preemption", scheduler.state, one_round(scheduler, now_ms))
