"""Load an engine from the cache, or else build, validate and store it."""

import logging
import platform
import re
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

from dmsr_ros.inference.backend import (
    Backend,
    BackendError,
    Inputs,
    RejectedModelError,
    start_build,
    wrap_backend_errors,
)
from dmsr_ros.inference.cache import get_cache_directory, read_cache_file, write_cache_file
from dmsr_ros.inference.cpu import OnnxRuntimeBackend
from dmsr_ros.inference.device.stream import check_cuda_status
from dmsr_ros.inference.inputs import build_example_inputs
from dmsr_ros.inference.tensorrt.builder import build_plan
from dmsr_ros.inference.tensorrt.runner import EngineRunner
from dmsr_ros.weights import Weights

Size = tuple[int, int]  # padded height and width
RELATIVE_DEPTH_TOLERANCE, PROBABILITY_TOLERANCE = 0.002, 0.05  # at the 99th percentile
_log = logging.getLogger(__name__)


class TensorRtBackend(Backend):
    """Holds the engine of the last size. Raises `BackendError` without a CUDA device."""

    name = "tensorrt"

    def __init__(self, weights: Weights) -> None:
        import tensorrt
        from cuda.bindings import runtime

        super().__init__()
        self._weights, self._trt = weights, tensorrt
        # Checked first, because TensorRT may crash where there is no usable GPU.
        if check_cuda_status(runtime.cudaGetDeviceCount()) == 0:
            raise BackendError("backend tensorrt: there is no CUDA device")
        device = check_cuda_status(runtime.cudaGetDevice())
        gpu = check_cuda_status(runtime.cudaGetDeviceProperties(device))
        self._gpu_name = bytes(gpu.name).split(b"\0")[0].decode() + f"-sm{gpu.major}{gpu.minor}"
        self._runner: EngineRunner | None = None
        self._builds: dict[Size, Future[tuple[bytes, np.ndarray]]] = {}
        self._rejections: dict[Size, str] = {}

    def get_engine_path(self, size: Size) -> Path:
        """Return the cache file, which is specific to the weights, TensorRT, the GPU and `size`."""
        target = f"trt{self._trt.__version__}-{platform.machine()}-{self._gpu_name}"
        name = f"{self._weights.digest[:16]}-{target}-fp16-{size[1]}x{size[0]}"
        return get_cache_directory() / (re.sub(r"[^\w.-]+", "_", name) + ".engine")

    def is_ready(self, height: int, width: int) -> bool:
        size = (height, width)
        if self._runner and self._runner.size == size:
            return True
        if size in self._rejections:
            raise RejectedModelError(self._rejections[size])
        if size not in self._builds:
            with wrap_backend_errors(self.name):
                if self._load_cached_engine(size):
                    return True
            _log.warning("building a TensorRT engine for %dx%d: this takes minutes", width, height)
            self._builds[size] = start_build(partial(self._build_engine, size))
        if not self._builds[size].done():
            return False
        try:
            with wrap_backend_errors(self.name):
                self._accept_engine(size, *self._builds.pop(size).result())
        except BackendError as error:
            self._rejections[size] = str(error)  # a rebuild would take minutes and fail again
            self.close()
            raise RejectedModelError(str(error)) from error
        return True

    def get_device_network(self) -> EngineRunner | None:
        return self._runner

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.close()

    def _execute_graph(self, inputs: Inputs) -> np.ndarray:
        height, width = inputs["smooth"].shape[2:]
        while not self.is_ready(height, width):
            wait([self._builds[height, width]])
        assert self._runner
        return self._runner.run_network(inputs)

    def _load_engine(self, plan: bytes, example: Inputs) -> EngineRunner:
        self.close()
        self._runner = EngineRunner(self._trt, plan, example, self._weights.channels)
        return self._runner

    def _load_cached_engine(self, size: Size) -> bool:
        path = self.get_engine_path(size)
        try:
            plan = read_cache_file(path)
            self._load_engine(plan, build_example_inputs(*size, self._weights.inputs))
        except OSError:
            return False
        except BackendError as error:
            _log.warning("%s: %s; rebuilding it", path, error)
            return False
        return True

    def _build_engine(self, size: Size) -> tuple[bytes, np.ndarray]:
        """Return the plan and the float32 reference output."""
        example = build_example_inputs(*size, self._weights.inputs)
        plan = build_plan(self._trt, self._weights, example)
        try:
            return plan, OnnxRuntimeBackend(self._weights).run_network(example)
        except BackendError:  # ONNX's evaluator is plain NumPy, but needs far more memory
            outputs = ReferenceEvaluator(self._weights.serialized).run(None, dict(example))
            return plan, np.asarray(outputs)[0]

    def _accept_engine(self, size: Size, plan: bytes, expected: np.ndarray) -> None:
        example = build_example_inputs(*size, self._weights.inputs)
        output = self._load_engine(plan, example).run_network(example)
        _check_errors(output[0, 0] / expected[0, 0] - 1, RELATIVE_DEPTH_TOLERANCE)
        for errors in output[0, 1:] - expected[0, 1:]:
            _check_errors(errors, PROBABILITY_TOLERANCE)
        try:
            write_cache_file(self.get_engine_path(size), plan)
        except OSError as error:
            _log.warning("the engine cannot be cached: %s", error)


def _check_errors(errors: np.ndarray, tolerance: float) -> None:
    deviation = np.percentile(np.abs(errors), 99)
    if not (np.isfinite(errors).all() and deviation <= tolerance):
        raise BackendError(
            f"backend tensorrt: the new engine is {deviation:.2%} off the CPU's result, "
            f"and the tolerance is {tolerance:.1%}"
        )
