"""The stores in memory answer as the real ones do. The calls of some runs are played again on both, and compared."""

import asyncio
import json
from contextlib import AsyncExitStack
from copy import copy
from dataclasses import replace
from importlib.resources import files
from inspect import iscoroutinefunction

import msgspec
import numpy as np
import pytest

from apportion.errors import UnavailableError
from apportion_ledger.machine.batch import Batch
from apportion_ledger.machine.jobs.gate_rows import StoredGates, StoredUnit
from apportion_ledger.storage import array_sql, postgres
from apportion_ledger.storage.postgres import PostgresStore
from apportion_ledger.storage.store import Store
from apportion_registry.postgres import PostgresNodeStore
from apportion_registry.store import NodeStore
from apportion_runtime import database
from tests.fault_simulation.cluster import Cluster
from tests.fault_simulation.registry_store import MemoryNodeStore, RegistryTables
from tests.fault_simulation.stores import LedgerTables, MemoryLedgerStore
from tests.fault_simulation.workload import Workload

METHODS = {name for kind in (Store, NodeStore) for name, it in vars(kind).items() if iscoroutinefunction(it)}
UNORDERED = "past_attempts", "closed_jobs"
REFUSED = "refused"
# What some answer must have held, so that the two do not agree only on empty ones.
SELDOM_STORED = {"is_blocked", "paused_by", "ready_ms", "parallel", "awaited", "unsuccessful", "members", "void"}


def test_postgres_gives_the_same_answers(database_url):
    _compare_every_method()


def test_it_is_noticed_if_the_real_store_forgets_which_members_have_failed(database_url, monkeypatch):
    monkeypatch.setattr(array_sql, "UNITS", array_sql.UNITS.replace("outcome <> 'succeeded'", "false"))
    with pytest.raises(AssertionError, match="answer differently to units"):
        _compare_every_method()


def test_it_is_noticed_if_the_real_store_loses_its_fence(database_url, monkeypatch):
    in_parts = postgres._in_parts
    monkeypatch.setattr(postgres, "_in_parts", lambda steps: in_parts(steps | {"fence": ()}))
    with pytest.raises(AssertionError, match="answer differently to commit"):
        _compare_every_method()


def _compare_every_method():
    missing = METHODS | {f"commit {REFUSED}", f"confirm {REFUSED}"}
    missing |= SELDOM_STORED
    seeds = (seed for seed in range(60) if Workload.random(seed).has_pipelines)
    for count, seed in enumerate(seeds):
        missing -= asyncio.run(_play_on_both(_calls_of_a_run(seed)))
        if count >= 2 and not missing:
            return
    raise AssertionError(f"never played: {missing}")


def _calls_of_a_run(seed):
    """Each is the simulated connection that it came through, the method's name, and its arguments."""
    calls, cluster = [], Cluster(seed)

    def record(connection, statement, _outcome):
        name, arguments = statement.name, statement.arguments
        if name == "commit":  # The ledger goes on editing the rows of live allocations.
            batch, last_id = arguments
            arguments = replace(batch, allocations={key: copy(it) for key, it in batch.allocations.items()}), last_id
        if name:
            calls.append((connection, name, arguments))
        if name == "commit":
            calls.extend((connection, *call) for call in _calls_that_no_run_makes(batch, last_id))

    cluster.postgres.listeners.append(record)
    cluster.run(["lose_lock", "restart_postgres", "reinstall"])
    return calls


def _calls_that_no_run_makes(batch, last_id):
    """No run has a record of an older version, more jobs than fit a page, a job that moves, or a day-old key."""
    if batch.new_jobs:
        records = {job: msgspec.structs.replace(row.record, retries=9) for job, row in batch.new_jobs.items()}
        yield "commit", (Batch(moved_jobs={min(records): "elsewhere"}), last_id)
        yield from [("replace_records", (records,)), ("live_jobs", (min(records) - 1, 2))]
    for row in batch.keys:
        for before_ms in row.at_ms, row.at_ms + 1:
            yield from [("delete_keys", (before_ms,)), ("look_up", ((), [row.key]))]
    if batch.reservations or batch.standing:  # A run reads them only when a ledger starts.
        yield from [("reservations", ()), ("standing_entries", ())]
    if batch.new_jobs or batch.job_ends or batch.gates or batch.restarted_jobs:
        yield from [("gates", ()), ("units", ()), ("past_attempts", ()), ("closed_jobs", ())]
        yield from (("jobs_under", (row.name,)) for row in batch.new_jobs.values() if row.array_size)
    if batch.allocations:  # Only jobs that share an output file need it.
        yield "repeats", (list(batch.allocations),)
    yield "confirm", ()


class _DirectConnection:
    async def execute(self, statement):
        return statement.run(*statement.arguments)


async def _play_on_both(calls):
    """Returns the names of the methods that were played."""
    ledger_tables, registry_tables, stores, played = LedgerTables(), RegistryTables(), {}, set()
    async with AsyncExitStack() as stack:
        real = {
            schema: await stack.enter_async_context(database.lead(schema, files(f"apportion_{schema}") / "migrations"))
            for schema in ("ledger", "registry")
        }
        for leader, name, arguments in calls:
            if name == "take_over":
                stores[leader] = MemoryLedgerStore(_DirectConnection(), ledger_tables), PostgresStore(real["ledger"])
            if name == "open":
                in_memory = await MemoryNodeStore.open(_DirectConnection(), registry_tables)
                stores[leader] = in_memory, await PostgresNodeStore.open(real["registry"])
            else:
                ours, theirs = [await _answer(store, name, arguments) for store in stores[leader]]
                assert ours == theirs, f"they answer differently to {name}"
                played.add(f"{name} {REFUSED}" if theirs == REFUSED else name)
                played |= _seldom_stored(name, theirs, ledger_tables)
            if leader.schema == "registry":
                ours, theirs = [_plain((store.version, store.unanswered)) for store in stores[leader]]
                assert ours == theirs, f"they differ after {name}"
        for schema, connection in real.items():
            await connection.execute(f"DROP SCHEMA {schema} CASCADE")
    return played


def _seldom_stored(name, answer, tables):
    if kind := {"gates": StoredGates, "units": StoredUnit}.get(name):
        return {field for row in answer for field, value in zip(kind._fields, row, strict=True) if value}
    if name == "past_attempts" and any(it.id in tables.void for job, *_ in answer for it in tables.launched(job)):
        return {"void"}
    return {"members"} if name == "jobs_under" and answer else set()


async def _answer(store, name, arguments):
    try:
        answer = await getattr(store, name)(*arguments)
    except UnavailableError:
        return REFUSED
    if name == "live_jobs" and answer:
        records = np.repeat(answer.records, answer.counts).tolist()
        answer = sorted(zip(answer.ids, answer.submitted_ms, answer.names.split(), answer.queues, records, strict=True))
    return _plain(sorted(answer) if name in UNORDERED else answer)


def _plain(value):
    """Lists and dicts, with JSON texts parsed, since Postgres may write those in another way."""
    match value:
        case msgspec.Raw() | bytes():
            return json.loads(bytes(value))
        case str() if value.startswith("{"):
            return json.loads(value)
        case msgspec.Struct():
            return _plain(msgspec.structs.asdict(value))
        case dict():
            return {key: _plain(it) for key, it in value.items()}
        case list() | tuple() | np.ndarray():
            return list(map(_plain, value))
    return json.loads(value.to_json()) if hasattr(value, "to_json") else value
