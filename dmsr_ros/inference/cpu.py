"""The two CPU runtimes: OpenVINO with an INT8 trunk, and ONNX Runtime in float32."""

import threading
from typing import Any

import numpy as np

from dmsr_ros.inference.backend import Backend, Inputs
from dmsr_ros.inference.quantization import quantize_trunk
from dmsr_ros.inference.runtimes import ONNX_RUNTIME, OPENVINO, load_runtime
from dmsr_ros.weights import Weights

MAX_COMPILED_SIZES = 3  # one Upsampler may serve several cameras
# On first use, OpenVINO initializes C++ statics that take the GIL. A second thread that waits for
# one of them holds the GIL, which is a deadlock.
_OPENVINO_INIT_LOCK = threading.Lock()


class OnnxRuntimeBackend(Backend):
    """`threads` limits the thread count, and 0 uses every core."""

    name = "cpu"

    def __init__(self, weights: Weights, threads: int = 0) -> None:
        super().__init__()
        onnxruntime = load_runtime(ONNX_RUNTIME)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Spin between the layers of a frame, but release the cores between frames.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(
            weights.serialized, options, providers=["CPUExecutionProvider"]
        )

    def _execute_graph(self, inputs: Inputs) -> np.ndarray:
        return np.asarray(self._session.run(None, dict(inputs))[0])


class OpenVinoBackend(Backend):
    """Compiles the model for each input size, which runs much faster than dynamic shapes."""

    name = "cpu"

    def __init__(self, weights: Weights, threads: int = 0) -> None:
        super().__init__()
        self._weights = weights
        with _OPENVINO_INIT_LOCK:
            self._core = load_runtime(OPENVINO)
            self._read_model()  # rejects an unsupported file before the first frame
        self._options = {
            "INFERENCE_PRECISION_HINT": "f32",  # the default, bfloat16, rounds depth to 8 bits
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # other nodes share the cores
        }
        self._requests: dict[tuple[int, ...], Any] = {}  # by shape, least recently used first

    def _execute_graph(self, inputs: Inputs) -> np.ndarray:
        shape = inputs["smooth"].shape
        if shape in self._requests:
            return self._run_request(self._requests.pop(shape), inputs)
        with _OPENVINO_INIT_LOCK:
            return self._run_request(self._compile_request(inputs), inputs)

    def _run_request(self, request: Any, inputs: Inputs) -> np.ndarray:
        self._requests[inputs["smooth"].shape] = request
        return np.asarray(request.infer(dict(inputs), share_inputs=True)[0])

    def _compile_request(self, inputs: Inputs) -> Any:
        if len(self._requests) >= MAX_COMPILED_SIZES:
            del self._requests[next(iter(self._requests))]
        model = self._read_model()
        model.reshape({name: list(array.shape) for name, array in inputs.items()})
        return self._core.compile_model(model, "CPU", self._options).create_infer_request()

    def _read_model(self) -> Any:
        ranges = self._weights.description.get("ranges", {})
        return self._core.read_model(quantize_trunk(self._weights.serialized, ranges))
