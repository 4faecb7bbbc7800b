"""The interface through which kernels share a stream and device memory with a network."""

from abc import ABC, abstractmethod

import numpy as np

from dmsr_ros.inference.backend import Inputs
from dmsr_ros.inference.device.stream import DeviceArray, Stream, Task


class DeviceNetwork(ABC):
    """A network that is loaded on a GPU, for inputs of one size."""

    size: tuple[int, ...]  # the padded height and width
    tensors: dict[str, DeviceArray]  # its inputs by name, and its output under `OUTPUT_NAME`

    @abstractmethod
    def run_network(self, inputs: Inputs) -> np.ndarray:
        """Upload `inputs`, run the network alone, and return a copy of its output."""

    @abstractmethod
    def enqueue_network(self, stream: Stream) -> None:
        """Enqueue the computation of the output from the inputs in `tensors`."""

    def capture_graph(self, stream: Stream, task: Task) -> Task:
        """As `stream.capture_graph`, for a `task` that calls `enqueue_network`."""
        return stream.capture_graph(task)
