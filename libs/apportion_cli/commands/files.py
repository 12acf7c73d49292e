"""Commands that read or write cluster files."""

import time
from collections import Counter
from datetime import timedelta
from typing import TYPE_CHECKING

import click

from apportion import clusterfile, mistakes
from apportion.cluster import Cluster, require_small
from apportion.words import counted
from apportion_cli.commands.completion import FILE
from apportion_cli.commands.options import ask, key_values, output_option, report, scoring_option
from apportion_cli.repeated_options import filter_option
from apportion_reports import tables
from apportion_reports.terminal import note, progress, say, say_json, warn
from apportion_runtime import gc_control
from apportion_simulator.overrides import with_settings

if TYPE_CHECKING:
    from apportion_engine import Scoring


@click.command()
@click.option(
    "--file", "-f", "files", metavar="FILE", type=FILE, multiple=True, help="YAML or JSON; - is standard input."
)
@click.argument("more_files", metavar="[FILE]...", type=FILE, nargs=-1)
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@filter_option(
    "--move-jobs-to", metavar="LEAF", help="For a queue that gets children: the new one that takes its jobs."
)
@output_option
def apply(
    files: tuple[str, ...], more_files: tuple[str, ...], dry_run: bool, move_jobs_to: list[str], as_json: bool
) -> None:
    """Create or update shards, queues and reservations, and submit jobs.

    Either all the files are applied, or none is. An entry replaces the whole one of that name, so a field that it
    leaves out goes back to its default. Each value that changes is shown, old and new. Anything that the files do not
    name is left alone. Applying the same files again changes nothing, except that a reservation's lengths, such as
    `from: 6h`, count from now again.

    \b
    Examples:
      apportion apply -f queues.yaml jobs.yaml
      apportion apply -f queues.yaml --dry-run
      apportion apply -f teams.yaml --move-jobs-to vision-general
      echo 'queues: [{name: research, resources: {gpu: {quota: 8}}}]' | apportion apply -f -
    """
    files += more_files
    if not files:
        raise click.UsageError("no cluster file was given; name one with -f")
    cluster = _without_state(read(files))
    with clusterfile.blaming(*files):
        for job in cluster.jobs:
            require_small(job)
        activity = f"{'checking' if dry_run else 'applying'} {counted(len(cluster.jobs), 'job')}"
        receipt = ask(lambda client: client.apply(cluster, dry_run=dry_run, move_jobs_to=move_jobs_to), activity)
    report(receipt, as_json, tables.receipt)
    warn(*receipt.warnings)
    if dry_run:
        note("This was a dry run, so nothing has changed.")


@click.command()
@click.argument("files", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    callback=key_values,
    help="Override a setting in every shard.",
)
@scoring_option
@output_option
def plan(files: tuple[str, ...], settings: dict[str, str], scoring: "Scoring", as_json: bool) -> None:
    """Show what the scheduler would do, with no server.

    It schedules the cluster that the files describe until nothing more changes, as if every evicted replica stopped at
    once.

    \b
    Examples:
      apportion plan cluster.yaml
      apportion plan cluster.yaml --set placement=spread --output json
      apportion snapshot | apportion plan - new-jobs.yaml
    """
    cluster = with_settings(read(files), settings, "--set")
    with progress(f"planning {counted(len(cluster.jobs), 'job')} on {counted(len(cluster.nodes), 'node')}"):
        from apportion_engine import describe_backend
        from apportion_engine import plan as settle

        choice = describe_backend(scoring, max(Counter(node.shard for node in cluster.nodes).values(), default=0))
        with clusterfile.blaming(*files):
            outcome = settle(cluster, scoring, warn, time.perf_counter, time.time_ns() // 1_000_000)
    if as_json:
        say_json(outcome)
    else:
        say(*tables.plan(outcome), choice)
        if hint := tables.explain_hint(outcome.jobs, files):
            note(*hint)
    warn(*mistakes.in_cluster(cluster), *mistakes.past_waiting(cluster))


@click.command()
@click.option("--show-env", is_flag=True, help="Include the values of variables, and webhooks (admins only).")
@output_option
def snapshot(show_env: bool, as_json: bool) -> None:
    """Print the live cluster as a cluster file.

    The values of the jobs' variables and the queues' webhooks are hidden, since they may be secrets. A person sees
    the commands of their own jobs, a lead those of its queues, and an admin all.

    \b
    Examples:
      apportion snapshot > cluster.yaml
      apportion snapshot | apportion plan - --set placement=binpack
    """
    cluster = ask(lambda client: client.snapshot(hide_env=not show_env, warn=warn))
    if as_json:
        defaults_left_out = cluster.model_dump(mode="json", exclude_defaults=True)
        say_json({section: defaults_left_out.get(section, []) for section in Cluster.model_fields})
    else:
        click.echo(clusterfile.dump(cluster), nl=False)


def read(files: tuple[str, ...]) -> Cluster:
    with progress(f"reading {', '.join(files)}"), gc_control.paused():
        return clusterfile.load(*files)


def _without_state(cluster: Cluster) -> Cluster:
    """Note the parts of a file that only describe a cluster's state and cannot be applied, and drop those of jobs."""
    if cluster.nodes:
        note(f"note: {counted(len(cluster.nodes), 'node')} not applied; nodes come from `apportion agent [--simulate]`")
    if placed := sum(bool(job.running or job.succeeded) for job in cluster.jobs):
        note(f"note: 'running' and 'succeeded' of {counted(placed, 'job')} not applied; a new job starts as pending")
    if timed := sum(bool(job.arrival) for job in cluster.jobs):
        note(f"note: 'arrival' of {counted(timed, 'job')} not applied; a job is submitted now, except in `simulate`")
    if used := sum(queue.used_gpu_hours is not None for queue in cluster.queues):
        note(f"note: 'usedGpuHours' of {counted(used, 'queue')} not applied; the cluster measures it")
    as_new = {"running": [], "succeeded": 0, "arrival": timedelta(0)}
    jobs = [
        job.model_copy(update=as_new) if job.running or job.succeeded or job.arrival else job for job in cluster.jobs
    ]
    return cluster.model_copy(update={"jobs": jobs})


COMMANDS = (apply, plan, snapshot)
