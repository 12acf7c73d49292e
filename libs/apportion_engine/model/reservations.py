"""Which reserved nodes a job may start on.

    the job                                    while the reservation lasts    before it
    is of one of its queues, or below one      yes, and those nodes go first  yes
    has a time limit that ends by its start    no                             yes
    is preemptible                             no                             only if nothing else fits
    any other                                  no                             no

`applier/stops.py` stops what still runs there when one begins.
"""

from apportion_engine.model.entities import Job
from apportion_engine.model.layout import OPEN, Access
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.records.values import ReservationSpec


def is_for(reservation: ReservationSpec, leaf: Queue) -> bool:
    return any(queue.name in reservation.queues for queue in leaf.path)


def access_of(state: State, job: Job, begin_ms: int) -> Access:
    """For a replica that would start at that time."""
    if not state.reservations.reservations:
        return OPEN
    own, last_resort, closed, limit_ms = [], [], [], job.record.time_limit_ms
    for each in state.reservations.reservations:
        has_begun = each.from_ms <= max(begin_ms, state.reservations.at_ms)
        if each.until_ms <= begin_ms or (not has_begun and limit_ms and begin_ms + limit_ms <= each.from_ms):
            continue
        if is_for(each, job.queue):
            own += [each] * has_begun
        elif job.record.preemptible and not has_begun:
            last_resort.append(each)
        else:
            closed.append(each)
    return Access(tuple(own), tuple(last_resort), tuple(closed))
