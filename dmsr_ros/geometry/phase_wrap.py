"""Find walls beyond a ToF camera's unambiguous range R, which it reports at their range minus R.

A weak return alone proves nothing, because a near black object has one too. So a surface counts as
wrapped only if it is large, its amplitude hardly falls with range, and adding R makes it a plane.
A `wall` is the 4-vector (m, R) of the plane m·p = 1, in metres.
"""

import math

import cv2
import numpy as np

from dmsr_ros.geometry.lens import cross_vectors
from dmsr_ros.utils.image_ops import dilate_image
from dmsr_ros.utils.jit import float32, jit, uint32

GRID_POINT_COUNT, MIN_INLIER_COUNT, MAX_WALL_COUNT = 500, 30, 3
MIN_WALL_FRACTION = 0.08  # of the image
MIN_RANGE_RATIO = 1.3  # between a wall's far and near samples, as reported
MAX_FALLOFF_EXPONENT = 1.5  # of amplitude with range. It is 3 on a real plane
MIN_WRAP_M, MAX_WRAP_M = 1.4, 20.0  # R at about 100 and 7.5 MHz
INLIER_TOLERANCE = 0.015  # fraction of the unwrapped range
MAX_LOG_AMPLITUDE_ERROR = 0.3
MIN_MATCH_FRACTION = 0.85  # of the samples within 10 sigmas of the wall
_BLOCK = np.ones((2, 2), np.uint8)
_TRIALS = np.random.default_rng(0).uniform(0, 0.7, (600, 3))  # as quantiles of amplitude


def find_wrapped_samples(depth: np.ndarray, amplitude: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Return the (h, w) mask of wrapped samples.

    `depth` is (h, w) metres, `amplitude` is linear in any unit, and `rays` is (2, h, w) x/z, y/z.
    """
    stride = max(1, round(math.sqrt(depth.size / GRID_POINT_COUNT)))
    grid = np.s_[..., stride // 2 :: stride, stride // 2 :: stride]
    points = _stack_points(depth[grid], amplitude[grid], rays[grid])
    min_count = max(MIN_WALL_FRACTION * points.shape[1], MIN_INLIER_COUNT)
    wrapped = np.zeros(depth.shape, bool)
    for _ in range(MAX_WALL_COUNT):
        ranks = (_TRIALS * np.isfinite(points[4]).sum()).astype(np.intp)
        triples = np.argsort(points[4]).take(ranks) if points.size else ranks[:0]
        wall, count = _search_wall(points, depth[grid].shape[1], triples)
        if count < min_count or not _is_wrapped(_refine_wall(points, wall), wall):
            break
        samples = _stack_points(depth, amplitude, rays)
        inliers = _refine_wall(samples[:, :: 1 + depth.size // 5000], wall)
        if not _is_wrapped(inliers, wall):
            break
        is_match = _match_wall(samples, inliers, wall, depth.shape)
        matches = samples[:, is_match.ravel()]
        if is_match.mean() < MIN_WALL_FRACTION or not _is_wrapped(matches[:, ::stride], wall):
            break
        wrapped |= is_match
        points[3:, is_match[grid].ravel()] = np.nan
    return wrapped


def _stack_points(depth: np.ndarray, amplitude: np.ndarray, rays: np.ndarray) -> np.ndarray:
    """Return (5, n) float32 unit direction, range and log amplitude, NaN for holes."""
    x, y = rays.reshape(2, -1)
    norm = np.sqrt(1 + x * x + y * y)
    with np.errstate(all="ignore"):
        log_amplitude = np.log(amplitude.ravel().astype(np.float32))
    ranges = depth.ravel() * norm
    is_hole = ~(np.isfinite(log_amplitude) & np.isfinite(ranges))
    ranges[is_hole] = log_amplitude[is_hole] = np.nan
    return np.array([x / norm, y / norm, 1 / norm, ranges, log_amplitude], np.float32)


def _compute_residuals(points: np.ndarray, wall: np.ndarray) -> np.ndarray:
    return np.asarray(points[3] + wall[3] - 1 / np.fmax(wall[:3] @ points[:3], 1e-6))


def _refine_wall(points: np.ndarray, wall: np.ndarray) -> np.ndarray:
    """Improve `wall` in place by Gauss-Newton on the range residuals, and return its inliers."""
    for _ in range(3):
        residuals = _compute_residuals(points, wall)
        is_inlier = np.abs(residuals) < INLIER_TOLERANCE * (points[3] + wall[3])
        if not is_inlier.any():
            break
        is_inlier &= points[4] < np.median(points[4, is_inlier]) + 1  # not a bright object
        directions = points[:3, is_inlier]
        jacobian = np.insert(directions / (wall[:3] @ directions) ** 2, 3, 1, axis=0)
        wall -= np.linalg.lstsq(jacobian.T, residuals[is_inlier], None)[0]
    return points.compress(is_inlier, 1)


def _is_wrapped(inliers: np.ndarray, wall: np.ndarray) -> bool:
    if inliers.shape[1] < MIN_INLIER_COUNT:
        return False
    near, far = np.percentile(inliers[3], [10, 90])
    if not (MIN_WRAP_M < wall[3] < MAX_WRAP_M and MIN_RANGE_RATIO * near < far < wall[3]):
        return False
    return bool(-np.polyfit(np.log(inliers[3]), inliers[4], 1)[0] < MAX_FALLOFF_EXPONENT)


def _match_wall(
    samples: np.ndarray, inliers: np.ndarray, wall: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """Return which `samples` agree with `wall` in range, and with its `inliers` in amplitude."""
    # Log amplitude is linear in the angles of incidence and off axis, by trimmed least squares.
    basis = np.array([wall[:3], [0, 0, 1]])
    terms = np.insert(basis @ inliers[:3], 2, 1, axis=0).T
    weights = np.array([0, 0, np.median(inliers[4])])
    for _ in range(4):
        errors = np.abs(terms @ weights - inliers[4])
        is_kept = errors <= 2 * np.median(errors)
        weights = np.linalg.lstsq(terms[is_kept], inliers[4, is_kept], 1e-4)[0]
    expected = weights[:2] @ basis @ samples[:3] + weights[2]
    # The noise comes from differences between neighbours, which a wrong fit does not inflate.
    errors = _compute_residuals(samples, wall) * np.exp((expected - np.median(inliers[4])) / 2)
    is_match = np.abs(samples[4] - expected) < MAX_LOG_AMPLITUDE_ERROR
    differences = np.abs(np.diff(errors)[is_match[1:] & is_match[:-1]])
    errors /= np.median(np.append(differences, 0)) + 0.001 * wall[3]
    near_count = np.count_nonzero(is_match & (np.abs(errors) < 10))
    errors, is_match = errors.reshape(shape), (is_match & (np.abs(errors) < 4.5)).reshape(shape)
    # An object of the wall's amplitude may hide in each sample's noise, but not in a 5x5 mean.
    is_object = np.abs(cv2.blur(np.where(is_match, errors, 0), (5, 5))) > 0.9
    is_match &= ~dilate_image(is_object, 5)
    if is_match.sum() <= MIN_MATCH_FRACTION * near_count:
        return np.zeros(shape, bool)  # a real curved surface, which touches the fit in part
    # Add the wall's outliers and its dim border: weak samples that are in no 2x2 block of others.
    others = (np.isfinite(errors) & ~is_match).view(np.uint8)
    blocks = cv2.dilate(cv2.erode(others, _BLOCK, anchor=(0, 0)), _BLOCK, anchor=(1, 1))
    is_weak = (samples[4] - expected < 2 * MAX_LOG_AMPLITUDE_ERROR).reshape(shape)
    is_outlier = is_weak & (np.abs(errors) < 10) & (blocks == 0) & dilate_image(is_match, 5)
    return np.asarray(is_match | is_outlier)


@jit
def _search_wall(points: np.ndarray, width: int, triples: np.ndarray) -> tuple[np.ndarray, int]:
    """RANSAC over R and planes through `triples` of the grid. Return the best, and its support."""
    xs, ys, zs, ranges, levels = points[0], points[1], points[2], points[3], points[4]
    best, best_count, is_inlier = np.zeros(4), 0, np.zeros(len(ranges), np.uint8)
    for i, j, k in triples:
        if not ranges[j] > MIN_RANGE_RATIO * ranges[i]:
            continue
        max_falloff = MAX_FALLOFF_EXPONENT * math.log(ranges[j] / ranges[i])
        slope = (levels[j] - levels[i]) / (ranges[j] - ranges[i])
        intercept = levels[i] - slope * ranges[i]
        is_consistent = abs(intercept + slope * ranges[k] - levels[k]) < 0.15
        if not (is_consistent and 0 < levels[i] - levels[j] < max_falloff):
            continue
        a, b, c = (xs[i], ys[i], zs[i]), (xs[j], ys[j], zs[j]), (xs[k], ys[k], zs[k])
        bc, ca, ab = cross_vectors(b, c), cross_vectors(c, a), cross_vectors(a, b)  # Cramer's rule
        determinant, wrap = a[0] * bc[0] + a[1] * bc[1] + a[2] * bc[2], ranges[j]
        while wrap < MAX_WRAP_M:
            wrap = float32(max(1.2 * wrap, MIN_WRAP_M))
            u, v, w = ranges[i] + wrap, ranges[j] + wrap, ranges[k] + wrap
            x = (bc[0] / u + ca[0] / v + ab[0] / w) / determinant
            y = (bc[1] / u + ca[1] / v + ab[1] / w) / determinant
            z = (bc[2] / u + ca[2] / v + ab[2] / w) / determinant
            for n in range(len(ranges)):
                error = (ranges[n] + wrap) * (x * xs[n] + y * ys[n] + z * zs[n]) - float32(1)
                is_match = abs(intercept + slope * ranges[n] - levels[n]) < float32(0.25)
                is_inlier[n] = is_match & (abs(error) * v < float32(0.06) * ranges[j])
            # Only an area counts: a wrong hypothesis meets real surfaces along curves.
            count = 0
            for n in range(len(ranges) - width):
                count += is_inlier[n] & is_inlier[n + 1] & is_inlier[uint32(n + width)]
            if count > best_count:
                best[0], best[1], best[2], best[3], best_count = x, y, z, wrap, count
    return best, best_count
