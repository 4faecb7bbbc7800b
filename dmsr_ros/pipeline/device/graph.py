"""The dense stages of one rig as a CUDA graph: one upload, the kernels and the network."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dmsr_ros.geometry.projection import fill_cloud_point
from dmsr_ros.geometry.sensor_statistics import (
    MAX_EDGE_COUNT,
    SensorStatistics,
    average_matches,
    match_edge,
    measure_depth_statistics,
)
from dmsr_ros.inference.backend import OUTPUT_NAME, PROBABILITY_OVERSHOOT
from dmsr_ros.inference.device.compiler import Cubin, KernelSignature
from dmsr_ros.inference.device.launcher import DeviceLauncher, Launch, UploadBuffer, bind_launch
from dmsr_ros.inference.device.stream import Stream, Task
from dmsr_ros.inference.inputs import (
    CellSources,
    encode_edge_match,
    gather_cell_sources,
    launch_network_inputs,
    select_depth_unit,
)
from dmsr_ros.inference.method import DepthEstimate, DeviceModel
from dmsr_ros.pipeline import registration
from dmsr_ros.pipeline.dense import DenseInputs
from dmsr_ros.pipeline.edge_hysteresis import find_static_edges, hold_sample
from dmsr_ros.pipeline.postprocessing import launch_rules
from dmsr_ros.pipeline.reprojection import OutputGeometry, launch_reprojection
from dmsr_ros.pipeline.samples import Samples, gather_samples
from dmsr_ros.pipeline.smoothing import launch_smoothing
from dmsr_ros.pipeline.temporal_filter import FilteredFrame
from dmsr_ros.utils.jit import clamp, float32, jit_inline
from dmsr_ros.utils.kernels import Array
from dmsr_ros.utils.profiling import profile_stage
from dmsr_ros.utils.threads import start_task

_IDENTITY, _NO_EDGES = np.eye(3, dtype=np.float32), np.empty((0, 4), np.float32)
_EDGE_MATCH, _IS_INVALID = range(2)  # the values that every frame downloads


class FrameUpload(NamedTuple):
    """All that changes between frames. A GPU has the same tuple, of `DeviceArray`s."""

    rgb: Array
    samples: Samples
    sources: CellSources
    static_mask: Array  # where edge hysteresis applies
    edges: Array  # for `match_edge`, padded to a fixed count
    averaging: Array  # the count of `edges`, the previous mean of `edge_match`, and their weight
    unit: Array  # of the network's depth in metres, or 0 if it takes metres unrounded
    guide_extrinsics: Array
    pose: Array
    homography: Array


class FrameGraph:
    """Allocates and records the stages for frames like `example`. Raises `BackendError`.

    `run_frame` works once `capture_graph` has been given the cubins of `list_signatures`.
    """

    def __init__(self, model: DeviceModel, example: DenseInputs) -> None:
        self.model, self.stream = model, Stream()
        self.frame: FilteredFrame | None = None  # the one that the device's arrays hold
        self._edges = np.zeros((2 * MAX_EDGE_COUNT, 4), np.float32)
        self._upload = UploadBuffer(self.stream, self._gather_upload(example)[0])
        self._status = self.stream.allocate_pinned((2,), np.float32)
        self._launcher = DeviceLauncher(self.stream)
        self._cloud_tasks: dict[int, Task] = {}  # by stride
        self._record_stages(example)

    def _record_stages(self, example: DenseInputs) -> None:
        launcher, upload, network = self._launcher, self._upload.device, self.model.network
        launch, allocate = launcher.launch_kernel, launcher.allocate_array
        views, samples, constant = (
            example.extrinsics.views,
            upload.samples,
            launcher.upload_constant,
        )
        shape, status = views.working.size[::-1], allocate(self._status.shape)
        self.estimate = DepthEstimate(allocate(shape), allocate(shape))  # kept for the next frame
        launcher.steps.append(self._upload.enqueue_upload)

        self.guide = self.rgb = registration.launch_warp(launcher, upload.rgb, upload.homography)
        output_geometry = None
        if views.jacobians is not None:
            rays, offsets = constant(views.sensor.rays), constant(views.pixel_offsets)
            geometry = registration.GuideGeometry(rays, offsets, upload.guide_extrinsics)
            self.guide = registration.launch_registration(
                launcher, upload.rgb, samples, geometry, views
            )
            rays, jacobians = constant(views.working.rays), constant(views.jacobians)
            output_geometry = OutputGeometry(rays, jacobians, upload.pose)

        matches, encoded = allocate((len(self._edges),)), upload.sources.wide[-1]
        launch(match_edge, (1, len(self._edges)), matches, self.guide, upload.edges)
        launch(_update_edge_match, (1, 1), status, encoded, matches, upload.averaging)
        launch_network_inputs(launcher, network.tensors, self.guide, upload.sources, upload.unit)
        launcher.steps.append(partial(network.enqueue_network, self.stream))
        predicted, output = (
            DepthEstimate(allocate(shape), allocate(shape)),
            network.tensors[OUTPUT_NAME],
        )
        launch(_decode_output, shape, predicted, status, output[0], upload.unit)

        estimate = predicted._replace(depth=launch_smoothing(launcher, predicted.depth, samples))
        limit = example.min_confidence
        launch_rules(launcher, estimate, predicted.depth, samples, limit, is_learned=True)
        mask, footprints = upload.static_mask, (samples.rows, samples.columns)
        launch(hold_sample, mask.shape, estimate, self.estimate, mask, footprints)
        launch(_copy_estimate, shape, self.estimate, estimate)
        self.depth, self.confidence = launch_reprojection(
            launcher, estimate, samples, output_geometry, views
        )
        launcher.steps.append(partial(self.stream.enqueue_download, self._status, status))
        self._cloud = allocate((*self.depth.shape, 4), np.uint32)
        self._output_rays = constant(views.output.rays)

    def list_signatures(self) -> list[KernelSignature]:
        """Return the kernels to compile."""
        steps = *self._launcher.steps, self._get_cloud_launch(1)
        return [step.get_signature() for step in steps if isinstance(step, Launch)]

    def capture_graph(self, cubins: Sequence[Cubin], example: DenseInputs) -> None:
        """Load the kernels, and capture them with the network. They run once on `example`."""
        remaining, self._cloud_cubin = iter(cubins), cubins[-1]
        tasks = [
            bind_launch(step, next(remaining), self.stream) if isinstance(step, Launch) else step
            for step in self._launcher.steps
        ]

        def enqueue_frame() -> None:
            for task in tasks:
                task()

        self._upload.write_arrays(self._gather_upload(example)[0])
        self._replay_graph = self.model.network.capture_graph(self.stream, enqueue_frame)

    def is_hysteresis_due(self, inputs: DenseInputs) -> bool:
        """Return whether `estimate` is of the previous frame, and the camera has not moved."""
        previous = inputs.previous and inputs.previous.frame
        return bool(
            previous and previous is self.frame and inputs.frame.is_stationary_since(previous)
        )

    def _gather_upload(self, inputs: DenseInputs) -> tuple[FrameUpload, SensorStatistics]:
        """Return a frame's upload, and its mean statistics but for `edge_match`."""
        frame, extrinsics, previous = inputs.frame, inputs.extrinsics, inputs.previous
        depth, views, edges = frame.filtered, extrinsics.views, _NO_EDGES
        shape, weight = views.working.size[::-1], inputs.statistics_weight
        if weight:
            measured, edges = measure_depth_statistics(frame.measured, shape)
            self._edges[: len(edges)] = edges
        statistics = inputs.average_statistics(lambda: measured)
        static_mask, homography = np.zeros_like(depth.valid), _IDENTITY
        if previous and self.is_hysteresis_due(inputs):
            static_mask = find_static_edges(frame, previous.frame)
        if extrinsics.motion is not None:
            homography = registration.compute_motion_homography(extrinsics.motion, depth, views)
        averaging = len(edges), previous.statistics.edge_match if previous else 0, weight
        unit = [select_depth_unit(depth) if self.model.is_quantized else 0]
        parameters = averaging, unit, extrinsics.guide_extrinsics, views.pose, homography
        return FrameUpload(
            inputs.rgb,
            gather_samples(depth, shape, extrinsics.misaligned_mask),
            gather_cell_sources(depth, shape, self.model.network.tensors, statistics),
            static_mask,
            self._edges,
            *(np.asarray(values, np.float32) for values in parameters),
        ), statistics

    def run_frame(self, inputs: DenseInputs) -> SensorStatistics:
        """Run all stages, and return the mean statistics. Invalid output leaves `frame` None."""
        with profile_stage("prepare"):
            assert inputs.rgb is not None
            pinned_rgb = self._upload.pinned.rgb  # most of the bytes, so another core copies it
            wait_for_copy = start_task(partial(np.copyto, pinned_rgb, inputs.rgb))
            upload, statistics = self._gather_upload(inputs)
            self._upload.write_arrays(upload._replace(rgb=pinned_rgb))
            wait_for_copy()
        with profile_stage("network"):
            self._replay_graph()
            self.stream.synchronize()
        self.frame = None if self._status[_IS_INVALID] else inputs.frame
        return statistics._replace(edge_match=float(self._status[_EDGE_MATCH]))

    def enqueue_cloud(self, stride: int) -> Array:
        """Build the cloud of the last frame, and return it as uint32 (rows, columns, 4)."""
        launch = self._get_cloud_launch(stride)
        if stride not in self._cloud_tasks:
            self._cloud_tasks[stride] = bind_launch(launch, self._cloud_cubin, self.stream)
        self.stream.bind_thread()
        self._cloud_tasks[stride]()
        return launch.arguments[0]

    def _get_cloud_launch(self, stride: int) -> Launch:
        cloud = self._cloud.reshape(*(-(-side // stride) for side in self.depth.shape), 4)
        arguments = cloud, self.depth, self.rgb, self._output_rays, int(stride)
        return Launch(fill_cloud_point, cloud.shape, arguments)


@jit_inline
def _update_edge_match(
    _y: int, _x: int, status: Array, encoded_statistics: Array, matches: Array, averaging: Array
) -> None:
    """Finish the statistics that depend on the guide, and reset `status`."""
    count, mean, weight = int(averaging[0]), averaging[1], averaging[2]
    mean += weight * (average_matches(matches, count) - mean)
    status[_EDGE_MATCH], status[_IS_INVALID] = mean, 0
    encoded_statistics[1] = encode_edge_match(mean)


@jit_inline
def _decode_output(
    y: int, x: int, predicted: DepthEstimate, status: Array, output: Array, unit: Array
) -> None:
    """Crop, scale and validate the network's output, as `GuidedMethod` and `Backend` do."""
    z, probability, zero = output[0, y, x], output[1, y, x], float32(0)
    is_probability = abs(probability - float32(0.5)) <= float32(0.5 + PROBABILITY_OVERSHOOT)
    if not (zero < z < float32(np.inf) and is_probability):
        status[_IS_INVALID], z, probability = 1, float32(1), zero
    predicted.depth[y, x] = z * unit[0] if unit[0] else z
    predicted.confidence[y, x] = clamp(probability, zero, float32(1))


@jit_inline
def _copy_estimate(y: int, x: int, target: DepthEstimate, source: DepthEstimate) -> None:
    target.depth[y, x], target.confidence[y, x] = source.depth[y, x], source.confidence[y, x]
