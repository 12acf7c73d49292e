"""Who may start, and who may run, on the nodes of a reservation. Times are in seconds, on the model's clock."""

from math import inf

from tests.support.checker.times import seconds


class Reservation:
    def __init__(self, spec):
        self.name, self.queues = spec["name"], spec.get("queues", ())
        self.start, self.until = seconds(spec["from"]), seconds(spec["until"])
        self._nodes, self._require = spec.get("nodes"), spec.get("require", {})

    def covers(self, node):
        if self._nodes:
            return node.name in self._nodes
        return all(node.labels.get(key) in values for key, values in self._require.items())

    def is_active(self, now):
        return self.start <= now < self.until

    def is_for(self, job):
        return any(queue.name in self.queues for queue in job.queue.path)

    def would_stop(self, job, now):
        """Whether a replica that starts now on one of its nodes may still run there while it lasts."""
        ends = now + (inf if job.time_limit is None else job.time_limit)
        return not self.is_for(job) and now < self.until and (self.start <= now or self.start < ends)


def is_reserved(model, node):
    return any(it.is_active(model.now) and it.covers(node) for it in model.reservations)


def is_forbidden(model, job, node):
    """Whether the job may not even run there now."""
    return any(it.is_active(model.now) and it.covers(node) and not it.is_for(job) for it in model.reservations)


def is_at_risk(model, job, node, after=0):
    """Whether a reservation may stop a replica that starts there in so many seconds."""
    return any(it.covers(node) and it.would_stop(job, model.now + after) for it in model.reservations)


def is_closed(model, job, node):
    """Whether the job may not start there now. Only a preemptible one may take the risk."""
    return is_forbidden(model, job, node) or (not job.preemptible and is_at_risk(model, job, node))
