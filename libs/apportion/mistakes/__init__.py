"""Warnings for input that is legal, but surely a mistake. `plan`, `simulate` and the ledger all get them here.

A warning names what was probably meant, and changes nothing. `memory: 16000` is still 16,000 bytes, and gets:

    job 'train': memory 16000 is in bytes; did you mean 16000Mi?

A rule belongs here only if a careful writer would not trip it. A job that fits no node, for example, gets no warning:
it waits, and says why.

    offered.py     what the nodes offer, against which names and sizes are judged
    resources.py   the rules for the name and the amount of a resource, wherever they stand
    spelling.py    telling a misspelt name from another name
    entries.py     the rules for a job, a queue and a node
    reservations.py  the rules for a reservation
    collector.py   telling each cause once, however many entries have it
"""

from datetime import UTC, datetime

from apportion.cluster import Cluster
from apportion.mistakes.collector import Collector
from apportion.mistakes.entries import in_job, in_node, in_queues, in_request
from apportion.mistakes.offered import Offered
from apportion.mistakes.reservations import in_reservation
from apportion.queues import terms
from apportion.reservations import Coverage

__all__ = ["Collector", "Offered", "in_cluster", "in_job", "in_queues", "in_request", "in_reservation", "past_waiting"]


def in_cluster(cluster: Cluster, now: datetime | None = None) -> list[str]:
    """The warnings for a whole file that has passed its checks, judged against its own nodes."""
    offered, found = Offered(), Collector()
    for node in cluster.nodes:
        offered.count(node, 1)
    queues = {queue.name: queue for queue in cluster.queues}
    for name, cause in in_queues(queues, queues, offered):
        found.add("queue", name, [cause])
    requested: dict[str, int] = {}
    for job in cluster.jobs:
        selectors = (*job.require.items(), *job.prefer.items())
        found.add("job", job.name, (*in_request(job.resources.items(), selectors, offered), *in_job(job)))
        for resource, (amount, is_percentage) in job.resources.items():
            if not is_percentage and amount > requested.get(resource, 0):
                requested[resource] = amount
    for node in cluster.nodes:
        found.add("node", node.name, in_node(node, requested))
    coverage, now = Coverage(cluster.nodes), now or datetime.now(UTC)
    for reservation in cluster.reservations:
        found.add("reservation", reservation.name, in_reservation(reservation, coverage, queues, offered, now))
    return found.warnings()


def past_waiting(cluster: Cluster) -> list[str]:
    """For `plan`, which places such jobs all the same: they may have been submitted one by one as others started."""
    found = Collector()
    for job, most in terms.past_waiting(cluster.jobs, {queue.name: queue for queue in cluster.queues}):
        found.add(
            "job", job.name, [f"`apply` would refuse it, since {terms.too_many_waiting(terms.user_of(job), most)}"]
        )
    return found.warnings()
