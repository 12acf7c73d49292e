"""The shards and the queue tree as the admin has defined them, and the checks on editing them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Raw

from apportion.cluster import DEFAULT_SHARD, Queue, Shard
from apportion.errors import BadInputError, NotFoundError, did_you_mean
from apportion.messages import Result
from apportion.mistakes import Offered
from apportion.queues import terms, tree, webhooks
from apportion_engine import Applier, Job, ReservationSpec, State, changes, require_few_resources, translate
from apportion_ledger.machine.batch import BatchBuilder
from apportion_ledger.machine.edits import result_of
from apportion_ledger.machine.rows import QueueRow, ShardRow


class Definitions(NamedTuple):
    """All shards and queues in file order. `child_of` has one child of each parent, so a queue not in it is a leaf."""

    shards: dict[str, Shard]
    queues: dict[str, Queue]
    shard_of: dict[str, str]
    child_of: dict[str, str]
    terms_of: dict[str, terms.Terms]


def _definitions(shards: dict[str, Shard], queues: dict[str, Queue]) -> Definitions:
    shard_of = tree.shards_of_queues(queues, shards)
    return Definitions(shards, queues, shard_of, tree.a_child_of_each_parent(queues.values()), terms.of_queues(queues))


class Catalog:
    def __init__(self, builder: BatchBuilder, new_applier: Callable[[str], Applier]) -> None:
        self._builder, self._new_applier = builder, new_applier
        self.definitions = _definitions({}, {})
        self.appliers: dict[str, Applier] = {}
        self.offered = Offered()  # The fleet keeps it up to date.
        self._positions: dict[str, int] = {}
        self._reservations: Sequence[ReservationSpec] = ()

    def restore(self, shards: Iterable[ShardRow], queues: Sequence[QueueRow]) -> None:
        self._positions = {row.name: row.position for row in queues}
        stored = {row.name: Shard.model_validate_json(bytes(row.spec)) for row in shards}
        tree_queues = {row.name: self._builder.webhooks.restored(row.spec) for row in queues}
        self._switch_to(_definitions({DEFAULT_SHARD: Shard(name=DEFAULT_SHARD)} | stored, tree_queues))

    def with_edits(self, shards: Sequence[Shard], queues: Sequence[Queue]) -> Definitions:
        """Raises BadInputError unless the edits are allowed. Changes nothing. New parents are left to `job_moves`."""
        old = self.definitions
        if not shards and not queues:
            return old
        queues = [webhooks.filled_in(it, old.queues) for it in queues]
        new = _definitions(old.shards | {it.name: it for it in shards}, old.queues | {it.name: it for it in queues})
        moved = [name for name, shard in old.shard_of.items() if new.shard_of[name] != shard]
        if busy := self.busy_queues(moved):
            shard = new.shard_of[busy[0]]
            raise BadInputError(f"queue {busy[0]!r} has live jobs, so it cannot move to shard {shard!r}")
        for shard, its_queues in _by_shard(new).items():
            self.require_few_resources(shard, (name for queue in its_queues for name in queue.resources))
        return new

    def results_of(self, shards: Sequence[Shard], queues: Sequence[Queue]) -> list[Result]:
        """What `edit` would return."""
        old = self.definitions
        return [result_of("shard", it, old.shards) for it in shards] + [
            result_of("queue", webhooks.filled_in(it, old.queues), old.queues) for it in queues
        ]

    def edit(self, new: Definitions, shards: Sequence[Shard], queues: Sequence[Queue]) -> list[Result]:
        batch, results = self._builder.batch, self.results_of(shards, queues)
        for shard, result in zip(shards, results, strict=False):
            if result.effect != "unchanged":
                batch.shards[shard.name] = ShardRow(shard.name, Raw(shard.to_json()))
        for queue, result in zip(queues, results[len(shards) :], strict=True):
            if result.effect != "unchanged":
                position = self._positions.setdefault(queue.name, next(self._builder))
                spec = self._builder.webhooks.stored(new.queues[queue.name], self._builder)
                batch.queues[queue.name] = QueueRow(queue.name, position, queue.parent, spec)
        self._switch_to(new)
        return results

    def without(self, names: Collection[str], deleted_jobs: Collection[int]) -> Definitions:
        """Raises BadInputError unless these queues can be deleted, along with those jobs. Changes nothing."""
        old = self.definitions
        if not names:
            return old
        for name in names:
            if name not in old.queues:
                raise NotFoundError(f"unknown queue {name!r}{did_you_mean(name, old.queues)}")
        left = {name: queue for name, queue in old.queues.items() if name not in names}
        for queue in left.values():
            if queue.parent in names:
                raise BadInputError(f"queue {queue.parent!r} still has the child {queue.name!r}; delete that too")
        if busy := self.busy_queues(names, deleted_jobs):
            raise BadInputError(f"queue {busy[0]!r} has live jobs; let them end, or cancel them")
        return _definitions(old.shards, left)

    def delete(self, new: Definitions, names: Collection[str]) -> None:
        for name in names:
            self._builder.batch.queues[name] = None
            del self._positions[name]
        self._switch_to(new)

    def reserve(self, reservations: Sequence[ReservationSpec]) -> None:
        """Tell every shard, and those that are created later."""
        self._reservations = reservations
        for applier in self.appliers.values():
            applier.reserve(reservations)

    def find(self, queue: str, job_id: int) -> tuple[Applier, Job] | None:
        """The applier of a live job's shard, and the job. None if it has ended."""
        applier = self.appliers.get(self.definitions.shard_of.get(queue, ""))
        return (applier, applier.state.jobs[job_id]) if applier and job_id in applier.state.jobs else None

    def lineage(self, queue: str | None) -> Iterator[str]:
        return tree.lineage(self.definitions.queues, queue)

    def move_jobs(self, old: str, new: str) -> None:
        """The `edit` that makes `new` a leaf below `old` must follow."""
        self.appliers[self.definitions.shard_of[old]].apply(changes.LeafRenamed(old, new))

    def waiting_jobs(self, queue: str, user: str) -> int:
        """In a leaf, or below a queue that has `perUser`. The engine counts closed jobs too, until they end."""
        applier = self.appliers[self.definitions.shard_of[queue]]
        closed = sum(job.record.user == user and queue in self.lineage(job.queue.name) for job in applier.endings)
        return applier.state.waiting_jobs(queue, user) - closed

    def require_few_resources(self, shard: str, names: Iterable[str]) -> None:
        known = (self.appliers[shard].state if shard in self.appliers else State()).columns.resources
        require_few_resources(shard, (*known, *names))

    def busy_queues(self, queues: Collection[str], ignoring: Collection[int] = ()) -> list[str]:
        """Those that have live jobs, apart from the jobs with these ids."""
        shards = dict.fromkeys(self.definitions.shard_of[queue] for queue in queues)
        busy = {queue.name for shard in shards for queue in self.appliers[shard].state.jobs.queues_in_use(ignoring)}
        return [queue for queue in queues if queue in busy]

    def _switch_to(self, definitions: Definitions) -> None:
        if definitions is self.definitions:
            return
        self.definitions = definitions
        self._builder.webhooks.switch_to(definitions.queues)
        for name, queues in _by_shard(definitions).items():
            if is_new := name not in self.appliers:
                self.appliers[name] = self._new_applier(name)
                self.appliers[name].now_ms = self._builder.now_ms
            settings = translate.configured(definitions.shards[name], queues)
            if settings != self.appliers[name].state.settings:
                self.appliers[name].configure(settings)
            if is_new and self._reservations:
                self.appliers[name].reserve(self._reservations)


def _by_shard(definitions: Definitions) -> dict[str, list[Queue]]:
    queues: dict[str, list[Queue]] = {name: [] for name in definitions.shards}
    for queue in definitions.queues.values():
        queues[definitions.shard_of[queue.name]].append(queue)
    return queues
