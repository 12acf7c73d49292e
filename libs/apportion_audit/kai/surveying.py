"""One survey from all that is given of a KAI cluster. Each input fills in what the ones before it could not tell."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from apportion.clusterfile import blaming
from apportion.durations import write_duration
from apportion.errors import BadInputError
from apportion.words import counted
from apportion_audit.kai import dcgm, queues
from apportion_audit.kai.evictions import add_evictions
from apportion_audit.kai.export import GET_QUEUES, Export
from apportion_audit.kai.gauges import Gauges
from apportion_audit.kai.inputs import KaiFile, Prometheus
from apportion_audit.kai.notes import note
from apportion_audit.kai.quantities import gpus_in
from apportion_audit.kai.queries import DEFAULT_WINDOW, Queries
from apportion_audit.kai.series import ALLOCATED, COUNTERS, QUOTA
from apportion_audit.kai.server import Server
from apportion_audit.kai.snapshot import add_states
from apportion_audit.kai.window import add_past
from apportion_audit.survey import Survey


def survey_kai(
    files: Sequence[KaiFile],
    names: str,
    prometheus: Prometheus | None,
    window: timedelta | None,
    shard_label: str,
    cluster_gpus: int,
) -> Survey:
    export = _gathered(files)
    window = DEFAULT_WINDOW if window is None else window
    server = Server(*prometheus) if prometheus else None
    queries = Queries(server, window) if server else None
    if queries:
        present = queries.present()
        export.samples.update({metric: samples for metric, samples in present.items() if samples or metric in COUNTERS})
    gauges = Gauges(export)
    survey = Survey(
        ", ".join(filter(None, (names, server.url if server else ""))), [], is_kai=True, unknown=export.unknown
    )
    for snapshot, _ in export.snapshots:
        shard_label = snapshot.scheduler_params.partition_params.node_pool_label_key or shard_label
    with blaming(survey.source):
        _add_accounts(survey, export, gauges, shard_label)
    jobs = add_states(survey, export, shard_label) if export.snapshots else {}
    queues.correct_status(
        [it for it in survey.accounts if it.shard not in survey.states and export.queues], export, survey.unknown
    )
    if not export.snapshots:
        survey.unknown.append("What reclaim can return is unknown. Add KAI's snapshot (/get-snapshot) for a dry run.")
    gauges.add_to(survey)

    over = "since the scheduler last started"
    if queries:
        length = counted(window.days, "day") if window == timedelta(days=window.days) else write_duration(window)
        survey.at = datetime.fromtimestamp(queries.end, UTC)
        survey.since, survey.usage_over, over = survey.at - window, f"over {length}", f"in the last {length}"
        add_past(survey, export, gauges, queries)
    readings = dcgm.devices(export)
    dcgm.add_utilisation(survey, export, readings, queries.stints() if queries else [], jobs)
    installed = sum(gpus_in(node.status.allocatable) for node in export.nodes.values())
    gauges.add_mean_allocation(survey, cluster_gpus or max(installed, dcgm.gpus_seen(readings)))
    add_evictions(survey, export, over)
    note(survey.unknown, server.warnings if server else (), "Prometheus warns that its answers may be partial: {}.")
    return survey


def _gathered(files: Sequence[KaiFile]) -> Export:
    export = Export()
    for file in files:
        count = export.count
        with blaming(file.path):
            if file.archive:
                export.add_archive(file.archive)
            export.add_metrics(file.metrics)
            export.add_document(list(file.documents))
        if export.count == count:
            export.unknown.append(f"Nothing that the audit reads is in {file.path}. Check where it was exported from.")
    note(export.unknown, export.other_kinds, "Objects of these kinds are not read: {}.")
    return export


def _add_accounts(survey: Survey, export: Export, gauges: Gauges, shard_label: str) -> None:
    if export.queues:
        survey.accounts = queues.accounts_of(export, shard_label, survey.unknown)
        gpus = Counter[str]()
        for node in export.nodes.values():
            gpus[node.shard(shard_label)] += gpus_in(node.status.allocatable) if node.is_usable else 0
        shards = {it.shard for it in survey.accounts}
        survey.gpus = {shard: count for shard, count in gpus.items() if shard in shards and count}
        return
    survey.accounts, survey.knows_tree = gauges.accounts(), False
    if not survey.accounts:
        raise BadInputError(
            f"no queue found: there is no Queue object, and no current kai_{QUOTA} from KAI's queue controller; "
            f"add the output of: {GET_QUEUES}"
        )
    survey.unknown.append(
        f"Metrics give no parent, shard, limit or demand, and kai_{ALLOCATED} misses MIG slices and DRA devices. "
        f"Add the Queue objects: {GET_QUEUES}"
    )
