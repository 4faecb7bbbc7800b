"""Runs a frame's messages through the pipeline, and makes the output messages."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypedDict

import numpy as np

from dmsr_ros.geometry.rig import Pose
from dmsr_ros.geometry.sensor_statistics import SensorStatistics
from dmsr_ros.models import is_guided_model
from dmsr_ros.pipeline import Pipeline, PreprocessedFrame, Result
from dmsr_ros.settings import Settings
from dmsr_ros.transport import clouds, outputs
from dmsr_ros.transport.images import decode_amplitude, decode_depth, decode_rgb
from dmsr_ros.transport.rig_tracker import ResolvedRig
from dmsr_ros.transport.roles import check_depth_unit
from dmsr_ros.transport.statistics import BLIND, BLOCKED, FALLBACK, WITHOUT_COLOUR, DropError
from dmsr_ros.transport.synchronizer import MessagePair
from dmsr_ros.utils.errors import InputError

WITHOUT_COLOUR_PREFIX = "serving without colour: "


class DecodedImages(NamedTuple):
    depth: np.ndarray  # in the driver's unit
    rgb: np.ndarray | None
    confidence: np.ndarray | None
    without_colour: str  # why `rgb` is None although there is a colour camera


class FrameTiming(TypedDict):
    """The keyword arguments of `Pipeline.process` that place a frame in time and space."""

    stamp: float
    rgb_stamp: float | None
    pose: Pose | None


@dataclass(frozen=True)
class Frame:
    """One depth message, with the other messages and the calibration that belong to it."""

    pair: MessagePair
    confidence: Any  # an image, the depth's own cloud, or None
    amplitude: Any  # likewise
    view: ResolvedRig
    timing: FrameTiming
    unpaired: str  # why there is no colour image, if one is expected
    stamps: str  # the fault of the stamps, if any
    lacks_amplitude: bool  # although one is expected
    is_colour_paused: bool = False  # so that only the sparse outputs may be published

    @property
    def stamp_ns(self) -> int:
        """The stamp of the outputs."""
        return self.pair.depth.stamp_ns

    def decode_images(self, settings: Settings) -> DecodedImages:
        """Raises `InputError` for bad depth or confidence. Bad colour never costs the frame."""
        depth, confidence = self._decode_depth(settings)
        rgb, without_colour = self._colour
        return DecodedImages(depth, rgb, confidence, without_colour)

    def _decode_depth(self, settings: Settings) -> tuple[np.ndarray, np.ndarray | None]:
        """Return depth and confidence."""
        message, layout = self.pair.depth.message, self.view.layout
        depth = layout.read_depth(message) if layout else decode_depth(message)
        self.view.rig.depth.check_image_size(depth, "depth")
        try:
            check_depth_unit(depth, settings)
        except InputError as error:
            raise DropError("wrong_unit", str(error)) from error
        confidence = self._decode_auxiliary(self.confidence, decode_depth, clouds.CONFIDENCE_FIELDS)
        return depth, confidence

    @cached_property
    def _colour(self) -> tuple[np.ndarray | None, str]:
        """The `rgb` and `without_colour` of `DecodedImages`."""
        if (without_colour := self.view.without_colour or self.unpaired) or not self.pair.colour:
            return None, without_colour
        try:
            rgb = decode_rgb(self.pair.colour.message)
            self.view.rig.rgb.check_image_size(rgb, "colour")
        except InputError as error:
            return None, str(error)
        return rgb, ""

    def decode_amplitude(self) -> np.ndarray | None:
        """Return (height, width) like the depth. Raises `InputError` if it is bad or missing."""
        if self.lacks_amplitude:
            raise InputError("no amplitude image with the depth's stamp arrived in time")
        image = self._decode_auxiliary(self.amplitude, decode_amplitude, clouds.AMPLITUDE_FIELDS)
        if image is not None:
            self.view.rig.depth.check_image_size(image, "amplitude")
            if image.ndim != 2:
                raise InputError(f"the amplitude image has {image.shape[2]} channels, not 1")
        return image

    def _decode_auxiliary(
        self, message: Any, decode: Callable[[Any], np.ndarray], field_names: tuple[str, ...]
    ) -> np.ndarray | None:
        if message is None or not (layout := self.view.layout):
            return None if message is None else decode(message)
        if clouds.is_cloud(message):
            return layout.read_field(message, field_names)
        return layout.reorder_image(decode(message))

    def run_pipeline(self, pipeline: Pipeline) -> "ProcessedFrame":
        """Run `Pipeline.sense`. Raises `InputError` if the frame must be dropped.

        Colour is decoded when a dense output is requested, unless `allow_fallback` is false.
        """
        settings, resolved = pipeline.settings, self.view
        depth, confidence = self._decode_depth(settings)
        if not settings.allow_fallback and is_guided_model(settings.model) and self._colour[1]:
            raise DropError("no_fallback", f"{self._colour[1]}, and allow_fallback is false")
        without_colour = resolved.without_colour or self.unpaired
        amplitude, notices = None, {"stamps": self.stamps}
        try:
            amplitude = self.decode_amplitude()
        except InputError as error:
            notices["without_amplitude"] = f"serving without amplitude: {error}"
        stamp, pose = self.timing["stamp"], self.timing["pose"]
        sense = partial(pipeline.sense, amplitude=amplitude, stamp=stamp, pose=pose)
        try:
            preprocessed = sense(depth, resolved.rig, confidence)
        except InputError as error:  # raised again unless the colour camera caused it
            if not (resolved.depth_only and settings.allow_fallback):
                raise
            resolved, without_colour = resolved.depth_only, str(error)
            preprocessed = sense(depth, resolved.rig, confidence)
        if preprocessed.frozen:
            raise DropError("frozen_depth", preprocessed.frozen)
        if preprocessed.blind and not len(preprocessed.obstacles()):
            notices[BLIND] = f"obstacles withheld: {preprocessed.blind}"
        elif preprocessed.blind:
            notices[BLOCKED] = preprocessed.blind
        else:
            notices["low_coverage"] = preprocessed.low_coverage
        notices[WITHOUT_COLOUR] = without_colour and WITHOUT_COLOUR_PREFIX + without_colour
        if not resolved.frame_id:
            notices["no_frame_id"] = "the outputs have no frame_id: set output_frame"
        if settings.odom_frame and not pose:
            notices["no_odometry"] = f"TF has no recent pose in odom_frame {settings.odom_frame!r}"
        notices = {kind: text for kind, text in notices.items() if text}

        def upsample() -> Result:
            rgb, colour_error = (None, "") if without_colour else self._colour
            if colour_error:
                notices[WITHOUT_COLOUR] = WITHOUT_COLOUR_PREFIX + colour_error
            return pipeline.upsample(preprocessed, rgb, rgb_stamp=self.timing["rgb_stamp"])

        return ProcessedFrame(preprocessed, upsample, resolved, notices)


@dataclass
class ProcessedFrame:
    """A frame that is ready to publish. The model runs only if a dense output is requested."""

    preprocessed: PreprocessedFrame
    _upsample: Callable[[], Result]
    view: ResolvedRig
    notices: dict[str, str]  # warnings for the user, by kind
    # The rest is set once the model has run.
    statistics: SensorStatistics | None = None
    upsampling_seconds: float = 0.0

    @cached_property
    def result(self) -> Result:
        start = time.monotonic()
        result = self._upsample()
        self.statistics, self.upsampling_seconds = result.statistics, time.monotonic() - start
        if result.fallback:
            self.notices[FALLBACK] = f"fallback to patch: {result.fallback}"
        return result

    def make_messages(
        self,
        make: outputs.MessageFactory,
        topics: Iterable[str],
        make_header: Callable[[str], Any],
        cloud_stride: int,
    ) -> Iterator[tuple[str, Any]]:
        """Yield (topic, message) for `topics`. `make_header` takes a frame id."""
        view, preprocessed = self.view, self.preprocessed
        for topic in topics:
            # An empty cloud would report a clear path, whereas silence trips Nav2's timeout.
            if topic == outputs.OBSTACLES and BLIND in self.notices:
                continue
            is_cloud = outputs.OUTPUT_TYPES[topic] == "PointCloud2"
            header = make_header(view.frame_id if is_cloud else view.image_frame_id)
            if topic == outputs.OBSTACLES:
                message = outputs.make_obstacles_message(make, header, preprocessed.obstacles())
            elif topic == outputs.CAMERA_INFO:
                pose = view.camera_pose if view.image_frame_id == view.frame_id else None
                message = outputs.make_info_message(make, header, preprocessed.camera, pose)
            else:
                message = outputs.make_dense_message(make, topic, header, self.result, cloud_stride)
            if is_cloud and view.camera_pose:
                outputs.transform_cloud(message, view.camera_pose)
            yield topic, message
