"""The options of `run` that name output files. `--output` is the format, as in every command, unless it is a path."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from apportion.jobs.output_paths import literal
from apportion_cli import here

_FORMATS = "text", "json"


class _FormatOrPath(click.Choice[str]):
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(value, param, ctx) if set(value).isdisjoint("/.%") else value

    def get_invalid_choice_message(self, value: object, ctx: click.Context | None) -> str:
        return f"{value!r} is not one of 'text', 'json'; for a file of that name, use --output-file"


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets `as_json`, and the job's fields `output` and `error_output`."""

    @click.option(
        "--output-file",
        metavar="PATH",
        help="Also append its output to this file. %j, %a and %r stand for the job, the array index and the replica.",
    )
    @click.option("--error-file", metavar="PATH", help="A separate file for its standard error.")
    @click.option(
        "--output",
        "-o",
        type=_FormatOrPath(_FORMATS, case_sensitive=False),
        default="text",
        metavar="text|json|PATH",
        help="The output format, or the same as --output-file.",
    )
    @wraps(command)
    def with_paths(output: str, output_file: str | None, error_file: str | None, **others: Any) -> None:
        if output not in _FORMATS:
            if output_file:
                raise click.UsageError("--output and --output-file both name a file; keep one")
            output_file = output
        command(as_json=output == "json", output=_in_full(output_file), error_output=_in_full(error_file), **others)

    return with_paths


def _in_full(path: str | None) -> str | None:
    if not path or path.startswith("/"):
        return path
    if path.startswith("~/"):  # A shell leaves it as it is after `=`, or in quotes.
        return literal(str(Path.home())) + path[1:]
    return f"{literal(here.folder()).rstrip('/')}/{path.removeprefix('./')}"
