"""The interface of every upsampling method, and the interpolation baselines."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.sensor_statistics import SensorStatistics
from dmsr_ros.inference.device.network import DeviceNetwork
from dmsr_ros.utils.image_ops import resize_nearest
from dmsr_ros.utils.profiling import profile_stage


class DepthEstimate(NamedTuple):
    """Two float32 images of one shape."""

    depth: np.ndarray  # metres, NaN where unknown
    confidence: np.ndarray  # the probability that the depth is within 3% of the truth


class DeviceModel(NamedTuple):
    """A network with a confidence channel, loaded on a GPU."""

    network: DeviceNetwork
    is_quantized: bool  # whether it takes rounded log depth, in the unit of `select_depth_unit`


class Method(ABC):
    """An algorithm that upsamples depth to the size of a guide image."""

    works_without_colour = True  # whether it was trained for a black guide, or reads none
    weights_name = ""  # of the file that processed the last frame

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return "cpu"

    def is_ready(self, height: int, width: int) -> bool:
        """Return False if a guide of this size would wait for an engine, and start its build."""
        return True

    def get_device_model(self, height: int, width: int) -> DeviceModel | None:
        """Return the network if `predict_depth` has loaded it on a GPU for a guide of this size."""
        return None

    @abstractmethod
    def predict_depth(
        self, frame: DepthFrame, guide: np.ndarray, statistics: SensorStatistics | None, /
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return new float32 images of the size of `guide`: depth, and its confidence or None.

        `guide` is uint8 RGB in the view of `frame`. Missing `statistics` are measured if needed.
        """

    def close(self) -> None:  # noqa: B027  (only networks hold anything to release)
        """Release GPU memory."""


class InterpolationMethod(Method):
    """Bicubic or nearest-neighbour interpolation, which ignores the guide."""

    def __init__(self, *, is_bicubic: bool) -> None:
        self._is_bicubic = is_bicubic

    @profile_stage("network")
    def predict_depth(
        self, frame: DepthFrame, guide: np.ndarray, statistics: SensorStatistics | None, /
    ) -> tuple[np.ndarray, None]:
        if not self._is_bicubic:
            return resize_nearest(frame.filled, guide.shape[1::-1]), None
        depth = cv2.resize(frame.filled, guide.shape[1::-1], interpolation=cv2.INTER_CUBIC)
        depth[depth <= 0] = np.nan  # overshoot at a high step can be behind the camera
        return depth, None
