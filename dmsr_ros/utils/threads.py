"""Spread work over the cores that OpenCV may use."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise
from typing import TypeVar

import cv2

MAX_THREAD_COUNT = 4
MIN_WORK_PER_THREAD = 60_000  # pixels, or operations of similar cost
_Result = TypeVar("_Result")


def run_parallel_rows(loop: Callable[..., None], rows: int, work: int, *arguments: object) -> None:
    """Call `loop(start, stop, *arguments)` on ranges of `rows`, whose writes must not overlap."""
    count = max(1, min(cv2.getNumThreads(), MAX_THREAD_COUNT, work // MIN_WORK_PER_THREAD))
    first, *others = pairwise(rows * index // count for index in range(count + 1))
    joins = [start_task(partial(loop, *bounds, *arguments)) for bounds in others]
    loop(*first, *arguments)
    for join in joins:
        join()


def start_task(task: Callable[[], _Result]) -> Callable[[], _Result]:
    """Submit `task`. The returned function waits for it, or runs it if no thread has started it."""
    if cv2.getNumThreads() < 2:
        return task
    future = _get_pool().submit(task)
    return lambda: task() if future.cancel() else future.result()


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREAD_COUNT - 1, "dmsr")


os.register_at_fork(after_in_child=_get_pool.cache_clear)  # a child inherits no threads
