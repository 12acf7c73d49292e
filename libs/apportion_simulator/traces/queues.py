"""The leaf that each account's jobs run in."""

from collections.abc import Collection, Iterator, Sequence

from apportion.amounts import GPU, UNLIMITED
from apportion.cluster import DEFAULT_SHARD, Cluster, Queue
from apportion.errors import BadInputError
from apportion.model import build
from apportion.queues import terms, tree
from apportion.words import some
from apportion_simulator.traces.names import Names, as_name

MAX_OWNERS = 10_000
_EVERYONE = "all"


class Leaves:
    """The cluster's queues, and those made up for the owners that it lacks. Raises BadInputError.

    A made-up queue has no bounds, since jobs that are not preemptible must fit in its quota. If the jobs are
    preemptible its GPU quota is 0 instead, so that such queues divide the GPUs equally.
    """

    def __init__(self, cluster: Cluster, owners: Collection[str], shard: str, preemptible: bool) -> None:
        if len(owners) > MAX_OWNERS:
            raise BadInputError(f"its jobs would need {len(owners):,} queues; the maximum is {MAX_OWNERS:,}")
        self._given, self._shard = cluster.queues, shard
        self._resources = {GPU: {"quota": 0}} if preemptible else {}
        self._names = Names(queue.name for queue in cluster.queues)
        self._parents = {queue.parent for queue in cluster.queues}
        self._made_up: list[Queue] = []
        named = self._named(owners)
        leaves = [queue.name for queue in cluster.queues if queue.name not in self._parents]
        if len(leaves) == 1 and not any(named.values()):
            self.of = dict.fromkeys(owners, leaves[0])
        else:
            self.of = {owner: self._leaf(owner, named[owner]) for owner in sorted(owners)}
        self._by_name = {queue.name: queue for queue in (*cluster.queues, *self._made_up)}
        self.shard_of = tree.shards_of_queues(self._by_name, {DEFAULT_SHARD, *(it.name for it in cluster.shards)})
        self.terms_of = terms.of_queues(self._by_name)

    def queues(self, used: Collection[str]) -> list[Queue]:
        return [*self._given, *(queue for queue in self._made_up if queue.name in used)]

    def notes(self, used: Collection[str]) -> Iterator[str]:
        if self._given and (names := [queue.name for queue in self._made_up if queue.name in used]):
            quota = "a GPU quota of 0" if self._resources else "unlimited quotas"
            yield f"Added for jobs that have no leaf in the files, with {quota}: {some(names)}."

    def gpu_quota(self, leaf: str, shard_gpus: int) -> int:
        """The least on the way up from this leaf, in thousandths."""
        quotas, name = [shard_gpus], str(leaf)
        while queue := self._by_name.get(name):
            if (bounds := queue.resources.get(GPU)) and bounds.quota != UNLIMITED:
                quotas.append(bounds.quota.of(shard_gpus))
            name = queue.parent or ""
        return min(quotas)

    def _named(self, owners: Collection[str]) -> dict[str, str | None]:
        """Slurm keeps its accounts in lower case."""
        known = {it.name.lower(): it.name for it in self._given} | {it.name: it.name for it in self._given}

        def spellings(owner: str) -> Sequence[str]:
            return (owner, as_name(owner).lower()) if owner else (_EVERYONE,)

        return {owner: next(filter(None, map(known.get, spellings(owner))), None) for owner in owners}

    def _leaf(self, owner: str, named: str | None) -> str:
        """In Slurm an account may have both jobs and accounts below it. Its own jobs get a leaf beside those."""
        if named and named not in self._parents:
            return named
        name = self._names.new(f"{named}.own" if named else owner or _EVERYONE)
        place = {"parent": named} if named else {"shard": self._shard}
        self._made_up.append(build(Queue, name=name, resources=self._resources, **place))
        return name
