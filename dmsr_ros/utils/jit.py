"""Numba compilation, for the loops that have no array form.

Compiled code is cached on disk. A robot's disk may be read-only or full, and a power cut damages
files, so no fault of the cache may prevent a start.
"""

import hashlib
import logging
import pickle
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

import numpy as np

from dmsr_ros.utils.process import hide_module

# Numba fails on import beside a `coverage` older than 7.6.1, which ROS machines have.
with hide_module("coverage"):
    import numba
    from numba import extending
    from numba.core import caching, serialize
    from numba.core import event as event  # for other modules, which must not import Numba first

Function = TypeVar("Function", bound=Callable[..., Any])
# Casts for compiled loops, where a Python literal would widen every operand to 64 bits.
float32 = cast(Callable[[Any], float], np.float32)
int32 = cast(Callable[[Any], int], np.int32)
uint32 = cast(Callable[[Any], int], np.uint32)  # as an index, it needs no test for wraparound

# Reordering sums lets loops vectorise. Full fastmath would assume that NaN never occurs.
_OPTIONS = {"forceinline": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_NO_ALLOCATION = {"_nrt": False}  # no reference counts, so passing an array costs nothing
_CACHE_LINE_FLOATS = 16
_UNCACHED = "compiled code cannot be cached, so every start is slow: set NUMBA_CACHE_DIR to a "
_UNCACHED += "writable directory"


def jit(function: Function, **options: bool) -> Function:
    """Compile `function` on its first call, without the GIL, and cache the code on disk."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS, **options)(function)
    try:
        dispatcher._cache = _TolerantCache(function)  # `cache=True` accepts no class of ours
    except RuntimeError:
        _log_once(logging.WARNING, _UNCACHED)
    return cast(Function, dispatcher)


def jit_kernel(function: Function) -> Function:
    """As `jit`, for a loop that allocates no arrays."""
    return jit(function, **_NO_ALLOCATION)


def jit_inline(function: Function) -> Function:
    """Let compiled code call `function`, which allocates no arrays. Python calls it uncompiled."""
    return cast(Function, extending.register_jitable(**_OPTIONS, **_NO_ALLOCATION)(function))


def get_numba_type(value: object) -> Any:
    """Return the type that `value` has in compiled code."""
    return numba.typeof(value)


@cache
def _log_once(level: int, message: str) -> None:
    logging.getLogger(__name__).log(level, message)


@cache
def compute_fingerprint(function: Callable[..., Any]) -> str:
    """Hash all that is compiled into `function`. Numba itself watches only its own file."""
    code, parts = function.__code__, []
    names = [function.__globals__.get(name) for name in code.co_names]
    for used in names + [cell.cell_contents for cell in function.__closure__ or ()]:
        used = getattr(used, "py_func", used)
        if isinstance(used, FunctionType) and used is not function:
            parts.append(compute_fingerprint(used))
        elif isinstance(used, int | float | tuple | np.ndarray | np.generic):
            parts.append(repr(used))
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    description = repr((code.co_code, code.co_names, constants, parts))
    return hashlib.sha256(description.encode()).hexdigest()


class _ChecksummedEntries(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Without a checksum, damaged machine code would load, and crash or give wrong depth."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        entry = serialize.dumps(super().reduce(result))
        return hashlib.sha256(entry).digest(), entry

    def rebuild(self, context: Any, stored: tuple[bytes, bytes]) -> Any:
        checksum, entry = stored
        if hashlib.sha256(entry).digest() != checksum:
            raise ValueError("wrong checksum")
        return super().rebuild(context, pickle.loads(entry))


class _TolerantCache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _ChecksummedEntries
    _is_damaged = False

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return signature, codegen.magic_tuple(), compute_fingerprint(self._py_func)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if (result := super().load_overload(signature, context)) is not None:
                return result
        except Exception:  # unpickling a damaged file can raise anything
            self._is_damaged = True
        _log_once(logging.INFO, "compiling for this CPU, once: this can take a minute")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            if self._is_damaged:
                self.flush()
                self._is_damaged = False
            super().save_overload(signature, result)
        except OSError:
            _log_once(logging.WARNING, _UNCACHED)


@jit_inline
def clamp(value: Any, low: Any, high: Any) -> Any:
    """Limit the scalar `value` to the interval from `low` to `high`."""
    return min(max(value, low), high)


@jit_inline
def get_float_bits(value: float) -> Any:
    """Return the uint32 that has the bit pattern of `value` as a float32."""
    return np.float32(value).view(np.uint32)


@extending.register_jitable  # type: ignore[untyped-decorator]
def allocate_aligned_floats(count: int) -> np.ndarray:
    """Return zeros that start on a cache line. A vector across two lines reads at half speed."""
    padded = np.zeros(count + _CACHE_LINE_FLOATS, np.float32)
    start = _CACHE_LINE_FLOATS - np.int64(padded.ctypes.data) // 4 % _CACHE_LINE_FLOATS
    return padded[start : start + count]
