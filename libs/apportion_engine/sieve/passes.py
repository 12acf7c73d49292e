"""Sifting in several passes, because a kernel sees one set of open nodes and one set of queue terms at a time."""

from collections.abc import Callable, Collection, Sequence
from itertools import compress

import numpy as np

from apportion_engine.arrays import Flags, Ints
from apportion_engine.model.columns import GPU
from apportion_engine.model.layout import EXCLUDED, ClassNodes, Fences
from apportion_engine.model.layout import request_rows as rq
from apportion_engine.session import Session
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.groups import GroupArrays
from apportion_engine.sieve.queues import QueueArrays


class Passes:
    def __init__(self, groups: GroupArrays, queues: QueueArrays) -> None:
        self._groups, self._queues = groups, queues

    def by_closed_nodes(
        self, session: Session, sift: Callable[[Ints, Fences], Ints], limited: Sequence[str], rows: Ints
    ) -> Ints:
        """Sift together the groups to which the same nodes are closed, once those of users at a cap are dropped.

        Closed are reservations as in `access_of`, and those of the `limited` classes that have no room for a replica.
        """
        given, now_ms = session.state.reservations, session.now_ms
        rows = self._groups.lines.within_caps(self._groups.table, rows)
        current = [each for each in given.reservations if each.until_ms > now_ms]
        if not (current or limited) or not rows.size:
            return sift(rows, session.other_classes)
        table, is_closed = self._groups.table[rows], list[Flags]()
        for each in current:
            outlasts = (table[:, t.PREEMPTIBLE] == 0) & (now_ms + table[:, t.TIME_LIMIT] > each.from_ms)
            has_begun = each.from_ms <= max(now_ms, given.at_ms)
            is_closed.append((outlasts | has_begun) & ~np.isin(table[:, t.LEAF], self._queues.leaves_of(each.queues)))
        requests = session.layout.requests[table[:, t.REQUEST], :, GPU]
        gpus = requests[:, rq.AMOUNT] * (requests[:, rq.UNIT] == rq.FIXED)
        is_closed += [gpus > self._queues.left_of_limits(name)[table[:, t.LEAF]].clip(0) for name in limited]
        fences: Fences = *current, *(ClassNodes(frozenset((name,))) for name in limited)
        flags = np.packbits(np.array(is_closed).T.copy(), axis=1)
        _, examples, kinds = np.unique(flags.view(f"V{flags.shape[1]}").ravel(), return_index=True, return_inverse=True)
        closed = ((*compress(fences, (it[at] for it in is_closed)), *session.other_classes) for at in examples)
        return np.concatenate([sift(rows[kinds == kind], its) for kind, its in enumerate(closed)])

    def in_any_class(
        self, session: Session, sift: Callable[[Ints], Ints], classes: Collection[str], rows: Ints
    ) -> Ints:
        """The rows that pass in the whole shard, or in one of these classes."""
        if not classes:
            return sift(rows)
        layout, passed = session.layout, [sift(rows.copy())]
        for name in classes:
            rest = rows[~np.isin(rows, np.concatenate(passed))]
            requests = layout.requests[self._groups.table[rest, t.REQUEST]]
            matches, at = np.unique(requests[:, rq.INFO, rq.MATCH], return_inverse=True)
            nodes = layout.reserved.rows((ClassNodes(frozenset((name,))),)).nonzero()[0]
            suits = (layout.matches.ranks[np.ix_(matches, nodes)] != EXCLUDED).any(axis=1)[at]
            with session.in_class(name):
                passed.append(sift(rest[suits & (requests[:, rq.AMOUNT, GPU] > 0)]))
        return rows[np.isin(rows, np.concatenate(passed))]
