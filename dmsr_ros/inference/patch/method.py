"""Upsampling by any ratio: repeated doubling, a raster scan for each high band, and a resize."""

import os
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.sensor_statistics import SensorStatistics
from dmsr_ros.inference.method import Method
from dmsr_ros.inference.patch.bands import (
    PATCH_SIZE,
    STRIDE,
    VECTOR_LENGTH,
    build_search_vector,
    extract_mid_band,
    interpolate_depth,
)
from dmsr_ros.inference.patch.dictionary import Dictionary
from dmsr_ros.utils.image_ops import dilate_image, erode_image, resize_nearest
from dmsr_ros.utils.jit import allocate_aligned_floats, jit
from dmsr_ros.utils.profiling import profile_stage

_MAX_LOG_BLEND = 0.015  # a resized pixel further from its nearest source is on a depth edge
_STRIP_HEIGHT = 32 * STRIDE  # rows per task
_KEY_ALIGNMENT = 64  # the key count is padded to a multiple, so SIMD loops have no remainder


class PatchMethod(Method):
    """Upsamples with `dictionary` on `threads` threads, or on all cores if that is 0.

    The nearest-neighbour search is brute force: argmin of |key|² - 2 key·vector, laid out for SIMD.
    """

    def __init__(self, dictionary: Dictionary, threads: int = 0) -> None:
        self._dictionary, self._threads = dictionary, threads or os.cpu_count()
        padding = -len(dictionary.keys) % _KEY_ALIGNMENT
        keys = np.pad(dictionary.keys, ((0, padding), (0, 0)), "edge")
        self._norms = (keys**2).sum(1)
        self._columns = allocate_aligned_floats(keys.size).reshape(keys.T.shape)
        self._columns[:] = -2 * keys.T
        self._jacobians = np.zeros((len(dictionary.jacobians), VECTOR_LENGTH, 32), np.float32)
        self._jacobians[..., : PATCH_SIZE**2] = dictionary.jacobians.transpose(0, 2, 1)

    @profile_stage("network")
    def predict_depth(
        self, frame: DepthFrame, guide: np.ndarray, statistics: SensorStatistics | None
    ) -> tuple[np.ndarray, None]:
        height, width = guide.shape[:2]
        log_depth = np.log(frame.filled)
        for octave in range(round(np.log2(height * width / log_depth.size) / 2)):
            # The first octave removes the noise, so later ones only need to sharpen edges.
            min_contrast = self._dictionary.min_contrast * (4 if octave else 1)
            doubled = interpolate_depth(log_depth)
            doubled += self.predict_high_band(doubled, min_contrast)
            log_depth = _clamp_overshoot(doubled, log_depth) if len(self._jacobians) else doubled
        return np.exp(_resize_preserving_edges(log_depth, (width, height))), None

    def predict_high_band(self, interpolated: np.ndarray, min_contrast: float) -> np.ndarray:
        """Return the band to add to `interpolated` log depth. It is 0 below `min_contrast`."""
        dictionary, high_band = self._dictionary, np.empty_like(interpolated)
        mid_band = extract_mid_band(interpolated)
        tables = self._columns, self._norms, dictionary.keys, dictionary.patches, self._jacobians
        weights = dictionary.overlap_weight, dictionary.contrast_weight
        # The paper's raw examples depend too much on their overlap to be scanned in strips.
        row_count = _STRIP_HEIGHT if len(self._jacobians) else len(high_band)

        def predict_strip(top: int) -> None:
            strip = high_band[top : top + row_count]
            padded = np.zeros(np.add(strip.shape, PATCH_SIZE), np.float32)
            _scan_patches(mid_band[top:], padded, tables, weights, dictionary.max_ssd, min_contrast)
            strip[:] = padded[:-PATCH_SIZE, :-PATCH_SIZE]

        with ThreadPoolExecutor(self._threads) as pool:
            list(pool.map(predict_strip, range(0, len(high_band), row_count)))
        return high_band


def _clamp_overshoot(resized: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Clamp `resized` in place to the 3x3 minimum and maximum of `source`."""
    for rank_filter, clamp in ((erode_image, np.maximum), (dilate_image, np.minimum)):
        clamp(resized, resize_nearest(rank_filter(source, 3), resized.shape[::-1]), out=resized)
    return resized


def _resize_preserving_edges(log_depth: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if log_depth.shape[::-1] == size:
        return log_depth
    cubic = _clamp_overshoot(cv2.resize(log_depth, size, interpolation=cv2.INTER_CUBIC), log_depth)
    if cubic.size > 1.05 * log_depth.size:  # enlarging would widen each edge into a ramp
        nearest = resize_nearest(log_depth, size)
        np.copyto(cubic, nearest, where=cv2.absdiff(cubic, nearest) > _MAX_LOG_BLEND)
    return cubic


@jit
def _add_weighted_rows(total: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
    for i in range(0, VECTOR_LENGTH - 3, 4):  # four rows a pass: the loop is bound by its stores
        a, b, c, d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for k in range(len(total)):
            total[k] += (
                a * rows[i, k] + b * rows[i + 1, k] + c * rows[i + 2, k] + d * rows[i + 3, k]
            )
    for i in range(VECTOR_LENGTH - VECTOR_LENGTH % 4, VECTOR_LENGTH):
        for k in range(len(total)):
            total[k] += weights[i] * rows[i, k]


@jit
def _find_min_index(scores: np.ndarray) -> int:
    """Compare order-preserving integer bit patterns, because a float minimum has no SIMD form."""
    bits, lowest = scores.view(np.int32), np.int64(2**62)
    for k in range(len(bits)):
        ordered = np.int64(bits[k] ^ (bits[k] >> 31 & 0x7FFFFFFF))
        lowest = min(lowest, ordered << 24 | k)
    return int(lowest & 0xFFFFFF)


@jit
def _scan_patches(
    mid: np.ndarray,
    high: np.ndarray,
    tables: tuple[np.ndarray, ...],
    weights: tuple[float, float],
    max_ssd: float,
    min_contrast: float,
) -> None:
    columns, norms, keys, patches, jacobians = tables
    vector, scores = np.empty(VECTOR_LENGTH, np.float32), allocate_aligned_floats(len(norms))
    patch = np.zeros(32, np.float32)
    for top in range(0, high.shape[0] - PATCH_SIZE, STRIDE):
        for left in range(0, high.shape[1] - PATCH_SIZE, STRIDE):
            contrast = build_search_vector(mid, high, top, left, weights[0], weights[1], vector)
            if contrast < min_contrast:
                continue
            for k in range(len(scores)):
                scores[k] = norms[k]
            _add_weighted_rows(scores, columns, vector)
            best = _find_min_index(scores)
            ssd = np.float32(0)
            for i in range(VECTOR_LENGTH):
                vector[i] -= keys[best, i]
                ssd += vector[i] * vector[i]
            if ssd > max_ssd:
                continue
            for i in range(PATCH_SIZE**2):
                patch[i] = patches[best, i]
            if len(jacobians):
                _add_weighted_rows(patch, jacobians[best], vector)
            for y in range(PATCH_SIZE):
                for x in range(PATCH_SIZE):
                    high[top + y, left + x] = contrast * patch[y * PATCH_SIZE + x]
