"""The commands that say who is starved, who borrows and why. None of them changes anything."""

import asyncio
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from apportion.durations import parse_duration
from apportion_cli.commands.completion import FILE, JOB, QUEUE
from apportion_cli.commands.options import output_option, report
from apportion_cli.html_file import check_destination
from apportion_reports.terminal import note, progress, say, say_json
from apportion_runtime import gc_control

if TYPE_CHECKING:
    from apportion_audit.report import Report
    from apportion_audit.sources.source import Source

FOUND_STATUS = 4
TOKEN_VARIABLE = "APPORTION_PROMETHEUS_TOKEN"
TENANT_VARIABLE = "APPORTION_PROMETHEUS_TENANT"
_FINDINGS = {
    "violation": ["pairs"],
    "starved": ["pairs", "unpaired", "starved_users"],
    "idle": ["idle", "idle_jobs"],
    "unused": ["unused"],
    "any": ["pairs", "unpaired", "starved_users", "idle", "idle_jobs", "unused"],
}


def _duration(text: str) -> timedelta:
    if not (length := parse_duration(text)):
        raise ValueError("must be more than 0s")
    return length


def _shard_size(text: str) -> tuple[str, int]:
    shard, _, count = text.rpartition("=")
    if not count.strip().isdecimal() or len(count) > 9:
        raise ValueError(f"expected N or SHARD=N, not {text!r}")
    return shard.strip(), int(count)


def _percentage(text: str) -> float:
    percent = float(text.strip().removesuffix("%"))
    if not (1 <= percent <= 100 or (0 <= percent < 1 and text.strip().endswith("%"))):
        raise ValueError("expected a percentage from 0% to 100%")
    return percent / 100


def _findings(text: str) -> list[str]:
    kinds = list(filter(None, (kind.strip().lower() for kind in text.split(","))))
    if not kinds or not set(kinds) <= set(_FINDINGS):
        raise ValueError(f"expected some of {', '.join(_FINDINGS)}")
    return [field for kind in kinds for field in _FINDINGS[kind]]


def source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command a `source`. Put it below the command's own arguments."""

    @click.option(
        "--from", "files", metavar="FILE...", type=FILE, multiple=True, help="A cluster file, or KAI's exports."
    )
    @click.argument("more_files", nargs=-1, metavar="", type=FILE)
    @click.option("--prometheus", metavar="URL", help=f"A KAI cluster's metrics. A token goes in {TOKEN_VARIABLE}.")
    @click.option(
        "--timeout", type=_duration, default="30s", metavar="TIME", help="The time limit for each Prometheus query."
    )
    @click.option(
        "--gpus", type=_shard_size, multiple=True, metavar="[SHARD=]N", help="The number of GPUs in a KAI cluster."
    )
    @click.option("--shard-label", default="kai.scheduler/node-pool", metavar="KEY", help="KAI's label for shards.")
    @wraps(command)
    def with_source(
        files: tuple[str, ...],
        more_files: tuple[str, ...],
        prometheus: str | None,
        timeout: timedelta,
        gpus: tuple[tuple[str, int], ...],
        shard_label: str,
        window: timedelta | None = None,
        **others: Any,
    ) -> None:
        from apportion_audit.sources.files import Prometheus
        from apportion_audit.sources.source import Source

        if more_files and not files:
            raise click.UsageError(f"unexpected {more_files[0]!r}; files go after --from")
        if len(set(gpus)) > len(dict(gpus)):
            raise click.UsageError("--gpus gives one shard two sizes; keep one")
        token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
        tenant = os.environ.get(TENANT_VARIABLE, "").strip() or None
        server = None if prometheus is None else Prometheus(prometheus, token, timeout.total_seconds(), tenant)
        command(source=Source(files + more_files, server, window, dict(gpus), shard_label), **others)

    return with_source


@click.command()
@source_options
@click.option("--window", type=_duration, metavar="TIME", help="Also look back over this long, such as 7d.")
@click.option(
    "--idle-below", type=_percentage, default="10%", metavar="PERCENT", help="GPUs below this utilisation are idle."
)
@click.option(
    "--idle-after",
    type=parse_duration,
    default="5m",
    metavar="TIME",
    help="A job is idle only after running this long.",
)
@click.option(
    "--fail-on",
    type=_findings,
    multiple=True,
    metavar="|".join(_FINDINGS),
    help=f"Exit with {FOUND_STATUS} if there is such a finding.",
)
@click.option("--thorough", is_flag=True, help="Dry-run all of a large shard, however long it takes.")
@click.option("--all", "everything", is_flag=True, help="In text, list every finding and queue.")
@click.option(
    "--output", "-o", type=click.Choice(["text", "json", "markdown", "html"], case_sensitive=False), default="text"
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
    help="Also write the report as a page to this file.",
)
def audit(
    source: "Source",
    idle_below: float,
    idle_after: timedelta,
    fail_on: tuple[list[str], ...],
    thorough: bool,
    everything: bool,
    output: str,
    html: Path | None,
) -> None:
    """Say who is starved, who borrows, and what sits idle.

    It reads the live cluster, a cluster file, or the exports of a KAI Scheduler cluster.

    \b
    Examples:
      apportion audit
      apportion audit --window 7d --html audit.html
      apportion audit --from queues.yaml kai.prom dcgm.prom --fail-on starved
      apportion audit --from queues.yaml --prometheus http://localhost:9090
    """
    if html:
        check_destination(html, source.files)
    with progress("auditing"), gc_control.paused():
        from apportion_audit.audit import audit as run_audit
        from apportion_audit.verdict import has_findings
        from apportion_reports.audit import markdown, text

        found = run_audit(source.survey(), idle_below=idle_below, idle_after=idle_after, thorough=thorough)
    if output == "json":
        say_json(found)
    elif output == "html":
        click.echo(_page(found), nl=False)
    else:
        say(*(markdown.lines(found) if output == "markdown" else text.audit(found, everything)))
    if html:
        html.write_bytes(_page(found))
        note(f"wrote {html}")
    if has_findings(found, [field for fields in fail_on for field in fields]):
        click.get_current_context().exit(FOUND_STATUS)


def _page(found: "Report") -> bytes:
    from apportion_reports.audit.page import page

    return page(found).encode("utf-8", "backslashreplace")


@click.group()
def explain() -> None:
    """Explain a queue's fair share, or why a job is not running.

    \b
    Examples:
      apportion explain queue research
      apportion explain job train
    """


@explain.command("queue")
@click.argument("name", type=QUEUE)
@source_options
@click.option("--resource", default="gpu", help="The resource to explain.")
@click.option("--class", "gpu_class", metavar="CLASS", help="Explain its share of the GPUs of this class.")
@output_option
def explain_queue(name: str, source: "Source", resource: str, gpu_class: str | None, as_json: bool) -> None:
    """Show how a queue's fair share is calculated, step by step.

    \b
    Examples:
      apportion explain queue research --resource cpu
      apportion explain queue research --class h100
      apportion explain queue team-a --from queues.yaml --gpus 40
    """
    with progress("reading the cluster"), gc_control.paused():
        from apportion_audit.explain.queue import explain_queue as explain_fair_share
        from apportion_reports.audit import text

        explanation = explain_fair_share(source.survey(), name, resource, gpu_class)
    report(explanation, as_json, text.queue_explanation)


@explain.command("job")
@click.argument("name", type=JOB)
@source_options
@output_option
def explain_job(name: str, source: "Source", as_json: bool) -> None:
    """Say why a job is pending or was stopped, and what you can do.

    \b
    Examples:
      apportion explain job train
      apportion explain job train --from cluster.yaml
    """
    with progress("trying what would start it"), gc_control.paused():
        from apportion_reports.audit import text

        explanation = source.explain_job(name)
    report(explanation, as_json, text.job_explanation)


@click.command()
@click.option("--interval", type=_duration, default="2s", metavar="TIME", help="How often to refresh.")
@click.option("--once", is_flag=True, help="Print the tree once, as when the output is not a terminal.")
@output_option
def top(interval: timedelta, once: bool, as_json: bool) -> None:
    """Watch each queue's GPUs against its quota, by class and by user, until q or Ctrl-C.

    \b
    Examples:
      apportion top
      apportion top --once
    """
    from apportion_cli import top as screen

    if as_json:
        say_json(asyncio.run(screen.fetch_once()).queues)
    elif once or not sys.stdout.isatty():
        say(*screen.lines(asyncio.run(screen.fetch_once())))
    else:
        asyncio.run(screen.watch(interval.total_seconds()))


COMMANDS = (audit, explain, top)
