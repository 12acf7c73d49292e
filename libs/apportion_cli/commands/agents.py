"""The commands for AI agents."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apportion.errors import BadInputError
from apportion_cli.commands.audit import source_options
from apportion_cli.commands.options import output_option, report

if TYPE_CHECKING:
    from apportion_audit.sources.source import Source

_SKILLS = Path(__file__).parents[1] / "skills"


@click.command()
@source_options
def mcp(source: "Source") -> None:
    """Serve the audit and the explanations to an AI agent.

    It speaks MCP on standard input and output. Every tool is read-only, and reads the source afresh.

    \b
    Examples:
      apportion mcp
      apportion mcp --from queues.yaml --prometheus http://localhost:9090
    """
    if "-" in source.files:
        raise BadInputError("--from: standard input carries the protocol; name a file")
    from apportion_mcp.server import serve

    serve(source)


@click.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@output_option
def skills(folder: Path | None, as_json: bool) -> None:
    """Say where the Agent Skills are, or copy them into FOLDER.

    \b
    Examples:
      apportion skills
      apportion skills .agents/skills
    """
    found = sorted(_SKILLS.iterdir())
    if folder and folder.resolve() != _SKILLS.resolve():
        found = [shutil.copytree(skill, folder / skill.name, dirs_exist_ok=True) for skill in found]
    report([str(skill / "SKILL.md") for skill in found], as_json, list)


COMMANDS = (mcp, skills)
