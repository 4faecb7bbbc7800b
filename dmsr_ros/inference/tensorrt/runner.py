"""Run one engine, with pinned buffers, a stream of its own and a CUDA graph."""

from typing import Any

import numpy as np

from dmsr_ros.inference.backend import OUTPUT_NAME, BackendError, Inputs
from dmsr_ros.inference.device.network import DeviceNetwork
from dmsr_ros.inference.device.stream import Stream
from dmsr_ros.inference.tensorrt.builder import get_logger


class EngineRunner(DeviceNetwork):
    """Loads `plan` for the shapes of `example`. `trt` is the imported module."""

    def __init__(self, trt: Any, plan: bytes, example: Inputs, channel_count: int) -> None:
        self.size, self._runtime = example["smooth"].shape[2:], trt.Runtime(get_logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        context = None if self._engine is None else self._engine.create_execution_context()
        if context is None:
            raise BackendError("backend tensorrt: the engine does not load")
        self._context = context
        for name, array in example.items():
            if not self._context.set_input_shape(name, array.shape):
                raise BackendError(f"backend tensorrt: the engine rejects {name} {array.shape}")
        self._stream = stream = Stream()
        try:
            arrays = {**example, OUTPUT_NAME: np.zeros((1, channel_count, *self.size), np.float32)}
            self.tensors = {
                key: stream.allocate_array(x.shape, x.dtype) for key, x in arrays.items()
            }
            self._pinned = {
                key: stream.allocate_pinned(x.shape, x.dtype) for key, x in arrays.items()
            }
            for name, tensor in self.tensors.items():
                self._context.set_tensor_address(name, tensor.address)
                self._pinned[name][...] = arrays[name]
            self._output = self._pinned.pop(OUTPUT_NAME)
            self._replay_graph = stream.capture_graph(self._enqueue_frame)
        except BaseException:
            stream.close()
            raise

    def run_network(self, inputs: Inputs) -> np.ndarray:
        for name, pinned in self._pinned.items():
            np.copyto(pinned, inputs[name])
        self._replay_graph()
        self._stream.synchronize()
        return self._output.copy()

    def enqueue_network(self, stream: Stream) -> None:
        if not self._context.execute_async_v3(stream.handle):
            raise BackendError("backend tensorrt: the engine failed to run")

    def close(self) -> None:
        """Wait for the stream, and free the engine and its buffers."""
        self._stream.close()
        del self._context, self._engine, self._runtime  # each before the object that created it
        del self._pinned, self._output, self._replay_graph

    def _enqueue_frame(self) -> None:
        for name, pinned in self._pinned.items():
            self._stream.enqueue_upload(self.tensors[name], pinned)
        self.enqueue_network(self._stream)
        self._stream.enqueue_download(self._output, self.tensors[OUTPUT_NAME])
