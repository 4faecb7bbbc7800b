"""torch on an NVIDIA GPU, for machines without TensorRT."""

import numpy as np
import torch

from dmsr_ros.inference.backend import OUTPUT_NAME, Backend, BackendError, Inputs
from dmsr_ros.inference.device.network import DeviceNetwork
from dmsr_ros.inference.device.stream import DeviceArray, Stream, Task
from dmsr_ros.inference.networks.base import Network, Trunk
from dmsr_ros.inference.networks.storage import load_network
from dmsr_ros.weights import Weights

DEVICE = "cuda"


class CudaBackend(Backend):
    """Runs the trunk in FP16. Raises `BackendError` without a CUDA device."""

    name = "cuda"

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise BackendError("backend cuda: torch finds no CUDA device")
        self._network, self._channel_count = load_network(weights).to(DEVICE), weights.channels
        for module in self._network.modules():
            if isinstance(module, Trunk):
                module.half().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._runner: CudaGraphRunner | None = None

    def _execute_graph(self, inputs: Inputs) -> np.ndarray:
        if self._runner is None or self._runner.size != inputs["smooth"].shape[2:]:
            self._runner = None  # frees the previous graph's memory first
            self._runner = CudaGraphRunner(self._network, inputs, self._channel_count)
        return self._runner.run_network(inputs)

    def get_device_network(self) -> "CudaGraphRunner | None":
        return self._runner

    def close(self) -> None:
        self._runner = None


class CudaGraphRunner(DeviceNetwork):
    """A CUDA graph of the uploads, the network and the download, for the shapes in `example`."""

    def __init__(self, network: Network, example: Inputs, channel_count: int) -> None:
        self.size, self._network = example["smooth"].shape[2:], network
        arrays = {name: example[name] for name in network.inputs}
        arrays[OUTPUT_NAME] = np.zeros((1, channel_count, *self.size), np.float32)
        host = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        pinned = {name: x.pin_memory() if DEVICE == "cuda" else x for name, x in host.items()}
        self._pinned = {name: tensor.numpy() for name, tensor in pinned.items()}
        self._device = device = {name: x.to(DEVICE, copy=True) for name, x in host.items()}
        self.tensors = {
            name: DeviceArray(device[name].data_ptr(), array.shape, array.dtype)
            for name, array in arrays.items()
        }

        def enqueue_frame() -> None:
            for name in network.inputs:
                device[name].copy_(pinned[name], non_blocking=True)
            self._enqueue_forward()
            pinned[OUTPUT_NAME].copy_(device[OUTPUT_NAME], non_blocking=True)

        self._stream = torch.cuda.Stream()
        self._replay_graph = _capture_graph(self._stream, enqueue_frame)

    def run_network(self, inputs: Inputs) -> np.ndarray:
        for name in self._network.inputs:
            np.copyto(self._pinned[name], inputs[name])
        self._replay_graph()
        self._stream.synchronize()
        return self._pinned[OUTPUT_NAME].copy()

    def enqueue_network(self, stream: Stream) -> None:
        self._enqueue_forward()  # `capture_graph` has made `stream` torch's current one

    def capture_graph(self, stream: Stream, task: Task) -> Task:
        # torch must do the capture, because it then keeps the network's intermediate tensors.
        return _capture_graph(torch.cuda.ExternalStream(stream.handle), task)

    def _enqueue_forward(self) -> None:
        inputs = (self._device[name] for name in self._network.inputs)
        self._device[OUTPUT_NAME].copy_(self._network(*inputs))


def _capture_graph(stream: torch.cuda.Stream, task: Task) -> Task:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()  # the weights were uploaded on another stream
    # TF32 keeps 10 bits, which would round absolute depth to a thousandth.
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with torch.cuda.stream(stream):
            task()  # cuDNN initializes on first use, which cannot be captured
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            task()

    def replay_graph() -> None:
        with torch.cuda.stream(stream):
            graph.replay()

    return replay_graph
