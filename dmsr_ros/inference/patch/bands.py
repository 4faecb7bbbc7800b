"""Frequency bands and patch geometry, shared by the method and by building its dictionary."""

import math

import cv2
import numpy as np

from dmsr_ros.utils.jit import jit

STRIDE = 4
PATCH_SIZE = STRIDE + 1  # high-band patches share one row and one column with their neighbours
BORDER = 2
WINDOW_SIZE = PATCH_SIZE + 2 * BORDER - 1  # of the mid band, centred on the patch's own 4x4 pixels
OVERLAP = 2 * PATCH_SIZE - 1
VECTOR_LENGTH = WINDOW_SIZE * WINDOW_SIZE + OVERLAP + 1  # window, overlap, log contrast
MIN_CONTRAST = 0.0005  # of log depth


def interpolate_depth(log_depth: np.ndarray) -> np.ndarray:
    """Return `log_depth` at twice the size, by bicubic interpolation."""
    return cv2.resize(log_depth, None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC)


def extract_mid_band(interpolated: np.ndarray) -> np.ndarray:
    """Return `interpolated` minus its 7x7 mean, padded so that every window fits."""
    band = interpolated - cv2.blur(interpolated, (7, 7), borderType=cv2.BORDER_REPLICATE)
    return cv2.copyMakeBorder(band, BORDER, WINDOW_SIZE, BORDER, WINDOW_SIZE, cv2.BORDER_REPLICATE)


@jit
def build_search_vector(
    mid: np.ndarray,
    high: np.ndarray,
    top: int,
    left: int,
    overlap_weight: float,
    contrast_weight: float,
    vector: np.ndarray,
) -> float:
    """Fill `vector` for the patch at (`top`, `left`), and return its mean absolute mid band."""
    energy = np.float32(0)
    for y in range(WINDOW_SIZE):
        row = mid[top + y, left : left + WINDOW_SIZE]
        for x in range(WINDOW_SIZE):
            vector[y * WINDOW_SIZE + x] = row[x]
            energy += abs(row[x])
    contrast = energy / WINDOW_SIZE**2 + MIN_CONTRAST
    for i in range(PATCH_SIZE):
        vector[WINDOW_SIZE**2 + i] = overlap_weight * high[top, left + i]
    for i in range(1, PATCH_SIZE):
        vector[WINDOW_SIZE**2 + STRIDE + i] = overlap_weight * high[top + i, left]
    gain = np.float32(1 / contrast)
    for i in range(VECTOR_LENGTH - 1):
        vector[i] *= gain
    vector[VECTOR_LENGTH - 1] = contrast_weight * math.log(contrast / MIN_CONTRAST)
    return float(contrast)
