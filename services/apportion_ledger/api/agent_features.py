"""Failing an attempt whose agent is too old for it.

An older agent skips the fields of a `Launch` that it does not know, and would silently run the job without them. So
each agent lists its `Feature`s in every sync, and an attempt that needs another fails with the cause before it starts.

To add one, give it a name in `apportion_protocol.node_messages.Feature`, which makes today's agent announce it, and a
line in `_NEEDS`.
"""

from collections.abc import Callable

from apportion_protocol.node_messages import Assignment, Feature, Launch, ProcessSpec, Report, Sync

_CANNOT_RUN = 126  # As in a shell.

# Whether a launch needs the feature, and the end of "the agent of node N is too old to ...".
_NEEDS: dict[Feature, tuple[Callable[[Launch, ProcessSpec], object], str]] = {
    Feature.ACCOUNTS: (lambda _, process: process.account, "run a job as its user"),
    Feature.PORTS: (lambda _, process: process.ports, "give a job ports"),
    Feature.INTERACTIVE: (lambda _, process: process.stdin or process.tty, "run an interactive job"),
    Feature.SCRIPTS: (lambda _, process: process.script is not None, "run a script"),
    Feature.OUTPUT_FILES: (lambda _, process: process.output_files, "write a job's output to a file"),
}


def features_of(sync: Sync) -> set[str]:
    """One release announced accounts in a field of their own."""
    return {*sync.features, *([Feature.ACCOUNTS] if sync.knows_accounts else [])}


def refusals(sync: Sync, nodes: dict[str, list[Assignment]]) -> list[Report]:
    """The ends of the attempts that this agent cannot start as they ask. A simulated node starts no process."""
    known = features_of(sync)
    missing = [need for feature, need in _NEEDS.items() if feature not in known]
    ends = []
    for node, assignments in nodes.items() if missing else ():
        for it in assignments:
            if it.state == "starting" and it.launch and it.launch.terms:
                tasks = [task for is_needed, task in missing if is_needed(it.launch, it.launch.terms)]
                if tasks:
                    cause = f"the agent of node {node} is too old to {tasks[0]}; upgrade it"
                    ends.append(Report(it.allocation, "exited", _CANNOT_RUN, cause))
    return ends
