"""Record kernel launches, and turn them into tasks of a CUDA stream."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from dmsr_ros.inference.backend import BackendError
from dmsr_ros.inference.device.compiler import Cubin, KernelSignature
from dmsr_ros.inference.device.stream import DeviceArray, Stream, Task, check_cuda_status
from dmsr_ros.utils.jit import get_numba_type
from dmsr_ros.utils.kernels import Array, Kernel, Shape

BLOCK_WIDTH, BLOCK_HEIGHT = 32, 4  # threads
_ALIGNMENT = 256  # bytes, of each array in an `UploadBuffer`


def list_leaves(tree: Any) -> list[Any]:
    """Return the arrays and scalars of nested tuples, depth first."""
    leaves = []
    for branch in tree:
        leaves += list_leaves(branch) if isinstance(branch, tuple) else [branch]
    return leaves


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return nested tuples like `tree`, with `function` applied to each array, depth first."""
    if isinstance(tree, tuple):
        return getattr(tree, "_make", tuple)([map_arrays(function, branch) for branch in tree])
    return function(tree) if isinstance(tree, np.ndarray | DeviceArray) else tree


class Launch(NamedTuple):
    """One call of `Launcher.launch_kernel`."""

    kernel: Kernel
    grid: Shape
    arguments: tuple[Any, ...]

    def get_signature(self) -> KernelSignature:
        """Return what to compile. It does not depend on the sizes of the arrays."""
        example = map_arrays(lambda x: np.empty((1,) * len(x.shape), x.dtype), self.arguments)
        return KernelSignature(self.kernel, get_numba_type(example))

    def list_parameters(self, cubin: Cubin) -> list[np.ndarray]:
        """Return the scalars of Numba's calling convention. Raises `BackendError` on a mismatch."""
        parameters: list[Any] = list(self.grid[:2])
        for leaf in list_leaves(self.arguments):
            if isinstance(leaf, DeviceArray):
                shape, itemsize = leaf.shape, leaf.dtype.itemsize
                strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
                # The first two are null pointers: `meminfo` and `parent`.
                parameters += [0, 0, leaf.size, itemsize, leaf.address, *shape, *strides]
            else:
                assert not isinstance(leaf, np.ndarray), "a kernel cannot read host memory"
                parameters.append(leaf)
        values = [np.array(parameter) for parameter in parameters]
        if [value.nbytes for value in values] != cubin.parameter_sizes:
            raise BackendError(f"kernel {self.kernel.__name__} has an unknown calling convention")
        return values


def bind_launch(launch: Launch, cubin: Cubin, stream: Stream) -> Task:
    """Load `cubin`, and return the task that enqueues `launch`. Raises `BackendError`."""
    from cuda.bindings import driver

    stream.bind_thread()
    module = check_cuda_status(driver.cuModuleLoadData(cubin.image))
    stream.resources.callback(driver.cuModuleUnload, module)
    function = check_cuda_status(driver.cuModuleGetFunction(module, cubin.entry_name.encode()))
    values, handle = launch.list_parameters(cubin), stream.handle
    pointers = np.array([value.ctypes.data for value in values], np.uint64)
    blocks = -(-launch.grid[1] // BLOCK_WIDTH), -(-launch.grid[0] // BLOCK_HEIGHT), 1
    configuration = *blocks, BLOCK_WIDTH, BLOCK_HEIGHT, 1, 0, handle

    def enqueue_kernel(_referenced: object = values) -> None:
        check_cuda_status(driver.cuLaunchKernel(function, *configuration, pointers.ctypes.data, 0))

    return enqueue_kernel


class DeviceLauncher:
    """The `Launcher` that appends to `steps`, which are run once their kernels are compiled."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.steps: list[Launch | Task] = []

    def allocate_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> Array:
        return self.stream.allocate_array(shape, dtype)

    def launch_kernel(self, kernel: Kernel, grid: Shape, *arguments: object, work: int = 0) -> None:
        self.steps.append(Launch(kernel, grid, arguments))

    def upload_constant(self, array: np.ndarray) -> DeviceArray:
        """Copy `array` to the device now, once."""
        constant, array = self.allocate_array(array.shape, array.dtype), np.ascontiguousarray(array)
        self.stream.enqueue_upload(constant, array)
        self.stream.synchronize()
        return constant


class UploadBuffer:
    """Nested tuples of arrays like `example`, which reach the device in one copy.

    `pinned` and `device` have the structure of `example`, with the same scalars.
    """

    def __init__(self, stream: Stream, example: Any) -> None:
        arrays = [leaf for leaf in list_leaves(example) if isinstance(leaf, np.ndarray)]
        *offsets, total = np.cumsum([0, *(x.nbytes + -x.nbytes % _ALIGNMENT for x in arrays)])
        self._stream, self._pinned = stream, stream.allocate_pinned((int(total),), np.uint8)
        self._target = stream.allocate_array(self._pinned.shape, np.uint8)
        self._views: list[np.ndarray] = [
            np.ndarray(array.shape, array.dtype, self._pinned, offset)
            for array, offset in zip(arrays, offsets, strict=True)
        ]
        views = iter(self._views)
        self.pinned = map_arrays(lambda _: next(views), example)
        addresses = (self._target.address + int(offset) for offset in offsets)
        self.device = map_arrays(lambda x: DeviceArray(next(addresses), x.shape, x.dtype), example)

    def write_arrays(self, tree: Any) -> None:
        """Copy the arrays of `tree` to `pinned`."""
        arrays = [leaf for leaf in list_leaves(tree) if isinstance(leaf, np.ndarray)]
        for view, array in zip(self._views, arrays, strict=True):
            if array is not view:
                view[...] = array

    def enqueue_upload(self) -> None:
        """Enqueue the copy from pinned memory to `device`."""
        self._stream.enqueue_upload(self._target, self._pinned)
