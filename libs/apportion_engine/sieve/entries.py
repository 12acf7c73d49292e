"""The kernels that Python calls. Importing this loads Numba, and each is compiled or loaded at its first call."""

from apportion_engine.sieve.ordering import reorder
from apportion_engine.sieve.room import fit_somewhere, load
from apportion_engine.sieve.sifting import sift_fitting, sift_hopeful
from apportion_engine.sieve.sifting_holds import count_but_for_overtakers, sift_due_a_hold
from apportion_engine.sieve.walk import walk

__all__ = [
    "count_but_for_overtakers",
    "fit_somewhere",
    "load",
    "reorder",
    "sift_due_a_hold",
    "sift_fitting",
    "sift_hopeful",
    "walk",
]
