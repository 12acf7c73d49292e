"""Quick answers about all waiting jobs at once: which could start, and on which nodes victims would make room.

On a full shard nearly every waiting job is hopeless at any moment, and finding that out in Python takes 100 µs a job.
The sieve keeps a copy of the state in arrays, and compiled kernels answer in about a microsecond. It decides
nothing: the actions work out each job that it lets through, with the rules of `policy/`.

    tables.py          what the arrays hold
    nodes.py, queues.py, groups.py, lines.py, runs.py
                       each keeps some arrays in step with the state, at the cost of what has changed
    room.py            kernels: how many replicas fit on a node
    rights.py          kernels: whom a job may take from
    bounds.py          kernels: what a job is admitted to
    sifting.py         kernels: which groups could start under a rule
    sifting_holds.py   kernels: which groups could get a hold, and where
    walk.py            kernels: taking victims in order until nodes have room
    cheapest.py        kernels: the same, in the order of what they lose
    ordering.py        kernel: keeping the runs sorted
    entries.py         the kernels that Python calls
    passes.py          running a kernel once for each set of closed nodes, and for each GPU class
    sieve.py           the one interface to them

Where it is unsure, it lets a job through. The one exception is in `rights._access_to_a_borrower`.
tests/property/test_sieve.py compares it with the actions.
"""

from apportion_engine.sieve.groups import Shortlist
from apportion_engine.sieve.sieve import Only, Sieve, Thrift
from apportion_engine.sieve.tables import Moves, Way

__all__ = ["Moves", "Only", "Shortlist", "Sieve", "Thrift", "Way"]
