"""Commands that issue and revoke credentials."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apportion import home
from apportion.callers import OWNER, ROLES, Caller, Role
from apportion.errors import BadInputError
from apportion.model import Input, Name, build
from apportion_cli.commands.completion import QUEUE
from apportion_cli.commands.options import output_option, report
from apportion_reports.terminal import note, say, say_json, table

if TYPE_CHECKING:
    from apportion_ops.local.credentials import Issued


class _Wanted(Input):
    name: Name
    queue: list[Name]


@click.group()
def credential() -> None:
    """Issue, list and revoke credentials.

    Run it as the user of `up`, with its APPORTION_HOME. It takes effect at once, or at the next start.

    \b
    Examples:
      apportion credential issue vision-team --role submitter --queue vision
      apportion credential revoke vision-team
    """


@credential.command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES, case_sensitive=False), required=True, help="What it may do.")
@click.option("--queue", "-q", "queues", type=QUEUE, multiple=True, help="For a submitter, with those below it.")
@output_option
def issue(name: str, role: Role, queues: tuple[str, ...], as_json: bool) -> None:
    """Print a new address for APPORTION_NATS_URL, which has the role's rights.

    It is shown only this once. The history knows its holder by NAME, which for an agent is the name of its node.

    \b
    Examples:
      apportion credential issue vision-team --role submitter --queue vision
      apportion credential issue gpu-01 --role agent
      apportion credential issue dashboard --role viewer
    """
    from apportion_ops.local import credentials

    wanted = build(_Wanted, name=name, queue=[it for each in queues for it in each.split(",") if it.strip()])
    if bool(wanted.queue) != (role == "submitter"):
        raise click.UsageError("a submitter needs --queue, and no other role takes it")
    caller, known = Caller(role, wanted.name, tuple(dict.fromkeys(wanted.queue))), home.nats_url()
    with _changing() as folder:
        password = credentials.issue(folder, caller)
    if role == "submitter" and os.geteuid() and (folder / "agent").is_dir():
        note(
            f"warning: jobs on this machine run as you and can read {folder}; give submitters only nodes of root agents"
        )
    scheme, _, rest = known.rpartition("://")
    url = f"{scheme or 'nats'}://{caller.user}:{password}@{rest.rpartition('@')[2]}"
    if as_json:
        say_json({"name": caller.name, "role": role, "queues": caller.queues, "url": url})
    else:
        say(url)


@credential.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def revoke(names: tuple[str, ...]) -> None:
    """End credentials, and the connections that use them. Jobs that they submitted go on.

    \b
    Examples:
      apportion credential revoke vision-team
    """
    from apportion_ops.local import credentials

    with _changing() as folder:
        credentials.revoke(folder, names)
    say(*(f"credential {name} revoked" for name in dict.fromkeys(names)))


@credential.command("list")
@output_option
def list_(as_json: bool) -> None:
    """List the credentials that have been issued.

    \b
    Examples:
      apportion credential list
    """
    from apportion_ops.local.credentials import Issued, load

    _require_owner()
    report([Issued.model_validate(it.model_dump()) for it in load(home.home())], as_json, _lines)


def _lines(issued: "list[Issued]") -> list[str]:
    rows = ((it.name, it.role, ",".join(it.queues), f"{it.issued_at.astimezone():%Y-%m-%d %H:%M}") for it in issued)
    return table(("NAME", "ROLE", "QUEUES", "ISSUED"), rows)


def _require_owner() -> tuple[str, str]:
    """The user and the password in APPORTION_NATS_URL. Whoever can read the home of a private NATS is its owner."""
    from apportion_ops.local.nats_server import NatsServer

    url = os.environ.get(home.NATS_URL_VARIABLE, "").strip()
    user, _, password = url.rpartition("@")[0].rpartition("://")[2].partition(":")
    if (holder := Caller.of(user)) is not OWNER and not (home.home() / NatsServer.name).is_dir():
        raise holder.refusal("issue or revoke credentials, or list them")
    return user, password


@contextmanager
def _changing() -> Iterator[Path]:
    """The home, whose NATS gets the credentials afterwards."""
    from apportion_ops.local import credentials, nats_users, provisioned
    from apportion_ops.local.nats_server import NatsServer

    folder, outside = home.home(), os.environ.get(home.NATS_URL_VARIABLE, "").strip()
    is_private = (folder / NatsServer.name).is_dir()
    user, password = _require_owner()
    if not is_private and not outside and not (folder / home.NATS_URL_FILE).exists():
        raise BadInputError(f"no cluster has run in {folder}; start `apportion up` first, or set APPORTION_HOME")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with credentials.locked(folder), credentials.restored_on_failure(folder):
        yield folder
        if is_private:
            NatsServer(folder).write_users()
            return
        if provisioned.is_admin_home(folder):
            provisioned.write_users(folder)
            if provisioned.reload_nats(folder):
                return
        else:
            nats_users.write(folder, password, {}, user)
        note(f"note: this takes effect once your NATS server includes {folder / nats_users.FILE}, and reloads")


COMMANDS = (credential,)
