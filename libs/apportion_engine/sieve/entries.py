"""The kernels that Python calls. Importing this loads Numba, and each is compiled or loaded at its first call."""

from apportion_engine.sieve.cheapest import walk_by_loss
from apportion_engine.sieve.ordering import reorder
from apportion_engine.sieve.room import count_on_each_node, fit_somewhere, load
from apportion_engine.sieve.sifting import sift_fitting, sift_hopeful
from apportion_engine.sieve.sifting_holds import count_but_for_overtakers, sift_due_a_hold, sift_within_fair_share
from apportion_engine.sieve.walk import walk

__all__ = [
    "count_but_for_overtakers",
    "count_on_each_node",
    "fit_somewhere",
    "load",
    "reorder",
    "sift_due_a_hold",
    "sift_fitting",
    "sift_hopeful",
    "sift_within_fair_share",
    "walk",
    "walk_by_loss",
]
