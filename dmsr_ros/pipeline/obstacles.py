"""The points that a robot brakes for, on the rays of the samples that this frame measured.

Samples on smooth surfaces are published denoised. The obstacle network corrects and rates the
others. One false point marks a costmap cell, so an uncertain point is published only where its
expected gain outweighs that risk.
"""

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import FLYING, SURFACE_TOLERANCE, DepthFrame
from dmsr_ros.geometry.holes import get_valid_mask
from dmsr_ros.geometry.projection import unproject_depth
from dmsr_ros.pipeline.point_classification import (
    CORRECTED,
    MEASURED,
    NO_EVIDENCE,
    Classification,
    Evidence,
    classify_points,
)
from dmsr_ros.pipeline.point_selection import MAX_POINT_COUNT, MIN_STEP, select_samples
from dmsr_ros.pipeline.temporal_filter import FilteredFrame
from dmsr_ros.utils.jit import float32, jit, uint32
from dmsr_ros.utils.profiling import profile_stage

# The value of covering one candidate point, where publishing a false point costs 1.
MEASURED_VALUE, PROTECTED_VALUE = 0.35, 3.0
# That of a narrow object falls with depth: a far one will be wider when it is near enough to hit.
NARROW_DEPTHS_M, NARROW_VALUES = (1.4, 2.2), (0.5, 0.0)
MIN_OBJECT_POINTS = 5  # Nav2's collision monitor needs four by default, and one may be too far away
OBJECT_RADIUS, OBJECT_DEPTH = 8, 0.06  # in samples, and relative: where those points are counted
MIN_NOVELTY, FULL_NOVELTY = 0.25, 0.5  # to count for an object; to cover its neighbours fully
DENSE_CONFIDENCE, DENSE_OBJECT_POINTS = 0.9, 12  # such points also outline a small object
MIN_VALID_COUNT = 7  # of 3x3 samples: among holes, two random phases may agree by accident
# Of a background's depth to a sample's. A phase that overflows at an edge is just before the lens.
MAX_CLOSE_RATIO, MAX_PURE_RATIO = 1.15, 16
FLAT_TOLERANCE = 0.02  # of depth, within a face that is square to the camera
MAX_REDUNDANT_RISK = 0.01  # of a point that is published although it covers nothing
COVERAGE_RADIUS, MIN_SEPARATION = 0.028, 0.01  # relative to depth; of a sample's two candidates
MAX_COVERAGE_EXTENT, MIN_COVERAGE = 5, 0.05  # samples; a probability that is worth a window


class ObstacleDetector:
    """Detects the obstacles of each frame, and keeps its range estimates for the next one."""

    def __init__(self) -> None:
        self._previous: tuple[object, int, Evidence] | None = None  # stream, frame count

    @profile_stage("obstacles")
    def detect_obstacles(
        self, frame: FilteredFrame, pose: np.ndarray, min_confidence: float
    ) -> np.ndarray:
        """Return float32 (n, 3) points in metres, in the frame that `pose` (3x4) leads to.

        Points below `min_confidence` are dropped, except those of `_protect_measured_objects`.
        """
        samples, camera = frame.filtered, frame.rig.depth
        smooth, edges = select_samples(samples)
        history, has_moved = self._reproject_history(frame), frame.motion is not None
        points = classify_points(samples, edges, camera.fx, history, has_moved=has_moved)
        evidence = Evidence(edges, np.log(points.depth[CORRECTED]), points.confidence[CORRECTED])
        self._previous = frame.stream, frame.count, evidence

        values = _compute_values(points)
        confidence = points.confidence * (points.confidence >= min_confidence)
        confidence[_find_flying_points(samples, edges, points.depth)] = 0
        _protect_measured_objects(samples, edges, points, values, confidence)
        mask = _select_points(edges, points._replace(confidence=confidence), values, camera)
        spare_count = MAX_POINT_COUNT - len(smooth) - np.count_nonzero(mask.any(0))
        mask[MEASURED, np.flatnonzero(mask.all(0))[spare_count:]] = False

        indices = np.concatenate([smooth, edges[mask[CORRECTED]], edges[mask[MEASURED]]])
        depth = np.concatenate([samples.denoised.take(smooth), points.depth[mask]])
        cloud = unproject_depth(camera.rays.reshape(2, -1).take(indices, 1), depth, pose)
        return np.stack([*cloud.compress(np.isfinite(cloud[0]), 1)], 1)

    def _reproject_history(self, frame: FilteredFrame) -> Evidence:
        """Return the estimates of the frame just before `frame` in its view, if there are any."""
        previous, camera = self._previous, frame.rig.depth
        if previous is None or previous[:2] != (frame.stream, frame.count - 1):
            return NO_EVIDENCE
        indices, log_depth, weight = evidence = previous[2]
        if frame.motion is None:
            return evidence
        rays = camera.rays.reshape(2, -1).take(indices, 1)
        points = unproject_depth(rays, np.exp(log_depth), np.linalg.inv(frame.motion)[:3])
        u, v = np.rint(camera.project_points(points))
        is_inside = (u >= 0) & (u < camera.width) & (v >= 0) & (v < camera.height) & (points[2] > 0)
        indices = v[is_inside].astype(np.int64) * camera.width + u[is_inside].astype(np.int64)
        return Evidence(indices, np.log(points[2, is_inside], dtype=np.float32), weight[is_inside])


def _compute_values(points: Classification) -> np.ndarray:
    """Return the (2, n) value of covering each candidate: a narrow object, or a measured one."""
    values = points.novelty * float32(MEASURED_VALUE)
    narrow_values = np.interp(points.depth[CORRECTED], NARROW_DEPTHS_M, NARROW_VALUES)
    values[CORRECTED] = points.novelty[CORRECTED] * narrow_values * points.narrowness**3
    return values


def _find_flying_points(samples: DepthFrame, indices: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Mask the candidates behind the edge of a face that is square to the camera.

    The network expects a solid's side there, but a board has none.
    """
    near, far = samples.nearest.take(indices), samples.farthest.take(indices)
    is_flat = near < float32(1 + FLAT_TOLERANCE) * samples.nearest_wide.take(indices)
    is_between = (depth > (1 + SURFACE_TOLERANCE) * near) & (depth < (1 - SURFACE_TOLERANCE) * far)
    return np.asarray(is_between & is_flat & (samples.classes.take(indices) == FLYING))


def _protect_measured_objects(
    samples: DepthFrame,
    indices: np.ndarray,
    points: Classification,
    values: np.ndarray,
    confidence: np.ndarray,
) -> None:
    """Favour samples at a step that agree with a neighbour, in place.

    Without amplitude, those with no sign of mixing are published as measured, whatever the network
    says. So are those that protrude from a close background, where a narrow bright object cannot
    be told from a wider dark one. With amplitude the network can tell, so they only get a value.
    """
    valid_counts = cv2.boxFilter(samples.valid.view(np.uint8), -1, (3, 3), normalize=False)
    is_supported = samples.confirmed & (samples.foreground_mask | samples.edge_mask)
    is_supported = is_supported.take(indices) & (valid_counts.take(indices) >= MIN_VALID_COUNT)
    ratios = samples.farthest.take(indices) / points.depth[MEASURED]
    is_pure = is_supported & ~samples.flying_mask_wide.take(indices) & (ratios < MAX_PURE_RATIO)
    protrudes = is_supported & (samples.plane_residual.take(indices) > MIN_STEP)
    protrudes &= is_pure | (ratios < MAX_CLOSE_RATIO)
    values[MEASURED, protrudes] = PROTECTED_VALUE
    confidence[:, protrudes] = points.confidence[:, protrudes]
    is_forced = np.ones_like(is_pure)
    if samples.amplitude is not None:
        is_forced = ~get_valid_mask(samples.amplitude.take(indices))
    confidence[MEASURED, protrudes & is_forced] = 1
    is_pure &= is_forced
    points.depth[:, is_pure] = samples.denoised.take(indices[is_pure])
    confidence[:, is_pure] = 1


def _select_points(
    indices: np.ndarray, points: Classification, values: np.ndarray, camera: Camera
) -> np.ndarray:
    """Return the (2, n) mask of candidates to publish. The most confident are considered first."""
    depth, confidence, novelty, _ = points
    is_candidate = confidence > 0
    is_candidate[MEASURED] &= np.abs(depth[CORRECTED] / depth[MEASURED] - 1) > MIN_SEPARATION
    order = np.flatnonzero(is_candidate)
    order = order[np.argsort(-confidence.take(order))]
    pitch = float32(1 / (COVERAGE_RADIUS * camera.fx))
    coverage = confidence * np.minimum(
        novelty / float32(FULL_NOVELTY), 1
    )  # the floor covers nothing
    candidates = depth, confidence, coverage, values
    mask = _cover_greedily(order, indices, candidates, camera.size, pitch)
    order = order[novelty.take(order) > MIN_NOVELTY]
    is_dense = confidence.take(order) > DENSE_CONFIDENCE
    min_counts = np.where(is_dense, DENSE_OBJECT_POINTS, MIN_OBJECT_POINTS)
    samples = indices.take(order, mode="wrap")
    arguments = mask.take(order), samples, depth.take(order), min_counts, camera.size
    mask.put(order, _complete_small_objects(*arguments))
    return mask


@jit
def _cover_greedily(
    order: np.ndarray,
    indices: np.ndarray,
    candidates: tuple[np.ndarray, ...],
    size: tuple[int, int],
    pitch: float,
) -> np.ndarray:
    """Publish each candidate whose expected gain exceeds its risk (greedy weighted set cover).

    Its gain is the sum of the values within `COVERAGE_RADIUS`, which publishing it then lowers.
    `pitch` is the distance between samples, in units of that radius.
    """
    depths, confidence, coverage, values = candidates
    extent, one = min(int(1 / pitch), MAX_COVERAGE_EXTENT), float32(1)
    side, stride = 2 * extent + 1, 2 * (size[0] + 2 * extent)
    # Both candidates of a sample are adjacent, so that one loop reads a row of the window.
    depth_image, value_image = np.zeros((2, (size[1] + 2 * extent) * stride), np.float32)
    corners = indices // size[0] * stride + indices % size[0] * 2
    for kind in range(2):
        for i in range(len(indices)):
            centre = corners[i] + extent * (stride + 2) + kind
            depth_image[centre], value_image[centre] = depths[kind, i], values[kind, i]
    squares = (pitch * (np.arange(side) - extent)).astype(np.float32) ** 2
    dx_squares, is_published = squares.repeat(2), np.zeros(depths.shape, np.bool_)
    for candidate in order:
        kind, i = divmod(candidate, len(indices))
        probability, scale = coverage[kind, i], one / (float32(COVERAGE_RADIUS) * depths[kind, i])
        net_risk = one - confidence[kind, i] - float32(MAX_REDUNDANT_RISK)
        for is_publishing in range(net_risk < 0, 2):  # sum the values, and then lower them
            decay = float32(is_publishing) * probability
            for dy in range(side if probability > MIN_COVERAGE else 0):
                for dx in range(2 * side):
                    index = uint32(corners[i] + dy * stride + dx)
                    dz = (depth_image[index] - depths[kind, i]) * scale
                    value = value_image[index] * (dx_squares[dx] + dz * dz < one - squares[dy])
                    net_risk -= probability * value
                    value_image[index] -= decay * value
            if net_risk >= 0:
                break
            is_published[kind, i] = True
    return is_published


@jit
def _complete_small_objects(
    mask: np.ndarray,
    indices: np.ndarray,
    depths: np.ndarray,
    min_counts: np.ndarray,
    size: tuple[int, int],
) -> np.ndarray:
    """Grow `mask` to each adjacent candidate whose object has fewer than `min_counts` points."""
    side, stride = 2 * OBJECT_RADIUS + 1, size[0] + 2 * OBJECT_RADIUS
    published = np.zeros((size[1] + 2 * OBJECT_RADIUS) * stride, np.float32)
    centres = (indices // size[0] + OBJECT_RADIUS) * stride + indices % size[0] + OBJECT_RADIUS
    published[centres[mask]] = depths[mask]
    for i in range(len(indices)):
        if published[centres[i]] > 0:
            continue
        depth, count, is_adjacent = depths[i], 0, False
        for tap in range(9):
            other = published[centres[i] + (tap // 3 - 1) * stride + tap % 3 - 1]
            is_adjacent |= abs(other - depth) < float32(SURFACE_TOLERANCE) * depth
        corner = centres[i] - OBJECT_RADIUS * (stride + 1)
        for dy in range(side * is_adjacent):
            for dx in range(side):
                other = published[uint32(corner + dy * stride + dx)]
                count += abs(other - depth) < float32(OBJECT_DEPTH) * depth
        if is_adjacent and count < min_counts[i]:
            mask[i], published[centres[i]] = True, depth
    return mask
