"""All the checks of a node. Those that need nothing of the others run at the same time."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path

from apportion import mistakes
from apportion.amounts import GPU, show
from apportion.cluster import Cluster
from apportion_agent.checkup import containers, gpus, host, people, trial
from apportion_agent.fingerprint import hardware, pressure
from apportion_agent.fingerprint.cgroups import Cgroups
from apportion_agent.fingerprint.gpus import Gpus
from apportion_agent.settings import Settings
from apportion_runtime.checkup.findings import Check, Finding
from apportion_runtime.checkup.probes import Probe, cause_and_advice

OFFER = Check("offer")
_STUCK_DISK = "look in `dmesg` for a disk or a network's file system that has stopped answering"
_STUCK_USERS = "see whether `getent passwd` hangs too, and mend the machine's directory of users"
_CORRECT = "if that is not meant, correct the agent's file or options"


def examine(settings: Settings, timeout_s: float) -> list[Finding]:
    def start(check: Check, work: Callable[[], Iterable[Finding]], if_hung: str = _STUCK_DISK) -> Probe[None]:
        return Probe(check, lambda: (list(work()), None), timeout_s, if_hung)

    gpu_probe = Probe(gpus.DRIVER, partial(gpus.examine, settings), timeout_s, gpus.IF_HUNG)
    engine_probe = Probe(containers.ENGINE, partial(containers.examine, settings), timeout_s, containers.IF_HUNG)
    others = [
        start(host.INFINIBAND, partial(host.infiniband, settings), "see whether `ibstat` hangs too"),
        start(host.CGROUPS, host.cgroups),
        start(host.UNIT, host.unit, "see whether `systemctl status` hangs too"),
        start(host.USERS, partial(host.users, settings), _STUCK_USERS),
        start(people.PEOPLE, partial(people.examine, settings), _STUCK_USERS),
        start(host.WORK_FOLDER, partial(host.work_folder, settings)),
        start(host.HOME, partial(host.home_folder, settings)),
    ]
    (of_gpus, found), (of_engine, engine) = gpu_probe.result(), engine_probe.result()
    of_host = [finding for probe in others for finding in probe.result()[0]]
    if found is None:
        unknown = gpus.GPUS, gpus.DEVICE_FILES, containers.ENGINE_GPUS, OFFER
        return [*of_gpus, *of_engine, *of_host, *(it.skipped("the driver has not answered") for it in unknown)]
    files = start(gpus.DEVICE_FILES, partial(gpus.device_files, settings, found), _STUCK_USERS)
    inside = start(containers.ENGINE_GPUS, partial(containers.gpus_in_containers, engine, found))
    offer = start(OFFER, partial(_offer, settings, found, engine.name if engine else None))
    return [*of_gpus, *files.result()[0], *of_engine, *inside.result()[0], *of_host, *offer.result()[0]]


def try_jobs(settings: Settings, image: str | None, timeout_s: float) -> list[Finding]:
    wanted = trial.Trial(image)
    timeout_s += wanted.time_limit_s + trial.STOP_WITHIN_S
    work = partial(trial.run, settings, wanted)
    return Probe(trial.TRIAL, work, timeout_s, gpus.IF_HUNG, grace_s=trial.STOP_WITHIN_S).result()[0]


def _offer(settings: Settings, found: Gpus, engine: str | None) -> Iterator[Finding]:
    """It has a process of its own, so the log has only what the agent would warn of."""
    logging.getLogger().addHandler(log := BufferingHandler(capacity=1000))
    folder = str(host.nearest_existing(Path(settings.work_dir)))
    node = hardware.offer(settings, hardware.measure(cgroups := Cgroups(), found, folder, 0), found, engine)
    amounts = ", ".join(f"{name} {show(name, amount.value)}" for name, amount in node.resources.items())
    yield OFFER.ok(f"node {node.name}, in shard {node.shard}: {amounts}")
    for cause in pressure.Pressure(settings.pressure).update(pressure.sample(cgroups, (), lambda _: False, 0)):
        yield OFFER.warning(f"{cause}, so the node takes no jobs", "stop what uses it, or lower `pressure.memory`")
    if GPU in node.resources and not found.found:
        yield OFFER.warning(f"offering {show(GPU, node.resources[GPU].value)} gpu, but found none", _CORRECT)
    for warning in (*(record.getMessage() for record in log.buffer), *mistakes.in_cluster(Cluster(nodes=[node]))):
        yield OFFER.warning(*cause_and_advice(warning, _CORRECT))
