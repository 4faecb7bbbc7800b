"""Decide for each frame whether the GPU runs the dense stages, and prepare it to."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import numpy as np

from dmsr_ros.inference.backend import start_build
from dmsr_ros.inference.device.compiler import Cubin, compile_kernels
from dmsr_ros.inference.method import DeviceModel, Method
from dmsr_ros.pipeline.dense import DenseImages, DenseInputs, DenseOutputs, PipelineState
from dmsr_ros.pipeline.device.graph import FrameGraph
from dmsr_ros.pipeline.device.images import DeviceImages
from dmsr_ros.pipeline.device.verification import run_verified_frame
from dmsr_ros.pipeline.edge_hysteresis import MIN_AVERAGED_FRAMES
from dmsr_ros.pipeline.registration import warp_rgb_to_depth_time
from dmsr_ros.pipeline.views import Views

_log = logging.getLogger(__name__)


class DeviceStages:
    """The GPU's stages for one model. With `offline`, a frame waits for the kernels' compiler.

    The host's stages serve the first frame of a rig, which loads the engine, and every frame while
    the kernels compile. After a failure they serve all frames, and a warning gives the cause.
    """

    def __init__(self, *, offline: bool) -> None:
        self._offline, self._has_failed = offline, False
        self._key: tuple[Views, float] | None = None
        self._graph: FrameGraph | None = None
        self._compilation: Future[list[Cubin]] | None = None
        self._verified_conditions: set[str] = set()
        self._get_last_images: Callable[[], DeviceImages | None] = lambda: None

    def run_stages(self, method: Method, inputs: DenseInputs, views: Views) -> DenseOutputs | None:
        """Return the outputs, or None if the host must compute them. `views` are as calibrated."""
        if self._has_failed or inputs.rgb is None:
            return None
        model = method.get_device_model(*views.working.size[::-1])
        key = views, inputs.min_confidence
        is_repeated, self._key = key == self._key, key
        if self._graph and not (is_repeated and self._graph.model == model):
            self.close()
        # A rig that changes with every frame is not worth a graph, and no kernel enlarges depth.
        if not (model and is_repeated) or (views.is_aligned and views.working != views.output):
            return None
        try:
            return self._run_graph(model, inputs)
        except Exception as error:  # each CUDA library raises classes of its own
            _log.warning(
                "the GPU runs the network only, and the other stages run on the CPU: %s", error
            )
            self._has_failed = True
            self.close()
            return None

    def close(self) -> None:
        """Release GPU memory. Earlier results stay readable."""
        self._detach_images()
        graph, self._graph = self._graph, None
        self._verified_conditions.clear()
        if graph:
            graph.stream.close()

    def _run_graph(self, model: DeviceModel, inputs: DenseInputs) -> DenseOutputs | None:
        if (graph := self._graph) is None:
            graph = self._graph = FrameGraph(model, inputs)
            signatures, capability = graph.list_signatures(), graph.stream.get_capability()
            self._compilation = start_build(partial(compile_kernels, signatures, capability))
        if self._compilation:
            if not (self._offline or self._compilation.done()):
                return None
            graph.capture_graph(self._compilation.result(), inputs)
            self._compilation = None
        self._detach_images()
        conditions = _list_conditions(graph, inputs)
        is_verified = conditions <= self._verified_conditions
        statistics = graph.run_frame(inputs) if is_verified else run_verified_frame(graph, inputs)
        if graph.frame is None:
            return None  # the host's stages report the network's fault
        self._verified_conditions |= conditions
        state = PipelineState(inputs.frame, statistics, None)
        return DenseOutputs(self._attach_images(graph, inputs), state)

    def _attach_images(self, graph: FrameGraph, inputs: DenseInputs) -> DenseImages:
        images = DeviceImages(graph)
        motion, views = inputs.extrinsics.motion, inputs.extrinsics.views
        self._get_last_images = weakref.ref(images)
        assert inputs.rgb is not None
        get_rgb: Callable[[], np.ndarray]
        get_rgb = partial(warp_rgb_to_depth_time, inputs.rgb, motion, inputs.frame.filtered, views)
        return DenseImages(
            partial(images.get_image, "depth"),
            partial(images.get_image, "confidence"),
            get_rgb if motion is None else partial(images.get_warped_rgb, get_rgb),
            images.download_cloud,
        )

    def _detach_images(self) -> None:
        if images := self._get_last_images():
            images.detach_graph()


def _list_conditions(graph: FrameGraph, inputs: DenseInputs) -> set[str]:
    """Name the branches of the kernels that this frame takes. Each is verified on its first use."""
    is_converged = inputs.frame.stationary_count >= MIN_AVERAGED_FRAMES
    conditions = {
        "always": True,
        "edges": inputs.frame.filtered.edge_mask.any(),
        "amplitude": inputs.frame.filtered.amplitude is not None,
        "motion": inputs.extrinsics.motion is not None,
        "hysteresis": graph.is_hysteresis_due(inputs) and is_converged,
    }
    return {name for name, holds in conditions.items() if holds}
