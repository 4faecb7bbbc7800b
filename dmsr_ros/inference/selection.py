"""Open a backend by name, or the first that works."""

import ctypes
import logging
import platform
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from dmsr_ros.inference.backend import Backend, BackendError, Inputs, wrap_backend_errors
from dmsr_ros.inference.cpu import OnnxRuntimeBackend, OpenVinoBackend
from dmsr_ros.inference.runtimes import ONNX_RUNTIME, OPENVINO
from dmsr_ros.weights import Weights

GPU_RUNTIMES = ("tensorrt", "cuda")
_log = logging.getLogger(__name__)


def open_backend(name: str, weights: Weights, threads: int = 0) -> Backend:
    """`name` is a value of the `backend` setting. Raises `BackendError` if nothing loads."""
    if name in GPU_RUNTIMES:
        return _open_runtime(name, weights, threads)
    # Without a driver, importing torch would cost seconds for nothing.
    gpu_runtimes = GPU_RUNTIMES if name == "auto" and has_nvidia_driver() else ()
    cpu_runtimes = dict.fromkeys((get_preferred_cpu_runtime(), ONNX_RUNTIME))
    return BackendChain([*gpu_runtimes, *cpu_runtimes], weights, threads)


def get_preferred_cpu_runtime() -> str:
    """Return OpenVINO on x86-64 only: its INT8 kernels for ARM have not been measured."""
    return OPENVINO if platform.machine() == "x86_64" and find_spec(OPENVINO) else ONNX_RUNTIME


def has_nvidia_driver() -> bool:
    """Return whether the CUDA driver library loads."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _open_runtime(runtime: str, weights: Weights, threads: int) -> Backend:
    # GPU libraries are imported on demand: they may be missing or broken.
    with wrap_backend_errors(runtime if runtime in GPU_RUNTIMES else "cpu"):
        if runtime == "tensorrt":
            from dmsr_ros.inference.tensorrt.backend import TensorRtBackend

            return TensorRtBackend(weights)
        if runtime == "cuda":
            from dmsr_ros.inference.cuda import CudaBackend

            return CudaBackend(weights)
        return (OpenVinoBackend if runtime == OPENVINO else OnnxRuntimeBackend)(weights, threads)


class BackendChain(Backend):
    """Runs each frame on the first of `runtimes` that works, and on the CPU during engine builds.

    A runtime is dropped only after a later one has run the frame that it failed on, so a frame
    that none can run does not shorten the chain.
    """

    def __init__(self, runtimes: Sequence[str], weights: Weights, threads: int) -> None:
        super().__init__()
        self._runtimes, self._weights, self._threads = list(runtimes), weights, threads
        self._backends: dict[str, Backend] = {}
        while True:
            try:
                self.name = self._get_backend(self._runtimes[0]).name
                return
            except BackendError as error:
                if len(self._runtimes) == 1:
                    raise
                self._drop_runtime(self._runtimes[0], error)

    def get_device_network(self) -> Any:
        backend = self._backends.get(self._runtimes[0])
        return backend.get_device_network() if backend else None

    def run_network(self, inputs: Inputs) -> np.ndarray:
        with self._lock:  # each member validates its own output
            return self._execute_graph(inputs)

    def _execute_graph(self, inputs: Inputs) -> np.ndarray:
        errors: dict[str, BackendError] = {}
        is_building = False
        for runtime in self._runtimes:
            if is_building and runtime in GPU_RUNTIMES:
                continue
            try:
                backend = self._get_backend(runtime)
                if not backend.is_ready(*inputs["smooth"].shape[-2:]):
                    is_building = True
                    continue
                output = backend.run_network(inputs)
            except BackendError as error:
                errors[runtime] = error
                continue
            for failed_runtime, cause in errors.items():
                self._drop_runtime(failed_runtime, cause)
            self.name = backend.name
            return output
        raise BackendError("; ".join(dict.fromkeys(map(str, errors.values()))))

    def _get_backend(self, runtime: str) -> Backend:
        if runtime not in self._backends:
            self._backends[runtime] = _open_runtime(runtime, self._weights, self._threads)
        return self._backends[runtime]

    def _drop_runtime(self, runtime: str, error: BackendError) -> None:
        successor = self._runtimes[self._runtimes.index(runtime) + 1]
        _log.warning("%s; falling back to %s", error, successor)
        self._runtimes.remove(runtime)
        if backend := self._backends.pop(runtime, None):
            backend.close()

    def close(self) -> None:
        for backend in self._backends.values():
            backend.close()
