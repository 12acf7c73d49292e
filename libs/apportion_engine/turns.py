"""Whose turn it is in a leaf. Among jobs of equal priority, users take turns, and each user's own go by rank.

The user who holds the fewest GPUs in the leaf goes first, and of two who hold as many, the one whose last start is
longer ago. So when one of ann's 300 jobs ends, bob's first job is next, even if hers was the only one that ran. For a
job without GPUs, CPUs and then running jobs come between those two.

With `usageHalfLife`, past use goes before all that. What a user holds is about to add to it, so half of a typical run
counts already. Otherwise the one who has used a little less would get every GPU that is free.
"""

from apportion_engine.model.columns import CPU, GPU
from apportion_engine.model.entities import NEVER, Job
from apportion_engine.model.queues import Queue
from apportion_engine.model.ranks import STANDING_SHIFT
from apportion_engine.model.state import State

Turn = tuple[int, int, int, int, int]
"""The lowest goes first. Its last part is the user's last start."""

Place = tuple[int, Turn, int]
"""Sorts the waiting jobs of a leaf: by priority and standing, then by their user's turn, and then by rank."""

_NO_START = 0, -NEVER


def turn_of_user(state: State, leaf: Queue, user: str, wants_gpus: bool = True) -> Turn:
    load, used = leaf.users[user], 0
    gpus, (last_start, _) = load.allocated[GPU], leaf.last_starts.get(user, _NO_START)
    if state.settings.usage_half_life_ms:
        used = state.past_usage.of_user(leaf.name, user) + gpus * state.past_usage.typical_run_ms // 2
    if wants_gpus:
        return used, gpus, 0, 0, last_start
    return used, gpus, load.allocated[CPU], load.running, last_start


def turn_of_job(state: State, job: Job) -> Turn:
    return turn_of_user(state, job.queue, job.record.user, job.shape.wants_gpus)


def last_start_ms(job: Job) -> int:
    """Of any job that its user has had in its leaf."""
    return job.queue.last_starts.get(job.record.user, _NO_START)[1]


def place_of(rank: int, turn: Turn) -> Place:
    return rank >> STANDING_SHIFT, turn, rank


def take_turns(job: Job, other: Job) -> bool:
    """Whether their users' turns decide between them."""
    ours, theirs = job.record, other.record
    return job.queue is other.queue and ours.priority == theirs.priority and ours.user != theirs.user
