"""The benchmark of full, fragmented clusters."""

import click

from apportion_cli.commands.options import output_option
from apportion_reports.terminal import say, say_json

_CASES = "plan", "shapes", "nodes", "simulate", "reclaim", "flood", "users"


@click.command()
@click.argument("cases", metavar="[CASE]...", type=click.Choice(_CASES, case_sensitive=False), nargs=-1)
@click.option(
    "--size",
    metavar="PERCENT",
    type=click.IntRange(1, 100),
    default=100,
    help="Scales down the numbers of nodes, queues and jobs.",
)
@click.option("--probes", type=click.IntRange(2, 10_000), default=100, help="How many jobs to time in the live cases.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Picks the jobs, and where they run at the start.")
@output_option
def busy(cases: tuple[str, ...], size: int, probes: int, seed: int, as_json: bool) -> None:
    """Time the scheduler on full, fragmented clusters.

    Without a CASE it runs them all. The nodes have 8 GPUs each. A case fails if it did not do the work that it is
    meant to time.

    \b
    Cases, at full size:
      plan      plan 10,000 waiting jobs in 500 queues, on 2,000 full nodes
      shapes    plan 10,000 jobs with distinct requests, or with percentages, on 2,000 unlike nodes
      nodes     change one of 2,000 full, unlike nodes, while 6,000 distinct requests wait
      simulate  simulate an hour of 200 full nodes
      reclaim   live: reclaim 8 GPUs on 2,000 full nodes, while 10,000 jobs wait
      flood     live: place a small job behind 20,000 and then 200,000 distinct requests
      users     live: place a new user's job behind 1,000,000 jobs of 1,000 users

    \b
    Examples:
      apportion bench busy
      apportion bench busy --size 5 --probes 10
      apportion bench busy plan shapes --seed 1 --output json
    """
    from apportion_bench.busy.cases import measure
    from apportion_bench.timings import machine

    found = {}
    for case in (it for it in _CASES if it in (cases or _CASES)):
        method, results = measure(case, size, seed, probes)
        found[case] = {"results": results, "method": method}
        if not as_json:
            say(f"{case}:", *(f"  {it}" for it in results), f"  {method}", "")
    if as_json:
        say_json({"cases": found, "sizePercent": size, "seed": seed, "machine": machine()})
    else:
        say(f"Data: generated at {size}% of the full size, seed {seed}. Machine: {machine()}.")


COMMANDS = (busy,)
