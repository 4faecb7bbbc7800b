"""ROS's distortion models and their inverse.

OpenCV's `projectPoints` is too slow to run on every pixel of every frame, and its
`undistortPoints` stops short of the answer in the corners of wide lenses.
"""

import math
from typing import NamedTuple

import numpy as np

from dmsr_ros.utils.jit import float32, jit, jit_inline

Vector = tuple[float, float, float]
Coefficients = np.ndarray | tuple[float, ...]


class LensModel(NamedTuple):
    """A camera as an argument of compiled kernels."""

    pinhole: tuple[float, ...]  # fx, fy, cx and cy, as float32
    coefficients: tuple[float, ...]  # twelve, as float32
    distorts: bool
    fisheye: bool
    max_squared_radius: float  # at z = 1, within which the model is monotonic


@jit
def _distort_point(x: float, y: float, d: np.ndarray, fisheye: bool) -> tuple[float, float]:
    return _distort_equidistant(x, y, d) if fisheye else _distort_polynomial(x, y, d)


@jit_inline
def _distort_equidistant(x: float, y: float, d: Coefficients) -> tuple[float, float]:
    r, one = np.sqrt(x * x + y * y) + float32(1e-12), float32(1)
    angle = np.arctan(r)
    a2 = angle * angle
    gain = angle * (one + a2 * (d[0] + a2 * (d[1] + a2 * (d[2] + a2 * d[3])))) / r
    return x * gain, y * gain


@jit_inline
def _distort_polynomial(x: float, y: float, d: Coefficients) -> tuple[float, float]:
    r2, one, two = x * x + y * y, float32(1), float32(2)
    gain = one + r2 * (d[0] + r2 * (d[1] + r2 * d[4]))
    gain /= one + r2 * (d[5] + r2 * (d[6] + r2 * d[7]))
    return (
        x * gain + two * d[2] * x * y + d[3] * (r2 + two * x * x) + r2 * (d[8] + r2 * d[9]),
        y * gain + two * d[3] * x * y + d[2] * (r2 + two * y * y) + r2 * (d[10] + r2 * d[11]),
    )


@jit_inline
def cross_vectors(a: Vector, b: Vector) -> Vector:
    """Return the cross product. Numba takes seconds to compile `np.cross`, which allocates."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_inline
def transform_point(pose: np.ndarray, x: float, y: float, z: float) -> Vector:
    """Return a point after `pose`, which is 3x4 or 4x4."""
    return (
        pose[0, 0] * x + pose[0, 1] * y + pose[0, 2] * z + pose[0, 3],
        pose[1, 0] * x + pose[1, 1] * y + pose[1, 2] * z + pose[1, 3],
        pose[2, 0] * x + pose[2, 1] * y + pose[2, 2] * z + pose[2, 3],
    )


@jit_inline
def project_point(
    x: float, y: float, z: float, lens: LensModel, fisheye: bool, distorts: bool
) -> tuple[float, float]:
    """Return a pixel, or NaN outside the model's domain. The flags must be `lens`'s own."""
    # Single precision is good to a thousandth of a pixel, and twice as fast.
    (fx, fy, cx, cy), x, y = lens.pinhole, x / z, y / z
    is_visible = (z > 0) & (x * x + y * y <= lens.max_squared_radius)
    if fisheye:
        x, y = _distort_equidistant(x, y, lens.coefficients)
    elif distorts:
        x, y = _distort_polynomial(x, y, lens.coefficients)
    nan = float32(np.nan)
    u, v = fx * x + cx, fy * y + cy
    return (u if is_visible else nan), (v if is_visible else nan)


@jit
def project_points(xs: np.ndarray, ys: np.ndarray, zs: np.ndarray, lens: LensModel) -> None:
    """Overwrite float32 `xs` and `ys` with pixel coordinates."""
    # Only a loop without branches is vectorised.
    if lens.fisheye:
        for i in range(len(zs)):
            xs[i], ys[i] = project_point(xs[i], ys[i], zs[i], lens, True, True)
    elif lens.distorts:
        for i in range(len(zs)):
            xs[i], ys[i] = project_point(xs[i], ys[i], zs[i], lens, False, True)
    else:
        for i in range(len(zs)):
            xs[i], ys[i] = project_point(xs[i], ys[i], zs[i], lens, False, False)


@jit
def find_max_radius(d: np.ndarray, fisheye: bool) -> float:
    """Return the radius at z = 1 beyond which the model folds points back into the image."""
    radius, previous, decrease_count = 0.0, 0.0, 0
    for angle in np.linspace(0.001, 1.53, 1530):
        candidate = math.tan(angle)
        distorted = _distort_point(candidate, 0.0, d, fisheye)[0]
        # Fitted rational models often have a pole that a zero nearly cancels: skip it.
        decrease_count = 0 if distorted > previous else decrease_count + 1
        if decrease_count > 10:
            break
        radius, previous = radius if decrease_count else candidate, distorted
    return radius


@jit
def undistort_pixels(
    us: np.ndarray, vs: np.ndarray, d: np.ndarray, fisheye: bool, max_radius: float
) -> np.ndarray:
    """Return rays (2, len(vs), len(us)) by Newton's method; NaN where there is no solution."""
    rays = np.full((2, len(vs), len(us)), np.nan, np.float32)
    step = 1e-6
    for row, v in enumerate(vs):
        for column, u in enumerate(us):
            scale = min(1.0, 0.7 * max_radius / (math.hypot(u, v) + step))
            x, y = u * scale, v * scale
            for _ in range(30):
                u0, v0 = _distort_point(x, y, d, fisheye)
                error_u, error_v = u - u0, v - v0
                if abs(error_u) + abs(error_v) < 1e-7:
                    if math.hypot(x, y) <= max_radius:
                        rays[0, row, column], rays[1, row, column] = x, y
                    break
                ux, vx = _distort_point(x + step, y, d, fisheye)
                uy, vy = _distort_point(x, y + step, d, fisheye)
                ux, vx, uy, vy = ux - u0, vx - v0, uy - u0, vy - v0
                gain = step / (ux * vy - uy * vx)
                x += gain * (vy * error_u - uy * error_v)
                y += gain * (ux * error_v - vx * error_u)
    return rays
