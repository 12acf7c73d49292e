"""The rules for a reservation."""

from collections.abc import Iterator, Mapping
from datetime import datetime

from apportion.cluster import DEFAULT_SHARD, Queue, Reservation
from apportion.durations import write_time
from apportion.mistakes.entries import misspelt_label
from apportion.mistakes.offered import Offered
from apportion.reservations import Coverage


def in_reservation(
    reservation: Reservation, coverage: Coverage, queues: Mapping[str, Queue], offered: Offered, now: datetime
) -> Iterator[str]:
    """For one that has passed its checks."""
    if (until := reservation.interval(now)[1]) <= now:
        yield f"it ended at {write_time(until)}, so it is ignored"
    elif not (nodes := coverage.of(reservation)):
        misspelt = (misspelt_label(key, values, offered) for key, values in reservation.require.items())
        yield next(filter(None, misspelt), "no node has the labels that it requires, so it reserves nothing yet")
    else:
        shards = {coverage.nodes[name].shard for name in nodes}
        for queue in reservation.queues:
            if queue in queues and (shard := _shard_of(queues[queue], queues)) not in shards:
                yield f"queue {queue!r} is in shard {shard!r}, so it cannot use any of these nodes"


def _shard_of(queue: Queue, queues: Mapping[str, Queue]) -> str:
    while queue.parent:
        queue = queues[queue.parent]
    return queue.shard or DEFAULT_SHARD
