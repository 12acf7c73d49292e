"""Running one command as a job."""

import os
import re
import secrets
from pathlib import Path, PurePath
from typing import Any

import click

from apportion import home
from apportion.callers import OWNER, Caller
from apportion.client import Client
from apportion.cluster import Job
from apportion.errors import ApportionError
from apportion.jobs.indices import as_in_slurm
from apportion.model import build
from apportion.wire.connection import caller_of
from apportion_cli import here
from apportion_cli.commands.completion import JOB, QUEUE
from apportion_cli.commands.jobs.output_options import output_options
from apportion_cli.commands.jobs.submit import warn_of_directives
from apportion_cli.commands.options import ask, key_values, report, resources_of, with_client
from apportion_cli.foreground import run_in_foreground, submit_one
from apportion_cli.interactive import own_terminal
from apportion_cli.interactive.attached import run_attached
from apportion_cli.repeated_options import filter_option


def _variables(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if unset := [name for name in given if "=" not in name and name not in os.environ]:
        raise click.BadParameter(f"{unset[0]!r} is not set here; set it, or write NAME=VALUE")
    return key_values(context, option, tuple(it if "=" in it else f"{it}={os.environ[it]}" for it in given))


def _choices(text: str) -> list[str]:
    return [choice for choice in text.split(",") if choice.strip()]


def _selector(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, list[str]]:
    return {key: _choices(text) for key, text in key_values(context, option, given).items()}


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--queue", "-q", type=QUEUE, help="The queue to submit it to. With --here, by default your only one.")
@click.option("--name", metavar="NAME", help="The job's name; by default one is generated.")
@click.option("--replace", is_flag=True, help="If a job of that name has ended, run this as its next run.")
@click.option("--array", metavar="INDICES", help="A sweep: 0-49 is 50 jobs, and 0-49%8 runs 8 of them at a time.")
@filter_option("--after", type=JOB, help="Wait until these jobs have succeeded.")
@filter_option("--after-any", type=JOB, help="Wait until these jobs have ended.")
@filter_option("--after-failure", type=JOB, help="Wait until these jobs have failed or been cancelled.")
@click.option("--paused", is_flag=True, help="Start nothing until `apportion resume`.")
@click.option("--cpu", metavar="AMOUNT", help="Threads for each replica, such as 4, 500m or 25%; by default 250m.")
@click.option("--memory", metavar="AMOUNT", help="Memory for each replica, such as 8Gi or 25%; by default 1Gi.")
@click.option("--disk", metavar="AMOUNT", help="The size of each replica's scratch folder; by default 1Gi.")
@click.option("--network", metavar="AMOUNT", help="Bandwidth to book for each replica, such as 1Gbit or 25%.")
@click.option("--gpu", metavar="AMOUNT", help="Whole GPUs for each replica, or a share of one, such as 0.25.")
@click.option("--gpu-memory", metavar="AMOUNT", help="In place of --gpu: memory of one GPU, such as 10Gi.")
@click.option(
    "--resource", metavar="NAME=AMOUNT", multiple=True, callback=key_values, help="Any other resource, such as fpga=1."
)
@click.option("--cpu-mode", metavar="MODE", help="dedicated (the default), or shared to allow a node's CPU pool.")
@click.option("--burst-cpu", metavar="AMOUNT", help="The most threads that it may use in a CPU pool; implies shared.")
@click.option("--class", "node_class", metavar="CLASS,...", help="Only nodes of one of these classes.")
@click.option(
    "--require", metavar="KEY=VALUE,...", multiple=True, callback=_selector, help="Only nodes with this label."
)
@click.option(
    "--prefer", metavar="KEY=VALUE,...", multiple=True, callback=_selector, help="Prefer nodes with this label."
)
@click.option("--replicas", type=int, metavar="N", help="How many copies run; by default 1.")
@click.option("--min-replicas", type=int, metavar="N", help="How many must start together; by default all.")
@click.option("--priority", type=int, metavar="N", help="Inside the queue, higher goes first; by default 50.")
@click.option("--non-preemptible", is_flag=True, help="Never evict it for another job. It must fit in the quota.")
@click.option("--grace-period", metavar="TIME", help="The time from SIGTERM to SIGKILL; by default 30s.")
@click.option("--time-limit", metavar="TIME", help="Stop an attempt after this long, such as 2h or 2:00:00.")
@click.option("--checkpoint-every", metavar="TIME", help="How often it saves its work, which bounds what a stop loses.")
@click.option("--retries", type=int, metavar="N", help="How many times to retry after a failure; by default 0.")
@click.option("--restart-all", is_flag=True, help="When one replica must run again, so do all the others.")
@click.option(
    "--env",
    "-e",
    metavar="NAME[=VALUE]",
    multiple=True,
    callback=_variables,
    help="Set a variable. Without =VALUE, copy it from this shell.",
)
@click.option("--workdir", "-w", metavar="FOLDER", help="The working folder; by default this one with --here.")
@click.option(
    "--here/--no-here",
    "is_here",
    default=None,
    help="Start in this folder, with this shell's variables.  [default: on with a personal credential]",
)
@click.option("--image", metavar="IMAGE", help="Run it in this container image.")
@click.option("--user", metavar="NAME", help="For an admin: whose job it is. It does not run as their account.")
@click.option("--on-disconnect", metavar="MODE", help="stop, or keepRunning while its node cannot reach the cluster.")
@click.option("--port", "ports", metavar="NAME,...", multiple=True, help="Give it a free port, as APPORTION_PORT_NAME.")
@click.option("--stdin", "-i", is_flag=True, help="Pass standard input to the job.")
@click.option("--tty", "-t", is_flag=True, help="Give the job a terminal. With -it, that makes a shell work.")
@click.option("--detach", "-d", is_flag=True, help="Print the job's name and leave it running.")
@output_options
@click.argument("command", metavar="-- COMMAND...", nargs=-1)
def run(
    command: tuple[str, ...],
    name: str | None,
    node_class: str | None,
    non_preemptible: bool,
    is_here: bool | None,
    replace: bool,
    detach: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Run a command as a job, and exit with its status.

    With a personal credential or --here, the command starts in this folder with this shell's variables. No files are
    copied, so the node must have the folder too. Otherwise it starts in an empty scratch folder, which is removed
    afterwards. Only the job's own output goes to standard output. An evicted job goes back to its queue and runs again.
    Ctrl-C cancels the job. With -i or -t, the job lasts only while this command is attached, and does not run again.

    \b
    Examples:
      apportion run --queue research -- echo hello
      apportion run --here --gpu 2 --cpu 8 --memory 32Gi -- python3 train.py
      apportion run --name sweep --array 0-49%8 --after prepare --detach -- python3 train.py
      apportion run --gpu 1 -it -- bash
      apportion run --queue batch --detach --retries 3 --image python:3.13 -- python -m this
    """
    caller = _caller()
    if is_here is None:
        is_here = caller.account is not None and fields["user"] in (None, caller.account)
    queue = fields.pop("queue")
    if queue is None and not is_here and not caller.account:
        raise click.MissingParameter(param_hint="'--queue' / '-q'", param_type="option")
    if not command and not fields["image"]:
        raise click.UsageError("nothing to run; name the command after --, or give --image")
    if as_json and not detach:
        raise click.UsageError("--output json needs --detach, since otherwise the output is the job's own")
    if detach and (fields["stdin"] or fields["tty"]):
        raise click.UsageError("--detach cannot be used with -i or -t; detach `sleep infinity`, and enter it with exec")
    if replace and name is None:
        raise click.UsageError("--replace needs --name")
    if fields["array"] is not None and (fields["stdin"] or fields["tty"] or not fields["array"].strip()):
        raise click.UsageError("--array needs indices, such as 0-49, and cannot be used with -i or -t")
    fields["array"] = fields["array"] and as_in_slurm(fields["array"])
    if node_class is not None and fields["require"].setdefault("class", _choices(node_class)) != _choices(node_class):
        raise click.UsageError("--class and --require class=... differ; keep one")
    if fields["burst_cpu"]:
        fields["cpu_mode"] = fields["cpu_mode"] or "shared"
    if fields["workdir"]:
        fields["workdir"] = str(Path(fields["workdir"]).absolute())
    elif is_here and command:  # An image's own command needs the image's own folder.
        fields["workdir"] = here.folder()
    warn_of_directives(command, fields["workdir"])
    if is_here:
        fields["env"] = here.environment(fields["env"], has_image=bool(fields["image"]))
    fields |= own_terminal.Wishes.granted(stdin=fields["stdin"], tty=fields["tty"])._asdict()
    if fields["tty"] and (term := own_terminal.kind()):
        fields["env"] = {"TERM": term} | fields["env"]
    fields["ports"] = ",".join(fields["ports"])
    fields["resources"] = resources_of(fields, "gpu", "gpu_memory", "cpu", "memory", "disk", "network")
    name = _generate_name(command[0] if command else fields["image"]) if name is None else name
    if queue is None:
        queue = here.only_queue(caller, ask(Client.queues))
    job = build(Job, name=name, queue=queue, command=list(command), preemptible=not non_preemptible, **fields)
    if job.burst_cpu and job.cpu_mode != "shared":
        raise click.UsageError("--burst-cpu cannot be used with --cpu-mode dedicated, since it applies to a CPU pool")
    if detach:
        report(ask(lambda client: submit_one(client, job, replace=replace)), as_json, lambda _: [job.name])
    elif job.stdin or job.tty:
        click.get_current_context().exit(with_client(lambda client: run_attached(client, job, replace=replace)))
    else:
        click.get_current_context().exit(with_client(lambda client: run_in_foreground(client, job, replace=replace)))


def _caller() -> Caller:
    """Without a usable address, the mistakes on the command line are still reported first."""
    try:
        return caller_of(home.nats_url())
    except ApportionError:
        return OWNER


def _generate_name(program: str) -> str:
    stem = "-".join(re.findall(r"[A-Za-z0-9]+", PurePath(program).stem))[:30]
    return f"{stem or 'job'}-{secrets.token_hex(4)}"


COMMANDS = (run,)
