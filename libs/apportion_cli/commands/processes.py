"""Commands that run the cluster or a part of it."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from apportion import clusterfile, home
from apportion.cluster import Shard
from apportion.durations import milliseconds, parse_duration
from apportion.errors import BadInputError
from apportion.model import build
from apportion.wire.addresses import Endpoint
from apportion_cli.commands.agent_options import as_arguments, as_fields, machine_options
from apportion_cli.commands.files import read
from apportion_cli.commands.options import scoring_option
from apportion_ops import signals
from apportion_reports.terminal import note, say

if TYPE_CHECKING:
    from apportion_engine import Scoring

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_PORT = click.IntRange(1, 65_535)
_WHEN_THE_HEAD_IS_AWAY = (
    "note: jobs on other machines outlast an orderly stop of this one by an hour. After a crash they are stopped, by "
    "default in 2 minutes, unless `onDisconnect` is `keepRunning`. See docs/admin-guide.md#when-the-head-is-away"
)


@click.command()
@click.option("--no-agent", is_flag=True, help="Do not offer this machine to jobs.")
@click.option("--listen", metavar="HOST", help="Listen for other machines at this IP address, name or interface.")
@click.option("--nats-port", type=_PORT, metavar="PORT", help="NATS's port, from now on.  [default: 4222]")
@click.option("--postgres-port", type=_PORT, metavar="PORT", help="Postgres's port, from now on.  [default: 15432]")
@click.option("--tls/--no-tls", default=None, help="Encrypt connections.  [default: on, except on loopback]")
@click.option("--tls-cert", type=_FILE, metavar="FILE", help="A certificate for NATS; by default a self-signed one.")
@click.option("--tls-key", type=_FILE, metavar="FILE", help="The key of that certificate.")
@scoring_option
@machine_options
def up(
    no_agent: bool,
    listen: str | None,
    nats_port: int | None,
    postgres_port: int | None,
    tls: bool | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    scoring: str,
    **machine: Any,
) -> None:
    """Run a whole cluster on this machine, until interrupted.

    It starts Postgres, NATS, the four services and an agent, on loopback, and prints a line that starts with "ready".
    Data, credentials and logs stay in APPORTION_HOME (~/.apportion). With APPORTION_NATS_URL or APPORTION_DATABASE_URL
    set, it uses that server and does not start its own. The options from --config onwards configure the agent.

    On Ctrl-C or SIGTERM it first extends the leases of other machines by an hour, so their jobs run on. After a crash
    they stop their jobs, unless `onDisconnect` is `keepRunning`. docs/admin-guide.md explains that choice.

    \b
    Examples:
      apportion up
      apportion up --gpu 8 --cpu 75% --user $USER
      apportion up --listen 10.0.0.1 --nats-port 4333
      APPORTION_HOME=/srv/apportion apportion up --no-agent
    """
    from apportion_ops import issuer
    from apportion_ops.supervisor import AGENT, Component, Listening, Supervisor, services

    components = services(scoring)
    if no_agent:
        _refuse("--no-agent", *machine)
    else:
        from apportion_ops import launcher

        status_name = f"agent.{launcher.node_name(*as_fields(machine))}"
        components.append(Component(AGENT, ["agent", "--stop-jobs-on-exit", *as_arguments(machine)], status_name))
    if os.environ.get(home.NATS_URL_VARIABLE, "").strip():
        _refuse(f"the server of {home.NATS_URL_VARIABLE}", "listen", "nats_port", "tls_cert", "tls_key")
    if os.environ.get(home.DATABASE_URL_VARIABLE, "").strip():
        _refuse(f"the server of {home.DATABASE_URL_VARIABLE}", "postgres_port")
    if tls is False:
        _refuse("--no-tls", "tls_cert", "tls_key")
    if bool(tls_cert) != bool(tls_key):
        raise click.UsageError("--tls-cert and --tls-key must be given together")
    certificate = (tls_cert, tls_key) if tls_cert and tls_key else None
    name, address, nats_port = _where_to_listen(listen, nats_port)
    if tls is None:
        tls = bool(certificate) or not Endpoint(address).is_loopback
    listening = Listening(address, tls, certificate, name, nats_port, postgres_port)

    async def serve() -> None:
        signals.cancel_on_stop()
        with suppress(asyncio.CancelledError):
            async with Supervisor.running(components, listening=listening) as cluster, issuer.beside_up():
                note(
                    *(f"{name}: {cluster.statuses[name]}" for name in ("placement", AGENT) if name in cluster.statuses)
                )
                if listen:
                    note(_WHEN_THE_HEAD_IS_AWAY)
                say(f"ready: NATS at {home.without_credentials(home.nats_url())}, data in {home.home()}; Ctrl-C stops")
                try:
                    await cluster.keep_running()
                finally:
                    note("stopping")
        note("stopped")

    asyncio.run(serve())


def _where_to_listen(listen: str | None, port: int | None) -> tuple[str | None, str, int | None]:
    """The host as it was given, its IP address, and NATS's port."""
    from apportion_ops.servers.ports import LOOPBACK, own_address

    if listen is None:
        return None, LOOPBACK, port
    with clusterfile.blaming("--listen"):
        given = Endpoint.parse(listen)
        if given.port and port and given.port != port:
            raise BadInputError(f"its port is {given.port}, but --nats-port is {port}; keep one")
        address = own_address(given)
    if Endpoint(address).is_loopback and not given.is_loopback:
        note(f"warning: {given.host} is {address} here, which no other machine can reach; give --listen an IP address")
    return given.host, address, given.port or port


@click.command()
@click.option("--load", is_flag=True, help="Submit demo jobs to your own cluster, until interrupted.")
def demo(load: bool) -> None:
    """Watch a team borrow idle GPUs and give them back.

    The story runs on the real services and simulated nodes, in a private cluster that is removed afterwards. It needs
    no GPU, and leaves any other cluster alone.

    With --load it tells no story, but gives the dashboards something to show: it adds the shard "demo" and queues
    named "demo-..." to your cluster, and submits jobs to them.

    \b
    Examples:
      apportion demo
      apportion demo --load
    """
    from apportion_ops.demo.load import keep_busy
    from apportion_ops.demo.story import tell_the_story

    asyncio.run(keep_busy() if load else tell_the_story())


@click.command()
@click.argument("name", type=click.Choice(["ledger", "registry", "placement", "preemption"]))
@click.option(
    "--shard", "shards", metavar="SHARD", multiple=True, help="The shards for placement or preemption; by default all."
)
@scoring_option
def service(name: str, shards: tuple[str, ...], scoring: "Scoring") -> None:
    """Run one of the four services, until interrupted.

    `up` does this for you. A service finds its servers through APPORTION_NATS_URL and APPORTION_DATABASE_URL, or else
    in APPORTION_HOME. A second process of the same service is a standby, and takes over when the first fails.

    \b
    Examples:
      apportion service ledger
      apportion service placement --shard east --scoring gpu
    """
    from apportion_ops import launcher

    _refuse(f"the {name} service", *{"placement": [], "preemption": ["scoring"]}.get(name, ["scoring", "shards"]))
    with clusterfile.blaming("--shard"):
        checked = [build(Shard, name=shard).name for shard in shards]
    if name == "placement":
        launcher.placement(checked, scoring)
    elif name == "preemption":
        launcher.preemption(checked)
    elif name == "ledger":
        launcher.ledger()
    else:
        launcher.registry()


@click.command()
@machine_options
@click.option("--simulate", metavar="FILE", help="Offer the nodes of this cluster file in place of this machine.")
@click.option(
    "--stop-delay",
    "stop_delay_ms",
    type=lambda text: milliseconds(parse_duration(text)),
    metavar="TIME",
    default="0s",
    help="How long a simulated job takes to stop.",
)
@click.option("--stop-jobs-on-exit", is_flag=True, hidden=True)
def agent(simulate: str | None, stop_delay_ms: int, stop_jobs_on_exit: bool, **machine: Any) -> None:
    """Offer this machine, or simulated nodes, to the cluster.

    It runs until interrupted. Its jobs keep running when it stops, and the next agent adopts them. On a simulated node
    a job starts at once, runs no command, and ends after its duration if it has one.

    \b
    Examples:
      apportion agent --name gpu-01 --class a100 --cpu 75% --memory 200Gi
      apportion agent --config /etc/apportion/agent.yaml
      apportion agent --simulate cluster.yaml --stop-delay 5s
    """
    from apportion_ops import launcher

    if simulate is None:
        _refuse("an agent without --simulate", "stop_delay_ms")
        return launcher.agent(*as_fields(machine), stop_jobs_on_exit)
    _refuse("--simulate, where the file describes the nodes", *machine)
    nodes = read((simulate,)).nodes
    if not nodes:
        raise BadInputError(f"{simulate}: has no nodes to simulate; list some under 'nodes'")
    return launcher.simulating_agent(nodes, stop_delay_ms)


def _refuse(case: str, *parameters: str) -> None:
    """Raise a usage error if any of these options was given, since it would have no effect in this case."""
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in parameters and context.get_parameter_source(option.name) != ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} does not apply to {case}")


COMMANDS = (up, demo, service, agent)
