"""What the simulation changes in the product while it runs: the clocks, the database, the polling, and the taps."""

import gc
import logging
import time
from contextlib import contextmanager
from math import inf

import pytest

from apportion.errors import BadInputError
from apportion_agent.sync import agent
from apportion_engine import Applier, Scheduler
from apportion_ledger import core
from apportion_ledger.machine.commands import Commands
from apportion_ledger.machine.ledger import Ledger
from apportion_ledger.storage.store import Store
from apportion_placement import service as placement
from apportion_preemption import service as preemption
from apportion_runtime import database
from apportion_runtime.follower import Follower
from tests.fault_simulation import hosts
from tests.fault_simulation.bookkeeper import Edit, PlanBegins, Taken
from tests.fault_simulation.clock import UNIX_START_S

# Polling is slower than in the product, or it would take nearly all of a run. The timers that keep a promise (a lease,
# the loss of a node, grace periods, backoffs and timeouts) are the product's.
_AGENT_TIMERS = {"HEARTBEAT_S": 10, "_SYNC_S": 20, "_RETRY_S": 4}
_LEDGER_OPTIONS = core.Options(heads_every_s=15, proposer_lease_s=35, max_quick_read_us=inf)


async def _nothing(*_):
    pass


async def _serve_ledger(bus):
    """Its core alone, without queries, events, the inbox or accounting. It never forks."""
    async with database.lead("ledger", None) as connection:
        ledger = await core.Core.start(bus, Store(connection), options=_LEDGER_OPTIONS)
        await bus.announce_ready("ledger")
        await ledger.run()


@contextmanager
def wired(cluster):
    clock = cluster.clock
    with pytest.MonkeyPatch.context() as patch:
        for name, seconds in _AGENT_TIMERS.items():
            patch.setattr(agent, name, seconds)
        patch.setattr(time, "monotonic", lambda: clock.now)
        patch.setattr(time, "clock_gettime", lambda _: clock.now)
        patch.setattr(time, "time_ns", lambda: UNIX_START_S * 10**9 + int(clock.now * 1e9))
        patch.setattr(gc, "collect", lambda: 0)
        patch.setattr(logging.Logger, "isEnabledFor", lambda *_: False)
        patch.setattr(database, "connect", cluster.postgres.connect)
        patch.setattr(database, "lead", cluster.postgres.lead)
        patch.setitem(hosts._SERVICES, "ledger", _serve_ledger)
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
    """A batch's notes count once the tables have taken it. Other appliers, such as the audit's, keep none."""

    def notes_of(applier):
        return getattr(applier._ids, "notes", [])

    @around(patch, Ledger, "begin")
    def _(begin, ledger, now_ms):
        begin(ledger, now_ms)
        ledger.builder.notes = []

    @around(patch, Ledger, "finish")
    def _(finish, ledger):
        checker.batch_made(ledger, batch := finish(ledger))
        return batch

    @around(patch, core, "load_ledger")
    async def _(load, store, now_ms):
        checker.loaded(ledger := await load(store, now_ms))
        return ledger

    @around(patch, Applier, "apply")
    def _(apply, applier, change):
        notes_of(applier).append(change)
        apply(applier, change)

    @around(patch, Applier, "commit_plan")
    def _(commit_plan, applier, decisions):
        notes_of(applier).append(PlanBegins(decisions))
        return commit_plan(applier, decisions)

    @around(patch, Applier, "commit")
    def _(commit, applier, decision, *shares):
        before = len(notes_of(applier))
        evictions = commit(applier, decision, *shares)
        notes_of(applier).insert(before, Taken(decision))
        return evictions

    def edit(command, commands, arguments, *what):
        notes = commands._builder.notes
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

    @around(patch, Follower, "catch_up")
    async def _(catch_up, copy):
        await catch_up(copy)
        copy.state.head = copy.head

    @around(patch, Scheduler, "placement_round")
    def _(one_round, scheduler, now_ms):
        return planned("placement", scheduler.state, one_round(scheduler, now_ms))

    @around(patch, Scheduler, "preemption_round")
    def _(one_round, scheduler, now_ms):
        return planned("preemption", scheduler.state, one_round(scheduler, now_ms))
