"""The outputs of the pipeline for one frame."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.projection import build_organised_cloud
from dmsr_ros.geometry.sensor_statistics import SensorStatistics
from dmsr_ros.pipeline.blockage import detect_blockage, detect_low_coverage
from dmsr_ros.pipeline.dense import DenseImages
from dmsr_ros.pipeline.reprojection import MAX_LEVEL, reproject_measured_depth
from dmsr_ros.pipeline.temporal_filter import FilteredFrame
from dmsr_ros.pipeline.views import Views
from dmsr_ros.settings import Settings


@dataclass(eq=False, repr=False)
class PreprocessedFrame:
    """The outputs of `Pipeline.sense`, which need neither colour nor the model."""

    frame: FilteredFrame
    views: Views
    settings: Settings
    frozen: str  # a message if the driver repeats one image, and else ""
    _get_obstacles: Callable[[], np.ndarray]

    @property
    def camera(self) -> Camera:
        """The intrinsics of the dense outputs. All outputs are in its optical frame."""
        return self.views.output

    @property
    def motion(self) -> np.ndarray | None:
        """4x4, from the depth camera's points in the last frame to this one. None if unknown."""
        if self.frame.count == 1:
            return None
        return np.eye(4) if self.frame.motion is None else np.linalg.inv(self.frame.motion)

    @cached_property
    def coarse(self) -> np.ndarray:
        """The measured depth in the view of `camera`, at about the sensor's density."""
        return reproject_measured_depth(self.frame.measured, self.views)

    @cached_property
    def blind(self) -> str:
        """A message if the sensor is covered, saturated or frozen: the path may not be clear."""
        return self.frozen or detect_blockage(self.frame.measured)

    @cached_property
    def low_coverage(self) -> str:
        """A message if few samples are valid, and else ""."""
        return detect_low_coverage(self.frame.measured, self.settings)

    def obstacles(self) -> np.ndarray:
        """Return a new (n, 3) array of points in metres, over the depth camera's whole view."""
        return self._get_obstacles().copy()


@dataclass(eq=False, repr=False)
class Result(PreprocessedFrame):
    """All outputs of one frame. Images have the size of `camera`."""

    statistics: SensorStatistics  # the sensor's noise and edge quality
    fallback: str  # why the patch method ran instead of the model, or ""
    weights: str  # the name of the file that ran, or "" for an interpolation
    working_size: tuple[int, int]  # the width and height at which the model ran
    is_on_gpu: bool  # whether a GPU ran the stages around the network too
    extrinsic_correction_deg: float  # the rotation applied on top of the calibration
    _images: DenseImages

    @cached_property
    def depth(self) -> np.ndarray:
        """float32 metres, NaN where unknown."""
        return self._images.get_depth()

    @cached_property
    def confidence(self) -> np.ndarray:
        """float32: the probability that a pixel is within 3% of the truth, and 0 if it is NaN."""
        stored = self._images.get_confidence()
        return stored / np.float32(MAX_LEVEL) if stored.dtype == np.uint8 else stored

    @cached_property
    def rgb(self) -> np.ndarray:
        """uint8 RGB at the depth's stamp. Without colour: amplitude if aligned, and else grey."""
        return self._images.get_rgb()

    def cloud(self, stride: int = 1) -> np.ndarray:
        """Return an organised cloud with the fields x, y, z and rgb, of every `stride`th pixel."""
        if (cloud := self._images.download_cloud(stride)) is not None:
            return cloud
        return build_organised_cloud(self.depth, self.rgb, self.camera, stride)
