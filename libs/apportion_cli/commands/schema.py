"""The command that describes Apportion's contracts to other tools."""

import click

from apportion_reports.terminal import say_json


@click.command()
@click.argument("name", metavar="asyncapi|cluster-file", type=click.Choice(["asyncapi", "cluster-file"], False))
def schema(name: str) -> None:
    """Print a schema of the NATS API or of the cluster file.

    The first is an AsyncAPI 3.0 document, and the second a JSON Schema. Neither needs a cluster.

    \b
    Examples:
      apportion schema asyncapi
      apportion schema cluster-file > cluster.schema.json
    """
    from apportion_reports.schemas import asyncapi, editor

    say_json(asyncapi.document() if name == "asyncapi" else editor.cluster_file())


COMMANDS = (schema,)
