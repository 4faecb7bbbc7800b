"""The outputs of the last frame in device memory, each downloaded when it is first read."""

import threading
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from dmsr_ros.geometry.projection import COLOURED_POINT
from dmsr_ros.inference.backend import BackendError
from dmsr_ros.pipeline.device.graph import FrameGraph


class DeviceImages:
    """The functions of `DenseImages`. They may run on any thread, and raise `BackendError`."""

    def __init__(self, graph: FrameGraph) -> None:
        self._graph: FrameGraph | None = graph
        self._images: dict[str, np.ndarray] = {}
        self._lock = threading.RLock()

    def get_image(self, name: str) -> np.ndarray:
        """Return the `FrameGraph`'s `depth` or `confidence`."""
        with self._lock:
            if name not in self._images and self._graph:
                self._images[name] = self._graph.stream.download_array(getattr(self._graph, name))
            if name not in self._images:
                raise BackendError(f"the GPU failed before this frame's {name} was downloaded")
            return self._images[name]

    def get_warped_rgb(self, warp_on_host: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the colour image at the depth's stamp."""
        with self._lock:
            graph = self._graph
            return graph.stream.download_array(graph.rgb) if graph else warp_on_host()

    def download_cloud(self, stride: int) -> np.ndarray | None:
        """Return the cloud, or None if the host must build it."""
        with self._lock:
            if self._graph is None or stride < 1:
                return None
            bits = self._graph.stream.download_array(self._graph.enqueue_cloud(stride))
            return bits.view(COLOURED_POINT)[..., 0]

    def detach_graph(self) -> None:
        """Download what the host cannot compute, before the device's arrays are overwritten."""
        with self._lock:
            with suppress(BackendError):  # `get_image` reports it to whoever reads the image
                self.get_image("depth")
                self.get_image("confidence")
            self._graph = None
