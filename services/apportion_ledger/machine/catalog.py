"""The shards and the queue tree, and the edits that they allow."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Raw
from pydantic.alias_generators import to_camel

from apportion import tree
from apportion.cluster import DEFAULT_SHARD, Queue, Shard
from apportion.errors import BadInputError, NotFoundError, did_you_mean
from apportion.messages import Kind, Result
from apportion_engine import Applier, Job, Observer, State, require_few_resources, translate
from apportion_ledger.machine.journal import Journal
from apportion_ledger.machine.rows import QueueRow, ShardRow

Spec = TypeVar("Spec", Shard, Queue)


class Outline(NamedTuple):
    """All the shards and queues in file order, the shard of each queue, and a child of each parent."""

    shards: dict[str, Shard]
    queues: dict[str, Queue]
    shard_of: dict[str, str]
    child_of: dict[str, str]


def _outline(shards: dict[str, Shard], queues: dict[str, Queue]) -> Outline:
    return Outline(shards, queues, tree.shards_of_queues(queues, shards), tree.a_child_of_each_parent(queues.values()))


class Catalog:
    def __init__(self, journal: Journal, observer_of: Callable[[str], Observer]) -> None:
        self._journal, self._observer_of = journal, observer_of
        self.outline = _outline({}, {})
        self.lives: dict[str, Applier] = {}
        self._positions: dict[str, int] = {}

    def restore(self, shards: Iterable[ShardRow], queues: Sequence[QueueRow]) -> None:
        self._positions = {row.name: row.position for row in queues}
        stored = {row.name: Shard.model_validate_json(bytes(row.spec)) for row in shards}
        tree_queues = {row.name: Queue.model_validate_json(bytes(row.spec)) for row in queues}
        self._take(_outline({DEFAULT_SHARD: Shard(name=DEFAULT_SHARD)} | stored, tree_queues))

    def with_edits(self, shards: Sequence[Shard], queues: Sequence[Queue]) -> Outline:
        """Raises BadInputError unless the edits are allowed. Changes nothing."""
        old = self.outline
        if not shards and not queues:
            return old
        new = _outline(old.shards | {it.name: it for it in shards}, old.queues | {it.name: it for it in queues})
        moved = [name for name, shard in old.shard_of.items() if new.shard_of[name] != shard]
        if busy := self._a_busy_one(moved):
            raise BadInputError(f"queue {busy!r} has live jobs, so it cannot move to shard {new.shard_of[busy]!r}")
        if busy := self._a_busy_one([name for name in new.child_of if name in old.queues and name not in old.child_of]):
            raise BadInputError(
                f"queue {new.child_of[busy]!r}: its parent {busy!r} has live jobs, and only leaves take jobs; "
                "let them end, or cancel them"
            )
        for shard, there in _by_shard(new).items():
            self.require_few_resources(shard, (name for queue in there for name in queue.resources))
        return new

    def edit(self, new: Outline, shards: Sequence[Shard], queues: Sequence[Queue]) -> list[Result]:
        old, batch, results = self.outline, self._journal.batch, []
        for shard in shards:
            results.append(_result("shard", shard, old.shards))
            if results[-1].effect != "unchanged":
                batch.shards[shard.name] = ShardRow(shard.name, Raw(shard.to_json()))
        for queue in queues:
            results.append(_result("queue", queue, old.queues))
            if results[-1].effect != "unchanged":
                position = self._positions.setdefault(queue.name, next(self._journal))
                batch.queues[queue.name] = QueueRow(queue.name, position, queue.parent, Raw(queue.to_json()))
        self._take(new)
        return results

    def without(self, names: Collection[str], doomed_jobs: Collection[int]) -> Outline:
        """Raises BadInputError unless these queues can be deleted, once those jobs are. Changes nothing."""
        old = self.outline
        if not names:
            return old
        for name in names:
            if name not in old.queues:
                raise NotFoundError(f"unknown queue {name!r}{did_you_mean(name, old.queues)}")
        left = {name: queue for name, queue in old.queues.items() if name not in names}
        for queue in left.values():
            if queue.parent in names:
                raise BadInputError(f"queue {queue.parent!r} still has the child {queue.name!r}; delete that too")
        if busy := self._a_busy_one(names, doomed_jobs):
            raise BadInputError(f"queue {busy!r} has live jobs; let them end, or cancel them")
        return _outline(old.shards, left)

    def delete(self, new: Outline, names: Collection[str]) -> None:
        for name in names:
            self._journal.batch.queues[name] = None
            del self._positions[name]
        self._take(new)

    def find(self, queue: str, job_id: int) -> tuple[Applier, Job] | None:
        """A job and its shard, unless it has ended."""
        life = self.lives.get(self.outline.shard_of.get(queue, ""))
        return (life, life.state.jobs[job_id]) if life and job_id in life.state.jobs else None

    def lineage(self, queue: str | None) -> Iterator[str]:
        """The queue, which may have been deleted, and its ancestors."""
        while queue:
            yield queue
            queue = self.outline.queues[queue].parent if queue in self.outline.queues else None

    def require_few_resources(self, shard: str, names: Iterable[str]) -> None:
        known = (self.lives[shard].state if shard in self.lives else State()).columns.resources
        require_few_resources(shard, (*known, *names))

    def _a_busy_one(self, queues: Collection[str], but: Collection[int] = ()) -> str | None:
        shards = dict.fromkeys(self.outline.shard_of[queue] for queue in queues)
        busy = {queue.name for shard in shards for queue in self.lives[shard].state.jobs.queues_in_use(but)}
        return next((queue for queue in queues if queue in busy), None)

    def _take(self, outline: Outline) -> None:
        if outline is self.outline:
            return
        self.outline = outline
        for name, queues in _by_shard(outline).items():
            if name not in self.lives:
                self.lives[name] = Applier(State(), self._journal, self._observer_of(name))
                self.lives[name].now_ms = self._journal.now_ms
            settings = translate.configured(outline.shards[name], queues)
            if settings != self.lives[name].state.settings:
                self.lives[name].configure(settings)


def _by_shard(outline: Outline) -> dict[str, list[Queue]]:
    queues: dict[str, list[Queue]] = {name: [] for name in outline.shards}
    for queue in outline.queues.values():
        queues[outline.shard_of[queue.name]].append(queue)
    return queues


def _result(kind: Kind, spec: Spec, before: Mapping[str, Spec]) -> Result:
    if spec.name not in before:
        return Result(kind=kind, name=spec.name, effect="created")
    changed = [to_camel(field) for field, value in spec if value != getattr(before[spec.name], field)]
    return Result(kind=kind, name=spec.name, effect="updated" if changed else "unchanged", changed=changed)
