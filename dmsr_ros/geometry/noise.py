"""Single-frame noise estimation and spatial denoising. Noise is a fraction of depth, 1 sigma."""

import math
from functools import lru_cache

import cv2
import numpy as np

from dmsr_ros.utils.jit import float32, int32, jit, uint32

MAX_LINE_COUNT = 48  # rows, and columns, that frame statistics are computed from
MIN_NOISE = 0.0002  # about the quantization noise of millimetres
MAX_NOISE = 0.02  # much larger differences are treated as different surfaces
_MEDIAN_RESPONSE = 4.05  # of the kernel in `estimate_local_noise` to unit Gaussian noise
_LEVEL_GAIN = 255**2 / (_MEDIAN_RESPONSE * MAX_NOISE)
_SECOND_DIFFERENCE = np.array([1, -2, 1], np.float32)
_NOISE_TABLE = np.hypot(MAX_NOISE * np.linspace(0, 1, 256) ** 2, 2 * MIN_NOISE).astype(np.float32)


@lru_cache(maxsize=16)
def select_line_indices(line_count: int) -> np.ndarray:
    """Return up to `MAX_LINE_COUNT` evenly spaced indices below `line_count`. Cached."""
    stride = math.ceil(line_count / MAX_LINE_COUNT)
    return np.arange(stride // 2, line_count, stride)


def measure_noise(filled: np.ndarray, valid: np.ndarray) -> tuple[float, float]:
    """Return the frame's noise, from second differences at lags of one and two samples."""
    rows, columns = map(select_line_indices, filled.shape)
    ratios = _compute_curvature_ratios(filled, valid, rows, columns)
    if not (count := ratios.shape[1]):
        return MIN_NOISE, MIN_NOISE
    # The 33rd percentile is robust to edges. For Gaussian noise it is 1.055 sigma.
    ratios.partition(count // 3)
    lag_1, lag_2 = (math.hypot(math.log(x) / 1.055, MIN_NOISE) for x in ratios[:, count // 3])
    return lag_1, lag_2


@jit
def _compute_curvature_ratios(
    depth: np.ndarray, valid: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return (2, n) ratios along `rows` and `columns`, where five samples are valid.

    The logarithm of a ratio is the absolute second difference of log depth, at lag 1 or 2.
    """
    (height, width), count = depth.shape, 0
    ratios = np.empty((2, len(rows) * width + len(columns) * height), np.float32)
    zs, mask = depth.ravel(), valid.ravel()
    for lines, line_step, step, length in (rows, width, 1, width), (columns, 1, width, height):
        for line in lines:
            for position in range(2, length - 2, 1 + length // (2 * MAX_LINE_COUNT)):
                index = line * line_step + position * step
                is_valid, centre = mask[uint32(index)], float32(1) / zs[uint32(index)]
                for lag in range(1, 3):
                    before, after = uint32(index - lag * step), uint32(index + lag * step)
                    ratio = (zs[before] * centre) * (zs[after] * centre)
                    ratios[lag - 1, uint32(count)] = max(ratio, float32(1) / ratio)
                    is_valid &= mask[before] & mask[after]
                count += is_valid
    return ratios[:, :count]


def estimate_local_noise(filled: np.ndarray) -> np.ndarray:
    """Return each sample's noise: the 5x5 median of a high-pass filter on inverse depth."""
    # The kernel has no response to a plane, or to a horizontal or vertical edge.
    response = cv2.sepFilter2D(1 / filled, -1, _SECOND_DIFFERENCE, _SECOND_DIFFERENCE)
    levels = _compand_response(response.ravel(), filled.ravel()).reshape(filled.shape)
    return cv2.LUT(cv2.blur(cv2.medianBlur(levels, 5), (5, 5)), _NOISE_TABLE)


@jit
def _compand_response(response: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Square-root companding to 8 bits, for which OpenCV's median is fast."""
    levels = np.empty(len(depth), np.uint8)
    for i in range(len(depth)):
        level = np.sqrt(abs(response[i]) * depth[i] * float32(_LEVEL_GAIN))
        levels[i] = int32(level if level < float32(255) else float32(255))
    return levels


def denoise_depth(inverse: np.ndarray) -> np.ndarray:
    """Return depth after averaging `inverse` depth with each collinear pair of neighbours.

    Opposite pairs preserve slopes. A pair across an edge or a hole is excluded.
    """
    padded = cv2.copyMakeBorder(inverse, 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=np.nan)
    return _average_collinear_pairs(padded)


@jit
def _average_collinear_pairs(padded: np.ndarray) -> np.ndarray:
    depth = np.empty((padded.shape[0] - 2, padded.shape[1] - 2), np.float32)
    for y in range(len(depth)):
        above, row, below = padded[y], padded[y + 1], padded[y + 2]
        for x in range(depth.shape[1]):
            centre, total, count = row[x + 1], float32(0), float32(1)
            for pair_sum in (
                row[x] + row[x + 2],
                above[x] + below[x + 2],
                above[x + 1] + below[x + 1],
                above[x + 2] + below[x],
            ):
                curvature = pair_sum - centre - centre
                is_collinear = abs(curvature) < float32(2 * MAX_NOISE) * centre
                total += curvature if is_collinear else float32(0)
                count += float32(2) if is_collinear else float32(0)
            depth[y, x] = float32(1) / (centre + total / count)
    return depth
