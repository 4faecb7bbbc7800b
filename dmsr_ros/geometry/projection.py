"""Project depth images between cameras, and build organised point clouds."""

import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.lens import LensModel, project_point, project_points
from dmsr_ros.utils.jit import float32, get_float_bits, jit, jit_inline, uint32
from dmsr_ros.utils.kernels import Array
from dmsr_ros.utils.threads import run_parallel_rows

# The fourth field holds the bits 0x00RRGGBB, as PCL and RViz expect.
COLOURED_POINT = np.dtype([("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("rgb", "<u4")])


def unproject_depth(rays: np.ndarray, depth: np.ndarray | float, pose: np.ndarray) -> np.ndarray:
    """Return float32 points (3, ...) at `depth` on `rays` (2, ...), transformed by `pose` (3x4)."""
    depths = np.full(rays.shape[1:], depth, np.float32).ravel()
    xs, ys = np.array(rays, np.float32, order="C").reshape(2, -1)
    points = np.empty((3, depths.size), np.float32)
    _transform_rays(xs, ys, depths, np.array(pose, np.float32, order="C"), tuple(points))
    return points.reshape(3, *rays.shape[1:])


def project_depth(
    source: Camera, depth: np.ndarray, pose: np.ndarray, target: Camera, border: int = 0
) -> np.ndarray:
    """Return (3, height, width): the u, v and z in `target` of each pixel of `source`.

    `pose` (3x4) leads from `source` to `target`. `border` pads the result with NaN.
    """
    width, height = source.size
    projected = np.empty((3, height + 2 * border, width + 2 * border), np.float32)
    projected[:, :border] = projected[:, height + border :] = np.nan
    projected[:, :, :border] = projected[:, :, width + border :] = np.nan
    depth, pose = np.ascontiguousarray(depth, np.float32), np.array(pose, np.float32, order="C")
    arguments = source.rays, depth, pose, target.lens, border, projected
    run_parallel_rows(_project_rows, height, width * height // 2, *arguments)
    return projected


def is_inside_image(projected: np.ndarray, camera: Camera, margin: float = 0) -> np.ndarray:
    """Return whether each u, v of `projected` is within `margin` pixels of the image."""
    u, v, limit = projected[0], projected[1], margin + 0.5
    right, bottom = camera.width - 1 + limit, camera.height - 1 + limit
    return (u > -limit) & (u < right) & (v > -limit) & (v < bottom)


def build_organised_cloud(
    depth: np.ndarray, rgb: np.ndarray, camera: Camera, stride: int = 1
) -> np.ndarray:
    """Return one `COLOURED_POINT` for every `stride`th pixel, NaN where `depth` is unknown."""
    images = depth[::stride, ::stride], rgb[::stride, ::stride], camera.rays[:, ::stride, ::stride]
    out = np.empty(images[0].shape, COLOURED_POINT)
    arguments = out.view(np.uint32), *map(np.ascontiguousarray, images)
    run_parallel_rows(_fill_cloud_rows, len(out), out.size, *arguments)
    return out


@jit_inline
def project_pixel(
    y: int, x: int, z: float, rays: Array, pose: Array, lens: LensModel
) -> tuple[float, float, float]:
    """Return one pixel of `project_depth`, for use in kernels. `z` is its depth."""
    ray_x, ray_y = rays[0, y, x], rays[1, y, x]
    point_x = _transform_ray(ray_x, ray_y, z, _get_pose_row(pose, 0))
    point_y = _transform_ray(ray_x, ray_y, z, _get_pose_row(pose, 1))
    point_z = _transform_ray(ray_x, ray_y, z, _get_pose_row(pose, 2))
    u, v = project_point(point_x, point_y, point_z, lens, lens.fisheye, lens.distorts)
    return u, v, point_z


@jit_inline
def fill_cloud_point(
    y: int, x: int, bits: Array, depth: Array, rgb: Array, rays: Array, stride: int
) -> None:
    """The kernel of `build_organised_cloud`. `bits` is the cloud as uint32 (rows, columns, 4)."""
    v, u = y * stride, x * stride
    colour = rgb[v, u, 0], rgb[v, u, 1], rgb[v, u, 2]
    point = _encode_point(rays[0, v, u], rays[1, v, u], depth[v, u], colour)
    bits[y, x, 0], bits[y, x, 1], bits[y, x, 2], bits[y, x, 3] = point


@jit_inline
def _get_pose_row(pose: Array, axis: int) -> tuple[float, ...]:
    return pose[axis, 0], pose[axis, 1], pose[axis, 2], pose[axis, 3]


@jit_inline
def _transform_ray(x: float, y: float, z: float, row: tuple[float, ...]) -> float:
    return (row[0] * x + row[1] * y + row[2]) * z + row[3]


@jit_inline
def _encode_point(x: float, y: float, z: float, colour: tuple[int, ...]) -> tuple[int, ...]:
    z, packed = float32(np.nan) if np.isnan(x) else z, colour[0] << 16 | colour[1] << 8 | colour[2]
    return get_float_bits(x * z), get_float_bits(y * z), get_float_bits(z), uint32(packed)


@jit
def _transform_rays(
    xs: np.ndarray, ys: np.ndarray, zs: np.ndarray, pose: np.ndarray, out: tuple[np.ndarray, ...]
) -> None:
    for axis in range(3):
        row, line = _get_pose_row(pose, axis), out[axis]
        for i in range(len(line)):
            line[i] = _transform_ray(xs[i], ys[i], zs[i], row)


@jit
def _project_rows(
    start: int,
    stop: int,
    rays: np.ndarray,
    depth: np.ndarray,
    pose: np.ndarray,
    lens: LensModel,
    border: int,
    out: np.ndarray,
) -> None:
    end = out.shape[2] - border
    for y in range(start, stop):
        row = border + y
        us, vs, zs = out[0, row, border:end], out[1, row, border:end], out[2, row, border:end]
        _transform_rays(rays[0, y], rays[1, y], depth[y], pose, (us, vs, zs))
        project_points(us, vs, zs, lens)


@jit
def _fill_cloud_rows(
    start: int, stop: int, bits: np.ndarray, depth: np.ndarray, rgb: np.ndarray, rays: np.ndarray
) -> None:
    """Write all four fields as uint32, which lets the loop vectorise."""
    for y in range(start, stop):
        line, xs, ys, zs, colours = bits[y], rays[0, y], rays[1, y], depth[y], rgb[y].ravel()
        for x in range(len(zs)):
            colour = colours[3 * x], colours[3 * x + 1], colours[3 * x + 2]
            point = _encode_point(xs[x], ys[x], zs[x], colour)
            line[4 * x], line[4 * x + 1], line[4 * x + 2], line[4 * x + 3] = point
