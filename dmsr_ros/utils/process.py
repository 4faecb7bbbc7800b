"""Process-wide state: the allocator and the module table."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # from malloc.h


def disable_heap_trimming() -> None:
    """Keep freed buffers in the glibc heap, so that later frames cause no page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, 512 << 20)
        mallopt(_ARENA_MAX, 1)  # so that one thread can use what another has freed


def trim_heap() -> None:
    """Return the free pages of the glibc heap to the system, once."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Inside the block, importing `name` raises ImportError."""
    module = sys.modules.get(name)
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if module:
            sys.modules[name] = module
        else:
            sys.modules.pop(name, None)
