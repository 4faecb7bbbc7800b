"""Camera resectioning: the intrinsics and pose of the camera that produced a cloud.

Each point lies on its pixel's ray whatever its range noise, so one frame determines the lens to a
small fraction of a pixel. Drivers differ in axes, origin and memory order, so those are fitted too.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, convert_twist_to_matrix
from dmsr_ros.geometry.validation import check_pinhole
from dmsr_ros.utils.errors import InputError

EXACT_ERROR_PX = 0.002  # a fit this close needs no richer distortion model
MAX_FIXED_ORIGIN_ERROR_PX = 0.2  # a fit this close needs no free pose
DIVERGED_ERROR_PX = 2.0
CAUCHY_SCALE_PX = 1.0
DAMPING = 1e-11  # the coefficients of a rational model are nearly collinear
OUTLIER_FRACTION = 0.05
MAX_ITERATIONS = 20
_MODELS = ((0, False), (5, False), (4, True), (8, False))  # coefficient count, and fisheye


class PixelOrder(NamedTuple):
    """The memory order of a cloud's points. `size` is always the image's (width, height)."""

    column_major: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def arrange_values(self, values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Return one value per point as a (height, width) image."""
        image = values.reshape(size).T if self.column_major else values.reshape(size[::-1])
        return np.ascontiguousarray(image[:: 1 - 2 * self.flip_y, :: 1 - 2 * self.flip_x])

    def get_pixels(self, indices: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Return the (n, 2) columns and rows of points, from their indices."""
        pixels = np.unravel_index(indices, size, "C" if self.column_major else "F")
        flipped = np.subtract(size, 1) - np.transpose(pixels)
        return np.where((self.flip_x, self.flip_y), flipped, np.transpose(pixels)).astype(float)


@dataclass(frozen=True)
class FittedLens:
    camera: Camera
    order: PixelOrder | None  # None if only projection gives a point's pixel
    pose: Pose = Pose()  # noqa: RUF009 - from the cloud's frame to the optical one, in its unit

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the (n, 2) columns and rows of (n, 3) points in the cloud's frame."""
        matrix = self.pose.matrix
        return self.camera.project_points(matrix[:3, :3] @ points.T + matrix[:3, 3:]).T

    def compute_reprojection_error(self, points: np.ndarray, indices: np.ndarray | None) -> float:
        """Return the 95th percentile in pixels: without `indices`, to the nearest pixel centre."""
        projected = self.project_points(points)
        if indices is None or self.order is None:
            pixels = np.clip(np.rint(projected), 0, np.subtract(self.camera.size, 1))
        else:
            pixels = self.order.get_pixels(indices, self.camera.size)
        errors = np.sort(np.nan_to_num(np.hypot(*(projected - pixels).T), nan=np.inf))
        return float(errors[round((1 - OUTLIER_FRACTION) * (len(errors) - 1))])


def fit_lens(
    points: np.ndarray, indices: np.ndarray, raster_size: tuple[int, int], is_optical: bool
) -> FittedLens | None:
    """Return the simplest plausible lens for (n, 3) points with these indices in a raster, if any.

    `raster_size` is (points per row, rows) in memory. `is_optical` states that y points down, so
    that a raster which appears upside down is reversed in memory, and not a rolled camera.
    """
    best, best_error = None, np.inf
    for is_pose_free in False, True:
        with suppress(np.linalg.LinAlgError):
            for lens in _fit_models(points, indices, raster_size, is_optical, is_pose_free):
                if (error := lens.compute_reprojection_error(points, indices)) < best_error / 2:
                    best, best_error = lens, error
                if best_error < EXACT_ERROR_PX:
                    break
        if best_error < MAX_FIXED_ORIGIN_ERROR_PX:
            break
    return best


def fit_grid(points: np.ndarray, size: tuple[int, int]) -> FittedLens | None:
    """Return the pinhole whose pixel grid fits row-major (n, 3) points with omissions, if any."""
    rays = points[:, :2] / points[:, 2:]
    steps = np.diff(rays, axis=0)
    is_new_row = steps[:, 0] < 0
    dx, dy = steps[~is_new_row, 0], steps[is_new_row, 1]
    if not (len(dx) and len(dy) and min(np.median(dx), np.median(dy)) > 0):
        return None
    fx, cx = _fit_grid_axis(rays[:, 0], np.median(dx), size[0])
    fy, cy = _fit_grid_axis(rays[:, 1], np.median(dy), size[1])
    with suppress(InputError):
        check_pinhole(camera := Camera(*size, fx, fy, cx, cy))
        return FittedLens(camera, PixelOrder())
    return None


def _fit_grid_axis(rays: np.ndarray, step: float, pixel_count: int) -> tuple[float, float]:
    """Return the focal length, and the most central of the possible principal points."""
    rays = np.sort(rays)
    # Rounded per step, since an error in `step` would accumulate across the image.
    indices = np.append(0, np.cumsum(np.rint(np.diff(rays) / step)))
    focal, centre = np.polyfit(rays, indices, 1)
    shift = np.clip(round(pixel_count / 2 - centre), 0, max(pixel_count - 1 - indices[-1], 0))
    return float(focal), float(centre + shift)


def _fit_models(
    points: np.ndarray,
    indices: np.ndarray,
    raster_size: tuple[int, int],
    is_optical: bool,
    is_pose_free: bool,
) -> Iterator[FittedLens]:
    estimate_pose = _estimate_pose_dlt if is_pose_free else _estimate_axis_permutation
    pose = estimate_pose(points, PixelOrder().get_pixels(indices, raster_size))
    order, pose = _choose_order(pose, is_optical, is_pose_free)
    size = (raster_size[1], raster_size[0]) if order.column_major else raster_size
    points, pixels = points @ pose[:3, :3].T + pose[:3, 3], order.get_pixels(indices, size)
    in_front = points[:, 2] > 0
    for count, fisheye in _MODELS if in_front.mean() >= 1 - OUTLIER_FRACTION else ():
        if len(points) < 4 + count + 6 * is_pose_free:  # two equations for each parameter
            continue
        with suppress(InputError, np.linalg.LinAlgError):
            values = _refine_model(points[in_front], pixels[in_front], count, fisheye, is_pose_free)
            fx, fy, cx, cy, *distortion = values[6:].tolist()
            check_pinhole(camera := Camera(*size, fx, fy, cx, cy, tuple(distortion), fisheye))
            refined_pose = Pose.from_matrix(convert_twist_to_matrix(values[:6]) @ pose)
            yield FittedLens(camera, order, refined_pose)


def _choose_order(
    pose: np.ndarray, is_optical: bool, is_pose_free: bool
) -> tuple[PixelOrder, np.ndarray]:
    """Return the order that makes the image upright by REP 103, and the 4x4 pose in that order."""
    down_axis = (0, 1, 0) if abs(pose[2, 2]) > 0.7 else (0, 0, -1)
    candidates = []
    for order in map(PixelOrder._make, product((False, True), repeat=3)):
        matrix = pose[[1, 0, 2, 3]] if order.column_major else pose
        matrix = matrix * np.c_[[1 - 2 * order.flip_x, 1 - 2 * order.flip_y, 1, 1]]
        score = matrix[1, :3] @ down_axis
        if order == PixelOrder() and not is_optical and (is_pose_free or score < -0.7):
            score = np.inf  # the camera may really be rolled in this frame
        if np.linalg.det(matrix) > 0:
            candidates.append((score, order, matrix))
    if not candidates:
        raise np.linalg.LinAlgError("the pose is singular")
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _estimate_axis_permutation(points: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return 4x4: which of the cloud's axes, with which signs, are right, down and forward."""
    directions = points / np.linalg.norm(points, axis=1, keepdims=True)
    design = np.c_[pixels - pixels.mean(0), np.ones(len(pixels))]
    gradients = np.linalg.lstsq(design, directions, rcond=None)[0]
    matrix, free_axes = np.diag([0, 0, 0, 1.0]), [0, 1, 2]
    for row in 2, 0, 1:
        axis = free_axes.pop(int(np.abs(gradients[row, free_axes]).argmax()))
        matrix[row, axis] = np.copysign(1, gradients[row, axis])
    return matrix


def _estimate_pose_dlt(points: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return 4x4, by the direct linear transform. The scene must not be a single plane."""
    centre = points.mean(0)
    world = np.c_[points - centre, np.ones(len(points))]
    u, v = ((pixels - pixels.mean(0)) / pixels.std()).T[..., None]
    equations = np.block([[world, 0 * world, -u * world], [0 * world, world, -v * world]])
    projection = np.linalg.svd(equations, full_matrices=False)[2][-1].reshape(3, 4)
    projection *= np.sign(projection[2, 3])  # the points lie in front
    rotation, scales = np.linalg.qr(projection[::-1, :3].T)
    matrix = np.eye(4)
    matrix[:3, :3] = (rotation * np.sign(np.diag(scales))).T[::-1]
    origin = centre - np.linalg.solve(projection[:, :3], projection[:, 3])
    matrix[:3, 3] = -matrix[:3, :3] @ origin
    return matrix


def _refine_model(
    points: np.ndarray, pixels: np.ndarray, count: int, fisheye: bool, is_pose_free: bool
) -> np.ndarray:
    """Return a twist, fx, fy, cx, cy and `count` coefficients, by reweighted Gauss-Newton."""
    values, rays = np.zeros(10 + count), points[:, :2] / points[:, 2:]
    # Initialised from quartiles, which outliers do not affect.
    (ray_low, ray_high), (low, high) = (np.percentile(a, (25, 75), axis=0) for a in (rays, pixels))
    values[6:8] = (high - low) / np.maximum(ray_high - ray_low, 1e-9)
    values[8:10] = low - values[6:8] * ray_low
    free = slice(0 if is_pose_free else 6, len(values))
    for iteration in range(MAX_ITERATIONS):
        projected, jacobian = _project_with_jacobian(points, values, fisheye)
        residuals = pixels - projected.reshape(-1, 2)
        median = np.median(errors := np.hypot(*residuals.T))
        if not np.isfinite(errors).all() or (iteration > 4 and median > DIVERGED_ERROR_PX):
            raise InputError("the lens fit diverged")
        weights = np.repeat(1 / (1 + (errors / (3 * median + CAUCHY_SCALE_PX)) ** 2), 2)
        system = jacobian[:, free] * weights[:, None]
        normal = np.einsum("ni,nj->ij", system, system)  # BLAS takes longer to wake its threads
        gradient = np.einsum("ni,n->i", system, residuals.ravel() * weights)
        step = np.linalg.solve(normal + np.diag(DAMPING * np.diag(normal)), gradient)
        values[free] += step
        if np.abs(system @ step).max() < EXACT_ERROR_PX / 2:
            break
    return values


def _project_with_jacobian(
    points: np.ndarray, values: np.ndarray, fisheye: bool
) -> tuple[np.ndarray, np.ndarray]:
    rotation, translation, (fx, fy, cx, cy), distortion = np.split(values, [3, 6, 10])
    model = rotation, translation, np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    if fisheye:  # its Jacobian has the pose last
        pixels, jacobian = cv2.fisheye.projectPoints(points[None], *model, distortion)
        return pixels, jacobian[:, np.r_[8:14, :8]]
    return cv2.projectPoints(points, *model, np.append(distortion, np.zeros(8))[:8])
