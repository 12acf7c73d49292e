"""How Numba compiles the kernels. None allocates, so reference counting, which costs more than most, is left out."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar, cast
from zlib import crc32

import numba
from numba import extending
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")

_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def compiled(function: F) -> F:
    """For the functions that only kernels call. Each is compiled once, and not anew for each constant argument."""
    kernel = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    typed_for = kernel.get_call_template
    kernel.get_call_template = lambda types, by_name: typed_for(tuple(map(numba.types.unliteral, types)), by_name)
    return cast(F, kernel)


def entries_using(*inputs: object) -> Callable[[F], F]:
    """The decorator for the functions that Python calls. Each is compiled with all that it calls, and cached on disk.

    Only entries are cached, and each has one signature, so processes that compile at once write the same files.
    Numba notices changes to the function's own file alone. So the other `inputs` that are compiled in, modules or
    values, become part of the name that the cache is filed under.
    """
    texts = [
        inspect.getsource(it) if isinstance(it, ModuleType) else repr(it) for it in (*inputs, sys.modules[__name__])
    ]
    suffix = f"_{crc32(''.join(texts).encode()):x}"

    def entry(function: F) -> F:
        function.__qualname__ += suffix
        with suppress(RuntimeError):  # Neither the package's folder nor the user's cache can be written.
            return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
        return cast(F, numba.njit(**_OPTIONS)(function))

    return entry


def by_reference(arrays: T) -> T:
    """An entry calls this on a named tuple of arrays before it passes that on. The result lasts until it returns.

    Numba would pass every field of every array in every call: some hundred values, which take longer to copy than most
    kernels take to run, and twice as long to compile. This passes one pointer, through which the fields are read.
    """
    return arrays


class _Reference(numba.types.Type):  # type: ignore[misc]
    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"reference to {target}")


@extending.register_model(_Reference)
class _Pointer(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, models: Any, reference: _Reference) -> None:
        super().__init__(models, reference, models.lookup(reference.target).get_value_type().as_pointer())


@extending.infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        return reference.target[reference.target.fields.index(name)]


def _type_of_reference(_: Any) -> Callable[[Any], _Reference]:
    return lambda arrays: _Reference(arrays)


def _store(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
    return cgutils.alloca_once_value(builder, arguments[0])


def _load_field(_: Any, builder: Any, reference: _Reference, pointer: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, reference.target.fields.index(name)))


extending.type_callable(by_reference)(_type_of_reference)
extending.lower_builtin(by_reference, numba.types.BaseNamedTuple)(_store)
extending.lower_getattr_generic(_Reference)(_load_field)
