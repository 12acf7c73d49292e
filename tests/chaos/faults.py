"""Planning faults from a seed, and injecting them."""

from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

from tests.chaos.rig import AGENTS, CLIENTS, MACHINES, SERVERS, SERVICES, WITH_A_DATABASE

ON_PROCESSES = "kill", "freeze"
ON_LINKS = "cut", "delay", "black hole", "lose replies"
_SHORT_S, _LONG_S = (0.2, 3), (8, 16)  # The long ones leave time for a takeover, or for a node to fall silent.
_OUTAGE_S = 230


class Fault(NamedTuple):
    """A fault on links affects those between `target` and `server`, or with no server, all of the target's."""

    at_s: float
    for_s: float
    kind: str
    target: str
    server: str | None = None


def plan(rng, count, seconds, outage):
    """Faults overlap, but each target has one at a time. Every target is hit before any is hit again."""
    faults, deck, busy_until_s = [], [], {}
    for at_s in sorted((number + rng.uniform(-1, 1)) % count * seconds / count for number in range(count)):
        for_s = min(rng.uniform(*_LONG_S if rng.random() < 0.3 else _SHORT_S), max(seconds - at_s, _SHORT_S[0]))
        barred = {name for name, until_s in busy_until_s.items() if until_s > at_s} | _protected_targets(
            outage, at_s, for_s
        )
        while not (target := next((name for name in deck if name not in barred), None)):
            deck += _shuffled_targets(rng)
        deck.remove(target)
        kinds = (
            [*ON_LINKS] if target in CLIENTS else [*ON_LINKS, *ON_PROCESSES * 2, *["crash"] * 3 * (target in MACHINES)]
        )
        kind = rng.choice(kinds)
        server = rng.choice([*SERVERS, None]) if kind in ON_LINKS and target in WITH_A_DATABASE else None
        faults.append(Fault(round(at_s, 2), round(for_s, 2), kind, target, server))
        busy_until_s[target] = at_s + for_s
    return faults


def plan_outage(rng, seconds):
    """An agent stays away until its node is lost."""
    kind = rng.choice(["kill", "freeze", "black hole"])
    return Fault(round(rng.uniform(0.2, 0.5) * seconds, 2), _OUTAGE_S, kind, rng.choice(MACHINES))


def _shuffled_targets(rng):
    targets = [*SERVERS, *SERVICES, *AGENTS, rng.choice(CLIENTS), "ledger-a", "ledger-b"]
    return rng.sample(targets, len(targets))


def _protected_targets(outage, at_s, for_s):
    """The targets that a fault must not hit during the outage, or the node would never be counted as lost.

    A new registry counts a node's silence from its own start, and counts no node as lost while most are silent.
    """
    if not outage or not outage.at_s - for_s - 10 < at_s < outage.at_s + outage.for_s:
        return set()
    agents = AGENTS if at_s < outage.at_s + 40 else [outage.target]
    return {*SERVERS, "registry-a", "registry-b", *agents}


@asynccontextmanager
async def injected(rig, fault):
    """A `crash` takes an agent's jobs with it. Any other fault of an agent leaves them running."""
    if fault.kind not in ON_LINKS:
        process, with_descendants = rig.processes[fault.target], fault.kind == "crash" or fault.target in SERVERS
        async with (
            process.frozen(with_descendants=with_descendants)
            if fault.kind == "freeze"
            else process.killed(with_descendants=with_descendants)
        ):
            yield
        return
    links = [link for ends, link in rig.links.items() if fault.target in ends and fault.server in (None, *ends)]
    with ExitStack() as stack:
        for link in links:
            only_replies = fault.kind == "lose replies"
            stack.enter_context(link.cut() if fault.kind == "cut" else link.black_hole(only_replies=only_replies))
            if fault.kind in ("black hole", "lose replies"):
                stack.callback(link.reset)
        yield
