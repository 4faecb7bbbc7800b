"""The stages of one frame, in order. The node and every tool run this."""

from dataclasses import fields
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.geometry.sensor_statistics import measure_sensor_statistics
from dmsr_ros.inference.inputs import CHANNEL_COUNTS, build_example_inputs
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.models import BASELINES
from dmsr_ros.pipeline.blockage import FreezeDetector
from dmsr_ros.pipeline.dense import DenseImages, DenseInputs, DenseOutputs, PipelineState
from dmsr_ros.pipeline.edge_hysteresis import apply_edge_hysteresis
from dmsr_ros.pipeline.extrinsic_refinement import ExtrinsicState, refine_extrinsics
from dmsr_ros.pipeline.obstacles import ObstacleDetector
from dmsr_ros.pipeline.postprocessing import postprocess_depth
from dmsr_ros.pipeline.prediction import DepthPredictor
from dmsr_ros.pipeline.preprocessing import check_image, preprocess_depth
from dmsr_ros.pipeline.registration import build_output_rgb, register_guide, resample_rgb
from dmsr_ros.pipeline.reprojection import reproject_depth
from dmsr_ros.pipeline.resampling import enlarge_estimate
from dmsr_ros.pipeline.result import PreprocessedFrame, Result
from dmsr_ros.pipeline.temporal_filter import FilteredFrame, apply_temporal_filter
from dmsr_ros.pipeline.views import compute_views, reduce_views
from dmsr_ros.settings import Settings
from dmsr_ros.utils.profiling import profile_stage
from dmsr_ros.utils.threads import start_task


class Pipeline:
    """Turns a sensor's depth and a colour image into dense depth, clouds and obstacles.

    Depth is upsampled in the view in which it was measured, because noise and flying pixels lie
    along that camera's rays. Only the result is reprojected into the colour camera's view.

    If the network cannot run, the patch method does. With `offline`, a frame instead waits for its
    TensorRT engine, and a failure raises `BackendError`. An unknown model raises `ValueError`.
    """

    def __init__(self, settings: Settings | None = None, *, offline: bool = False) -> None:
        self.settings, self._offline = settings or Settings(), offline
        self._predictor = DepthPredictor(self.settings, offline=offline)
        self._retired_predictors: list[DepthPredictor] = []
        self._freeze_detector, self._obstacle_detector = FreezeDetector(), ObstacleDetector()
        self._previous_preprocessed: PreprocessedFrame | None = None
        self._previous_obstacles: Any = None  # a `functools.cache`, filled if they were read
        self._extrinsics: ExtrinsicState | None = None
        self._state: PipelineState | None = None

    @property
    def backend(self) -> str:
        """The backend that runs the model, or "none" if the model has not loaded."""
        method = self._predictor.method
        return method.backend if method else "none"

    def process(
        self,
        raw_depth: np.ndarray,
        rgb: np.ndarray | None,
        rig: Rig,
        confidence: np.ndarray | None = None,
        *,
        amplitude: np.ndarray | None = None,
        stamp: float | None = None,
        pose: Pose | None = None,
        rgb_stamp: float | None = None,
    ) -> Result:
        """Run `sense` and then `upsample`, which describe the arguments."""
        preprocessed = self.sense(
            raw_depth, rig, confidence, amplitude=amplitude, stamp=stamp, pose=pose
        )
        if self._previous_obstacles and self._previous_obstacles.cache_info().currsize:
            preprocessed._get_obstacles = cache(start_task(preprocessed._get_obstacles))  # prefetch
        self._previous_obstacles = preprocessed._get_obstacles
        return self.upsample(preprocessed, rgb, rgb_stamp=rgb_stamp)

    def sense(
        self,
        raw_depth: np.ndarray,
        rig: Rig,
        confidence: np.ndarray | None = None,
        *,
        amplitude: np.ndarray | None = None,
        stamp: float | None = None,
        pose: Pose | None = None,
    ) -> PreprocessedFrame:
        """Run the stages that need no colour. Obstacles are detected when they are first read.

        `raw_depth`, `confidence` and `amplitude` are (height, width) images of `rig.depth`, as the
        driver sent them. A `stamp` in seconds enables the temporal filter, and `pose` then leads
        from the depth camera to a fixed frame. Raises `InputError` for an unusable frame.
        """
        settings, previous = self.settings, self._previous_preprocessed
        views = compute_views(rig, settings.output_width, settings.rectify)
        depth = preprocess_depth(raw_depth, rig.depth, settings, confidence, amplitude)
        measured = DepthFrame(depth, amplitude=amplitude, is_unregistered=not views.is_aligned)
        # Depth that was preprocessed with other settings, such as `depth_offset`, is not averaged.
        previous_frame = previous.frame if previous and previous.settings is settings else None
        frame = apply_temporal_filter(measured, rig, stamp, pose, previous_frame)
        get_obstacles = partial(
            self._obstacle_detector.detect_obstacles,
            frame,
            views.pose,
            settings.min_output_confidence,
        )
        frozen = self._freeze_detector.check_frame(measured, stamp)
        preprocessed = PreprocessedFrame(frame, views, settings, frozen, cache(get_obstacles))
        if settings.temporal and stamp is not None:
            self._previous_preprocessed = preprocessed
        return preprocessed

    def upsample(
        self,
        preprocessed: PreprocessedFrame,
        rgb: np.ndarray | None,
        *,
        amplitude: np.ndarray | None = None,
        rgb_stamp: float | None = None,
    ) -> Result:
        """Run the dense stages. It may be skipped for any frame, and run on a second thread.

        `rgb` is the uint8 image of `rig.rgb`, taken at `rgb_stamp` seconds. Without it, the guide
        is `amplitude`, by default that given to `sense`. Raises `InputError` for an unusable image.
        """
        self._close_retired_predictors()
        predictor, settings, rig = self._predictor, preprocessed.settings, preprocessed.frame.rig
        if amplitude is None:
            amplitude = preprocessed.frame.measured.amplitude
        else:
            check_image(amplitude, rig.depth, "amplitude")
        frame = preprocessed.frame.crop_to_views(preprocessed.views)
        is_stream = settings.temporal and frame.stamp is not None
        previous = self._get_previous_state(frame)
        views = reduce_views(preprocessed.views, predictor.max_factor)
        rgb = resample_rgb(rgb, rig.rgb, views.output)

        extrinsics = refine_extrinsics(
            frame,
            rgb,
            views,
            rgb_stamp,
            previous=self._extrinsics if is_stream else None,
        )
        min_confidence = settings.min_output_confidence
        inputs = DenseInputs(frame, rgb, amplitude, extrinsics, previous, min_confidence)
        outputs = predictor.run_device_stages(inputs, views)
        images, state, fallback = outputs or _run_host_stages(predictor, inputs)

        if is_stream:
            self._extrinsics, self._state = extrinsics, state
        return Result(
            **{
                field.name: getattr(preprocessed, field.name) for field in fields(PreprocessedFrame)
            },
            statistics=state.statistics,
            fallback=fallback,
            weights=predictor.weights_name,
            working_size=views.working.size,
            is_on_gpu=state.estimate is None,
            extrinsic_correction_deg=extrinsics.correction_deg,
            _images=images,
        )

    def reconfigure(self, settings: Settings) -> None:
        """Use `settings` from the next frame on. New settings restart the temporal filter.

        It may run on any thread: `sense` and `upsample` continue with the old model while a new
        one loads. If that fails, this raises `ValueError` or `BackendError` and changes nothing.
        """
        old, names = self._predictor, ("model", "backend", "threads", "allow_fallback")
        if any(getattr(settings, name) != getattr(old.settings, name) for name in names):
            self._predictor = DepthPredictor(settings, offline=self._offline, must_load=True)
            self._retired_predictors.append(old)
        self.settings = settings

    def limit_working_size(self, max_factor: int, recent: Result) -> None:
        """Run the model at `max_factor` or fewer pixels per side of a sample; 0 is no limit.

        The outputs keep their size, and a new model resets the limit. Like `reconfigure`, it may
        run on any thread: frames continue while a second predictor compiles for the `recent` frame.
        """
        predictor = DepthPredictor(self.settings, offline=self._offline, must_load=True)
        predictor.max_factor, views = max_factor, reduce_views(recent.views, max_factor)
        guide = np.zeros((*views.working.size[::-1], 3), np.uint8)
        frame = recent.frame.crop_to_views(views).filtered
        predictor.predict_depth(frame, guide, recent.statistics, has_guide=True)
        old, self._predictor = self._predictor, predictor
        self._retired_predictors.append(old)

    def warm_up_obstacles(self) -> None:
        """Compile the loops that obstacles need. Frames may be processed meanwhile."""
        _process_synthetic_frames(Settings(model="nearest", allow_fallback=False), is_dense=False)

    def warm_up(self) -> None:
        """Compile all loops, so that neither the first frame nor the first fallback has to."""
        _process_synthetic_frames(Settings(model="patch", allow_fallback=False), is_dense=True)

    def close(self) -> None:
        """Release GPU memory. Call it on the thread that runs `upsample`."""
        self._close_retired_predictors()
        self._predictor.close()

    def _close_retired_predictors(self) -> None:
        while self._retired_predictors:
            self._retired_predictors.pop().close()

    def _get_previous_state(self, frame: FilteredFrame) -> PipelineState | None:
        state = self._state
        is_earlier = (
            state and state.frame.stream is frame.stream and state.frame.count < frame.count
        )
        return state if is_earlier else None


def _run_host_stages(predictor: DepthPredictor, inputs: DenseInputs) -> DenseOutputs:
    """The dense stages. `device.graph.FrameGraph` records the same sequence for a GPU."""
    frame, rgb, amplitude, extrinsics, previous, min_confidence = inputs
    views, motion = extrinsics.views, extrinsics.motion
    guide = register_guide(
        frame.filtered, rgb, views, extrinsics.guide_extrinsics, motion, amplitude=amplitude
    )
    with profile_stage("prepare"):
        measure = partial(measure_sensor_statistics, frame.measured, guide)
        statistics = inputs.average_statistics(measure)
    depth, confidence, fallback = predictor.predict_depth(
        frame.filtered, guide, statistics, has_guide=rgb is not None or amplitude is not None
    )
    estimate = postprocess_depth(
        depth,
        confidence,
        frame.filtered,
        min_confidence=min_confidence,
        misaligned_mask=extrinsics.misaligned_mask,
        is_baseline=predictor.settings.model in BASELINES and not fallback,
    )
    if previous and previous.estimate and previous.estimate.depth.shape == estimate.depth.shape:
        estimate = apply_edge_hysteresis(estimate, frame, previous.frame, previous.estimate)
    output_depth, output_confidence = reproject_depth(estimate, frame.filtered, views)
    get_rgb = partial(build_output_rgb, rgb, guide, motion, frame.filtered, views)
    images = DenseImages(lambda: output_depth, lambda: output_confidence, get_rgb)
    return DenseOutputs(images, PipelineState(frame, statistics, estimate), fallback)


def _process_synthetic_frames(settings: Settings, *, is_dense: bool) -> None:
    pipeline, camera = Pipeline(settings), Camera(64, 48, 60, 60, 32, 24)
    stripes = 1.0 + np.indices((48, 64)).sum(0) // 6 % 2  # with edges and a hole, every step runs
    stripes[9, 9] = 0
    with_plane = np.vstack([stripes[:24], np.full((24, 64), 1.5)])  # ICP needs one
    # A message's pixels may be read-only, and Numba compiles for such arrays separately.
    for baseline, is_writeable in product((0.0, 0.05), (True, False)):
        depth = stripes if baseline else with_plane
        rig = Rig(camera, camera.resized(96, 72), Pose(translation=(baseline, 0, 0)))
        rgb, amplitude = np.zeros((72, 96, 3), np.uint8), None if is_writeable else 1 / (depth + 1)
        rgb.flags.writeable = is_writeable
        pose = Pose() if baseline else None  # with odometry, this scene counts as moving
        stamp = 0.0 if is_writeable else 0.1
        preprocessed = pipeline.sense(depth, rig, amplitude=amplitude, stamp=stamp, pose=pose)
        preprocessed.obstacles()
        if is_dense:
            pipeline.upsample(preprocessed, rgb).cloud()
    if is_dense:
        build_example_inputs(16, 16, CHANNEL_COUNTS)
        enlarge_estimate(DepthEstimate(*np.ones((2, 2, 2), np.float32)), (3, 3))
