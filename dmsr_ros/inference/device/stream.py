"""A CUDA stream with its device memory, pinned memory and graphs, through cuda-bindings."""

import ctypes
import logging
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dmsr_ros.inference.backend import BackendError
from dmsr_ros.utils.kernels import Array, Shape

MAX_PINNED_COUNT = 4  # downloads of one size that a caller may hold, before they are pageable
Task = Callable[[], None]  # enqueues work on a stream
_log = logging.getLogger(__name__)


def check_cuda_status(result: tuple[Any, ...]) -> Any:
    """Return the value of a cuda-bindings (status, value) pair, or raise `BackendError`."""
    if int(result[0]) != 0:
        raise BackendError(f"CUDA reports {result[0]!r}")
    return result[1] if len(result) > 1 else None


@dataclass(frozen=True)
class DeviceArray:
    """A C-contiguous array in device memory, which it does not own. Its methods are NumPy's."""

    address: int
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, index: int) -> "DeviceArray":
        offset = range(self.shape[0])[index] * (self.nbytes // self.shape[0])
        return DeviceArray(self.address + offset, self.shape[1:], self.dtype)

    def reshape(self, *shape: int) -> "DeviceArray":
        """Return the first elements in another shape."""
        assert math.prod(shape) <= self.size
        return DeviceArray(self.address, shape, self.dtype)

    def view(self, dtype: DTypeLike) -> "DeviceArray":
        assert np.dtype(dtype).itemsize == self.dtype.itemsize
        return DeviceArray(self.address, self.shape, np.dtype(dtype))


class _PinnedBlock:
    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory
        self.get_borrower: Callable[[], object] = lambda: None

    def lend_memory(self) -> np.ndarray:
        # NumPy makes this object the base of every view, so it lives as long as any of them.
        borrower = (ctypes.c_uint8 * len(self._memory)).from_buffer(self._memory.data)
        self.get_borrower = weakref.ref(borrower)
        return np.frombuffer(borrower, np.uint8)


class Stream:
    """A non-blocking stream of the current device. Its methods raise `BackendError`.

    `close`, or else garbage collection, releases it together with its `resources`.
    """

    def __init__(self) -> None:
        from cuda.bindings import runtime

        self.cudart, self.resources = runtime, ExitStack()
        self.device = check_cuda_status(runtime.cudaGetDevice())
        stream = runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking)
        self.handle = int(check_cuda_status(stream))
        self.resources.callback(runtime.cudaStreamDestroy, self.handle)
        self._release = weakref.finalize(self, self.resources.close)
        self._release.atexit = False
        self._pinned_pools: dict[int, list[_PinnedBlock]] = {}  # by size in bytes

    def get_capability(self) -> tuple[int, int]:
        """Return the major and minor compute capability of the device."""
        properties = check_cuda_status(self.cudart.cudaGetDeviceProperties(self.device))
        return properties.major, properties.minor

    def bind_thread(self) -> None:
        """Make the device's context current on this thread, which the driver API requires."""
        check_cuda_status(self.cudart.cudaSetDevice(self.device))

    def allocate_array(self, shape: Shape, dtype: DTypeLike = np.float32) -> DeviceArray:
        """Return uninitialized device memory, aligned to 256 bytes."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        address = int(check_cuda_status(self.cudart.cudaMalloc(byte_count)))
        self.resources.callback(self.cudart.cudaFree, address)
        return DeviceArray(address, tuple(shape), np.dtype(dtype))

    def allocate_pinned(self, shape: Shape, dtype: DTypeLike) -> np.ndarray:
        """Return page-locked host memory, which is freed with its last view."""
        byte_count = math.prod(shape) * np.dtype(dtype).itemsize
        address = int(check_cuda_status(self.cudart.cudaMallocHost(byte_count)))
        memory = (ctypes.c_uint8 * byte_count).from_address(address)
        weakref.finalize(memory, self.cudart.cudaFreeHost, address).atexit = False
        return np.frombuffer(memory, dtype).reshape(shape)

    def enqueue_upload(self, target: DeviceArray, source: np.ndarray) -> None:
        """Copy the C-contiguous `source`. A pinned one is read asynchronously."""
        kind = self.cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        self._enqueue_copy(target.address, source.ctypes.data, target, source, kind)

    def enqueue_download(self, target: np.ndarray, source: DeviceArray) -> None:
        """Copy to the C-contiguous `target`, which is complete after `synchronize`."""
        kind = self.cudart.cudaMemcpyKind.cudaMemcpyDeviceToHost
        self._enqueue_copy(target.ctypes.data, source.address, source, target, kind)

    def download_array(self, source: Array, *, is_pinned: bool = True) -> np.ndarray:
        """Return a new array. Pinned memory is faster, and is reused once no view of it is left."""
        pool = self._pinned_pools.setdefault(source.nbytes, [])
        block = next((each for each in pool if is_pinned and each.get_borrower() is None), None)
        if is_pinned and block is None and len(pool) < MAX_PINNED_COUNT:
            pool.append(block := _PinnedBlock(self.allocate_pinned((source.nbytes,), np.uint8)))
        memory = np.empty(source.nbytes, np.uint8) if block is None else block.lend_memory()
        array = memory.view(source.dtype).reshape(source.shape)
        self.enqueue_download(array, source)
        self.synchronize()
        return array

    def synchronize(self) -> None:
        """Wait for all enqueued work, without the GIL."""
        check_cuda_status(self.cudart.cudaStreamSynchronize(self.handle))

    def capture_graph(self, task: Task) -> Task:
        """Return a task that replays `task` as a CUDA graph, or `task` if it allows no capture."""
        cudart, stream = self.cudart, self.handle
        task()  # libraries initialize on first use, which cannot be captured
        self.synchronize()
        # Thread-local, because another thread may be building an engine.
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        try:
            check_cuda_status(cudart.cudaStreamBeginCapture(stream, mode))
            try:
                task()
            finally:
                graph = check_cuda_status(cudart.cudaStreamEndCapture(stream))
                self.resources.callback(cudart.cudaGraphDestroy, graph)
            executable = check_cuda_status(cudart.cudaGraphInstantiate(graph, 0))
        except BackendError as error:
            cudart.cudaGetLastError()  # clears the error state
            _log.warning("%s while capturing a CUDA graph; running without one", error)
            return task
        self.resources.callback(cudart.cudaGraphExecDestroy, executable)
        return lambda: check_cuda_status(cudart.cudaGraphLaunch(executable, stream))

    def close(self) -> None:
        """Wait for the stream, and release it. Further calls do nothing."""
        if self._release.alive:
            self.cudart.cudaStreamSynchronize(self.handle)
            self._release()
            self._pinned_pools.clear()

    def _enqueue_copy(
        self, target: int, source: int, device: DeviceArray, host: np.ndarray, kind: Any
    ) -> None:
        assert host.flags.c_contiguous
        assert host.nbytes == device.nbytes
        copy = self.cudart.cudaMemcpyAsync
        check_cuda_status(copy(target, source, host.nbytes, kind, self.handle))
