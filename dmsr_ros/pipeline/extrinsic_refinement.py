"""Estimate the error of the extrinsics by aligning depth edges with colour edges.

One estimator serves the stream, `dmsr calibrate --targetless` and `dmsr evaluate`:
1. A grid search finds the rotation that maximises the colour contrast across the depth edges.
2. Point-to-line ICP refines it, and yields the frame's information matrix.
3. Robust least squares fuses the frames.

A `correction` is 7 values in the colour camera's optical frame: a rotation vector (rad), a
translation (m), and a time offset (s) to add to the colour stamps.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import FLYING, DepthFrame, get_border_mask
from dmsr_ros.geometry.icp import IDENTITY
from dmsr_ros.geometry.lens import LensModel, project_point, project_points, transform_point
from dmsr_ros.geometry.rig import convert_twist_to_matrix
from dmsr_ros.pipeline.temporal_filter import FilteredFrame
from dmsr_ros.pipeline.views import Views
from dmsr_ros.utils.jit import float32, int32, jit
from dmsr_ros.utils.profiling import profile_stage

MIN_RELATIVE_STEP, MIN_EDGE_COUNT, MAX_EDGE_COUNT = 0.08, 40, 400
HALF_CONTRAST = 40  # colour difference, summed over the channels, that scores 0.5
LOCAL_STEP_RAD, LOCAL_STEP_COUNT, GLOBAL_STEP_RAD = 0.0025, 10, 0.01
COARSE_EDGE_COUNT = 200  # coarse searches use only the sharpest edges
MIN_Z_SCORE = 3.0
OUTSIDE = float32(-1e4)  # the pixel coordinate of a point that has no projection
# In depth pixels. The systematic error is that of one scene, however many frames show it.
SEARCH_RADIUS, CAUCHY_SCALES, SYSTEMATIC_ERROR = 1.2, (0.6, 0.3, 0.15), 0.07
# Fitness is the fraction of inliers, times the fraction of contrast lost two depth pixels away.
INLIER_RADIUS, MIN_FITNESS, GOOD_FITNESS = 0.5, 0.06, 0.12
MIN_RESOLUTION_RAD = 0.006  # the edges of a finer sensor are no more accurate than this
DEFAULT_SPEED_RAD_S = 1.0  # assumed where the ego-motion is unknown
# Standard deviations of a correction: for a good calibration, and for a bad one.
NARROW_PRIOR = np.array([0.003] * 3 + [0.0001] * 3 + [0.001])
WIDE_PRIOR = np.array([0.1] * 3 + [0.05] * 4)
# For the rotation's uncertainty. In a steady turn, a time offset cannot be told from a rotation.
NUISANCE_PRIOR = np.array([0.1] * 3 + [0.002] * 3 + [0.008])
STEP_PRIOR = np.array([0.01] * 3 + [0.001])  # of translation and time in one ICP iteration
# A stream measures its first frames and then every eighth, and fuses a sliding window.
INITIAL_FRAME_COUNT, MEASUREMENT_INTERVAL, WINDOW_SIZE, MIN_MEASUREMENT_COUNT = 15, 8, 40, 5
# After this many local searches in a row have changed nothing, only the measured frames search.
MAX_IDLE_SEARCH_COUNT = 8
STATIONARY_FRAME_COUNT = 4  # at a standstill the guide's rotation is their mean, and then held
SMALL_ERROR_RAD, MAX_JUMP_RAD = 0.005, 0.026  # a small error needs no confirmation
MIN_UPDATE_PX = 0.2  # hysteresis against flicker, tripled at a standstill

_PERTURBATIONS = np.array([convert_twist_to_matrix(1e-3 * row) for row in np.eye(7, 6, -1)])
_COARSE_STEPS = range(-LOCAL_STEP_COUNT, LOCAL_STEP_COUNT + 1, 2)
_COARSE_GRID = np.array(list(product(_COARSE_STEPS, _COARSE_STEPS, [0])))
_FINE_GRID = np.array(list(product(range(-3, 4), range(-3, 4), [0])))
_NEIGHBOUR_GRID = np.array(list(product((0, -1, 1), (0, -1, 1), [0])))
_GLOBAL_GRID = np.array(list(product(range(-10, 11), range(-10, 11), range(-10, 11, 2))))


class EdgeObservation(NamedTuple):
    """One frame's depth edges, and the colour image to align them with."""

    points: np.ndarray  # (2, 4, n), homogeneous: on each edge, and one pixel to its far side
    weights: np.ndarray  # (n,), descending: 1 at a step, near 0 on a slope
    rgb: np.ndarray
    camera: Camera  # of `rgb`
    extrinsics: np.ndarray  # 4x4, as calibrated
    motion: np.ndarray  # 4x4, of the points from the depth stamp to the colour stamp
    velocity: np.ndarray  # 4x4, its derivative by time
    resolution: float  # rad per depth pixel
    timing_error: float  # rad, standard deviation of `motion`

    def project_edges(self, correction: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return pixel coordinates (2, n), unit normals towards the far side, and the jacobian.

        The jacobian (2, 7, n) is that of the coordinates by `correction`, by finite differences.
        """
        extrinsics = convert_twist_to_matrix(correction[:6]) @ self.extrinsics
        pose = extrinsics @ (self.motion + correction[6] * self.velocity)
        poses = np.empty((8, 4, 4), np.float32)
        poses[:7], poses[7] = _PERTURBATIONS @ pose, pose + 1e-3 * extrinsics @ self.velocity
        return _project_edges(self.points, poses, self.camera.lens)


class Measurement(NamedTuple):
    """The correction that fits one frame best."""

    correction: np.ndarray
    information: np.ndarray  # 7x7 inverse covariance
    weight: float  # below 1 where the timing error exceeds the systematic error
    fitness: float


class ExtrinsicEstimate(NamedTuple):
    """The correction that fits several frames best."""

    correction: np.ndarray  # with 0 for each translation or time offset that is not significant
    sigma: np.ndarray  # 7 standard deviations; the rotation's assume that those zeros are right
    unconstrained: np.ndarray  # the correction under `WIDE_PRIOR` alone
    covariance: np.ndarray  # 7x7, of `unconstrained`


@dataclass(frozen=True)
class ExtrinsicState:
    """The result of `refine_extrinsics`, and its input for the next frame."""

    frame: FilteredFrame
    views: Views  # with `rotation_vector` applied to its pose
    motion: np.ndarray | None  # 4x4, of the points from the depth stamp to the colour stamp
    rotation_vector: np.ndarray  # correction of the dense outputs
    guide_rotation: np.ndarray  # the same plus this frame's own pitch and yaw
    guide_extrinsics: np.ndarray  # 3x4, to the colour camera as it took its image
    measurements: tuple[Measurement, ...] = ()
    misaligned_mask: np.ndarray | None = None  # depth pixels that an unconfirmed error displaces
    idle_search_count: int = 0  # consecutive local searches that changed nothing

    @property
    def correction_deg(self) -> float:
        """The angle of `rotation_vector`."""
        return float(np.degrees(np.linalg.norm(self.rotation_vector)))


@profile_stage("register")
def refine_extrinsics(
    frame: FilteredFrame,
    rgb: np.ndarray | None,
    views: Views,
    rgb_stamp: float | None = None,
    previous: ExtrinsicState | None = None,
) -> ExtrinsicState:
    """Correct the rotation between the cameras, for this frame's guide and for the dense outputs.

    `rgb` has the size of `views.output`. `previous` is the last result of the same stream.
    """
    if previous and previous.frame.rig != frame.rig:
        previous = None
    last_count = previous.frame.count if previous and previous.frame.stream is frame.stream else 0
    if previous and not last_count and np.abs(previous.rotation_vector).max() < SMALL_ERROR_RAD:
        previous = None  # only a large correction outlives a gap in the stream
    rotation = guide_rotation = previous.rotation_vector if previous else np.zeros(3)
    measurements, mask = previous.measurements if previous else (), None
    is_stationary = bool(previous and last_count and frame.is_stationary_since(previous.frame))
    is_pending = previous is not None and previous.misaligned_mask is not None
    is_due = frame.count > 1 and (
        frame.count <= INITIAL_FRAME_COUNT
        or frame.count // MEASUREMENT_INTERVAL > last_count // MEASUREMENT_INTERVAL
        or is_pending
    )
    is_settled = is_stationary and frame.stationary_count > STATIONARY_FRAME_COUNT
    idle_count = previous.idle_search_count if previous and last_count else 0
    is_predictable = frame.motion is not None and idle_count >= MAX_IDLE_SEARCH_COUNT
    observation, start = None, np.array([*rotation, 0, 0, 0, 0])
    if rgb is not None and not views.is_aligned and (is_due or not (is_settled or is_predictable)):
        observation = observe_edges(frame, rgb, rgb_stamp, views.sensor, views.output, views.pose)
    if observation:
        start = search_locally(observation, start)
        guide_rotation = start[:3]
        is_idle = frame.motion is not None and (guide_rotation == rotation).all()
        idle_count = idle_count + 1 if is_idle else 0
    if observation and is_due:
        # A roll has local optima, so the first fits are all checked by the slow global search.
        may_search = is_pending or frame.count <= 8 or frame.count // MEASUREMENT_INTERVAL % 4 == 0
        threshold = 1 if len(measurements) < MIN_MEASUREMENT_COUNT else GOOD_FITNESS
        if measurement := measure_frame(observation, start, threshold if may_search else 0):
            jumps = (measurement.correction - last.correction for last in measurements[-1:])
            if any(np.linalg.norm(jump[:3]) > MAX_JUMP_RAD for jump in jumps):
                measurements = ()  # a camera was knocked
            measurements = (*measurements[1 - WINDOW_SIZE :], measurement)
            update = fuse_measurements(measurements, free_rotation=False).correction[:3] - rotation
            if len(measurements) < MIN_MEASUREMENT_COUNT and np.abs(update).max() > SMALL_ERROR_RAD:
                mask = find_displaced_pixels(frame.filtered, views.sensor, update)
            elif np.abs(update).max() * views.output.fx > MIN_UPDATE_PX * (3 if is_settled else 1):
                rotation = rotation + update
    if previous and is_stationary and rotation is not previous.rotation_vector:
        guide_rotation = rotation  # the fused estimate supersedes the mean
    elif previous and is_stationary:
        gain = 0 if is_settled else 1 / frame.stationary_count
        guide_rotation = previous.guide_rotation + gain * (guide_rotation - previous.guide_rotation)
    motion = frame.extrapolate_motion(rgb_stamp)
    guide = _convert_to_rotation_matrix(guide_rotation) @ views.pose
    guide = guide if motion is None else guide @ motion
    if rotation.any():
        pose = _convert_to_rotation_matrix(rotation) @ views.pose
        views = replace(views, pose=pose.astype(np.float32))
    return ExtrinsicState(
        frame, views, motion, rotation, guide_rotation, guide, measurements, mask, idle_count
    )


def observe_edges(
    frame: FilteredFrame,
    rgb: np.ndarray,
    rgb_stamp: float | None,
    sensor: Camera,
    camera: Camera,
    pose: np.ndarray,
    max_count: int = MAX_EDGE_COUNT,
) -> EdgeObservation | None:
    """Sample the depth edges that `camera` sees, or return None if there are too few.

    `sensor` describes `frame`, and `camera` describes `rgb`. `pose` is the 3x4 extrinsics.
    """
    depth = frame.filtered
    # A flying pixel locates an edge best, so its neighbours are left out.
    is_edge = depth.get_step_mask(MIN_RELATIVE_STEP) & depth.valid
    is_edge &= ((depth.classes == FLYING) | ~depth.mixed_mask) & ~get_border_mask(is_edge.shape)
    indices, rays = is_edge.ravel().nonzero()[0], sensor.rays.reshape(2, -1)
    indices = indices[:: len(indices) // (5 * max_count) + 1].copy()
    geometry = np.array(pose, np.float32, order="C"), camera.lens, camera.size
    indices = _select_visible_edges(indices, depth.nearest.ravel(), rays, *geometry)
    if len(indices) < MIN_EDGE_COUNT:
        return None
    indices = indices[:: -(-len(indices) // max_count)].copy()
    amplitude = np.zeros(0, np.float32) if depth.amplitude is None else depth.amplitude.ravel()
    points, sharpness = _locate_edges(indices, sensor.width, depth.filled.ravel(), amplitude, rays)
    order, stamp = (-sharpness).argsort(), frame.stamp or 0.0
    motion, later = frame.extrapolate_motion(rgb_stamp), frame.extrapolate_motion(stamp + 0.01)
    velocity = np.zeros((4, 4)) if later is None else (later - IDENTITY) / 0.01
    speed_error = 0 if frame.stationary_count else DEFAULT_SPEED_RAD_S
    if motion is not None and frame.change is not None:  # an erratic ego-motion is less certain
        change = np.linalg.norm(frame.change - IDENTITY) / frame.interval
        speed_error = float(0.015 * np.linalg.norm(velocity) + 0.05 * change)
    return EdgeObservation(
        points.take(order, 2),
        sharpness[order] ** 12,
        np.ascontiguousarray(rgb),
        camera,
        np.concatenate([pose, IDENTITY[3:]]),
        IDENTITY if motion is None else motion,
        velocity,
        resolution=max(1 / sensor.fx, 1.5 / camera.fx, MIN_RESOLUTION_RAD),
        timing_error=0 if rgb_stamp is None else speed_error * abs(rgb_stamp - stamp),
    )


def search_locally(observation: EdgeObservation, correction: np.ndarray) -> np.ndarray:
    """Return `correction` plus the pitch and yaw, below 25 mrad, that fit significantly better."""
    edges, radius = observation.project_edges(correction), observation.resolution / 2
    weights = np.sqrt(np.sqrt(observation.weights[:MAX_EDGE_COUNT]), dtype=np.float32)

    def score(grid: np.ndarray, max_count: int = MAX_EDGE_COUNT) -> np.ndarray:
        return _score_rotations(observation, edges, radius, LOCAL_STEP_RAD * grid, max_count)

    scores = score(_COARSE_GRID, COARSE_EDGE_COUNT) @ weights[:COARSE_EDGE_COUNT]
    grid = _COARSE_GRID[(scores * _compute_preference(_COARSE_GRID)).argmax()] + _FINE_GRID
    scores = cv2.GaussianBlur((score(grid) @ weights).reshape(7, 7), (3, 3), 0.7)
    inner_scores = np.where(get_border_mask((7, 7)), -1, scores).ravel()
    index = int((inner_scores * _compute_preference(grid)).argmax())
    (row, column), best, correction = divmod(index, 7), grid[index], correction.copy()
    if np.abs(best).max() >= LOCAL_STEP_COUNT:
        return correction
    both, *others = score(best * np.array([[1, 1, 0], [0, 1, 0], [1, 0, 0]]))
    lines = scores[row - 1 : row + 2, column], scores[row, column - 1 : column + 2]
    for axis, (before, peak, after) in enumerate(line.tolist() for line in lines):
        gains = (both - others[axis]) * weights  # a paired z-test against no such rotation
        total = float(gains.sum())
        if total > MIN_Z_SCORE * max(float(gains @ gains) - total**2 / len(gains), 0) ** 0.5:
            vertex = (after - before) / max(4 * peak - 2 * (before + after), 1e-9)  # of a parabola
            correction[axis] += LOCAL_STEP_RAD * (best[axis] + min(max(vertex, -1), 1))
    return correction


def search_globally(observation: EdgeObservation) -> np.ndarray:
    """Return the correction whose rotation, up to 5.7 degrees about each axis, fits best."""
    edges, grid = observation.project_edges(np.zeros(7)), GLOBAL_STEP_RAD * _GLOBAL_GRID
    scores = _score_rotations(observation, edges, 0.7 * GLOBAL_STEP_RAD, grid, COARSE_EDGE_COUNT)
    best = scores.mean(1).argmax()
    return search_locally(observation, np.append(grid[best], np.zeros(4)))


def measure_frame(
    observation: EdgeObservation, start: np.ndarray, search_threshold: float
) -> Measurement | None:
    """Fit a frame from `start`, and globally if its fitness is below `search_threshold`."""
    local = fit_frame(observation, start)
    fitness = local.fitness if local else 0
    if fitness >= search_threshold:
        return local
    found = fit_frame(observation, search_globally(observation))
    return found if found and found.fitness > 1.1 * fitness else local


def fit_frame(observation: EdgeObservation, correction: np.ndarray) -> Measurement | None:
    """Run point-to-line ICP from `correction`. Return None if the edges do not match colour."""
    pixel_size = observation.resolution * observation.camera.fx
    # Two nuisance parameters follow the 7: a sensor dilates objects, and bright ones more.
    damping = np.diag([*(SYSTEMATIC_ERROR / WIDE_PRIOR) ** 2, 0.02, 0.02])
    step_damping = np.diag([0, 0, 0, *(SYSTEMATIC_ERROR / STEP_PRIOR) ** 2, 0, 0])
    for _ in range(4):
        centres, normals, jacobian = edges = observation.project_edges(correction)
        residuals, quality, polarity = _find_correspondences(
            observation.rgb, centres, normals * np.float32(pixel_size)
        )
        if quality.sum() < MIN_EDGE_COUNT / 2:
            return None
        quality = quality * observation.weights
        jacobian = np.einsum("an,apn->np", normals, jacobian) / pixel_size
        jacobian, step = np.c_[jacobian, np.ones_like(polarity), polarity], np.zeros(9)
        for scale in CAUCHY_SCALES:  # iteratively reweighted least squares
            weights = quality / (1 + ((residuals - jacobian @ step) / scale) ** 2)
            weighted = jacobian.T * weights / weights.sum()
            hessian, gradient = weighted @ jacobian + damping, weighted @ residuals
            step = np.linalg.solve(hessian + step_damping, gradient)
        start, correction = correction, correction + step[:7]
        if np.abs(step[:3]).max() < 0.3 * observation.resolution:
            break
    grid = step[:3] + 2 * observation.resolution * _NEIGHBOUR_GRID
    scores = _score_rotations(observation, edges, observation.resolution / 2, grid, len(quality))
    scores = scores @ observation.weights
    inliers = quality @ (np.abs(residuals - jacobian @ step) < INLIER_RADIUS)
    fitness = inliers / observation.weights.sum() * (1 - np.median(scores[1:]) / (scores[0] + 1e-9))
    if not fitness >= MIN_FITNESS:
        return None
    covariance = np.linalg.inv(hessian)
    information = (np.linalg.inv(covariance[:7, :7]) - damping[:7, :7]) / SYSTEMATIC_ERROR**2
    information *= min(2 * weights.sum() / quality.sum(), 1) ** 2  # less for scattered residuals
    weight = 1 / (1 + (observation.timing_error / SYSTEMATIC_ERROR / observation.resolution) ** 2)
    return Measurement(start + covariance[:7] @ gradient, information, weight, fitness)


def fuse_measurements(
    measurements: Sequence[Measurement], *, free_rotation: bool
) -> ExtrinsicEstimate:
    """Fuse one or more frames by robust least squares, under a spike-and-slab prior.

    A value has `NARROW_PRIOR` unless the data reject it. With `free_rotation`, the rotation always
    has `WIDE_PRIOR`.
    """
    corrections, informations, frame_weights, _ = map(np.array, zip(*measurements, strict=True))
    correction = np.median(corrections, axis=0)
    for _ in range(3):
        errors = corrections - correction
        distances = np.einsum("ki,kij,kj->k", errors, informations, errors)  # Mahalanobis, squared
        weights = 1 / (1 / frame_weights + (distances / 10) ** 2)
        # Averaged, not summed: frames of one scene share their systematic error.
        weighted = informations * (weights / (weights.sum() + 1))[:, None, None]
        information, vector = weighted.sum(0), np.einsum("kij,kj->i", weighted, corrections)
        covariance = np.linalg.inv(information + np.diag(WIDE_PRIOR**-2))
        correction = covariance @ vector
    unconstrained, sigma = correction, np.sqrt(covariance.diagonal())
    # Translation and time offset are tested first, since they are correlated with the rotation.
    is_free = np.abs(correction) > MIN_Z_SCORE * np.hypot(sigma, 0.001)
    is_free[:3] = True
    prior = np.where(is_free, WIDE_PRIOR, NUISANCE_PRIOR)
    constrained = np.linalg.inv(information + np.diag(prior**-2))
    correction, sigma[:3] = constrained @ vector, np.sqrt(constrained.diagonal()[:3])
    if not free_rotation:
        is_large = np.abs(correction) > MIN_Z_SCORE * np.hypot(sigma, NARROW_PRIOR)
        prior = np.where([*is_large[:3], *is_free[3:]], WIDE_PRIOR, NARROW_PRIOR)
        correction = np.linalg.solve(information + np.diag(prior**-2), vector)
    return ExtrinsicEstimate(correction * is_free, sigma, unconstrained, covariance)


def find_displaced_pixels(depth: DepthFrame, sensor: Camera, rotation: np.ndarray) -> np.ndarray:
    """Mask the pixels that are nearer to a depth edge than the rotation vector displaces them."""
    (x, y), (pitch, yaw, roll) = sensor.rays, rotation
    is_smooth = ~depth.get_step_mask(MIN_RELATIVE_STEP)
    distances = cv2.distanceTransform(is_smooth.view(np.uint8), cv2.DIST_L2, 3)
    return np.asarray(distances + 0.5 < sensor.fx * np.hypot(yaw - roll * y, roll * x - pitch))


def _compute_preference(grid: np.ndarray) -> np.ndarray:
    """Return a weight that prefers small rotations, since all along the edges score alike."""
    return np.asarray(1 - 0.05 / LOCAL_STEP_COUNT * np.hypot(grid[:, 0], grid[:, 1]))


def _convert_to_rotation_matrix(rotation_vector: np.ndarray) -> np.ndarray:
    return convert_twist_to_matrix(np.concatenate([rotation_vector, (0, 0, 0)]))[:3, :3]


def _find_correspondences(
    rgb: np.ndarray, centres: np.ndarray, normals: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Search a colour edge along each normal, whose length is one depth pixel.

    Returns its offset in depth pixels, its quality in [0, 1], and its polarity in [-1, 1], which is
    positive if the near side is brighter.
    """
    steps = np.linspace(-SEARCH_RADIUS, SEARCH_RADIUS, 18, dtype=np.float32)
    us, vs = centres[..., None] + normals[..., None] * steps
    lines = cv2.remap(rgb, us, vs, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).astype("f4")
    ones, midpoints = np.ones(3, np.float32), (steps[1:] + steps[:-1]) / 2
    contrast = np.abs(np.diff(lines, axis=1)) @ ones
    weights = np.square(np.square(contrast)) + 1e-6  # a soft argmax
    weights /= weights.sum(1, keepdims=True)
    offsets, peak = weights @ midpoints, contrast.max(1)
    quality = peak / (peak + 15) / (1 + (weights @ midpoints**2 - offsets**2) / 0.05)
    near, far = (lines[:, end] @ ones + 15 for end in (0, -1))
    return offsets, quality, (near - far) / (near + far)


def _score_rotations(
    observation: EdgeObservation,
    edges: tuple[np.ndarray, ...],
    radius: float,
    grid: np.ndarray,
    max_count: int,
) -> np.ndarray:
    """Return the contrast in [0, 1) over `radius` rad to each side, by rotation vector and edge."""
    (centres, normals, jacobian), rgb = edges, observation.rgb
    # Overlapping 4-byte words, so that one read gives a pixel's three channels.
    words: np.ndarray = np.ndarray(rgb.size // 3 - 1, "<u4", rgb.data, 0, (3,))
    words.flags.writeable = False  # like a message's pixels, so that one compilation serves both
    offsets, grid = normals * np.float32(radius * observation.camera.fx), grid.astype(np.float32)
    return _compute_contrasts(words, (*rgb.shape[:2], max_count), centres, offsets, jacobian, grid)


@jit
def _select_visible_edges(
    indices: np.ndarray,
    depth: np.ndarray,
    rays: np.ndarray,
    pose: np.ndarray,
    lens: LensModel,
    size: tuple[int, int],
) -> np.ndarray:
    """Overwrite the flat `indices` with those well inside the colour image, and return them."""
    min_depth, margin, count = 0.0, 0.04 * lens.pinhole[0] - 0.5, 0
    for i in indices:  # a wrapped range is far too near, and its parallax would dominate
        min_depth += 0.15 * depth[i] / len(indices)
    for i in indices:
        x, y, z = transform_point(pose, rays[0, i] * depth[i], rays[1, i] * depth[i], depth[i])
        u, v = project_point(x, y, z, lens, lens.fisheye, lens.distorts)
        is_inside = margin < u < size[0] - 1 - margin and margin < v < size[1] - 1 - margin
        indices[count], count = i, count + (is_inside and depth[i] > min_depth)
    return indices[:count]


@jit
def _project_edges(
    points: np.ndarray, poses: np.ndarray, lens: LensModel
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """See `EdgeObservation.project_edges`. `poses` is the pose, and then its 7 perturbations."""
    count = points.shape[2]
    centres, normals = np.empty((2, count), np.float32), np.empty((2, count), np.float32)
    jacobian, zs = np.empty((2, 7, count), np.float32), np.empty(count, np.float32)
    for index in range(9):
        pose, (xs, ys, depths, _) = poses[index % 8], points[index // 8]
        pixels = centres if index == 0 else normals if index == 8 else jacobian[:, index - 1]
        us, vs = np.empty(count, np.float32), np.empty(count, np.float32)
        for i in range(count):
            us[i], vs[i], zs[i] = transform_point(pose, xs[i], ys[i], depths[i])
        project_points(us, vs, zs, lens)
        for i in range(count):
            u, v = (us[i], vs[i]) if us[i] > OUTSIDE else (OUTSIDE, OUTSIDE)
            if index:
                u, v = u - centres[0, i], v - centres[1, i]
                scale = float32(1000 if index < 8 else 1 / (np.sqrt(u * u + v * v) + 1e-9))
                u, v = scale * u, scale * v
            pixels[0, i], pixels[1, i] = u, v
    return centres, normals, jacobian


@jit
def _compute_contrasts(
    words: np.ndarray,
    shape: tuple[int, ...],
    centres: np.ndarray,
    offsets: np.ndarray,
    jacobian: np.ndarray,
    grid: np.ndarray,
) -> np.ndarray:
    height, width, max_count = shape
    count, du, dv = min(centres.shape[1], max_count), jacobian[0], jacobian[1]
    colours, scores = np.empty(2 * count, np.uint32), np.empty((len(grid), count), np.float32)
    right, bottom, half = float32(width - 2), float32(height - 1), float32(0.5)
    for index, (pitch, yaw, roll) in enumerate(grid):
        for i in range(count):
            x = centres[0, i] + pitch * du[0, i] + yaw * du[1, i] + roll * du[2, i] + half
            y = centres[1, i] + pitch * dv[0, i] + yaw * dv[1, i] + roll * dv[2, i] + half
            for side in range(2):
                sign = float32(2 * side - 1)
                u, v = x + sign * offsets[0, i], y + sign * offsets[1, i]
                u, v = (u if u > half else half), (v if v > half else half)  # also for NaN
                colours[side * count + i] = int32(min(v, bottom)) * width + int32(min(u, right))
        for i in range(2 * count):
            colours[i] = words[colours[i]]
        for i in range(count):
            near, far, contrast = colours[i], colours[count + i], float32(0)
            for shift in range(0, 24, 8):
                contrast += abs(float32(int32(near >> shift & 255) - int32(far >> shift & 255)))
            scores[index, i] = contrast / (contrast + float32(HALF_CONTRAST))
    return scores


@jit
def _locate_edges(
    indices: np.ndarray, width: int, depth: np.ndarray, amplitude: np.ndarray, rays: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `EdgeObservation.points` for flat pixel `indices`, and their sharpness.

    Sharpness is the range of inverse depth in 3x3 pixels over that in 5x5.
    """
    points, sharpness = np.ones((2, 4, len(indices)), np.float32), np.empty(len(indices))
    for column, i in enumerate(indices):
        near, far, lowest, highest = i, i, depth[i], depth[i]
        for dy in range(-2, 3):
            for dx in range(-2, 3):
                j = min(max(i + dy * width + dx, 0), len(depth) - 1)
                lowest, highest = min(lowest, depth[j]), max(highest, depth[j])
                if max(abs(dx), abs(dy)) < 2:
                    near = j if depth[j] < depth[near] else near
                    far = j if depth[j] > depth[far] else far
        sharpness[column] = (1 / depth[near] - 1 / depth[far]) / (1 / lowest - 1 / highest)
        # A flying pixel's depth is the mean of two surfaces, weighted by area times amplitude.
        ratio = max(depth[near] / depth[far], 0.4) ** 2
        if len(amplitude) and amplitude[near] > 0 and amplitude[far] > 0:
            ratio = min(max(amplitude[far] / amplitude[near], 0.1), 10)
        to_near, to_far = depth[i] - depth[near], depth[far] - depth[i]
        far_fraction = to_near / (to_near + to_far * ratio)
        gx, gy = depth[i + 1] - depth[i - 1], depth[i + width] - depth[i - width]
        length, points[:, 2, column] = 2 * np.sqrt(gx**2 + gy**2) + 1e-9, depth[near]
        for axis, ray in enumerate(rays):
            step = gx * (ray[i + 1] - ray[i - 1]) + gy * (ray[i + width] - ray[i - width])
            for end in range(2):
                offset = (end + 0.5 - far_fraction) * step / length
                points[end, axis, column] = depth[near] * (ray[i] + offset)
    return points, sharpness
