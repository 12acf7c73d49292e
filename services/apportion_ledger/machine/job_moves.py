"""A leaf with live jobs is given children. Only leaves take jobs, so those move to a new leaf that the admin names."""

from collections.abc import Mapping, Sequence

from apportion.errors import BadInputError, did_you_mean
from apportion.messages import Difference, Result
from apportion.queues import tree
from apportion_ledger.machine.catalog import Catalog, Definitions


def planned_moves(catalog: Catalog, new: Definitions, targets: Sequence[str]) -> dict[str, str]:
    """The new leaf for the jobs of each old one. Raises BadInputError. Changes nothing.

    A target that exists already moves nothing, so that the same command can be given again.
    """
    old, moves = catalog.definitions, dict[str, str]()
    if new is old and not targets:
        return moves
    new_parents = dict.fromkeys(name for name in new.child_of if name in old.queues and name not in old.child_of)
    for target in dict.fromkeys(targets):
        if target not in new.queues:
            raise BadInputError(f"--move-jobs-to: unknown queue {target!r}{did_you_mean(target, new.queues)}")
        if target in new.child_of:
            raise BadInputError(f"--move-jobs-to: queue {target!r} is a parent, and only leaves take jobs")
        if target in old.queues:
            continue
        source = next((name for name in tree.lineage(new.queues, target) if name in new_parents), None)
        if source is None:
            raise BadInputError(f"--move-jobs-to: queue {target!r} is not below a queue that has been a leaf so far")
        if moves.setdefault(source, target) != target:
            raise BadInputError(
                f"--move-jobs-to: the jobs of queue {source!r} cannot move to both {moves[source]!r} and {target!r}"
            )
    busy = catalog.busy_queues(new_parents)
    if stranded := next((name for name in busy if name not in moves), None):
        in_vain = next((f", and {it!r} is not one" for it in targets if it in old.queues), "")
        raise BadInputError(
            f"queue {new.child_of[stranded]!r}: its parent {stranded!r} has live jobs, and only leaves take jobs; "
            f"name a new leaf below {stranded!r} for them, with `apportion apply --move-jobs-to LEAF`{in_vain}"
        )
    return {name: moves[name] for name in busy}


def with_moves(results: Sequence[Result], moves: Mapping[str, str]) -> list[Result]:
    """The results of the edits, in which each queue whose jobs move says where to."""
    by_name = {(it.kind, it.name): it for it in results}
    for old, new in moves.items():
        edited = by_name.get(("queue", old)) or Result(kind="queue", name=old, effect="unchanged")
        values = [*edited.values, Difference(field="jobs.queue", old=old, new=new)]
        update = {"effect": "updated", "changed": [*edited.changed, "jobs"], "values": values}
        by_name["queue", old] = edited.model_copy(update=update)
    return list(by_name.values())
