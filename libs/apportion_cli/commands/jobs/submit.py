"""Submitting a batch script that was written for Slurm. Its command line is read as that of `sbatch`, not by Click."""

import os
import re
import socket
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

import click

from apportion import clusterfile
from apportion.client import Client
from apportion.cluster import Cluster
from apportion.errors import BadInputError
from apportion.messages import Script, ScriptJob
from apportion.model import MAX_SCRIPT_CHARACTERS, build
from apportion.slurm.directives import Directives, has_directives
from apportion.slurm.options import SBATCH
from apportion_cli import here
from apportion_cli.commands.jobs.wait import wait
from apportion_cli.commands.options import ask
from apportion_reports.terminal import say, say_json, warn

_FORMATS = "json", "text"
_STDIN = "-"
_HEADER_BYTES = 1 << 16
_NEVER_FITS = re.compile(r"no usable node|no \w+ (has any|has enough(?! free)|is large)|the gang is too|only shard")
_INTERPRETER = re.compile(r"(ba|da|z|k|t?c)?sh|python[\d.]*|perl|Rscript|julia|env|nohup|time")


class _WithSlurmsOptions(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if ctx.resilient_parsing else ["--", *args])


@click.command(cls=_WithSlurmsOptions, context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="SCRIPT [ARGS]...", nargs=-1, type=click.Path(readable=False))
@click.pass_context
def submit(context: click.Context, words: tuple[str, ...]) -> None:
    """Submit a batch script, as Slurm's sbatch does.

    The script is stored as it is now. Its #SBATCH lines give the job's request, and options here override them. It runs
    once, on its first node, in this folder and with this shell's variables, and writes to slurm-ID.out. `srun` in it
    starts tasks on its nodes. An option that cannot be honoured is named with its line.

    \b
    The options are those of sbatch, such as:
      -J, --job-name NAME       The job's name. If that is taken, it gets a suffix.
      -p, --partition QUEUE     The queue. -A, --account and --queue name one too.
      -N, -n, -c, --mem, --gres, --gpus, -t, -C, -D, -o, -e, --export
      -a, --array 0-49%8        Run it once for each index.
      -d, --dependency KIND:JOB Wait for a job; KIND is afterok, afterany or afternotok.
      -H, --hold                Start nothing until `apportion resume`.
      -W, --wait                Wait until it has ended, and exit with its status.
      --parsable                Print only the job's name.
      --wrap COMMAND            In place of a script.
    Apportion adds:
      --dry-run                 Print the job, and submit nothing.
      --replace                 Keep the name, as the next run of a job that has ended.
      -o json                   Print the job and its warnings as JSON.
      --ignore OPTION,...       Leave out these options of the script.
      --grace-period TIME, --retries N

    \b
    Examples:
      apportion submit train.sh --lr 0.01
      apportion submit --dry-run --partition research --time 2:00:00 train.sh
      apportion submit --dependency afterok:$(apportion submit --parsable prepare.sh) train.sh
    """
    try:
        given, rest = SBATCH.read(words)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if "help" in dict(given):
        click.echo(context.get_help())
        return
    as_json = [value for name, value in given if name == "output" and value in _FORMATS][-1:] == ["json"]
    script = _script([it for it in given if it[0] != "output" or it[1] not in _FORMATS], rest)
    asked = Directives(script.file, script.text, script.options, script.env)
    is_dry_run = "dry-run" in asked or "test-only" in asked
    done = ask(lambda client: _submit(client, script, is_dry_run, "replace" in asked))
    warn(*done.warnings)
    if as_json:
        say_json(_brief(done, script).model_dump(mode="json", exclude_defaults=True) | {"warnings": done.warnings})
    elif is_dry_run:
        shown = clusterfile.dump(Cluster(jobs=[_brief(done, script).job]))
        say("# Not submitted. The script and this shell's variables are left out.", *shown.splitlines())
    elif "parsable" in asked or "quiet" not in asked:
        say(done.job.name if "parsable" in asked else f"Submitted batch job {done.job.name}")
    if "wait" in asked and not is_dry_run:
        with redirect_stdout(sys.stderr):  # A caller may be reading the job's name.
            context.invoke(wait, jobs=(done.job.name,), as_json=False)


async def _submit(client: Client, script: Script, is_dry_run: bool, replace: bool) -> ScriptJob:
    """`sbatch` refuses a job that no node can run. Here it waits, since nodes may join, so its owner is warned."""
    done = await client.submit_script(script, dry_run=is_dry_run, replace=replace)
    for job in () if is_dry_run else await client.jobs(done.job.name, fold=True, state="pending"):
        if job.reason and _NEVER_FITS.match(job.reason):
            done.warnings.append(f"job {job.name} cannot start on the nodes that there are: {job.reason}")
    return done


def _script(given: list[tuple[str, str]], rest: list[str]) -> Script:
    if (wrapped := dict(given).get("wrap")) is not None:
        if rest:
            raise click.UsageError("--wrap is in place of a script; quote its command, or leave it out")
        file, text = "wrap", f"#!/bin/sh\n{wrapped}\n"
    elif rest or not os.isatty(0):
        path = rest[0] if rest else _STDIN
        file, text = "stdin" if path == _STDIN else Path(path).name, _read(path)
    else:
        raise click.UsageError("nothing to submit; name a script, or give --wrap")
    options = [f"--{name}={value}" if value or SBATCH.kinds[name] == "=" else f"--{name}" for name, value in given]
    return build(
        Script,
        text=text,
        file=file,
        arguments=rest[1:],
        options=[it for it in options if not it.startswith("--wrap=")],
        workdir=here.folder(),
        env=here.environment({"SLURM_SUBMIT_HOST": socket.gethostname()}, has_image=False),
    )


def _read(path: str) -> str:
    most = 4 * MAX_SCRIPT_CHARACTERS
    with clusterfile.blaming(path):
        try:
            with click.open_file(path, "rb") as file:
                data: bytes = file.read(most + 1)
            text = data.decode() if len(data) <= most else None
        except OSError as error:
            raise BadInputError(f"cannot read it: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise BadInputError(f"line {line} is not UTF-8; save the script as UTF-8 text") from None
        if text is None or len(text) > MAX_SCRIPT_CHARACTERS:
            raise BadInputError(f"a script has at most {MAX_SCRIPT_CHARACTERS:,} characters; put the data in a file")
        if "\0" in text:
            raise BadInputError("it has a NUL character; save the script as UTF-8 text")
    return text


def _brief(done: ScriptJob, script: Script) -> ScriptJob:
    """Without the script, and without this shell's variables, which are many and may hold secrets."""
    env = {name: value for name, value in done.job.env.items() if name not in script.env}
    return ScriptJob(job=done.job.model_copy(update={"env": env, "script": None}))


def warn_of_directives(command: Sequence[str], folder: str | None) -> None:
    """For `run`, if its command is a batch script, or runs one as in `bash train.sh`."""
    for word in command[:4]:
        path = Path(folder or "", word)
        with suppress(OSError, ValueError):
            if path.is_file():
                with path.open("rb") as file:
                    if has_directives(file.read(_HEADER_BYTES).decode(errors="replace")):
                        warn(f"`run` ignores the #SBATCH lines of {word}; `apportion submit {word}` reads them")
                        return
        if not word.startswith("-") and not _INTERPRETER.fullmatch(path.name):
            return


COMMANDS = (submit,)
