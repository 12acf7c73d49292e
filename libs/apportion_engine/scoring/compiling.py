"""How Numba compiles the kernels. None allocates, so reference counting, which costs more than most, is left out."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast
from zlib import crc32

import numba

from apportion_engine.scoring.arrays import CONSTANTS, Arrays

F = TypeVar("F", bound=Callable[..., object])

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def compiled(function: F) -> F:
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def entry(function: F) -> F:
    """Compiled together with all that it calls, and cached on disk.

    Only entries are cached, and each has one signature, so processes that compile at once write the same files.
    """
    # Numba notices changes to the function's file alone. The name, which the cache is filed under, stands for the rest.
    function.__qualname__ += f"_{crc32(repr((CONSTANTS, Arrays._fields, _OPTIONS)).encode()):x}"
    with suppress(RuntimeError):  # Neither the package's folder nor the user's cache can be written.
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    return cast(F, numba.njit(**_OPTIONS)(function))
