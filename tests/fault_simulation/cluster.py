"""One seed's run: a storm of faults over a workload, then calm until all work that can finish has."""

import asyncio
import hashlib
from collections import Counter
from itertools import count
from random import Random

from msgspec import json

from apportion import subjects
from apportion.callers import OWNER
from apportion.errors import ApportionError, BadInputError
from apportion_ledger.storage import store
from tests.fault_simulation.checker import Checker
from tests.fault_simulation.clock import Clock, Process
from tests.fault_simulation.faults import Faults
from tests.fault_simulation.hosts import Host
from tests.fault_simulation.machines import Machine
from tests.fault_simulation.network import LONGEST_DELAY_S, Bus, Network
from tests.fault_simulation.postgres import Postgres
from tests.fault_simulation.wiring import wired
from tests.fault_simulation.workload import Command, Workload

_NODES_SETTLE_WITHIN_S = 600
_WORK_ENDS_WITHIN_S = 3 * 3600
_KEYED = subjects.APPLY, subjects.SUBMIT, subjects.CANCEL, subjects.DELETE


class Cluster:
    """`history` has every fault and every statement that wrote, with its time."""

    def __init__(self, seed, tally=None):
        self.seed, self.tally, self.history = seed, Counter() if tally is None else tally, []
        self.clock, self.workload, self.statements = Clock(), Workload(seed), []
        self.network, self.postgres = Network(self.clock, seed, self.tally), Postgres(self.clock, seed, self._ran)
        self.checker = Checker(self, self.workload)
        self.machines = [
            Machine(self.clock, spec, self.workload.habits, self.checker.witness, self.tally)
            for spec in self.workload.nodes
        ]
        self.hosts, self._keys = {}, count()

    def run(self, only=()):
        """Raises at the first broken invariant. `only` names the kinds of fault to pick from."""
        with wired(self):
            self._start_services()
            self.faults, user = Faults(self, self.seed, only), Process(self.clock, "user", None)
            self._bus = Bus(self.network, user, OWNER)
            story = user.create_task(self._play())
            try:
                self.clock.run(story.done)
                story.result()
            finally:
                for process in (user, *(host.process for host in self.hosts.values())):
                    process.kill()
                self.clock.run(lambda: True)
        return self

    def trace(self, *what):
        self.history.append((round(self.clock.now, 6), *what))

    @property
    def digest(self):
        return hashlib.sha256(repr(self.history).encode()).hexdigest()

    def _start_services(self):
        random = Random(f"hosts {self.seed}")
        for role, chance in {"ledger": 0.7, "registry": 0.5, "placement": 0.2, "preemption": 0.2}.items():
            for name in [role, f"{role} 2"][: 1 + (random.random() < chance)]:
                self.hosts[name] = Host(self, role, name)
        self.hosts |= {machine.name: Host(self, "agent", machine.name, machine) for machine in self.machines}

    def _ran(self, connection, statement, arguments, outcome):
        self.statements.append((connection.schema, statement, arguments, outcome))
        if isinstance(outcome, Exception):
            self.tally["fault: commit fenced off"] += 1
        elif statement == store._TAKE_OVER:
            self.trace("takes over", connection.process.name)
            self.checker.took_over()
        elif statement.startswith("SELECT write("):
            self.trace("commits", connection.process.name, arguments[0])
            self.checker.committed(connection.process)
        elif statement == store._SPECS:
            for row in self.postgres.tables["ledger"].allocations.values():
                if (
                    row["job_id"] in arguments[0]
                    and "launched_ms" in row
                    and not row.keys() & {"started_ms", "ended_ms"}
                ):
                    self.faults.launch_is_read(row["node"])

    async def _play(self):
        clock, checker, books = self.clock, self.checker, self.checker.books
        commands = [Command(0, subjects.APPLY, self.workload.first_file), *self.workload.commands]
        sending = asyncio.gather(*map(self._send, commands))
        while not sending.done() or clock.now < self.faults.end_s + LONGEST_DELAY_S:
            await asyncio.sleep(5)
            checker.hold_to(clock.now < _WORK_ENDS_WITHIN_S, "liveness", "a command is never answered")
        sending.result()
        calm_s = clock.now
        for name in [name for name in books.nodes if any(name in it.body.get("nodes", ()) for it in commands)]:
            await self._send(Command(0, subjects.UNCORDON, {"nodes": [name]}))  # A late copy may have cordoned it.
        while (wrong := checker.wrong_nodes()) or books.attempts or books.could_start():
            is_late = wrong and clock.now > calm_s + _NODES_SETTLE_WITHIN_S
            checker.hold_to(not is_late, "node", f"the ledger is wrong about {wrong} for good")
            checker.hold_to(clock.now < _WORK_ENDS_WITHIN_S, "liveness", f"{books.could_start()} never finish")
            checker.check_progress(calm_s)
            await asyncio.sleep(10)
        await self._send(Command(0, subjects.CANCEL, {"jobs": [it.name for it in books.entries.values()]}))
        checker.check_all_is_zero()
        self.tally["simulated seconds"] += round(clock.now)

    async def _send(self, command):
        """As the client does: again, under the same key, until it is answered."""
        body = json.encode(command.body | ({"key": f"k{next(self._keys)}"} if command.subject in _KEYED else {}))
        await asyncio.sleep(command.at_s - self.clock.now)
        self.checker.witness.asks(command)
        while True:
            try:
                await self._bus.ask(command.subject.undecoded(), body)
            except BadInputError:
                return self.clock.guarded(self.checker.witness.answered, command, True)
            except ApportionError:
                await asyncio.sleep(5)
            else:
                return self.clock.guarded(self.checker.witness.answered, command, False)
