"""Waiting for jobs to end."""

import click

from apportion.client import Client
from apportion.views import LiveJobView
from apportion_cli.commands.completion import JOB
from apportion_cli.commands.jobs.finding import resolved
from apportion_cli.commands.options import output_option, report, with_client
from apportion_cli.foreground import StatusNotes, exit_status
from apportion_cli.job_output import JobOutput
from apportion_reports import tables


@click.command()
@click.argument("jobs", metavar="JOB...", type=JOB, nargs=-1, required=True)
@output_option
def wait(jobs: tuple[str, ...], as_json: bool) -> None:
    """Wait until jobs have ended, and exit with their status.

    The exit status is that of the first job named that did not succeed, or else 0. Ctrl-C leaves the jobs running.
    For an array it waits for all its jobs, and reports their progress. A name may be a pattern with * and ?.

    \b
    Examples:
      apportion wait train
      apportion wait sweep 'test-*'
      apportion wait $(apportion run --queue research --detach -- sleep 5)
    """

    async def until_ended(client: Client) -> list[LiveJobView]:
        names = await resolved(client, jobs)
        for name in names:  # An unknown name is refused at once.
            await client.job(name)
        return [await JobOutput(client, name, None).follow(StatusNotes(is_new=False).update) for name in names]

    async def unfolded(client: Client) -> list[LiveJobView]:
        return [each for job in ended for each in (await client.jobs(job.name) if job.array else [job])]

    ended = with_client(until_ended)
    report(with_client(unfolded) if as_json and any(job.array for job in ended) else ended, as_json, tables.jobs)
    click.get_current_context().exit(next(filter(None, map(exit_status, ended)), 0))


COMMANDS = (wait,)
