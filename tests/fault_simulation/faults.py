"""The faults that a seed injects. Each seed uses only some kinds, so that each of those strikes many times."""

from functools import partial
from random import Random

from apportion_runtime import leader_election
from tests.fault_simulation.network import Weather
from tests.fault_simulation.workload import STORM_S

_COMMON = "crash", "freeze", "partition", "trap_a_commit", "ambush"
_OF_SERVERS = "stop_nats", "restart_postgres", "lose_lock"
_OF_NODES = "lose_power", "lose_machine", "restart_agent", "reinstall", "shrink", "press"


class Faults:
    def __init__(self, cluster, seed, only=()):
        self._cluster, self._clock, self._tally = cluster, cluster.clock, cluster.tally
        self._random = random = Random(f"faults {seed}")
        self._pick = random.choice
        cluster.network.weather = Weather(*(self._pick([0, 0, 0.02, 0.1]) for _ in Weather._fields))
        cluster.postgres.slowness = self._pick([0, 0, 0.1])
        kinds = only or random.sample([*_COMMON * 2, *_OF_SERVERS, *_OF_NODES], random.randint(1, 6))
        for _ in range(random.randint(1, 10)):
            self._clock.after(random.uniform(0, STORM_S), getattr(self, f"_{self._pick(kinds)}"))
        self._clock.after(STORM_S, self._calm)
        self.end_s, self._lies_in_wait = STORM_S, False
        self._depose_unfit_leaders()

    def _calm(self):
        cluster = self._cluster
        cluster.network.weather, cluster.postgres.slowness = Weather(), 0
        cluster.postgres.traps.clear()
        self._lies_in_wait = False

    def _note(self, kind):
        self._tally[f"fault: {kind}"] += 1
        self._cluster.trace("fault", kind)

    def _while(self, length_s=None):
        """Some are longer than a lease, and some long enough for a node to be lost."""
        length_s = length_s or self._pick([2, 2, 15, 15, 50, 50, 130, 200]) * self._random.uniform(1, 1.2)
        self.end_s = max(self.end_s, self._clock.now + length_s)
        return length_s

    def _a_host(self, role=None):
        hosts = self._cluster.hosts
        role = role or self._pick(["ledger", "ledger", "registry", "placement", "preemption", "agent", "agent"])
        leader = self._cluster.postgres.leaders.get(role)
        if leader and self._random.random() < 0.8:
            return hosts[leader.process.name]
        return self._pick([host for host in hosts.values() if host.role == role])

    def _crash(self, host=None, length_s=None):
        host = host or self._a_host()
        if host.kill(self._while(length_s)):
            self._note(f"{host.role} crashed")

    def _freeze(self, host=None, length_s=None):
        host = host or self._a_host()
        if (process := host.process).is_dead or process.is_frozen:
            return
        self._note(f"{host.role} frozen")
        process.is_frozen = True
        self._clock.after(self._while(length_s), process.thaw)

    def _depose_unfit_leaders(self, unfit_before=()):
        """As in `leader_election`: a standby closes the connection of a leader that stays frozen or cut off."""
        postgres = self._cluster.postgres
        unfit = [it for it in postgres.leaders.values() if not self._is_fit(it.process)]
        for leader in unfit:
            if leader in unfit_before and any(map(self._is_fit, postgres.standbys(leader.schema))):
                self._note(f"{leader.schema} deposed")
                leader.close(unnoticed_s=self._pick([0, 1, leader_election.ANSWER_WITHIN_S]))
        if self._clock.now < self.end_s:
            self._clock.after(leader_election.DEPOSE_AFTER_S, self._depose_unfit_leaders, unfit)

    def _is_fit(self, process):
        return not process.is_frozen and not self._cluster.network.is_cut(process)

    def _lose_lock(self):
        """As behind a connection pooler. The leader goes on, and only its epoch keeps it from committing."""
        postgres = self._cluster.postgres

        def unlock(_=None):
            if (leader := postgres.leaders.get("ledger")) and postgres.standbys("ledger"):
                self._note("ledger lost its lock")
                postgres.unlock(leader)
            return self._random.uniform(0.1, 8)

        return unlock() if self._pick([True, False]) else postgres.traps["ledger"].append((True, unlock))

    def _partition(self, host=None, length_s=None):
        self._cut((host or self._a_host()).name, self._while(length_s))
        self._note("partition")

    def _stop_nats(self):
        self._cut("nats", self._while())
        self._note("NATS down")

    def _cut(self, name, length_s):
        cut_until = self._cluster.network.cut_until
        cut_until[name] = max(cut_until[name], self._clock.now + length_s)

    def _restart_postgres(self):
        postgres = self._cluster.postgres
        postgres.down_until_s = max(postgres.down_until_s, self._clock.now + self._while())
        for connection in postgres.connections.copy():
            connection.close()
        self._note("Postgres down")

    def _ambush(self):
        self._lies_in_wait = True

    def launch_is_read(self, node):
        """An ambush: with a launch on its way, the node is away for about as long as it takes to be lost.

        Around then, the ledger or the registry may be away too, and a deposed registry may wake.
        """
        if self._lies_in_wait:
            self._lies_in_wait, uniform = False, self._random.uniform
            faults = [self._partition, self._crash, self._freeze]
            self._pick(faults)(self._cluster.hosts[node], uniform(175, 205))
            role, fault = self._pick(["ledger", "ledger", "registry"]), self._pick([*faults, None])
            for host in self._cluster.hosts.values():
                if fault and host.role == role:
                    self._clock.after(self._while(uniform(150, 190)), fault, host, uniform(30, 70))
            if self._pick([False, False, True]):
                self._freeze(self._a_host("registry"), uniform(180, 220))
            self._note("node away with a launch on its way")

    def _trap_a_commit(self):
        schema, is_before = self._pick(["ledger", "ledger", "registry"]), self._pick([True, False])
        trap = partial(self._spring, self._pick(["cut", "crash", "freeze"]), is_before)
        self._cluster.postgres.traps[schema].append((is_before, trap))

    def _spring(self, how, is_before, connection):
        host = self._cluster.hosts[connection.process.name]
        if how == "freeze":
            return self._freeze(host)
        self._note(f"unclear commit, {'not ' * is_before}made")
        return connection.close() if how == "cut" else self._crash(host)

    def _lose_power(self):
        host = self._a_host("agent")
        host.kill(self._while())
        host.machine.lose_power()
        self._note("machine restarted")

    def _lose_machine(self):
        if not any(it.is_gone for it in self._cluster.machines):
            host = self._a_host("agent")
            host.machine.is_gone = True
            host.kill(None)
            self._note("machine gone for good")

    def _restart_agent(self):
        self._a_host("agent").stop(hands_back=self._pick([True, False]), away_s=self._while())
        self._note("agent stopped in order")

    def _reinstall(self):
        host = self._a_host("agent")
        if host.kill(self._while()):
            host.machine.reinstall()
            self._note("agent lost its folder")

    def _shrink(self):
        machine = self._pick(self._cluster.machines)
        built, name = machine.built_as, self._pick(["gpu", "gpu", "cpu", "memory"])
        least = built.get("sharedCpu", {}).get("cores", 0) * (name == "cpu")
        machine.become(built | {"resources": built["resources"] | {name: max(built["resources"][name] // 2, least)}})
        if self._random.random() < 0.5:
            self._clock.after(self._while(), machine.become, built)
        self._note("node shrank")

    def _press(self):
        machine = self._pick(self._cluster.machines)
        machine.become(machine.spec, ("its memory is nearly used up",))
        self._clock.after(self._while(), lambda: machine.become(machine.spec))
        self._note("node under pressure")
