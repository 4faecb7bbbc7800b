"""Ego-motion between two depth frames, by projective point-to-plane ICP.

Directions that the planes do not constrain, such as a slide along a wall, keep the initial guess.
A motion is a 4x4 matrix in metres, from the current frame's points to the previous frame's.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.lens import LensModel, Vector, cross_vectors, project_point, transform_point
from dmsr_ros.geometry.rig import convert_matrix_to_twist, convert_twist_to_matrix
from dmsr_ros.utils.jit import float32, jit, jit_inline

IDENTITY = np.eye(4)
TARGET_POINT_COUNT, MIN_POINT_COUNT = 700, 30
MAX_CURVATURE = 0.04  # relative second difference of inverse depth on a noisy plane
BLURRED_NOISE_GAIN = 0.5  # noise in the difference of two blurred frames, over one frame's
MAX_ITERATIONS = 10
MAX_COST = 4.0  # of one point, also if it has no match
MIN_CHI_SQUARED = 30  # with 6 degrees of freedom, noise alone rarely gives a larger step
# These three are in radians, or in fractions of the scene's depth.
PRIOR_SIGMA, MIN_DISPLACEMENT, MIN_ODOMETRY_DISPLACEMENT = 0.01, 0.001, 0.004


class _Alignment(NamedTuple):
    """How well one motion moves the planar points onto the previous frame."""

    motion: np.ndarray
    residuals: np.ndarray  # each point's depth behind that frame in sigmas, or NaN
    match_count: int  # of finite residuals
    cost: float  # mean truncated Cauchy loss
    displacement: float  # mean distance that the points move, relative to their depth


def estimate_ego_motion(
    inverse: np.ndarray,
    noise: np.ndarray,
    previous_inverse: np.ndarray,
    camera: Camera,
    odometry: np.ndarray | None,
    predicted: np.ndarray,
) -> np.ndarray | None:
    """Return the motion, or None at a standstill. With too few planar points, `odometry`.

    The inverse depths are (h, w) in 1/m with NaN holes, and `noise` is relative, per sample.
    ICP starts from the first of `odometry`, identity and `predicted` that fits nearly best.
    """
    inverse, previous = (cv2.GaussianBlur(x, (3, 3), 1.5) for x in (inverse, previous_inverse))
    stride = max(1, round((inverse.size / TARGET_POINT_COUNT) ** 0.5))
    radius = max(2, round(camera.fx / 50))
    points, jacobian = _sample_planes(inverse, noise, camera.rays, stride, radius)
    if len(points) < MIN_POINT_COUNT:
        return odometry

    def align_points(motion: np.ndarray) -> _Alignment:
        matrix = np.array(motion, np.float32, order="C")
        return _Alignment(motion, *_compute_residuals(points, matrix, previous, camera.lens))

    guesses = [align_points(IDENTITY)]
    if predicted is not IDENTITY:
        guesses.append(align_points(predicted))
    if odometry is not None:
        guess = align_points(odometry)
        guesses = [guess, *guesses] if guess.displacement > MIN_ODOMETRY_DISPLACEMENT else guesses
    max_cost = 1.25 * min(guess.cost for guess in guesses)
    alignment = next(guess for guess in guesses if guess.cost <= max_cost)
    for _ in range(MAX_ITERATIONS):
        if alignment.match_count < MIN_POINT_COUNT:
            break
        median = float(np.sort(np.abs(alignment.residuals))[alignment.match_count // 2])
        hessian, gradient = _build_normal_equations(points, jacobian, alignment.residuals, median)
        step = np.linalg.solve(hessian, gradient)  # damped Gauss-Newton
        if not step @ gradient > MIN_CHI_SQUARED:
            break
        alignment = align_points(alignment.motion @ convert_twist_to_matrix(-step))
    return alignment.motion if alignment.displacement > MIN_DISPLACEMENT else None


def scale_motion(motion: np.ndarray, factor: float) -> np.ndarray:
    """Return a small 4x4 `motion` with its rotation vector and translation times `factor`."""
    return convert_twist_to_matrix(factor * convert_matrix_to_twist(motion))


@jit
def _sample_planes(
    inverse: np.ndarray, noise: np.ndarray, rays: np.ndarray, stride: int, radius: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return (n, 4) x, y, z and relative noise of planar samples, and their (n, 6) Jacobian."""
    (height, width), count = inverse.shape, 0
    capacity = (height // stride + 1) * (width // stride + 1)
    points = np.empty((capacity, 4), np.float32)
    jacobian = np.empty((capacity, 6), np.float32)
    for y in range(radius, height - radius, stride):
        for x in range(radius, width - radius, stride):
            centre = inverse[y, x]
            curvature = abs(inverse[y, x - radius] + inverse[y, x + radius] - 2 * centre)
            curvature += abs(inverse[y - radius, x] + inverse[y + radius, x] - 2 * centre)
            if not curvature < MAX_CURVATURE * centre:
                continue
            point = rays[0, y, x] / centre, rays[1, y, x] / centre, float32(1) / centre
            normal = cross_vectors(
                _get_tangent(inverse, rays, y, x, 0, radius),
                _get_tangent(inverse, rays, y, x, radius, 0),
            )
            sigma, moment = BLURRED_NOISE_GAIN * noise[y, x], cross_vectors(point, normal)
            scale = sigma * (normal[0] * point[0] + normal[1] * point[1] + normal[2] * point[2])
            for axis in range(3):
                points[count, axis] = point[axis]
                jacobian[count, axis] = moment[axis] / scale
                jacobian[count, 3 + axis] = normal[axis] / scale
            points[count, 3], count = sigma, count + 1
    return points[:count], jacobian[:count]


@jit_inline
def _get_tangent(inverse: np.ndarray, rays: np.ndarray, y: int, x: int, dy: int, dx: int) -> Vector:
    """Return the central difference of the points at `dy`, `dx` to each side."""
    after, before = float32(1) / inverse[y + dy, x + dx], float32(1) / inverse[y - dy, x - dx]
    return (
        rays[0, y + dy, x + dx] * after - rays[0, y - dy, x - dx] * before,
        rays[1, y + dy, x + dx] * after - rays[1, y - dy, x - dx] * before,
        after - before,
    )


@jit
def _compute_residuals(
    points: np.ndarray, motion: np.ndarray, previous: np.ndarray, lens: LensModel
) -> tuple[np.ndarray, int, float, float]:
    """Return the fields of `_Alignment` after `motion`, by bilinear lookup in `previous`."""
    residuals, (height, width) = np.empty(len(points), np.float32), previous.shape
    match_count, cost, displacement = 0, 0.0, 0.0
    for i in range(len(points)):
        x0, y0, z0, sigma = points[i, 0], points[i, 1], points[i, 2], points[i, 3]
        x, y, z = transform_point(motion, x0, y0, z0)
        displacement += math.sqrt((x - x0) ** 2 + (y - y0) ** 2 + (z - z0) ** 2) / z0
        u, v = project_point(x, y, z, lens, lens.fisheye, lens.distorts)
        residual = math.nan
        if 0 <= u < width - 1 and 0 <= v < height - 1:
            row, column = int(v), int(u)
            a, b = previous[row, column], previous[row, column + 1]
            c, d = previous[row + 1, column], previous[row + 1, column + 1]
            upper, lower = a + (u - column) * (b - a), c + (u - column) * (d - c)
            residual = (z * (upper + (v - row) * (lower - upper)) - 1) / sigma
        is_match = abs(residual) < math.inf
        residuals[i], match_count = residual, match_count + is_match
        cost += min(math.log(1 + residual * residual), MAX_COST) if is_match else MAX_COST
    return residuals, match_count, cost / len(points), displacement / len(points)


@jit
def _build_normal_equations(
    points: np.ndarray, jacobian: np.ndarray, residuals: np.ndarray, median_residual: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the damped Hessian and the gradient. Cauchy weights suppress moving objects."""
    hessian, gradient, depth_sum = np.zeros((6, 6)), np.zeros(6), 0.0
    for i in range(len(points)):
        depth_sum += points[i, 2]
        if abs(residuals[i]) < math.inf:
            weight = 1 / (1 + (residuals[i] / (1.5 + 2 * median_residual)) ** 2)
            for row in range(6):
                weighted = weight * jacobian[i, row]
                gradient[row] += weighted * residuals[i]
                for column in range(6):
                    hessian[row, column] += weighted * jacobian[i, column]
    for axis in range(3):
        hessian[axis, axis] += PRIOR_SIGMA**-2
        hessian[3 + axis, 3 + axis] += (PRIOR_SIGMA * depth_sum / len(points)) ** -2
    return hessian, gradient
