"""Edge and noise statistics of a depth frame, on which the networks are conditioned.

Raw ToF depth has sharp edges, to be kept. Firmware smoothing displaces them, so they must move.
"""

from typing import NamedTuple

import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.noise import select_line_indices
from dmsr_ros.utils.jit import float32, int32, jit, jit_inline
from dmsr_ros.utils.kernels import HOST, Array

MIN_LOG_STEP = 0.08  # of a depth edge
PRIOR_BLUR, PRIOR_MATCH, PRIOR_EDGE_COUNT = 0.1, 0.5, 3  # pseudo-observations
MAX_EDGE_COUNT = 4000  # per axis
PROFILE_RADIUS = 2.5  # samples on each side of a depth edge in which colour is read
MIN_COLOUR_CONTRAST = 24  # 8-bit levels, summed over the channels


class SensorStatistics(NamedTuple):
    """How sharp, how well aligned with colour and how noisy a sensor's depth is."""

    edge_blur: float  # fraction of an edge's step that lies outside its middle sample, 0 to 1
    edge_match: float  # colour contrast on a depth edge over the largest near it, 0 to 1
    noise: float  # relative standard deviation between neighbouring samples
    broad_noise: float  # the same at a lag of two samples. Above `noise` if depth was smoothed

    def blend(self, measured: "SensorStatistics", weight: float) -> "SensorStatistics":
        """Return this running mean after an update in which `measured` has `weight`."""
        pairs = zip(self, measured, strict=True)
        return SensorStatistics(*(mean + weight * (value - mean) for mean, value in pairs))


def measure_sensor_statistics(frame: DepthFrame, rgb: np.ndarray) -> SensorStatistics:
    """Measure along a subset of rows and columns. `rgb` is (H, W, 3) uint8 of the same view."""
    statistics, edges = measure_depth_statistics(frame, rgb.shape)
    matches, rgb = np.empty(len(edges), np.float32), np.ascontiguousarray(rgb).view()
    rgb.flags.writeable = False  # as a message's pixels are: Numba compiles for each case
    HOST.launch_kernel(match_edge, (1, len(edges)), matches, rgb, edges)
    return statistics._replace(edge_match=float(_average_host_matches(matches, len(matches))))


def measure_depth_statistics(
    frame: DepthFrame, shape: tuple[int, ...]
) -> tuple[SensorStatistics, np.ndarray]:
    """Return the statistics with `PRIOR_MATCH`, and the edges for `match_edge` in an image.

    An edge is four float32: 0 on a row or 1 on a column, that line's index in an image of `shape`,
    the position along it, and the pixels per sample.
    """
    blurs, parts = [np.full(PRIOR_EDGE_COUNT, PRIOR_BLUR, np.float32)], []
    for axis, depth in enumerate((frame.filled, frame.filled.T)):
        lines, scale = select_line_indices(len(depth)), shape[1 - axis] / depth.shape[1]
        found = _detect_step_edges(np.log(depth[lines], order="C"))
        found = found[:: len(found) // MAX_EDGE_COUNT + 1]
        edges = np.full((len(found), 4), (axis, 0, 0, scale), np.float32)
        edges[:, 1] = np.floor((lines + 0.5) * shape[axis] / len(depth))[found[:, 0].astype(int)]
        edges[:, 2] = found[:, 1] * scale
        blurs.append(found[:, 2])
        parts.append(edges)
    # Creases and rounded objects are blurred for any sensor, so use the sharper two thirds.
    sorted_blurs = np.sort(np.concatenate(blurs))
    edge_blur = float(sorted_blurs[: len(sorted_blurs) * 2 // 3 + 1].mean())
    return SensorStatistics(edge_blur, PRIOR_MATCH, *frame.noise), np.concatenate(parts)


@jit_inline
def match_edge(_: int, index: int, matches: Array, rgb: Array, edges: Array) -> None:
    """The kernel that writes one edge's `edge_match`, or NaN without contrast."""
    axis, line = int(edges[index, 0]), int(edges[index, 1])
    position, scale, edge_contrast, max_contrast = edges[index, 2], edges[index, 3], 0, 0
    radius = float32(PROFILE_RADIUS) * scale
    start, end = int32(np.rint(position - radius)), int32(np.rint(position + radius))
    for i in range(max(start, 1), min(end, rgb.shape[1 - axis] - 1)):
        y, x, dy, dx = (i, line, 1, 0) if axis else (line, i, 0, 1)
        contrast = 0
        for c in range(3):
            contrast += abs(int32(rgb[y + dy, x + dx, c]) - int32(rgb[y - dy, x - dx, c]))
        max_contrast = max(max_contrast, contrast)
        if abs(float32(i) + float32(0.5) - position) <= max(float32(0.2) * scale, float32(0.5)):
            edge_contrast = max(edge_contrast, contrast)
    match = float32(edge_contrast) / float32(max_contrast)
    matches[index] = match if max_contrast >= MIN_COLOUR_CONTRAST else float32(np.nan)


@jit_inline
def average_matches(matches: Array, count: int) -> float:
    """Return `edge_match` from the first `count` results of `match_edge`, and the prior."""
    total, weight = float32(PRIOR_EDGE_COUNT * PRIOR_MATCH), float32(PRIOR_EDGE_COUNT)
    for index in range(count):
        total += matches[index] if matches[index] >= 0 else float32(0)
        weight += float32(matches[index] >= 0)
    return total / weight


_average_host_matches = jit(average_matches)


@jit
def _detect_step_edges(log_depth: np.ndarray) -> np.ndarray:
    """Return (n, 3) row, sub-sample position and blur, by 1D non-maximum suppression."""
    edges, count = np.empty((log_depth.size, 3)), 0
    for y, line in enumerate(log_depth):
        for x in range(4, len(line) - 4):
            inner, outer = line[x + 1] - line[x - 1], line[x + 3] - line[x - 3]
            if abs(outer) < MIN_LOG_STEP or inner * outer <= 0:
                continue
            if abs(inner) <= abs(line[x] - line[x - 2]) or abs(inner) < abs(line[x + 2] - line[x]):
                continue
            # Require a step between two surfaces, which excludes floors and thin objects.
            slope = (line[x + 4] - line[x + 3] + line[x - 3] - line[x - 4]) / 2
            step = outer - 6 * slope
            if step / outer > 0.5 and abs(step) > MIN_LOG_STEP and abs(slope) < 0.1 * abs(step):
                # The first surface covers `deficit / step` of the middle three samples.
                deficit = 3 * (line[x + 3] - 3 * slope) - line[x - 1] - line[x] - line[x + 1]
                blur = min(max(1 - (inner - 2 * slope) / step, 0), 1)
                edges[count, 0], edges[count, 1], edges[count, 2] = y, x - 1 + deficit / step, blur
                count += 1
    return edges[:count]
