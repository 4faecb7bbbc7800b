"""sensor_msgs/PointCloud2 as a depth camera's images, through a lens that is fitted to it.

A wrong lens would displace the points, so it is refitted when the reprojection error grows (the
first frame may have covered only a corner), and a frame that no lens fits is dropped.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.lens_fit import FittedLens, PixelOrder, fit_grid, fit_lens
from dmsr_ros.geometry.rig import Pose
from dmsr_ros.settings import Settings
from dmsr_ros.transport.statistics import DropError
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.limits import check_size

AMPLITUDE_FIELDS = ("intensity", "amplitude", "reflectivity", "gray")
CONFIDENCE_FIELDS = ("confidence", "conf")
MIN_RANGE_M = 0.01  # a nearer point is a hole that the driver transformed with the rest
SAMPLE_COUNT = 600
MIN_POINT_COUNT = 30  # or a quarter of a multizone sensor's zones
GOOD_ERROR_PX = 0.05
MAX_ERROR_PX = 1.0  # integer millimetres are this coarse near the camera
MAX_GRID_ERROR_PX = 0.25  # to the nearest pixel centre, which is never beyond 0.7
REFIT_INTERVAL = 15  # frames; a failed fit takes longer than a frame period
_log = logging.getLogger(__name__)
_FIELD_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), 1))


def is_cloud(message: Any) -> bool:
    return hasattr(message, "point_step")


def has_field(message: Any, names: Sequence[str]) -> bool:
    return is_cloud(message) and any(field.name in names for field in message.fields)


def read_field(message: Any, names: Sequence[str]) -> np.ndarray:
    """Return the first existing field of `names`, one value per point. Raises `InputError`."""
    fields = {field.name: field for field in message.fields}
    field = next((fields[name] for name in names if name in fields), None)
    if field is None or field.datatype not in _FIELD_DTYPES:
        raise InputError(f"the cloud has no numeric field {names[0]}, only: {', '.join(fields)}")
    dtype = np.dtype((">" if message.is_bigendian else "<") + _FIELD_DTYPES[field.datatype])
    height, width, step, data = message.height, message.width, message.point_step, message.data
    if field.offset + dtype.itemsize > step:
        raise InputError(f"the cloud's field {field.name} lies beyond its point_step of {step}")
    if not (width and height):
        return np.empty(0, dtype)
    # Some drivers set row_step wrongly, so it applies only if the data has room for the padding.
    is_padded = width * step < message.row_step <= len(data) // height
    row_step = message.row_step if is_padded else width * step
    if len(data) < height * row_step:
        raise InputError(f"the cloud has {len(data)} bytes, and its size needs {height * row_step}")
    return np.ndarray((height, width), dtype, data, field.offset, (row_step, step)).reshape(-1)


def read_valid_points(message: Any, stride: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return the finite, non-zero ones of every `stride`th point as (n, 3), and their indices."""
    with np.errstate(invalid="ignore"):  # invalid points may hold any bit pattern
        coordinates = np.array([read_field(message, axis)[::stride] for axis in "xyz"], float)
    (indices,) = np.nonzero(np.isfinite(coordinates).all(0) & coordinates.any(0))
    return np.ascontiguousarray(coordinates[:, indices].T), indices * stride


@dataclass(frozen=True)
class CloudLayout:
    """The mapping from a driver's cloud to its camera's pixels."""

    lens: FittedLens
    unit: float  # multiplies coordinates: 0.001 for integers, unless `depth_scale` is set
    camera_pose: Pose | None  # from the optical frame to the cloud's, in metres; None if identical

    def read_depth(self, message: Any) -> np.ndarray:
        """Return float32 (height, width) depth along the optical axis, before `depth_scale`."""
        *forward, offset = self.lens.pose.matrix[2].tolist()
        with np.errstate(invalid="ignore", over="ignore"):
            depth = sum(
                read_field(message, axis).astype(np.float32) * np.float32(weight * self.unit)
                for axis, weight in zip("xyz", forward, strict=True)
                if weight
            )
            if offset:  # holes lie at the cloud's origin, or at the lens
                is_hole, depth = depth == 0, depth + offset * self.unit
                depth = np.where(is_hole | (np.abs(depth) < MIN_RANGE_M), np.nan, depth)
        return self._arrange_points(message, np.asarray(depth, np.float32))

    def read_field(self, message: Any, names: Sequence[str]) -> np.ndarray:
        """Return a field as a (height, width) image."""
        values = read_field(message, names)
        return self._arrange_points(message, values.astype(values.dtype.newbyteorder("=")))

    def reorder_image(self, image: np.ndarray) -> np.ndarray:
        """Reorder an amplitude or confidence image that has the cloud's memory layout."""
        order, (width, height) = self.lens.order, self.lens.camera.size
        if order and image.shape == ((width, height) if order.column_major else (height, width)):
            return order.arrange_values(image, (width, height))
        return image

    def _arrange_points(self, message: Any, values: np.ndarray) -> np.ndarray:
        width, height = self.lens.camera.size
        if self.lens.order and len(values) == width * height:
            return self.lens.order.arrange_values(values, (width, height))
        points, indices = read_valid_points(message)
        columns, rows = np.rint(self.lens.project_points(points)).T
        is_inside = (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
        image = np.zeros(height * width, values.dtype)
        image[(rows * width + columns)[is_inside].astype(int)] = values[indices[is_inside]]
        return image.reshape(height, width)


class CloudLensEstimator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._layout: CloudLayout | None = None
        self._size, self._frames_until_fit, self._tolerance_px = (0, 0), 0, GOOD_ERROR_PX
        self._cached: tuple[Any, CloudLayout | DropError] | None = None

    def get_layout(self, cloud: Any, prior: Camera | None) -> CloudLayout:
        """Return the cloud's layout, using `prior` if the points confirm it. Raises `DropError`."""
        if not self._cached or self._cached[0] is not cloud:  # a waiting frame asks repeatedly
            try:
                self._cached = cloud, self._update_layout(cloud, prior)
            except InputError as error:
                self._cached = cloud, DropError("bad_cloud", str(error))
        if isinstance(outcome := self._cached[1], DropError):
            raise outcome
        return outcome

    def _update_layout(self, cloud: Any, prior: Camera | None) -> CloudLayout:
        point_count = len(read_field(cloud, "z"))
        width, height = size = self._get_size(cloud, point_count, prior)
        check_size(width, height, "the cloud")
        if size != self._size:
            self._size, self._layout, self._frames_until_fit = size, None, 0
        self._frames_until_fit -= 1
        points, indices = _sample_points(cloud, point_count // SAMPLE_COUNT + 1, width * height)
        if len(points) < MIN_POINT_COUNT:
            points, indices = _sample_points(cloud, 1, width * height)
        if len(points) < np.clip(width * height // 4, 4, MIN_POINT_COUNT):
            if self._layout:
                return self._layout
            raise InputError(f"the cloud has {len(points)} measured points: too few to fit a lens")
        is_complete = point_count == width * height

        def measure_error(lens: FittedLens) -> float:
            """In pixels, or infinity above the limit."""
            is_indexed = is_complete and lens.order
            error = lens.compute_reprojection_error(points, indices if is_indexed else None)
            return error if error < (MAX_ERROR_PX if is_indexed else MAX_GRID_ERROR_PX) else np.inf

        error = measure_error(self._layout.lens) if self._layout else np.inf
        if error > self._tolerance_px and self._frames_until_fit <= 0:
            self._frames_until_fit, best = REFIT_INTERVAL, None
            for lens in _propose_lenses(cloud, points, indices, size, prior):
                # A new lens resets the pipeline's tables and state, so it must be clearly better.
                if lens and (new_error := measure_error(lens)) < error / 2:
                    best, error, self._frames_until_fit = lens, new_error, 0
                if error <= GOOD_ERROR_PX:
                    break
            if best:
                self._set_lens(best, cloud)
            if error < np.inf:
                self._tolerance_px = max(2 * error, GOOD_ERROR_PX)
        if not self._layout or error == np.inf:
            raise InputError(
                f"the cloud's points are not the pixels of one {width}x{height} camera: use the "
                "driver's unfiltered cloud, and check depth_width and depth_height"
            )
        return self._layout

    def _get_size(self, cloud: Any, point_count: int, prior: Camera | None) -> tuple[int, int]:
        """Return the sensor's width and height, possibly swapped."""
        width, height = self._settings.depth_width, self._settings.depth_height
        if width and not height and (point_count % width or not point_count):
            raise InputError(
                f"the cloud's {point_count} points are not whole rows of {width}: check "
                "depth_width, and set depth_height too if the driver omits invalid points"
            )
        if width:
            return width, height or point_count // width
        if min(cloud.width, cloud.height) > 1:
            return cloud.width, cloud.height
        # A CameraInfo of far more pixels than points would size the buffers.
        if prior and point_count <= prior.width * prior.height <= max(8 * point_count, 1 << 21):
            return prior.size
        if self._layout and point_count <= self._size[0] * self._size[1]:
            return self._size
        return _estimate_size(cloud, point_count)

    def _set_lens(self, lens: FittedLens, cloud: Any) -> None:
        scale, pose = self._settings.depth_scale, None
        unit = 1 if scale or read_field(cloud, "z").dtype.kind == "f" else 0.001
        if lens.pose != Pose():
            matrix = np.linalg.inv(lens.pose.matrix)
            matrix[:3, 3] *= scale or unit
            pose = Pose.from_matrix(matrix)
        if pose and not (self._layout and self._layout.camera_pose == pose):
            vector = cv2.Rodrigues(pose.matrix[:3, :3])[0].ravel()
            half_angle = np.linalg.norm(vector) / 2
            quaternion = *(vector / 2 * np.sinc(half_angle / np.pi)), np.cos(half_angle)
            _log.warning(
                "the cloud's frame %r is not the camera's optical frame, which lies in it at "
                "x y z qx qy qz qw = %s (see docs/sensors.md)",
                cloud.header.frame_id,
                " ".join(f"{value:.4f}" for value in (*pose.translation, *quaternion)),
            )
        self._layout = CloudLayout(lens, unit, pose)


def _estimate_size(cloud: Any, point_count: int) -> tuple[int, int]:
    """The width of a one-row cloud is the index offset at which rays are most nearly parallel."""
    points, indices = read_valid_points(cloud)
    rays = np.full((point_count, 3), np.nan)
    rays[indices] = points / np.linalg.norm(points, axis=1, keepdims=True)
    distances, stride, side = {}, point_count // SAMPLE_COUNT + 1, int(point_count**0.5)
    for width in range(max(side // 2, 2), min(2 * side, point_count // 2) + 1):
        if point_count % width == 0:
            gaps = np.linalg.norm(rays[width::stride] - rays[:-width:stride], axis=1)
            distances[width] = np.inf if np.isnan(gaps).all() else np.nanmedian(gaps)
    if not distances:
        raise InputError("the cloud is one row: set depth_width and depth_height to the sensor's")
    width = min(distances, key=distances.__getitem__)
    return width, point_count // width


def _sample_points(cloud: Any, stride: int, pixel_count: int) -> tuple[np.ndarray, np.ndarray]:
    while np.gcd(stride, pixel_count) > 1:  # else the samples could lie in a few columns
        stride += 1
    points, indices = read_valid_points(cloud, stride)
    stride = len(points) // (2 * SAMPLE_COUNT) + 1
    return np.ascontiguousarray(points[::stride]), indices[::stride]


def _propose_lenses(
    cloud: Any, points: np.ndarray, indices: np.ndarray, size: tuple[int, int], prior: Camera | None
) -> Iterator[FittedLens | None]:
    """Yield candidates lazily, cheapest first."""
    if prior and sorted(prior.size) == sorted(size):
        yield FittedLens(prior, order=PixelOrder())
        yield FittedLens(prior, order=None)
    if cloud.width * cloud.height == size[0] * size[1]:
        for raster_size in size, (size[1], size[0]):
            yield fit_lens(points, indices, raster_size, "optical" in cloud.header.frame_id)
    else:
        points = read_valid_points(cloud)[0]
        yield fit_grid(points[points[:, 2] > 0], size)
