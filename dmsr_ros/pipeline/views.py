"""The geometry between the depth camera's view and the output's, computed once for each rig."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import Window
from dmsr_ros.geometry.projection import is_inside_image, project_depth, unproject_depth
from dmsr_ros.geometry.rig import Rig
from dmsr_ros.inference.inputs import ALIGNMENT
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.image_ops import quantize_coordinates
from dmsr_ros.utils.limits import MAX_RATIO

MAX_FACTOR = 4
REDUCED_FACTORS = (8, 6, 4, 3, 2)  # for a slow processor. Those above 4 are for aligned depth
MAX_REDUCED_AREA = 0.75  # of the full working size: a smaller reduction saves less than it costs
MAX_WORKING_PIXELS = 650_000  # a sensor with many samples gains little from a factor above 2
REFERENCE_SIDE = 640  # pixels: `MAX_RATIO` applies to the output, or to this size if it is smaller
CROP_MARGIN = 2  # samples outside the colour view that are upsampled too
MIN_CROP_DEPTH_M = 0.05  # a nearer point could project into the colour view from any sample
MIN_CROPPED_FRACTION = 0.05  # of the samples, for cropping to be worth its cost


@dataclass(frozen=True, eq=False)
class Views:
    """The cameras that a frame passes through."""

    sensor: Camera  # the depth camera, or its part in `window`
    working: Camera  # the sensor's view, at the size to which it is upsampled
    output: Camera
    pose: np.ndarray  # 3x4, from the sensor's frame to the output's
    density: float  # output pixels along one side of a sample
    # (2, 2, rows, columns): the Jacobian of the output's u and v by the sensor's column and row.
    # None if the sensor has the output's view already.
    jacobians: np.ndarray | None = None
    # (2, working rows, working columns): each pixel's offset from its sample, in `guide_source`.
    pixel_offsets: np.ndarray = field(default_factory=lambda: np.empty(0))
    window: Window | None = None

    @property
    def is_aligned(self) -> bool:
        """Whether depth is in the output's view already, and needs no registration."""
        return self.jacobians is None

    @property
    def factor(self) -> int:
        """Working pixels along one side of a sample."""
        return self.working.width // self.sensor.width

    @property
    def decimation(self) -> int:
        """The divisor of the colour image's size that keeps the guide from aliasing."""
        return max(1, int(self.density / self.factor + 0.25))

    @cached_property
    def guide_source(self) -> Camera:
        """The decimated output view, from which the guide is sampled."""
        return self.output.resized(*(max(1, side // self.decimation) for side in self.output.size))

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        """Return the part of a depth camera's image that `sensor` describes."""
        return image[self.window] if self.window else image


@lru_cache(maxsize=3)
def compute_views(rig: Rig, output_width: int, rectify: bool = False) -> Views:
    """As `compute_uncropped_views`, without the samples that the colour camera cannot see."""
    views = compute_uncropped_views(rig, output_width, rectify)
    if views.jacobians is None:
        return views
    is_visible = np.zeros(rig.depth.size[::-1], bool)
    for z in np.geomspace(MIN_CROP_DEPTH_M, 100, 12):
        projected = project_depth(rig.depth, np.full(is_visible.shape, z), views.pose, views.output)
        is_visible |= is_inside_image(projected, views.output, CROP_MARGIN * views.density)
    left, top, width, height = cv2.boundingRect(is_visible.view(np.uint8))
    cropped_fraction = 1 - width * height / is_visible.size
    if min(width, height) < 2 * CROP_MARGIN or cropped_fraction < MIN_CROPPED_FRACTION:
        return views
    left, width = _align_range(left, width, rig.depth.width, views.factor)
    top, height = _align_range(top, height, rig.depth.height, views.factor)
    sensor = rig.depth.crop_view(left, top, width, height)
    window = np.s_[top : top + height, left : left + width]
    working = sensor.resized(views.factor * width, views.factor * height)
    views = replace(views, sensor=sensor, working=working, window=window)
    return _add_jacobians(views, np.asarray(views.jacobians)[:, :, window[0], window[1]].copy())


def list_reduced_factors(views: Views) -> list[int]:
    """Return the values of `max_factor` for which `reduce_views` saves time, largest first."""
    max_area = MAX_REDUCED_AREA * np.prod(views.working.size) / np.prod(views.sensor.size)
    max_factor = np.divide(views.working.size, views.sensor.size).min()
    return [factor for factor in REDUCED_FACTORS if factor**2 <= max_area and factor <= max_factor]


@lru_cache(maxsize=2)
def reduce_views(views: Views, max_factor: int) -> Views:
    """Lower the working size to `max_factor` pixels along one side of a sample; 0 is no limit."""
    size = max_factor * views.sensor.width, max_factor * views.sensor.height
    if not max_factor or np.greater(size, views.working.size).any():
        return views
    views = replace(views, working=views.sensor.resized(*size))
    return views if views.jacobians is None else _add_jacobians(views, views.jacobians)


def compute_uncropped_views(rig: Rig, output_width: int, rectify: bool = False) -> Views:
    """Return the views for the settings of these names. Raises `InputError` for an unusable rig."""
    sensor, width = rig.depth, min(output_width or rig.rgb.width, rig.rgb.width)
    output = rig.rgb.resized(width, max(1, round(rig.rgb.height * width / rig.rgb.width)))
    if rectify and (output.fisheye or any(output.distortion)):
        output = replace(output, distortion=(), fisheye=False)
    reference_size = np.multiply(output.size, min(1, REFERENCE_SIDE / max(output.size)))
    if (reference_size >= MAX_RATIO * np.add(sensor.size, 1)).any():
        raise InputError(
            f"depth is {sensor.width}x{sensor.height}, too coarse to upsample to "
            f"{output.width}x{output.height}: the ratio must be from 1 to {MAX_RATIO} on both axes"
        )
    pose = rig.depth_to_rgb.matrix[:3].astype(np.float32)
    if _is_aligned(sensor, output, pose):
        return Views(sensor, output, output, pose, output.width / sensor.width)
    if min(sensor.size) < 2:
        raise InputError("the depth image is too small to register")
    at_infinity = output.project_points(unproject_depth(sensor.rays, 1, pose * (1, 1, 1, 0)))
    jacobians = np.stack([np.gradient(at_infinity, axis=2), np.gradient(at_infinity, axis=1)], 1)
    areas = np.abs(jacobians[0, 0] * jacobians[1, 1] - jacobians[0, 1] * jacobians[1, 0])
    areas = areas[is_inside_image(at_infinity, output) & np.isfinite(areas)]
    if not areas.size:
        raise InputError("the two cameras share no view: check the pose between them")
    density = float(np.sqrt(np.median(areas)))
    max_factor = np.clip(np.sqrt(MAX_WORKING_PIXELS / np.prod(sensor.size)), 2, MAX_FACTOR)
    factor = int(np.clip(density + 0.1, 1, max_factor))
    working = sensor.resized(factor * sensor.width, factor * sensor.height)
    return _add_jacobians(Views(sensor, working, output, pose, density), jacobians)


def _align_range(start: int, count: int, total: int, factor: int) -> tuple[int, int]:
    """Widen a range of samples to the network's alignment: samples serve it better than padding."""
    aligned = min(count + -(count * factor) % ALIGNMENT // factor, total)
    return min(max(start - (aligned - count) // 2, 0), total - aligned), aligned


def _add_jacobians(views: Views, jacobians: np.ndarray) -> Views:
    scaled = np.nan_to_num(jacobians) / (views.decimation * views.factor)
    positions = np.arange(views.factor, dtype=np.float32) - (views.factor - 1) / 2
    dx, dy = (scaled[:, axis, :, None, :, None] for axis in range(2))
    offsets = quantize_coordinates(dx * positions + dy * positions[:, None, None])
    offsets = offsets.reshape(2, views.working.height, views.working.width)
    return replace(views, jacobians=jacobians, pixel_offsets=offsets)


def _is_aligned(sensor: Camera, output: Camera, pose: np.ndarray) -> bool:
    """Return whether `sensor` is `output` at a smaller size, to within half a sample."""
    ratios = np.divide(output.size, sensor.size)
    if ratios.min() < 1 or ratios.max() > MAX_RATIO or np.abs(pose - np.eye(3, 4)).max() > 1e-5:
        return False
    projected = output.resized(*sensor.size).project_points(unproject_depth(sensor.rays, 1, pose))
    return not (np.abs(projected - np.indices(projected.shape[1:])[::-1]) > 0.5).any()
