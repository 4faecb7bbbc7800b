"""The obstacle network: the true range of samples at depth edges, and how far it can be trusted.

A PointPillars-style network that needs no inference runtime. An MLP encodes each sample from the
depth and amplitude around it. A sparse U-Net over cells of 4 to 32 samples adds context, and a
second MLP estimates the range. Uncertain estimates are then averaged along the object and with the
previous frame's. `training.obstacle_network` is the same network in torch.
"""

import math
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.utils.filesystem import get_resource_directory
from dmsr_ros.utils.jit import float32, jit, jit_inline, uint32
from dmsr_ros.utils.mlp import apply_layer

RADIUS, HISTORY_RADIUS = 8, 2  # in samples: of features and of pooling; in the previous frame
OFFSETS = np.array(  # (dy, dx), nearest first
    sorted(product(range(-2, 3), repeat=2), key=lambda offset: math.hypot(*offset))[1:]
    + [offset for offset in product((-3, 0, 3), repeat=2) if any(offset)]
    + [offset for offset in product((-5, -2, 0, 2, 5), repeat=2) if 5 in np.abs(offset)]
    + [offset for offset in product((-RADIUS, 0, RADIUS), repeat=2) if any(offset)]
)
FINE_COUNT, AMPLITUDE_COUNT = 24, 32  # offsets that also give fine depth, and amplitude
FEATURE_COUNT = len(OFFSETS) + FINE_COUNT + AMPLITUDE_COUNT + 3
COARSE_SCALE, FINE_SCALE = float32(0.15), float32(0.012)
CELL_STRIDES = (4, 2, 2, 2)  # of the U-Net's levels
MIN_CORRECTION, MAX_CORRECTION = -0.55, 0.2375  # of log depth
MIN_POOLED_LOG_SIGMA = -0.3  # of the range error in per cent; more certain estimates are not pooled
CORRECTED, MEASURED = range(2)  # the rows of a `Classification`
_MAX_VALUE = 1e30


class Evidence(NamedTuple):
    """Range estimates of samples, for pooling."""

    indices: np.ndarray  # flat, into the depth image
    log_depth: np.ndarray
    weight: np.ndarray


class Classification(NamedTuple):
    """Two candidate points for each sample, as (2, n): at its corrected and its measured range.

    Both may be right: a sample at the edge of a table can also lie on its underside.
    """

    depth: np.ndarray  # metres
    confidence: np.ndarray  # the probability that the point is within 3% of a surface
    novelty: np.ndarray  # that it lies on an obstacle where no smooth sample does
    narrowness: np.ndarray  # (n,): that the sample sees an object under 3 samples wide


NO_EVIDENCE = Evidence(np.empty(0, np.int64), *np.empty((2, 0), np.float32))


@jit_inline
def compress_difference(difference: Any, scale: float) -> Any:
    """Return the softsign of `difference`, which is linear below `scale`."""
    return difference / (abs(difference) + scale)


def expand_correction(output: Any) -> Any:
    """Return a correction of log depth: fine for a network `output` near 0, and growing fast."""
    return 0.01 * output * (1 + abs(output))


@jit_inline
def compute_affinity(difference: Any, inverse_bandwidth: Any) -> Any:
    """Return the pooling kernel (squared Cauchy) of a `difference` of log depth."""
    scaled = difference * inverse_bandwidth
    denominator = scaled * scaled + float32(1)
    return float32(1) / (denominator * denominator)


@cache
def load_layers() -> dict[str, np.ndarray]:
    """Return the shipped weights by layer name, in the layout of `apply_layer`."""
    with np.load(get_resource_directory("weights") / "obstacles.npz") as stored:
        return {name: stored[name].astype(np.float32) for name in stored.files}


def classify_points(
    frame: DepthFrame,
    indices: np.ndarray,
    focal_length: float,
    history: Evidence = NO_EVIDENCE,
    *,
    has_moved: bool = False,
) -> Classification:
    """Run the network on the valid samples at the flat `indices`. `focal_length` is in samples.

    `history` is the previous frame's depth and confidence in this view. Its errors are independent
    of this frame's only if the camera `has_moved`.
    """
    layers, shape = load_layers(), frame.depth.shape
    local = apply_layer(layers["encoder"], compute_features(frame, indices, focal_length))
    context = _compute_context(apply_layer(layers["embedding"], local), indices, shape)
    hidden = apply_layer(layers["mixer"], np.concatenate([local, context], 1))
    hidden = apply_layer(layers["decoder"], hidden)
    outputs = apply_layer(layers["estimate_head"], hidden, relu=False).T[:4].copy()
    correction, log_sigma, log_weight, log_bandwidth = outputs
    measured = np.log(depth := frame.depth.take(indices))
    estimate = measured + expand_correction(correction)

    own = Evidence(indices, estimate, np.exp(log_weight.clip(-12, 6)))
    selected = np.flatnonzero(log_sigma > MIN_POOLED_LOG_SIGMA)
    query = own, selected, 30 * np.exp(-log_bandwidth.clip(-3, 3)), shape
    spatial_shift, spatial = _pool_evidence(own, RADIUS, *query)
    temporal_shift, temporal = _pool_evidence(history, HISTORY_RADIUS, *query)
    flags = temporal[:, 2:] * float32(has_moved)
    hidden = apply_layer(layers["refiner"], np.concatenate([hidden, spatial, temporal, flags], 1))
    outputs = apply_layer(layers["output_head"], hidden, relu=False).T[:8].copy()
    sigmoids = 0.5 + 0.5 * np.tanh(outputs[1:] / 2)
    estimate = estimate + sigmoids[0] * spatial_shift + sigmoids[1] * temporal_shift
    correction = estimate + expand_correction(outputs[0]) - measured
    scale = np.exp(correction.clip(MIN_CORRECTION, MAX_CORRECTION))
    depths = np.stack([depth * scale, depth])
    return Classification(depths, sigmoids[2:4], sigmoids[4:6], sigmoids[6])


def compute_features(frame: DepthFrame, indices: np.ndarray, focal_length: float) -> np.ndarray:
    """Return (n, `FEATURE_COUNT`) features, invariant to the scales of depth and of amplitude."""
    features = np.empty((len(indices), FEATURE_COUNT), np.float32)
    inverse, amplitude = _pad_image(frame.inverse), _pad_image(frame.amplitude)
    _gather_features(inverse, amplitude, indices, _get_mean_albedo(inverse, amplitude), features)
    features[:, -1] = np.log(np.clip(focal_length / 150, 0.4, 3.2))
    return features


def _pad_image(image: np.ndarray | None) -> np.ndarray:
    """Add a border of `RADIUS` zeros, and replace NaN with 0. None gives an empty image."""
    if image is None:
        return np.empty((0, 0), np.float32)
    padded = cv2.copyMakeBorder(image, *(RADIUS,) * 4, cv2.BORDER_CONSTANT)
    return np.minimum(np.fmax(padded, 0, out=padded), float32(_MAX_VALUE), out=padded)


@jit
def _get_mean_albedo(inverse_depth: np.ndarray, amplitude: np.ndarray) -> float:
    """Return the geometric mean of amplitude times depth squared, on a sparse grid."""
    total, count, step = 0.0, 0, 1 + int(amplitude.size**0.5) // 32
    for y in range(0, amplitude.shape[0], step):
        for x in range(0, amplitude.shape[1], step):
            if amplitude[y, x] > 0 and inverse_depth[y, x] > 0:
                total += np.log(amplitude[y, x] / np.float64(inverse_depth[y, x]) ** 2)
                count += 1
    return float(np.exp(total / max(count, 1)))


@jit_inline
def _compute_contrast(first: Any, second: Any) -> Any:
    """Return the relative difference of two non-negative values, from -1 to 1."""
    return (first - second) / (first + second + float32(1e-30))


@jit
def _gather_features(
    inverse_depth: np.ndarray,
    amplitude: np.ndarray,
    indices: np.ndarray,
    mean_albedo: float,
    features: np.ndarray,
) -> None:
    width, depths, amplitudes = inverse_depth.shape[1], inverse_depth.ravel(), amplitude.ravel()
    offsets = (OFFSETS[:, 0] * width + OFFSETS[:, 1]).astype(np.int32)
    count, contrasts = len(offsets), np.empty(len(offsets), np.float32)
    for point in range(len(indices)):
        row, column = divmod(indices[point], width - 2 * RADIUS)
        centre = (row + RADIUS) * width + column + RADIUS
        inverse = depths[uint32(centre)]
        for k in range(count):
            contrasts[k] = depths[uint32(centre + offsets[k])]
        for k in range(count):
            contrasts[k] = _compute_contrast(inverse, contrasts[k])
        for k in range(count):
            features[point, k] = compress_difference(contrasts[k], COARSE_SCALE)
        for k in range(FINE_COUNT):
            features[point, uint32(count + k)] = compress_difference(contrasts[k], FINE_SCALE)
        own = amplitudes[uint32(centre)] if len(amplitudes) else float32(0)
        for k in range(AMPLITUDE_COUNT):
            contrasts[k] = amplitudes[uint32(centre + offsets[k])] if own > 0 else float32(0)
        for k in range(AMPLITUDE_COUNT):
            features[point, uint32(count + FINE_COUNT + k)] = _compute_contrast(own, contrasts[k])
        features[point, -3] = _compute_contrast(own, mean_albedo * inverse * inverse) * (own > 0)
        features[point, -2] = own > 0


def _compute_context(
    features: np.ndarray, indices: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Run the sparse U-Net on the points' `features`, and return one row for each point."""
    layers, levels, (rows, columns) = load_layers(), [], np.divmod(indices, shape[1])
    for level, stride in enumerate(CELL_STRIDES):
        shape = tuple(-(-side // stride) for side in shape)
        features, rows, columns, parents, neighbours = _pool_cells(
            features, rows // stride, columns // stride, shape
        )
        features = _convolve_cells(layers[f"down{level}"], features, neighbours)
        levels.append((features, parents, neighbours))
    context = float32(0)
    for level, (features, parents, neighbours) in reversed(list(enumerate(levels))):
        features = _convolve_cells(layers[f"up{level}"], features + context, neighbours)
        context = features.take(parents, 0)
    return np.asarray(context)


def _convolve_cells(layer: np.ndarray, features: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    empty_cell = np.zeros((1, features.shape[1]), np.float32)
    return apply_layer(layer, np.concatenate([empty_cell, features]), neighbours)


@jit
def _pool_cells(
    features: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, ...]:
    """Max-pool the `features` that share a cell, given each one's cell row and column.

    Returns the occupied cells' features, rows and columns; each input's cell; and each cell's 3x3
    neighbours, counted from 1, with 0 for an empty cell.
    """
    numbers, count = np.zeros((shape[0] + 2, shape[1] + 2), np.int32), 0
    parents, first = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for point, (row, column) in enumerate(zip(rows, columns)):  # noqa: B905
        if not numbers[row + 1, column + 1]:
            first[count], count = point, count + 1
            numbers[row + 1, column + 1] = count
        parents[point] = numbers[row + 1, column + 1] - 1
    pooled = np.zeros((count, features.shape[1]), np.float32)
    for point, cell in enumerate(parents):
        for channel in range(features.shape[1]):
            pooled[cell, channel] = max(pooled[cell, channel], features[point, channel])
    rows, columns = rows[first[:count]], columns[first[:count]]
    neighbours = np.empty((count, 9), np.int32)
    for index in range(count):
        for tap in range(9):
            neighbours[index, tap] = numbers[rows[index] + tap // 3, columns[index] + tap % 3]
    return pooled, rows, columns, parents, neighbours


@jit
def _pool_evidence(
    source: Evidence,
    radius: int,
    own: Evidence,
    selected: np.ndarray,
    inverse_bandwidth: np.ndarray,
    shape: tuple[int, ...],
) -> tuple[np.ndarray, np.ndarray]:
    """Take one mean-shift step in log depth towards `source`, for the `selected` of `own`.

    Returns each point's shift, and its three features for the refiner. Both are 0 for the others.
    """
    (height, width), count = shape, len(own.indices)
    shift, features = np.zeros(count, np.float32), np.zeros((count, 3), np.float32)
    if not len(source.indices):
        return shift, features
    depths, weights = np.zeros((2, height + 2 * radius, width + 2 * radius), np.float32)
    for point, index in enumerate(source.indices):
        row, column = index // width + radius, index % width + radius
        depths[row, column], weights[row, column] = source.log_depth[point], source.weight[point]
    for point in selected:
        top, left = divmod(own.indices[point], width)
        total, first, second = float32(0.01), float32(0), float32(0)
        estimate, sharpness = own.log_depth[point], inverse_bandwidth[point]
        for v in range(uint32(top), uint32(top + 2 * radius + 1)):
            for u in range(uint32(left), uint32(left + 2 * radius + 1)):
                difference = depths[v, u] - estimate
                weight = weights[v, u] * compute_affinity(difference, sharpness)
                total, first = total + weight, first + weight * difference
                second += weight * difference * difference
        shift[point] = first / total
        features[point, 0] = compress_difference(first / total, float32(0.03))
        features[point, 1] = compress_difference(second / total, float32(0.001))
        features[point, 2] = np.log(100 * total) / 6
    return shift, features
