"""Resample between the output's size and a reduced working size of the same view."""

import cv2
import numpy as np

from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.inference.method import DepthEstimate
from dmsr_ros.utils.image_ops import resize_image
from dmsr_ros.utils.jit import float32, jit


def shrink_rgb(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return `rgb` at `size`, without aliasing. INTER_AREA is slow except at a ratio of two."""
    while min(np.divide(rgb.shape[1::-1], size)) >= 2:
        rgb = cv2.resize(rgb, (rgb.shape[1] // 2, rgb.shape[0] // 2))
    return resize_image(rgb, size, cv2.INTER_LINEAR)


def enlarge_estimate(estimate: DepthEstimate, size: tuple[int, int]) -> DepthEstimate:
    """Return `estimate` at `size`: bilinear within a surface, and nearest-neighbour at edges."""
    if estimate.depth.shape[::-1] == size:
        return estimate
    depth, confidence = (
        cv2.resize(image, size, interpolation=cv2.INTER_NEAREST_EXACT) for image in estimate
    )
    _select_interpolated(depth.ravel(), cv2.resize(estimate.depth, size).ravel())
    return DepthEstimate(depth, confidence)


@jit
def _select_interpolated(nearest: np.ndarray, bilinear: np.ndarray) -> None:
    """Overwrite `nearest` where `bilinear` is on the same surface, so that no pixel is flying."""
    for i in range(len(nearest)):
        is_close = abs(bilinear[i] - nearest[i]) < float32(SURFACE_TOLERANCE / 2) * nearest[i]
        nearest[i] = bilinear[i] if is_close else nearest[i]
