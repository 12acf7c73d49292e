"""Random decisions, as a proposer with a bug might send them. Most are near enough to legal to get a full recheck."""

from apportion_engine.records.decisions import Decision, Placement, Victim

_WITHOUT_VICTIMS = ["allocate", "backfill", "backfill", "lend", "lend", "timedHold", "timedHold"]
_WITH_VICTIMS = ["consolidate", "consolidate", "preempt", "reclaim", "inQuotaReclaim"]


def forged(state, random):
    """For a job that waits, or None if there is none."""
    if not (waiting := [job for job in state.jobs.values() if job.increment]) or not state.nodes:
        return None
    job, rule = random.choice(waiting), random.choice([*_WITHOUT_VICTIMS, *_WITH_VICTIMS])
    running = [other for other in state.jobs.values() if other.active and other is not job]
    taken, gone, victims = set(), set(), []
    for other in random.sample(running, min(len(running), random.choice([1, 1, 2]) * (rule in _WITH_VICTIMS))):
        victims.append(random.choice([other.oldest_first(), other.oldest_first()[-1:]]))
        gone.update(victims[-1])

    def places(of, count):
        return tuple(_placement(state, of, gone, taken, random) for _ in range(count))

    def victim(group):
        moves = rule == "consolidate" or random.random() < 0.2
        replicas = tuple((each.replica, each.node.name) for each in group)
        return Victim(group[0].job.id, replicas, places(group[0].job, len(group) * moves))

    lifted = tuple(holder.id for holder in state.holds if holder is not job and random.random() < 0.2)
    return Decision(rule, job.id, places(job, job.increment), tuple(map(victim, victims)), lifted)


def _placement(state, job, gone, taken, random):
    """It prefers the GPUs that nothing else will use, whether or not they are held or reserved."""
    node = random.choice(list(state.nodes.values()))
    options = state.layout.fit(job.shape).options_on(node)
    if not options:
        return Placement(node.name, (), False)
    footprint, busy = random.choice(options), {gpu for each in node.allocations - gone for gpu in each.gpus}
    devices = sorted(range(len(node.devices)), key=lambda gpu: ((node, gpu) in taken, gpu in busy, random.random()))
    gpus = tuple(sorted(devices[: footprint.devices]))
    taken.update((node, gpu) for gpu in gpus)
    return Placement(node.name, gpus, footprint.is_pooled)
