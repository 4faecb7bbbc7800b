"""Estimate, without ground truth, whether arbitrary points lie on a surface.

An MLP sees the raw range and amplitude around a point's projection, relative to the point's own
range. It shares no weights, features or filtered input with the pipeline's obstacle stage.
`training.surface_classifier` fits it on simulated rooms.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.utils.filesystem import get_resource_directory

WEIGHTS_NAME = "report.npz"
CELL_SIZE_M, MIN_HEIGHT_M, MAX_RANGE_M = 0.05, 0.03, 3.5  # of a costmap, at a `scale` of 1
ACCURATE_FRACTION = 0.4  # of the tolerance, within which a sample has measured an obstacle
# Divides the logits. At 1, the small probabilities of many true points would add up to false cells.
TEMPERATURE = 0.5
PADDING = 12  # samples: the radius of the receptive field
NO_RANGE = 30.0  # stands for the logarithm of a missing range in a minimum filter

_WINDOW = np.array(sorted(product(range(-3, 4), repeat=2), key=lambda x: np.abs(x).max()))
_INNER_COUNT = 25  # the first offsets of `_WINDOW`, which form 5x5 samples
_CONTEXT_STRIDES = 3, 5  # each gives 5x5 minima, over blocks of that side


class Probabilities(NamedTuple):
    """One value for each point. Both are 0 where the sensor has no evidence."""

    false: np.ndarray  # that no obstacle is within the point's tolerance
    accurate: np.ndarray  # that one is within `ACCURATE_FRACTION` of it


class SurfaceClassifier:
    """Classifies points (n, 3), in metres in the optical frame of `camera`, against one frame.

    Args:
        depth: The raw image in metres, NaN where invalid.
        amplitude: An image of the same shape in any unit, or None.
        floor: The vector n for which the floor's points p have n . p = 1. With None, every
            surface counts as an obstacle.
        scale: Multiplies the costmap's lengths, for a scene that is smaller than a room.
    """

    def __init__(
        self,
        depth: np.ndarray,
        amplitude: np.ndarray | None,
        camera: Camera,
        floor: np.ndarray | None,
        scale: float,
    ) -> None:
        self._camera, self._floor, self._scale = camera, floor, scale
        samples = np.dstack([*(camera.rays * depth), depth])
        log_range = np.log(np.linalg.norm(samples, axis=2), dtype=np.float32)
        self._log_range = np.pad(log_range, PADDING, constant_values=np.nan)
        self._nearest = _filter_minimum(self._log_range, 3)
        self._farthest = -_filter_minimum(-self._log_range, 3)
        self._is_complete = cv2.blur(np.isnan(self._log_range).astype("f4"), (3, 3)) < 0.01
        raised = np.where(self.is_above_floor(samples), log_range, np.nan)
        raised = np.pad(raised, PADDING, constant_values=np.nan)
        self._contexts = [_filter_minimum(raised, stride) for stride in _CONTEXT_STRIDES]
        curvature = np.abs(np.diff(log_range, 2))
        curvature = curvature[np.isfinite(curvature)]
        self._noise = float(np.median(curvature)) if curvature.size else 0.0
        self._log_amplitude = np.zeros_like(self._log_range)
        if amplitude is not None and (is_lit := np.isfinite(amplitude) & (amplitude > 0)).any():
            relative = np.where(is_lit, amplitude / np.median(amplitude[is_lit]), 0)
            self._log_amplitude = np.pad(np.log(relative + 0.01, dtype="f4"), PADDING, "edge")
        self._has_amplitude = bool(self._log_amplitude.any())

    def compute_tolerances(self, points: np.ndarray) -> np.ndarray:
        """Return 3% of each point's range, and at least a cell's side, in metres."""
        ranges = np.linalg.norm(points, axis=-1)
        return np.maximum(SURFACE_TOLERANCE * ranges, CELL_SIZE_M * self._scale)

    def compute_heights(self, points: np.ndarray) -> np.ndarray:
        """Return metres above the floor, or infinity without a floor."""
        if self._floor is None:
            return np.full(points.shape[:-1], np.inf)
        return np.asarray((1 - points @ self._floor) / np.linalg.norm(self._floor))

    def is_above_floor(self, points: np.ndarray) -> np.ndarray:
        return self.compute_heights(points) > MIN_HEIGHT_M * self._scale

    def classify_points(self, points: np.ndarray) -> Probabilities:
        """Points on the floor are not supported: select them out with `is_above_floor`."""
        is_flat, is_uncertain = self.triage_points(points)
        probabilities = np.array([np.zeros(len(points)), is_flat], np.float32)
        features = self.compute_features(points[is_uncertain])
        probabilities[:, is_uncertain] = expit(
            compute_logits(load_layers(), features) / TEMPERATURE
        ).T
        return Probabilities(*probabilities)

    def triage_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mask the points that agree with all 3x3 samples, and those that need the MLP.

        The rest are outside the view, in a hole, or occluded by all 3x3 samples.
        """
        indices, _, is_inside = self._project_points(points)
        ranges = np.linalg.norm(points, axis=1)
        log_range, limits = np.log(ranges), self.compute_tolerances(points) / ranges
        near, far = (image.take(indices) - log_range for image in (self._nearest, self._farthest))
        is_flat = is_inside & self._is_complete.take(indices) & (far - near < limits)
        is_flat &= np.abs(far + near) < ACCURATE_FRACTION * limits
        return is_flat, is_inside & ~is_flat & (far > -2 * limits)

    def compute_features(self, points: np.ndarray) -> np.ndarray:
        """Return float32 (n, features), which are invariant to the scale of the scene."""
        indices, subpixel_offsets, _ = self._project_points(points)
        ranges, tolerances = np.linalg.norm(points, axis=1), self.compute_tolerances(points)
        log_range, limits = np.array([np.log(ranges), tolerances / ranges], np.float32)[..., None]
        # Mirroring each window so that its nearer side is on the left halves the cases to learn.
        centres, width = indices[:, None], self._log_range.shape[1]
        is_mirrored = self._nearest.take(centres - 2) > self._nearest.take(centres + 2)
        offsets = np.where(is_mirrored, _WINDOW @ (width, -1), _WINDOW @ (width, 1))
        signs = np.where(is_mirrored, (-1, 1, 1), 1)
        steps = self._log_range.take(centres + offsets) - log_range
        steps[is_hole := np.isnan(steps)] = 0
        amplitudes = self._log_amplitude.take(centres + offsets)
        contexts = [
            image.take(centres + stride * offsets[:, :_INNER_COUNT]) - log_range
            for image, stride in zip(self._contexts, _CONTEXT_STRIDES, strict=True)
        ]
        down = np.zeros(3) if self._floor is None else self._floor / np.linalg.norm(self._floor)
        constants = self._has_amplitude, np.log(self._noise / 0.01 + 0.1)
        columns = [
            2 * _compress(steps, 0.3),
            1.5 * _compress(steps[:, :_INNER_COUNT], limits),
            *(_compress(context, 0.1) for context in contexts),
            is_hole[:, :_INNER_COUNT],
            2 * _compress(amplitudes[:, 1:] - amplitudes[:, :1], 1.5),
            amplitudes[:, :1] / 2,
            2 * subpixel_offsets * signs[:, :2],
            np.log(limits / SURFACE_TOLERANCE),
            np.log(limits * self._camera.fx / 5),
            2 * np.tanh(self.compute_heights(points) / tolerances / 4)[:, None] - 1,
            (points * signs)[:, :2] / ranges[:, None],
            down * signs,
            np.broadcast_to(constants, (len(points), len(constants))),
        ]
        return np.concatenate(columns, 1, dtype=np.float32)

    def _project_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return flat indices into the padded images, (n, 2) offsets, and the mask of the view."""
        projected = self._camera.project_points(np.ascontiguousarray(points.T, np.float32))
        pixels = np.nan_to_num(projected, nan=-1).T
        rounded = np.rint(pixels).clip(0, np.subtract(self._camera.size, 1))
        offsets, (u, v) = pixels - rounded, rounded.astype(int).T + PADDING
        return v * self._log_range.shape[1] + u, offsets, np.abs(offsets.T).max(0) <= 0.5


def compute_logits(layers: list[np.ndarray], features: np.ndarray) -> np.ndarray:
    """Return (n, 2), in the order of `Probabilities`."""
    values = features.astype(np.float32, copy=False)
    for layer in layers[:-1]:
        values = np.maximum(values @ layer[:-1] + layer[-1], 0)
    return np.asarray(values @ layers[-1][:-1] + layers[-1][-1])


@cache
def load_layers() -> list[np.ndarray]:
    """Return float32 (inputs + 1, outputs) matrices, whose last row is the bias."""
    with np.load(get_resource_directory("weights") / WEIGHTS_NAME) as stored:
        return [stored[name].astype(np.float32) for name in stored.files]


def _compress(values: np.ndarray, half_point: np.ndarray | float) -> np.ndarray:
    """The softsign function, which is 0.5 at `half_point`."""
    return np.asarray(values / (np.abs(values) + half_point))


def _filter_minimum(image: np.ndarray, side: int) -> np.ndarray:
    return cv2.erode(np.nan_to_num(image, nan=NO_RANGE), np.ones((side, side), np.uint8))
