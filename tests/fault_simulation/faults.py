"""The faults that a seed injects. Each seed uses only some kinds, so that each of those happens many times."""

from functools import partial
from random import Random

from apportion_runtime import leader_election
from tests.fault_simulation.network import FaultRates
from tests.fault_simulation.workload import FAULTY_S

_COMMON = "crash", "freeze", "partition", "interrupt_a_write", "lose_node_at_launch"
_OF_SERVERS = "stop_nats", "restart_postgres", "lose_lock"
_OF_NODES = "lose_power", "lose_machine", "restart_agent", "reinstall", "shrink", "add_pressure", "upgrade_agent"
_OF_NODES += "isolate_node", "isolate_node"
_OF_THE_HEAD = "stop_head", "stop_head", "stop_registry", "kill_head", "freeze_head"


class Faults:
    """There are none until `schedule` is called. All have ended by `end_s`."""

    def __init__(self, cluster, seed):
        self._cluster, self._clock, self._tally = cluster, cluster.clock, cluster.tally
        self._random = Random(f"faults {seed}")
        self._pick = self._random.choice
        self.end_s, self._waits_for_launch = 0, False

    def schedule(self, only=()):
        """`only` names the kinds to pick from. Each kind is the method of that name."""
        cluster, random = self._cluster, self._random
        cluster.network.rates = FaultRates(*(self._pick([0, 0, 0.02, 0.1]) for _ in FaultRates._fields))
        cluster.postgres.slow_share = self._pick([0, 0, 0.1])
        kinds = only or random.sample([*_COMMON * 2, *_OF_SERVERS, *_OF_NODES, *_OF_THE_HEAD], random.randint(1, 6))
        for machine in cluster.machines if "upgrade_agent" in kinds else ():
            machine.has_older_agent = True
        for _ in range(random.randint(1, 10)):
            self._clock.after(random.uniform(0, FAULTY_S), getattr(self, self._pick(kinds)))
        self._clock.after(FAULTY_S, self._stop)
        self.end_s = FAULTY_S
        self._depose_unhealthy_leaders()

    def _stop(self):
        cluster = self._cluster
        cluster.network.rates, cluster.postgres.slow_share = FaultRates(), 0
        cluster.postgres.write_faults.clear()
        self._waits_for_launch = False

    def _record(self, kind):
        self._tally[f"fault: {kind}"] += 1
        self._cluster.trace("fault", kind)

    def _duration(self, length_s=None):
        """How long a fault lasts. Some are longer than a lease, and some long enough for a node to be lost."""
        length_s = length_s or self._pick([2, 2, 15, 15, 50, 50, 130, 200]) * self._random.uniform(1, 1.2)
        self.end_s = max(self.end_s, self._clock.now + length_s)
        return length_s

    def _pick_host(self, role=None):
        hosts = self._cluster.hosts
        role = role or self._pick(["ledger", "ledger", "registry", "placement", "preemption", "agent", "agent"])
        leader = self._cluster.postgres.leaders.get(role)
        if leader and self._random.random() < 0.8:
            return hosts[leader.process.name]
        return self._pick([host for host in hosts.values() if host.role == role])

    def crash(self, host=None, length_s=None):
        host = host or self._pick_host()
        if host.kill(self._duration(length_s)):
            self._record(f"{host.role} crashed")

    def freeze(self, host=None, length_s=None):
        host = host or self._pick_host()
        if (process := host.process).is_dead or process.is_frozen:
            return
        self._record(f"{host.role} frozen")
        process.is_frozen = True
        self._clock.after(self._duration(length_s), process.thaw)

    def _depose_unhealthy_leaders(self, unhealthy_before=()):
        """As in `leader_election`: a standby closes the connection of a leader that stays frozen or cut off."""
        postgres = self._cluster.postgres
        unhealthy = [it for it in postgres.leaders.values() if not self._is_healthy(it.process)]
        for leader in unhealthy:
            if leader in unhealthy_before and any(map(self._is_healthy, postgres.standbys(leader.schema))):
                self._record(f"{leader.schema} deposed")
                leader.close(unnoticed_s=self._pick([0, 1, leader_election.ANSWER_WITHIN_S]))
        if self._clock.now < self.end_s:
            self._clock.after(leader_election.DEPOSE_SMALL_AFTER_S, self._depose_unhealthy_leaders, unhealthy)

    def _is_healthy(self, process):
        return not process.is_frozen and not self._cluster.network.is_cut(process)

    def lose_lock(self):
        """As behind a connection pooler. The leader goes on, and only its epoch keeps it from committing."""
        postgres = self._cluster.postgres

        def unlock(_=None):
            if (leader := postgres.leaders.get("ledger")) and postgres.standbys("ledger"):
                self._record("ledger lost its lock")
                postgres.unlock(leader)
            return self._random.uniform(0.1, 8)

        return unlock() if self._pick([True, False]) else postgres.write_faults["ledger"].append((True, unlock))

    def partition(self, host=None, length_s=None):
        self._cut((host or self._pick_host()).name, self._duration(length_s))
        self._record("partition")

    def stop_nats(self, length_s=None):
        self._cut("nats", self._duration(length_s))
        self._record("NATS down")

    def _cut(self, name, length_s):
        cut_until = self._cluster.network.cut_until
        cut_until[name] = max(cut_until[name], self._clock.now + length_s)

    def restart_postgres(self, length_s=None):
        postgres = self._cluster.postgres
        postgres.down_until_s = max(postgres.down_until_s, self._clock.now + self._duration(length_s))
        for connection in postgres.connections.copy():
            connection.close()
        self._record("Postgres down")

    def stop_head(self, length_s=None):
        """As a reboot: the registries are told to stop, and all else goes once they have."""
        length_s = length_s or self._outage_s()
        stopping = {it for it in self._cluster.hosts.values() if it.role == "registry"}

        def has_stopped(host):
            stopping.remove(host)
            if not stopping:
                self._take_head_away(length_s)

        for host in [it for it in self._cluster.hosts.values() if it in stopping]:
            host.stop(False, self._duration(length_s), partial(has_stopped, host))
        self._record("head stopped in order")

    def stop_registry(self):
        """A standby may take over. A node may be cut off while the leases are extended, or soon after."""
        self._pick_host("registry").stop(False, self._duration())
        self._cut_off_a_node_soon(30)
        self._record("registry stopped in order")

    def kill_head(self, length_s=None):
        self._take_head_away(length_s or self._outage_s())
        self._record("head killed")

    def freeze_head(self, length_s=None):
        length_s = length_s or self._duration()
        self._cut("nats", length_s)
        for host in self._head():
            self.freeze(host, length_s)
        self._record("head frozen")

    def _outage_s(self):
        """A node may miss the outage's beginning, or its end."""
        length_s = self._pick([15, 130, 200, 400])
        self._cut_off_a_node_soon(length_s + 30)
        return length_s

    def _cut_off_a_node_soon(self, within_s):
        if self._pick([True, False]):
            at_s = self._duration(self._random.uniform(0.1, within_s))
            self._clock.after(at_s, self.partition, self._pick_host("agent"), self._pick([50, 250, 400]))

    def _take_head_away(self, length_s):
        for host in self._head():
            host.kill(length_s)
        self.stop_nats(length_s)
        self.restart_postgres(length_s)

    def _head(self):
        return [host for host in self._cluster.hosts.values() if host.role != "agent"]

    def _lost_after_s(self):
        return self._cluster.checker.model.shard.get("lostAfter", 180)

    def isolate_node(self):
        self.partition(self._pick_host("agent"), self._lost_after_s() + self._random.uniform(0, 60))

    def lose_node_at_launch(self):
        self._waits_for_launch = True

    def launch_is_read(self, node):
        """After `lose_node_at_launch`: with a launch on its way, take the node away until about when it is lost.

        Around then, the ledger or the registry may be away too, and a deposed registry may wake.
        """
        if self._waits_for_launch:
            self._waits_for_launch, uniform = False, self._random.uniform
            lost_s = self._lost_after_s()
            faults = [self.partition, self.crash, self.freeze]
            self._pick(faults)(self._cluster.hosts[node], lost_s + uniform(-5, 25))
            role, fault = self._pick(["ledger", "ledger", "registry"]), self._pick([*faults, None])
            for host in self._cluster.hosts.values():
                if fault and host.role == role:
                    self._clock.after(self._duration(lost_s + uniform(-30, 10)), fault, host, uniform(30, 70))
            if self._pick([False, False, True]):
                self.freeze(self._pick_host("registry"), lost_s + uniform(0, 40))
            self._record("node away with a launch on its way")

    def interrupt_a_write(self):
        schema, is_before = self._pick(["ledger", "ledger", "registry"]), self._pick([True, False])
        fault = partial(self._interrupt, self._pick(["cut", "crash", "freeze"]), is_before)
        self._cluster.postgres.write_faults[schema].append((is_before, fault))

    def _interrupt(self, how, is_before, connection):
        host = self._cluster.hosts[connection.process.name]
        if how == "freeze":
            return self.freeze(host)
        self._record(f"unclear commit, {'not ' * is_before}made")
        return connection.close() if how == "cut" else self.crash(host)

    def lose_power(self):
        host = self._pick_host("agent")
        host.kill(self._duration())
        host.machine.lose_power()
        self._record("machine restarted")

    def lose_machine(self):
        if not any(it.is_gone for it in self._cluster.machines):
            host = self._pick_host("agent")
            host.machine.is_gone = True
            host.kill(None)
            self._record("machine gone for good")

    def restart_agent(self):
        self._pick_host("agent").stop(hands_back=self._pick([True, False]), away_s=self._duration())
        self._record("agent stopped cleanly")

    def upgrade_agent(self, host=None, length_s=None):
        """Its jobs keep the shims of the earlier release."""
        host = host or self._pick_host("agent")
        host.machine.has_older_agent = False
        host.stop(hands_back=False, away_s=self._duration(length_s))
        self._record("agent upgraded")

    def reinstall(self):
        host = self._pick_host("agent")
        if host.kill(self._duration()):
            host.machine.reinstall()
            self._record("agent lost its folder")

    def shrink(self):
        machine = self._pick(self._cluster.machines)
        first, name = machine.first_spec, self._pick(["gpu", "gpu", "cpu", "memory"])
        least = first.get("sharedCpu", {}).get("cores", 0) * (name == "cpu")
        machine.change_to(first | {"resources": first["resources"] | {name: max(first["resources"][name] // 2, least)}})
        if self._random.random() < 0.5:
            self._clock.after(self._duration(), machine.change_to, first)
        self._record("node shrank")

    def add_pressure(self):
        machine = self._pick(self._cluster.machines)
        machine.change_to(machine.spec, ("its memory is nearly used up",))
        self._clock.after(self._duration(), lambda: machine.change_to(machine.spec))
        self._record("node under pressure")
