"""Kernels: functions of one pixel or sample that Numba compiles for the CPU and for CUDA.

A kernel is a `jit_inline` function `kernel(y, x, *arguments)` without a result. Its calls run in
any order, so a call must not read what another writes, and shared writes use `store_minimum`.
Arguments are C-contiguous arrays, scalars and tuples of these. A CUDA graph keeps the scalars that
it was captured with, so a value that changes between frames is passed in an array.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from dmsr_ros.utils.jit import jit_inline, jit_kernel
from dmsr_ros.utils.threads import run_parallel_rows

Array = Any  # a NumPy array, or a `DeviceArray` where the launcher is a GPU's
Kernel = Callable[..., None]
Shape = tuple[int, ...]


class Launcher(Protocol):
    """Runs kernels in the order of their launch, on the CPU or on a GPU."""

    def allocate_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        """Return an uninitialized array that kernels can read and write."""

    def launch_kernel(self, kernel: Kernel, grid: Shape, *arguments: object, work: int = 0) -> None:
        """Call `kernel` for each y and x below the first two values of `grid`.

        `work`, in pixels, lets a CPU use several threads. It must be 0 with `store_minimum`.
        """


class HostLauncher:
    """The `Launcher` that runs each kernel at once, in a loop on the CPU."""

    def allocate_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> np.ndarray:
        return np.empty(shape, dtype)

    def launch_kernel(self, kernel: Kernel, grid: Shape, *arguments: object, work: int = 0) -> None:
        run_parallel_rows(_build_loop(kernel), grid[0], work, grid[1], arguments)


HOST = HostLauncher()


@cache
def _build_loop(kernel: Kernel) -> Callable[..., None]:
    def run_rows(start: int, stop: int, width: int, arguments: tuple[Any, ...]) -> None:
        for y in range(max(start, 0), stop):
            for x in range(width):
                kernel(y, x, *arguments)

    run_rows.__qualname__ = f"{kernel.__module__}.{kernel.__name__}"  # names the cache file
    return jit_kernel(run_rows)


@jit_inline
def store_minimum(image: Array, y: int, x: int, value: int) -> None:
    """Lower a pixel of the uint32 `image` to `value`. On a GPU this is an atomic minimum."""
    image[y, x] = min(image[y, x], value)


@jit_inline
def fill_pixel(y: int, x: int, image: Array, value: Any) -> None:
    """The kernel that sets `image` to `value`."""
    image[y, x] = value


@jit_inline
def get_window(image: Array, y: int, x: int, radius: int) -> tuple[range, range]:
    """Return the rows and columns of `image` within `radius` of y, x."""
    rows = range(max(y - radius, 0), min(y + radius + 1, image.shape[0]))
    return rows, range(max(x - radius, 0), min(x + radius + 1, image.shape[1]))
