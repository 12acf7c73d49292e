"""Whose turn it is in each leaf, and what their caps leave them, in arrays. A *line* is a leaf and a user."""

from collections import defaultdict

import numpy as np

from apportion_engine.arrays import Flags, Ints, with_room
from apportion_engine.model.columns import CPU
from apportion_engine.model.layout import request_rows as rq
from apportion_engine.model.queues import Queue
from apportion_engine.model.state import State
from apportion_engine.model.users import RUNNING
from apportion_engine.sieve import tables as t
from apportion_engine.turns import turn_of_user


class Lines:
    def __init__(self, state: State) -> None:
        self._state, self._layout = state, state.layout
        self._lines: list[tuple[Queue, str]] = []
        self._numbers_of = defaultdict[str, dict[Queue, int]](dict)
        self._left = np.zeros((0, self._layout.width + 1))  # The last column is `RUNNING`.
        self._known = 0  # How many lines `_left` has.
        self._caps_of: object = None
        self._has_caps = False

    def number(self, leaf: Queue, user: str) -> int:
        numbers = self._numbers_of[user]
        if leaf not in numbers:
            numbers[leaf] = len(self._lines)
            self._lines.append((leaf, user))
        return numbers[leaf]

    def turns(self, groups: Ints) -> Ints:
        """For each of these rows of `groups`: a number that sorts the users of a leaf by their turns."""
        if len(self._numbers_of) < 2:
            return groups[:, t.LINE] * 0
        numbers, at = np.unique(groups[:, t.LINE], return_inverse=True)
        turns = [turn_of_user(self._state, *self._lines[number]) for number in numbers.tolist()]
        ordinal = {turn: index for index, turn in enumerate(sorted(turns))}
        by_row: Ints = np.array([ordinal[turn] for turn in turns], np.int64)[at]
        return by_row

    def within_caps(self, table: Ints, rows: Ints) -> Ints:
        """The rows of the groups whose user's caps may admit them. See `admission.is_capped`."""
        self._update()
        if not self._has_caps:
            return rows
        groups = table[rows]
        left, requests = self._left[groups[:, t.LINE]], self._layout.requests[groups[:, t.REQUEST]]
        is_certain = requests[:, rq.UNIT] == rq.FIXED
        is_certain[:, CPU] &= requests[:, rq.INFO, rq.SHARED_CPU] == 0
        needs = requests[:, rq.AMOUNT] * is_certain * (groups[:, t.INCREMENT, None] * t.ALMOST)
        fits: Flags = (needs <= left[:, :RUNNING]).all(axis=1) & (groups[:, t.IS_RUNNING] + left[:, RUNNING] > 0)
        return rows[fits]

    def _update(self) -> None:
        state = self._state
        users = state.changed_users.take(self) or ()
        if self._caps_of != (caps_of := (state.settings, self._layout.version)):
            self._caps_of, self._known = caps_of, 0
            self._has_caps = any(queue.user_caps for queue in state.tree.top_down)
        if self._has_caps:
            self._left = with_room(self._left, len(self._lines))
            changed = (number for user in users for number in self._numbers_of.get(user, {}).values())
            for number in {*changed, *range(self._known, len(self._lines))}:
                self._write(number)
            self._known = len(self._lines)

    def _write(self, number: int) -> None:
        (leaf, user), left = self._lines[number], self._left[number]
        left[:] = np.inf
        for cap in leaf.user_caps:
            load = cap.queue.users.get(user)
            left[cap.column] = max(cap.most - (load.allocated[cap.column] if load else 0), 0)
