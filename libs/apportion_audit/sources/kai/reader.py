"""One survey from all the inputs for a KAI cluster. Each input fills in what the ones before it lack."""

from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta

from apportion.clusterfile import blaming
from apportion.durations import write_duration
from apportion.errors import BadInputError
from apportion.words import counted
from apportion_audit.sources.kai import capacity, dcgm, dra, queues
from apportion_audit.sources.kai.demand import Demand
from apportion_audit.sources.kai.dry_run.snapshot import add_states
from apportion_audit.sources.kai.evictions import add_evictions
from apportion_audit.sources.kai.export import GET_QUEUES, Export
from apportion_audit.sources.kai.gauges import QueueGauges
from apportion_audit.sources.kai.inputs import KaiFile, Prometheus
from apportion_audit.sources.kai.notes import note
from apportion_audit.sources.kai.quantities import gpus_in
from apportion_audit.sources.kai.queries import DEFAULT_WINDOW, Queries
from apportion_audit.sources.kai.series import ALLOCATED, COUNTERS, PAST_SHARE, QUOTA
from apportion_audit.sources.kai.settings import guessed_shard_label, settings_of, stated_shard_label
from apportion_audit.sources.kai.unmodelled.cluster import cluster_gaps, pool_label_gaps
from apportion_audit.sources.kai.unmodelled.groups import group_gaps
from apportion_audit.sources.kai.window import add_window
from apportion_audit.survey import Survey


def survey_kai(
    files: Sequence[KaiFile],
    names: str,
    prometheus: Prometheus | None,
    window: timedelta | None,
    shard_label: str,
    cluster_gpus: int,
) -> Survey:
    export = _read_files(files)
    window = DEFAULT_WINDOW if window is None else window
    if prometheus is None:
        return _survey(export, names, None, window, shard_label, cluster_gpus)

    from apportion_audit.sources.kai.prometheus import PrometheusClient  # Only a server needs the HTTP library.

    with closing(PrometheusClient(*prometheus)) as client:
        source = ", ".join(filter(None, (names, client.url)))
        survey = _survey(export, source, Queries(client, window), window, shard_label, cluster_gpus)
    note(survey.unknown, client.warnings, "Prometheus warns that its answers may be partial: {}.")
    return survey


def _survey(
    export: Export, source: str, queries: Queries | None, window: timedelta, shard_label: str, cluster_gpus: int
) -> Survey:
    if queries:
        present = queries.present()
        export.samples.update({metric: samples for metric, samples in present.items() if samples or metric in COUNTERS})
    gauges = QueueGauges(export)
    survey = Survey(source, [], is_kai=True, unknown=export.unknown)
    stated_label = stated_shard_label(export, shard_label)
    shard_label = stated_label or guessed_shard_label(export)
    dra.add_devices(export)
    settings, demand = settings_of(export, shard_label), Demand(export, shard_label)
    with blaming(survey.source):
        _add_queues(survey, export, gauges, shard_label)
    jobs = (
        add_states(survey, export, demand, settings, shard_label, gauges.values[PAST_SHARE]) if export.snapshots else {}
    )
    capacity.add_nodes(survey, export, demand, shard_label)
    queues.correct_status(survey, export, demand)
    if not export.snapshots:
        survey.unknown.append("What reclaim can return is unknown. Add KAI's snapshot (/get-snapshot) for a dry run.")
    gauges.add_to(survey)
    survey.gaps += cluster_gaps(survey, export, settings, gauges, shard_label)
    survey.gaps += () if stated_label else pool_label_gaps(survey, export, shard_label)
    survey.gaps += group_gaps(survey, export, demand, jobs, shard_label)

    period = "since the scheduler last started"
    if queries:
        length = counted(window.days, "day") if window == timedelta(days=window.days) else write_duration(window)
        survey.at = datetime.fromtimestamp(queries.end, UTC)
        survey.since, survey.utilisation_period, period = survey.at - window, f"over {length}", f"in the last {length}"
        add_window(survey, export, gauges, queries)
    readings = dcgm.devices(export)
    dcgm.add_utilisation(survey, export, readings, queries.gpu_times() if queries else [], jobs)
    installed = sum(gpus_in(node.status.allocatable) for node in export.nodes.values())
    gauges.add_mean_allocation(survey, cluster_gpus or max(installed, dcgm.gpus_seen(export, readings)))
    add_evictions(survey, export, period)
    return survey


def _read_files(files: Sequence[KaiFile]) -> Export:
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
    for causes, sentence in (
        (export.unreadable, "Unreadable objects are left out"),
        (export.misplaced, "Objects have fields at the wrong level, which are ignored"),
    ):
        if causes:
            export.unknown.append(f"{sentence} ({len(causes):,} in all), such as {causes[0].splitlines()[0]}.")
    note(export.unknown, export.other_kinds, "Objects of these kinds are not read: {}.")
    return export


def _add_queues(survey: Survey, export: Export, gauges: QueueGauges, shard_label: str) -> None:
    if export.queues:
        survey.queues = queues.queue_infos(export, shard_label, survey.unknown)
        return
    survey.queues, survey.has_tree = gauges.infos(), False
    if not survey.queues:
        raise BadInputError(
            f"no queue found: there is no Queue object, and no current kai_{QUOTA} from KAI's queue controller; "
            f"add the output of: {GET_QUEUES}"
        )
    survey.unknown.append(
        f"Metrics give no parent, shard, limit or demand, and kai_{ALLOCATED} misses MIG slices and DRA devices. "
        f"Add the Queue objects: {GET_QUEUES}"
    )
