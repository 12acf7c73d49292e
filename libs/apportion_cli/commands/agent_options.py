"""The options by which `agent` and `up` describe this machine."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from apportion_cli.commands.completion import FILE
from apportion_cli.commands.options import key_values, resources_of

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = (
    click.option("--config", metavar="FILE", type=FILE, help="A YAML or JSON file of settings. Flags override it."),
    click.option("--name", metavar="NAME", help="The node's name; by default the host's."),
    click.option("--shard", metavar="SHARD", help="The shard that the node joins; by default `default`."),
    click.option("--class", "node_class", metavar="CLASS", help="The label `class`, such as h100."),
    click.option("--label", "labels", metavar="KEY=VALUE", multiple=True, callback=key_values, help="Label the node."),
    click.option("--cpu", metavar="AMOUNT", help="Threads to offer, such as 48 or 75%; by default all."),
    click.option("--memory", metavar="AMOUNT", help="Memory to offer, such as 200Gi or 80%; by default 95%."),
    click.option("--disk", metavar="AMOUNT", help="Scratch space to offer; by default 90% of what is free."),
    click.option("--network", metavar="AMOUNT", help="Bandwidth to offer, such as 10Gbit; by default the link's."),
    click.option("--gpu", metavar="AMOUNT", help="GPUs to offer, such as 4 or 50%, whatever the machine has."),
    click.option("--gpu-memory", metavar="AMOUNT", help="The memory of each GPU; by default that of the smallest."),
    click.option(
        "--resource",
        metavar="NAME=AMOUNT",
        multiple=True,
        callback=key_values,
        help="Offer another resource, such as fpga=2.",
    ),
    click.option("--shared-cpu", metavar="AMOUNT", help="How many of the threads form a pool for shared jobs."),
    click.option("--overcommit", metavar="FACTOR", help="How many times over the pool may be booked; by default 1."),
    click.option("--user", metavar="USER", help="The user that a root agent runs jobs as, unless they are personal."),
    click.option("--min-uid", metavar="UID", help="The lowest uid that a personal job may run as; by default 1000."),
    click.option("--work-dir", metavar="FOLDER", help="Where the jobs' scratch folders go; by default /var/tmp."),
    click.option(
        "--address", metavar="HOST", help="How other nodes reach this one; by default the address it uses for NATS."
    ),
    click.option(
        "--env",
        metavar="NAME=VALUE",
        multiple=True,
        callback=key_values,
        help="Set a variable for every job on this node.",
    ),
    click.option("--container-engine", metavar="ENGINE", help="docker, podman or none; by default one that works."),
    click.option("--mount", "mounts", metavar="FOLDER", multiple=True, help="Mount this folder in jobs' containers."),
)


def machine_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def as_fields(options: dict[str, Any]) -> tuple[str | None, dict[str, object]]:
    """The path of the agent's file, and the other options as fields of such a file."""
    fields = dict(options)
    for key, value in fields["labels"].items():
        if re.search(r",\s*[\w./-]+=", value):
            click.echo(f"warning: the label {key!r} has the value {value!r}; give each label its own --label", err=True)
    fields["resources"] = resources_of(fields, "cpu", "memory", "disk", "network", "gpu")
    fields["shared_cpu"] = {"cores": fields["shared_cpu"], "overcommit": fields.pop("overcommit")}
    return fields.pop("config"), fields


def as_arguments(options: dict[str, Any]) -> list[str]:
    """The options that the user gave, as arguments for the command line of a child agent."""
    context, arguments = click.get_current_context(), []
    for option in context.command.params:
        if option.name in options and context.get_parameter_source(option.name) != ParameterSource.DEFAULT:
            given = options[option.name]
            values = map("=".join, given.items()) if isinstance(given, dict) else given if option.multiple else [given]
            arguments += [f"{option.opts[0]}={value}" for value in values]
    return arguments
