"""The command that replays cluster files and traces."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from apportion import clusterfile, mistakes
from apportion.durations import milliseconds, parse_duration
from apportion.errors import BadInputError
from apportion_cli.commands.completion import FILE
from apportion_cli.commands.options import key_values, report
from apportion_cli.html_file import check_destination
from apportion_reports.terminal import note, progress, warn
from apportion_runtime import gc_control

if TYPE_CHECKING:
    from apportion_simulator.traces.nodes import Machine
    from apportion_simulator.traces.trace import Owner
    from apportion_simulator.traces.workload import TimeLimits

_FOR_TRACES = {"machine": "--nodes", "owner": "--queue-by", "preemptible": "--preemptible", "limits": "--time-limits"}


def _duration_ms(text: str) -> int:
    return milliseconds(parse_duration(text))


def _machine(text: str) -> "Machine":
    from apportion_simulator.traces.nodes import parse_machine

    return parse_machine(text)


def _is_given(parameter: str) -> bool:
    return click.get_current_context().get_parameter_source(parameter) is not ParameterSource.DEFAULT


@click.command()
@click.argument("files", metavar="FILE...", type=FILE, nargs=-1, required=True)
@click.option(
    "--compare",
    "compared",
    metavar="KEY[=A,B...]",
    multiple=True,
    help="A shard setting and the values to try, or all its choices. Repeat it to try every combination. "
    "`none` replays the files as they are.  [default: inQuotaReclaim; for a trace, none unless --preemptible]",
)
@click.option(
    "--set", "settings", metavar="KEY=VALUE", multiple=True, callback=key_values, help="A setting for every replay."
)
@click.option(
    "--until", "until_ms", type=_duration_ms, metavar="TIME", help="When to end.  [default: when nothing more happens]"
)
@click.option(
    "--stop-delay",
    "stop_delay_ms",
    type=_duration_ms,
    metavar="TIME",
    help="How long an evicted replica takes to exit.  [default: its whole gracePeriod]",
)
@click.option(
    "--nodes",
    "machine",
    type=_machine,
    metavar="COUNTxGPUS",
    help="Nodes for a trace, such as 16x8, if no file has any.",
)
@click.option(
    "--queue-by",
    "owner",
    type=click.Choice(["account", "user", "partition", "qos", "none"], case_sensitive=False),
    default="account",
    help="What chooses the queue of a trace's job. In SWF, account is the group and qos is the queue.",
)
@click.option("--preemptible", is_flag=True, help="Let a trace's jobs borrow above their quota, and be evicted.")
@click.option(
    "--time-limits",
    "limits",
    type=click.Choice(["trace", "exact", "none"], case_sensitive=False),
    default="trace",
    help="The time limits of a trace's jobs: their own, their run times, or none.",
)
@click.option(
    "--html",
    type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
    default="simulation.html",
    help="Where to write the page with the plots.",
)
@click.option("--no-html", is_flag=True, help="Write no page.")
@click.option(
    "--output",
    "-o",
    type=click.Choice(["text", "json", "html"], case_sensitive=False),
    default="text",
    help="The output format. With html the page is printed, and goes to a file only if --html names one.",
)
def simulate(
    files: tuple[str, ...],
    compared: tuple[str, ...],
    settings: dict[str, str],
    until_ms: int | None,
    stop_delay_ms: int | None,
    machine: "Machine | None",
    owner: "Owner",
    preemptible: bool,
    limits: "TimeLimits",
    html: Path,
    no_html: bool,
    output: str,
) -> None:
    """Replay jobs on a virtual clock, and compare settings.

    Each job is submitted at its `arrival` and runs for its `duration`. The real scheduler decides, with no server. You
    get each queue's waits, GPU hours, evictions and lost GPU hours as a table, and a page with plots.

    A FILE may also be a trace: the output of `sacct --parsable2`, or a Standard Workload Format file. Its jobs are
    replayed on the nodes and queues of the other files, and their real waits are shown beside the simulated ones.

    \b
    Examples:
      apportion simulate infra/examples/in-quota.yaml
      apportion simulate week.yaml --compare placement --until 7d --html placement.html
      apportion simulate week.yaml --output html > week.html
      apportion simulate week.yaml --set inQuotaReclaim=withinQuota --compare minRuntime=0s,10m,1h
      apportion simulate cluster.yaml sacct.txt --compare order
      apportion simulate jobs.swf
      apportion snapshot | apportion simulate - new-jobs.yaml --no-html --output json
    """
    from apportion_reports.simulation import text
    from apportion_simulator.traces.reading import read
    from apportion_simulator.traces.workload import Options, workload
    from apportion_simulator.variants import variants

    if until_ms == 0:
        raise BadInputError("--until: must be more than 0s")
    is_named = _is_given("html")
    if is_named and no_html:
        warn("--html is ignored, because of --no-html")
    writes_file = not no_html and (is_named or output != "html")
    if writes_file:
        check_destination(html, files)
    with progress(f"reading {', '.join(files)}"), gc_control.paused():
        as_written, trace = read(files, owner)
        with clusterfile.blaming(*files):
            traced = workload(as_written, trace, Options(machine, preemptible, limits)) if trace else None
    if not traced and (unused := [option for parameter, option in _FOR_TRACES.items() if _is_given(parameter)]):
        raise BadInputError(f"{unused[0]}: applies only to a trace, and none of the files is one")
    if traced and not (compared or preemptible):
        compared = ("none",)  # The modes of reclaim would all give the same.
    cluster = traced.cluster if traced else as_written
    choices = variants(cluster, compared, settings)
    with clusterfile.blaming(*files):
        if not cluster.jobs:
            raise BadInputError("has no jobs to replay; list some under 'jobs', with an 'arrival' and a 'duration'")
        if not cluster.nodes:
            raise BadInputError("has no nodes to run jobs on; list some under 'nodes'")
        from apportion_simulator.comparison import Comparison

        warn(*mistakes.in_cluster(as_written))
        for remark in traced.summary.notes if traced else ():
            note(f"note: {remark}")
        comparison = Comparison(choices, until_ms, stop_delay_ms, time.time_ns() // 10**6, traced)
        with progress(comparison.status):
            simulation = comparison.run()
    if writes_file or output == "html":
        from apportion_reports.simulation.page import page

        content = page(simulation, files).encode("utf-8", "backslashreplace")
    if writes_file:
        html.write_bytes(content)
    if output == "html":
        click.echo(content, nl=False)
    else:
        report(simulation, output == "json", text.lines)
    if writes_file:
        note(f"wrote {html}")


COMMANDS = (simulate,)
