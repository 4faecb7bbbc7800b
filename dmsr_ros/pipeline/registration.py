"""Resample the colour image: into the output view, and into the depth camera's as the guide.

Each guide pixel is sampled at the nearest depth around it. That puts the edge of every foreground
object where the depth camera sees it, whatever lies behind.
"""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import FLYING, DepthFrame
from dmsr_ros.geometry.lens import LensModel
from dmsr_ros.geometry.projection import project_depth, project_pixel
from dmsr_ros.pipeline.resampling import shrink_rgb
from dmsr_ros.pipeline.samples import Samples
from dmsr_ros.pipeline.views import Views
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.image_ops import quantize_coordinates, resize_image
from dmsr_ros.utils.interpolation import average_area, sample_rgb
from dmsr_ros.utils.jit import clamp, float32, get_float_bits, int32, jit_inline, uint32
from dmsr_ros.utils.kernels import HOST, Array, Launcher, fill_pixel, get_window, store_minimum
from dmsr_ros.utils.profiling import profile_stage

OCCLUSION_RATIO = float32(0.9)  # a point nearer than this fraction of a sample's depth occludes it
OUTSIDE = -100.0  # a pixel coordinate outside every image
MID_GREY, GREY_PER_LOG_AMPLITUDE = 128, 40


class GuideGeometry(NamedTuple):
    """Where the guide's samples lie in the colour image."""

    rays: Array  # of `Views.sensor`
    pixel_offsets: Array  # of `Views`
    extrinsics: Array  # float32 3x4


@profile_stage("register")
def register_guide(
    frame: DepthFrame,
    rgb: np.ndarray | None,
    views: Views,
    extrinsics: np.ndarray,
    motion: np.ndarray | None = None,
    amplitude: np.ndarray | None = None,
) -> np.ndarray:
    """Return uint8 RGB in `views.working`, black where the colour camera does not see.

    `rgb` is in `views.output`; without it, the uncropped `amplitude` is used. `extrinsics` (3x4)
    lead to the colour camera at its exposure, and include the `motion` (4x4) until then.
    """
    if rgb is None and amplitude is not None:
        return convert_amplitude_to_rgb(views.crop_image(amplitude), views.working.size)
    if rgb is None:
        return np.zeros((*views.working.size[::-1], 3), np.uint8)
    if views.is_aligned:
        rgb = warp_rgb_to_depth_time(rgb, motion, frame, views)
        return shrink_rgb(rgb, views.working.size)
    points = project_depth(views.sensor, frame.nearest, extrinsics, views.guide_source)
    us, vs = _launch_mapping(HOST, frame, points, views.pixel_offsets, views)
    source = _average_rgb(rgb, views.guide_source.size)
    # OpenCV remaps four channels almost twice as fast as three.
    guide = cv2.remap(cv2.cvtColor(source, cv2.COLOR_RGB2RGBA), us, vs, cv2.INTER_LINEAR)
    return cv2.cvtColor(guide, cv2.COLOR_RGBA2RGB)


def launch_registration(
    launcher: Launcher, rgb: Array, samples: Samples, geometry: GuideGeometry, views: Views
) -> Array:
    """As `register_guide` for a rig with two views, in kernels alone."""
    grid, lens = samples.nearest.shape, views.guide_source.lens
    points = launcher.allocate_array((3, *grid))
    launcher.launch_kernel(_project_sample, grid, points, samples.nearest, geometry, lens)
    source, maps = rgb, _launch_mapping(launcher, samples, points, geometry.pixel_offsets, views)
    if views.decimation > 1:
        source = launcher.allocate_array((*views.guide_source.size[::-1], 3), np.uint8)
        launcher.launch_kernel(_decimate_pixel, source.shape, source, rgb)
    guide = launcher.allocate_array((*views.working.size[::-1], 3), np.uint8)
    launcher.launch_kernel(_remap_pixel, guide.shape, guide, source, maps)
    return guide


def _launch_mapping(
    launcher: Launcher, frame: DepthFrame | Samples, points: Array, offsets: Array, views: Views
) -> Array:
    """Return (2, height, width): the u and v of each guide pixel in `views.guide_source`.

    `points` (3, rows, columns) are the samples' u, v and z there, and `offsets` those of `Views`.
    """
    camera, spacing = views.guide_source, max(1.0, views.density / views.decimation)
    launch, grid, cell_size = launcher.launch_kernel, frame.filled.shape, float32(spacing)
    shape = tuple(int(side / spacing) + 1 for side in camera.size[::-1])
    z_buffer = launcher.allocate_array(shape, np.uint32)  # float32 bits, in cells of one sample
    maps, size = launcher.allocate_array(offsets.shape), (int(camera.width), int(camera.height))
    features = frame.nearest, frame.filled, frame.classes
    launch(fill_pixel, shape, z_buffer, uint32(get_float_bits(np.inf)))
    launch(_draw_occluder, grid, z_buffer, points, cell_size, features)
    arguments = maps, points, z_buffer.view(np.float32), cell_size, offsets, size, views.factor
    launch(_map_sample, grid, *arguments, work=views.working.width * views.working.height)
    return maps


def launch_warp(launcher: Launcher, rgb: Array, homography: Array) -> Array:
    """As `warp_rgb_to_depth_time`, with the float32 result of `compute_motion_homography`."""
    warped = launcher.allocate_array(rgb.shape, np.uint8)
    launcher.launch_kernel(_warp_pixel, rgb.shape, warped, rgb, homography)
    return warped


@jit_inline
def _decimate_pixel(y: int, x: int, out: Array, rgb: Array) -> None:
    for channel in range(3):
        out[y, x, channel] = int32(average_area(rgb, y, x, channel, out.shape) + float32(0.5))


@jit_inline
def _find_cell(z_buffer: Array, cell_size: float, u: float, v: float) -> tuple[int, int, bool]:
    """Return the row and column of a point in `z_buffer`, and whether it is inside."""
    u, v, (rows, columns) = u / cell_size, v / cell_size, z_buffer.shape
    is_inside = (u >= 0) & (u < float32(columns)) & (v >= 0) & (v < float32(rows))
    return int32(v), int32(u), is_inside


@jit_inline
def _project_sample(
    y: int, x: int, points: Array, depth: Array, geometry: GuideGeometry, lens: LensModel
) -> None:
    u, v, z = project_pixel(y, x, depth[y, x], geometry.rays, geometry.extrinsics, lens)
    points[0, y, x], points[1, y, x], points[2, y, x] = u, v, z


@jit_inline
def _draw_occluder(
    y: int, x: int, z_buffer: Array, points: Array, cell_size: float, features: tuple[Array, ...]
) -> None:
    nearest, filled, classes = features
    u, v, z = points[0, y, x], points[1, y, x], points[2, y, x]
    row, column, is_inside = _find_cell(z_buffer, cell_size, u, v)
    # Beside a nearer object, a sample is only projected at that depth, and occludes nothing.
    # But part of a flying sample is that object.
    if is_inside and (nearest[y, x] > OCCLUSION_RATIO * filled[y, x] or classes[y, x] == FLYING):
        store_minimum(z_buffer, row, column, get_float_bits(z))


@jit_inline
def _map_sample(
    y: int,
    x: int,
    maps: Array,
    points: Array,
    z_buffer: Array,
    cell_size: float,
    offsets: Array,
    size: tuple[int, int],
    factor: int,
) -> None:
    """Map the pixels of one sample: to `OUTSIDE` if it is occluded, or beyond the image."""
    u, v, z, margin = points[0, y, x], points[1, y, x], points[2, y, x], cell_size + float32(0.5)
    right, bottom = float32(size[0] - 1) + margin, float32(size[1] - 1) + margin
    is_visible = (u > -margin) & (u < right) & (v > -margin) & (v < bottom)
    cell_y, cell_x, is_inside = _find_cell(z_buffer, cell_size, u, v)
    if is_inside:
        rows, columns = get_window(z_buffer, cell_y, cell_x, 1)
        for row in rows:
            for column in columns:
                is_visible &= z_buffer[row, column] >= OCCLUSION_RATIO * z
    u = quantize_coordinates(u) if is_visible else float32(OUTSIDE)
    v = quantize_coordinates(v) if is_visible else float32(OUTSIDE)
    for row in range(uint32(y * factor), uint32(y * factor + factor)):
        for column in range(uint32(x * factor), uint32(x * factor + factor)):
            maps[0, row, column] = u + offsets[0, row, column]
            maps[1, row, column] = v + offsets[1, row, column]


@jit_inline
def _remap_pixel(y: int, x: int, out: Array, rgb: Array, maps: Array) -> None:
    sample_rgb(out, y, x, rgb, maps[0, y, x], maps[1, y, x])


@jit_inline
def _warp_pixel(y: int, x: int, out: Array, rgb: Array, matrix: Array) -> None:
    column, row = float32(x), float32(y)
    w = matrix[2, 0] * column + matrix[2, 1] * row + matrix[2, 2]
    u = (matrix[0, 0] * column + matrix[0, 1] * row + matrix[0, 2]) / w
    v = (matrix[1, 0] * column + matrix[1, 1] * row + matrix[1, 2]) / w
    u = quantize_coordinates(clamp(u, float32(0), float32(rgb.shape[1] - 1)))
    v = quantize_coordinates(clamp(v, float32(0), float32(rgb.shape[0] - 1)))
    sample_rgb(out, y, x, rgb, u, v)


def resample_rgb(rgb: np.ndarray | None, camera: Camera, output: Camera) -> np.ndarray | None:
    """Resize and undistort `rgb` from `camera` to `output`. Raises `InputError` if unusable."""
    if rgb is None:
        return None
    if rgb.dtype != np.uint8 or rgb.shape[2:] != (3,):
        raise InputError(f"the colour image must be uint8 RGB, not {rgb.dtype} {rgb.shape}")
    camera.check_image_size(rgb, "colour")
    rgb = _average_rgb(rgb, output.size)
    if (resized := camera.resized(*output.size)) != output:
        rgb = cv2.remap(rgb, *_build_undistortion_maps(resized, output), cv2.INTER_LINEAR)
    return rgb


def _average_rgb(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Shrink by area averaging, which OpenCV does fast only at a ratio of two."""
    while not (rgb.shape[1] % (2 * size[0]) or rgb.shape[0] % (2 * size[1])):
        rgb = resize_image(rgb, (rgb.shape[1] // 2, rgb.shape[0] // 2), cv2.INTER_AREA)
    return resize_image(rgb, size, cv2.INTER_AREA)


@lru_cache(maxsize=2)
def _build_undistortion_maps(source: Camera, target: Camera) -> tuple[np.ndarray, np.ndarray]:
    points = np.concatenate([target.rays, np.ones_like(target.rays[:1])])
    u, v = np.nan_to_num(source.project_points(points), nan=OUTSIDE)
    return cv2.convertMaps(u, v, cv2.CV_16SC2)


def build_output_rgb(
    rgb: np.ndarray | None,
    guide: np.ndarray,
    motion: np.ndarray | None,
    frame: DepthFrame,
    views: Views,
) -> np.ndarray:
    """Return the image that is published with the depth, as `Result.rgb` describes it."""
    if views.is_aligned and (guide.any() if rgb is None else guide.shape == rgb.shape):
        return resize_image(guide, views.output.size, cv2.INTER_LINEAR)
    if rgb is None:
        return np.full((*views.output.size[::-1], 3), MID_GREY, np.uint8)
    return warp_rgb_to_depth_time(rgb, motion, frame, views)


def warp_rgb_to_depth_time(
    rgb: np.ndarray, motion: np.ndarray | None, frame: DepthFrame, views: Views
) -> np.ndarray:
    """Undo the `motion` between the two exposures, by the homography of the median depth."""
    if motion is None:
        return rgb
    homography = compute_motion_homography(motion, frame, views)
    flags, border = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.BORDER_REPLICATE
    return cv2.warpPerspective(rgb, homography, views.output.size, flags=flags, borderMode=border)


def compute_motion_homography(motion: np.ndarray, frame: DepthFrame, views: Views) -> np.ndarray:
    """Return the 3x3 map from output pixels at the depth's stamp to those at the colour's."""
    extrinsics, intrinsics = np.vstack([views.pose, (0, 0, 0, 1)]), views.output.matrix
    motion = extrinsics @ motion @ np.linalg.inv(extrinsics)
    motion[:3, 2] += motion[:3, 3] / np.median(frame.filled[::8, ::8])
    return intrinsics @ motion[:3, :3] @ np.linalg.inv(intrinsics)


def convert_amplitude_to_rgb(amplitude: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return log amplitude as grey RGB of `size`. It is never black, which means "no guide"."""
    # Drivers differ in their unit, and light falls off with range, so only ratios matter.
    is_lit = (amplitude > 0) & np.isfinite(amplitude)
    logs = np.log(np.where(is_lit, amplitude, 1e-30).astype(np.float32))
    logs -= logs[is_lit].mean() if is_lit.any() else 0
    grey = (MID_GREY + GREY_PER_LOG_AMPLITUDE * logs).clip(16, 255).astype(np.uint8)
    return cv2.cvtColor(cv2.resize(grey, size), cv2.COLOR_GRAY2RGB)
