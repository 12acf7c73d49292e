"""Whether a command that applies or deletes one reservation must be accepted."""

from apportion import subjects
from tests.support.checker.reservations import Reservation


def after_command(model, specs, command):
    """Returns whether it is legal, and the reservations if it is accepted."""
    now, (given,) = model.now_ms / 1000, command.body["reservations"]
    name = given if command.subject == subjects.DELETE else given["name"]
    others = {it: spec for it, spec in model.reservations.items() if it != name and spec["until"] > now}
    if command.subject == subjects.DELETE:
        return name in model.reservations and model.reservations[name]["until"] > now, others
    spec, new = specs[name], Reservation(specs[name])
    if new.until <= now:
        return True, others
    after, nodes = others | {name: spec}, model.model.nodes.values()
    at_once = [it for it in map(Reservation, others.values()) if it.start < new.until and new.start < it.until]
    overlaps = any(new.covers(node) and it.covers(node) for it in at_once for node in nodes)
    return not overlaps and model.queues.keys() >= set(new.queues) and model.nodes.keys() >= {
        *spec.get("nodes", ())
    }, after
