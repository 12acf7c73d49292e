"""One run: a workload under faults, and then without faults until all the jobs that can finish have."""

import asyncio
import hashlib
import logging
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from msgspec import json

from apportion import subjects
from apportion.callers import OWNER
from apportion.errors import ApportionError, BadInputError
from apportion_protocol.node_messages import EXTENSION_S
from tests.fault_simulation.checkers.checker import Checker
from tests.fault_simulation.clock import Clock, Process
from tests.fault_simulation.faults import Faults
from tests.fault_simulation.hosts import Host
from tests.fault_simulation.machines import Machine
from tests.fault_simulation.network import MAX_DELAY_S, Bus, Network
from tests.fault_simulation.postgres import Postgres
from tests.fault_simulation.registry_store import RegistryTables
from tests.fault_simulation.stores import LedgerTables
from tests.fault_simulation.workload import Command, Workload

_STANDBY_CHANCES = {"ledger": 0.7, "registry": 0.5, "placement": 0.2, "preemption": 0.2}
_NODES_SETTLE_WITHIN_S = 600
_WORK_ENDS_WITHIN_S = 3 * 3600
_WITHOUT_A_KEY = subjects.CORDON, subjects.UNCORDON, subjects.DRAIN, subjects.DELETE_NODES


class Cluster:
    """`tally` counts the faults, checks and outcomes. `history` has every fault, takeover and commit, with its time."""

    def __init__(self, seed, tally=None, workload=None):
        self.seed, self.tally, self.history = seed, Counter() if tally is None else tally, []
        self.clock, self.workload = Clock(), workload or Workload.random(seed)
        self.network, self.postgres = Network(self.clock, seed, self.tally), Postgres(self.clock, seed)
        self.postgres.listeners.append(self._statement_ran)
        self.ledger_tables, self.registry_tables = LedgerTables(), RegistryTables()
        self.checker, self.faults = Checker(self, self.workload), Faults(self, seed)
        self.machines, self._far_machines = (
            [Machine(self.clock, spec, self.workload.behaviours, self.checker.outside, self.tally) for spec in nodes]
            for nodes in (self.workload.nodes, self.workload.far_nodes)
        )
        self.hosts, self.commands_by_key = {}, {}

    def run(self, only=()):
        """With random standbys and faults, of the kinds in `only` if given. Raises at the first broken invariant."""
        random = Random(f"hosts {self.seed}")
        self._start_hosts(standbys=[role for role, chance in _STANDBY_CHANCES.items() if random.random() < chance])
        self.faults.schedule(only)
        return self._run()

    def run_scripted(self):
        """Without standbys, and with only the faults that the caller has set up."""
        self._start_hosts(standbys=())
        return self._run()

    def run_through(self, outage, at_s, length_s):
        """With this one fault, which must interrupt no job."""
        self.checker.outside.allows_interruptions = False
        self.clock.after(at_s, getattr(self.faults, outage), length_s)
        self.clock.after(at_s + length_s, self.checker.outside.count_survivors, self.machines)
        self.faults.end_s = at_s + length_s
        return self.run_scripted()

    def add_standby(self, role):
        self.hosts[f"{role} 2"] = Host(self, role, f"{role} 2")

    def trace(self, *what):
        self.history.append((round(self.clock.now, 6), *what))

    @property
    def digest(self):
        return hashlib.sha256(repr(self.history).encode()).hexdigest()

    def _start_hosts(self, standbys):
        for role in _STANDBY_CHANCES:
            self.hosts[role] = Host(self, role, role)
            if role in standbys:
                self.add_standby(role)
        self.hosts |= {machine.name: Host(self, "agent", machine.name, machine) for machine in self.machines}
        # No fault picks these, so the second shard always has a node. Those of the network and the head reach them.
        self._far_hosts = [Host(self, "agent", machine.name, machine) for machine in self._far_machines]

    def _run(self):
        user = Process(self.clock, "user", None)
        self._bus = Bus(self.network, user, OWNER)
        playing = user.create_task(self._play())
        with _without_logging():
            try:
                self.clock.run(playing.done)
                playing.result()
            finally:
                for process in (user, *(host.process for host in (*self.hosts.values(), *self._far_hosts))):
                    process.kill()
                self.clock.run(lambda: True)
        return self

    def _statement_ran(self, connection, statement, outcome):
        match statement.name, statement.arguments:
            case "commit", _ if isinstance(outcome, Exception):
                self.tally["fault: commit fenced off"] += 1
            case "commit", (batch, _):
                self.trace("commits", connection.process.name, json.encode(replace(batch, nudged=())))
                self.checker.committed(batch)
            case "take_over", _:
                self.trace("takes over", connection.process.name)
                self.checker.took_over()
            case "specs", (jobs,):
                for row in self.ledger_tables.live_allocations():
                    is_starting = row.launched_ms is not None and row.started_ms is None
                    if row.job_id in jobs and is_starting and row.node in self.hosts:
                        self.faults.launch_is_read(row.node)

    async def _play(self):
        clock, checker, model = self.clock, self.checker, self.checker.model
        commands = [Command(0, subjects.APPLY, self.workload.first_file), *self.workload.commands]
        sending = asyncio.gather(*map(self._send, commands))
        while not sending.done() or clock.now < self.faults.end_s + MAX_DELAY_S:
            await asyncio.sleep(5)
            checker.check(clock.now < _WORK_ENDS_WITHIN_S, "liveness", "a command is never answered")
        sending.result()
        faults_ended_s = clock.now
        for name in [name for name in model.nodes if any(name in it.body.get("nodes", ()) for it in commands)]:
            await self._send(Command(0, subjects.UNCORDON, {"nodes": [name]}))  # A late copy may have cordoned it.
        await self._send(Command(0, subjects.RESUME, {"jobs": ["*"]}))
        while True:
            await self._wait_until_idle(faults_ended_s)
            stuck = checker.promises.free_to_start()  # They can never fit. Others may wait for them, or their turns.
            checker.check(stuck or not checker.promises.runs.live, "blocked", "every job that is left is blocked")
            await self._send(Command(0, subjects.CANCEL, {"jobs": stuck}))
            if not checker.promises.runs.live:
                break
        checker.check_nothing_is_left()
        self.tally["simulated seconds"] += round(clock.now)

    async def _wait_until_idle(self, faults_ended_s):
        clock, checker, model, spared = self.clock, self.checker, self.checker.model, set()
        while (wrong := checker.wrong_nodes()) or self._has_work():
            waited_s = clock.now - faults_ended_s - _NODES_SETTLE_WITHIN_S
            if self._look_like_an_outage(wrong) and any(map(self._has_extension_out, wrong)):
                spared.update(wrong)  # None of them is lost until the agent with the extension has been replaced.
            is_late = any(waited_s > EXTENSION_S * (name in spared or self._has_extension_out(name)) for name in wrong)
            checker.check(not is_late, "node", f"the ledger is wrong about {wrong} for good")
            checker.check(clock.now < _WORK_ENDS_WITHIN_S, "liveness", f"{model.could_start()} never finish")
            checker.check_progress(faults_ended_s)
            await asyncio.sleep(10)

    def _has_work(self):
        model = self.checker.model
        return model.attempts or model.could_start() or self._given_up() or self.checker.promises.is_far_busy()

    def _look_like_an_outage(self, nodes):
        """Whether they are more than half of three or more, so that the registry suspects its own connection."""
        agents = len(self.machines) + len(self._far_machines)
        return agents >= 3 and 2 * len(nodes) > agents

    def _has_extension_out(self, node):
        """Whether an agent that will never be heard again was sent an extension, so that its node must wait for it."""
        [machine] = [it for it in self.machines if it.name == node]
        silent = machine.identities if machine.is_gone else machine.identities[:-1]
        return any(self.registry_tables.lengths.get(it, (0, 0))[1] > EXTENSION_S for it in silent)

    def _given_up(self):
        return [
            run for machine in (*self.machines, *self._far_machines) for run in machine.runs.values() if run.is_given_up
        ]

    async def _send(self, command):
        """Like the real client, it repeats the command under the same key until it is answered."""
        key = f"k{len(self.commands_by_key)}"
        self.commands_by_key[key] = command
        body = json.encode(command.body | ({} if command.subject in _WITHOUT_A_KEY else {"key": key}))
        await asyncio.sleep(command.at_s - self.clock.now)
        self.checker.outside.sent(command)
        while True:
            try:
                await self._bus.ask(command.subject.undecoded(), body)
            except BadInputError:
                return self.clock.guarded(self.checker.outside.answered, command, True)
            except ApportionError:
                await asyncio.sleep(5)
            else:
                return self.clock.guarded(self.checker.outside.answered, command, False)


@contextmanager
def _without_logging():
    """A run logs thousands of warnings about the faults that it causes."""
    logging.disable()
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
