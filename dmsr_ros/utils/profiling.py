"""Time the stages of a frame."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_seconds: ContextVar[dict[str, float] | None] = ContextVar("seconds", default=None)


@contextmanager
def record_stage_times() -> Iterator[dict[str, float]]:
    """Yield the seconds that this thread spends in each `profile_stage` during the block."""
    seconds: dict[str, float] = defaultdict(float)
    token = _seconds.set(seconds)
    try:
        yield seconds
    finally:
        _seconds.reset(token)


@contextmanager
def profile_stage(name: str) -> Iterator[None]:
    """Time a block or a decorated function under `name`. Stages must not nest."""
    start = time.perf_counter()
    yield
    if (seconds := _seconds.get()) is not None:
        seconds[name] += time.perf_counter() - start
