"""The baseline: the sensor's own depth through a bilateral and a flying-pixel filter.

A flying pixel lies between two opposite neighbours, or agrees with fewer than two neighbours.
"""

from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE, DepthFrame
from dmsr_ros.geometry.holes import get_valid_mask
from dmsr_ros.geometry.projection import project_depth, unproject_depth
from dmsr_ros.geometry.rig import Rig
from dmsr_ros.pipeline.reprojection import reproject_measured_depth
from dmsr_ros.pipeline.views import compute_views
from dmsr_ros.utils.image_ops import resize_nearest

RAW, FILTERED = "raw sensor", "filtered sensor"
MAX_FACE_STEP = 0.12  # as a fraction of depth, within one face of the mesh


class Output(NamedTuple):
    """What a method gives a robot for one frame, in the output camera's frame."""

    depth: np.ndarray
    obstacles: np.ndarray  # (n, 3)


def filter_sensor_depth(depth: np.ndarray, rig: Rig) -> Output:
    """Return the baseline's output in the view of `rig.rgb`, for the sensor's `depth` in metres."""
    filtered = filter_samples(depth)
    cloud = compute_cloud(filtered, rig.depth, rig.depth_to_rgb.matrix)
    return Output(_render_mesh(filtered, rig), cloud)


def filter_samples(depth: np.ndarray) -> np.ndarray:
    """Return the smoothed `depth` in the sensor's own view, with NaN for its flying pixels."""
    return _remove_flying_pixels(_apply_bilateral_filter(depth))


def get_raw_output(depth: np.ndarray, rig: Rig) -> Output:
    """As `filter_sensor_depth`, but with every sample and without interpolation."""
    image = resize_nearest(register_sensor_depth(depth, rig), rig.rgb.size)
    return Output(image, compute_cloud(depth, rig.depth, rig.depth_to_rgb.matrix))


def register_sensor_depth(depth: np.ndarray, rig: Rig) -> np.ndarray:
    """Return the sensor's `depth` in the view of `rig.rgb`, at about its own resolution."""
    return reproject_measured_depth(DepthFrame(depth), compute_views(rig, 0))


def compute_cloud(depth: np.ndarray, camera: Camera, pose: np.ndarray) -> np.ndarray:
    """Return the (n, 3) points of the valid pixels, transformed by the 4x4 `pose`."""
    points = unproject_depth(camera.rays, depth, pose[:3]).reshape(3, -1).T
    return points[np.isfinite(points).all(1)]


def _stack_neighbourhoods(depth: np.ndarray, side: int) -> np.ndarray:
    """Return (side², height, width): each pixel's neighbours, row by row. NaN outside."""
    padded = np.pad(depth, side // 2, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, depth.shape)
    return windows.reshape(side * side, *depth.shape)


def _apply_bilateral_filter(depth: np.ndarray) -> np.ndarray:
    is_valid = get_valid_mask(depth)
    # In logarithms one setting suits every distance. Holes lie too far off to be mixed in.
    logarithm = np.log(np.where(is_valid, depth, np.float32(1e-4)))
    smooth = cv2.bilateralFilter(logarithm, d=5, sigmaColor=0.025, sigmaSpace=1.5)
    return np.where(is_valid, np.exp(smooth), np.float32(np.nan))


def _remove_flying_pixels(depth: np.ndarray) -> np.ndarray:
    steps = _stack_neighbourhoods(depth, 3) / depth - 1
    has_support = (np.abs(steps) < SURFACE_TOLERANCE).sum(0) > 2  # the pixel itself is one
    neighbours = steps[1::2]  # above, left, right, below: reversed, each meets its opposite
    is_between = ((neighbours > SURFACE_TOLERANCE) & (neighbours[::-1] < -SURFACE_TOLERANCE)).any(0)
    return np.where(has_support & ~is_between, depth, np.float32(np.nan))


def _render_mesh(depth: np.ndarray, rig: Rig) -> np.ndarray:
    """In the output's view, as a mesh of the points would look without its faces across steps."""
    nearest = resize_nearest(register_sensor_depth(depth, rig), rig.rgb.size)
    if compute_views(rig, 0).density <= 1:  # every pixel has a point of its own
        return nearest
    u, v, z = project_depth(rig.rgb, nearest, np.linalg.inv(rig.depth_to_rgb.matrix)[:3], rig.depth)
    # The inverse of depth changes evenly across a face. One with an unknown corner becomes NaN.
    on_face = 1 / cv2.remap(1 / depth, u, v, cv2.INTER_LINEAR, borderValue=np.nan)
    corners = _stack_neighbourhoods(depth, 3)[[4, 5, 7, 8]]  # of each 2x2 cell
    steps = cv2.remap(corners.max(0) / corners.min(0) - 1, u // 1, v // 1, cv2.INTER_NEAREST)
    is_valid = (steps < MAX_FACE_STEP) & (np.abs(on_face / z - 1) < MAX_FACE_STEP)
    return np.where(is_valid, nearest * on_face / z, np.float32(np.nan))
