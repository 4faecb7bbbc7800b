"""What the dense stages take and return, whether they run on the host or on a GPU."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dmsr_ros.geometry.sensor_statistics import SensorStatistics
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.pipeline.extrinsic_refinement import ExtrinsicState
from dmsr_ros.pipeline.temporal_filter import FilteredFrame

# One frame's statistics vary with the scene, so they are averaged, and then measured less often.
STATISTICS_FRAME_COUNT, STATISTICS_INTERVAL = 30, 4


class PipelineState(NamedTuple):
    """What `Pipeline.upsample` keeps of the last frame of a stream."""

    frame: FilteredFrame
    statistics: SensorStatistics
    estimate: DepthEstimate | None  # None if it is in device memory


class DenseInputs(NamedTuple):
    """One frame, cropped to the colour view."""

    frame: FilteredFrame
    rgb: np.ndarray | None  # in the output view
    amplitude: np.ndarray | None  # uncropped: the guide if there is no `rgb`
    extrinsics: ExtrinsicState
    previous: PipelineState | None  # of an earlier frame of the same stream
    min_confidence: float

    @property
    def statistics_weight(self) -> float:
        """This frame's weight in the running mean of the statistics. With 0, none are measured."""
        if self.previous is None:
            return 1.0
        count, previous_count = self.frame.count, self.previous.frame.count
        if count <= STATISTICS_FRAME_COUNT:
            return 1 / count
        is_due = count // STATISTICS_INTERVAL > previous_count // STATISTICS_INTERVAL
        return is_due * STATISTICS_INTERVAL / STATISTICS_FRAME_COUNT

    def average_statistics(self, measure: Callable[[], SensorStatistics]) -> SensorStatistics:
        """Return the running mean, calling `measure` for this frame's values if they are due."""
        if self.previous is None:
            return measure()
        mean, weight = self.previous.statistics, self.statistics_weight
        return mean.blend(measure(), weight) if weight else mean


class DenseImages(NamedTuple):
    """Functions that return the images of `Result`. A GPU's are downloaded by the first call."""

    get_depth: Callable[[], np.ndarray]
    get_confidence: Callable[[], np.ndarray]  # float32, or the z-buffer's uint8 levels
    get_rgb: Callable[[], np.ndarray]
    # Takes a stride. If it returns None, the host builds the cloud.
    download_cloud: Callable[[int], np.ndarray | None] = lambda _: None


class DenseOutputs(NamedTuple):
    """The result of the dense stages."""

    images: DenseImages
    state: PipelineState
    fallback: str = ""  # as in `Result`
