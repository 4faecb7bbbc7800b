"""A depth camera, a colour camera, and the extrinsics between them."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.limits import MAX_RATIO, check_size

MAX_DOUBLED_PIXELS = 1 << 21  # a larger depth image is not doubled by default


@dataclass(frozen=True)
class Pose:
    """A rigid transform: target = rotation @ source + translation, in metres.

    `rotation` is 9 values, row-major, or a 3x3 array. Raises `InputError` unless it is a rotation.
    """

    rotation: tuple[float, ...] = (1, 0, 0, 0, 1, 0, 0, 0, 1)
    translation: tuple[float, ...] = (0, 0, 0)

    def __post_init__(self) -> None:
        for name in "rotation", "translation":  # tuples are hashable
            object.__setattr__(self, name, tuple(np.ravel(getattr(self, name)).tolist()))
        if (len(self.rotation), len(self.translation)) != (9, 3):
            raise InputError("a pose needs 9 values of rotation and 3 of translation")
        matrix = self.matrix
        if not np.isfinite(matrix).all():
            raise InputError("the pose holds a value that is not finite")
        rotation = matrix[:3, :3]
        if np.abs(rotation @ rotation.T - np.eye(3)).max() > 0.01 or np.linalg.det(rotation) < 0:
            raise InputError("the 9 values of rotation are not a rotation matrix")

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> "Pose":
        """From a 4x4 or 3x4 matrix."""
        return cls(tuple(matrix[:3, :3].ravel()), tuple(matrix[:3, 3]))

    @property
    def matrix(self) -> np.ndarray:
        """A new 4x4 array."""
        matrix = np.eye(4)
        matrix[:3, :3], matrix[:3, 3] = np.reshape(self.rotation, (3, 3)), self.translation
        return matrix


def convert_twist_to_matrix(twist: np.ndarray) -> np.ndarray:
    """Return 4x4 from 6 values: a rotation vector, then a translation."""
    # Rodrigues' formula. `cv2.Rodrigues` takes several times as long, for its Jacobian.
    x, y, z, tx, ty, tz = twist.tolist()
    angle = math.hypot(x, y, z) + 1e-30
    a, b, c = math.sin(angle) / angle, 2 * (math.sin(angle / 2) / angle) ** 2, math.cos(angle)
    rows = (
        (c + b * x * x, b * x * y - a * z, b * x * z + a * y, tx),
        (b * x * y + a * z, c + b * y * y, b * y * z - a * x, ty),
        (b * x * z - a * y, b * y * z + a * x, c + b * z * z, tz),
        (0.0, 0.0, 0.0, 1.0),
    )
    return np.array(rows)


def convert_matrix_to_twist(matrix: np.ndarray) -> np.ndarray:
    """Invert `convert_twist_to_matrix`, for a rotation of less than half a turn."""
    (xx, xy, xz, tx), (yx, yy, yz, ty), (zx, zy, zz, tz) = matrix[:3].tolist()
    x, y, z = zy - yz, xz - zx, yx - xy
    length = math.hypot(x, y, z) + 1e-30
    scale = math.atan2(length, xx + yy + zz - 1) / length
    return np.array((scale * x, scale * y, scale * z, tx, ty, tz))


@dataclass(frozen=True)
class Rig:
    """Two cameras, and the pose from the depth camera's optical frame to the colour camera's.

    For example `Rig(Camera.from_matrix((224, 172), k_depth), Camera.from_matrix((1280, 720),
    k_rgb), Pose(rotation, translation))`. The default pose is for registered depth.
    """

    depth: Camera
    rgb: Camera
    depth_to_rgb: Pose = Pose()


@lru_cache(maxsize=4)
def make_depth_only_rig(camera: Camera, output_width: int = 0) -> Rig:
    """Return a rig whose output is the depth camera's view, by default at twice its width."""
    factor = 2 if camera.width * camera.height <= MAX_DOUBLED_PIXELS else 1
    width = output_width or factor * camera.width
    if width > MAX_RATIO * camera.width:
        raise InputError(
            f"output_width is {width}, over {MAX_RATIO} times the depth image's {camera.width}"
        )
    height = max(1, round(camera.height * width / camera.width))
    return Rig(camera, camera.resized(width, height), Pose())


def make_aligned_rig(depth: np.ndarray, rgb: np.ndarray) -> Rig:
    """Return a rig for uncalibrated images of one view. Its focal length is nominal."""
    check_ratio(depth, rgb)
    height, width = rgb.shape[:2]
    camera = Camera(width, height, 0.8 * width, 0.8 * width, (width - 1) / 2, (height - 1) / 2)
    return Rig(camera.resized(depth.shape[1], depth.shape[0]), camera, Pose())


def check_ratio(depth: np.ndarray, rgb: np.ndarray) -> None:
    """Raise `InputError` unless `rgb` is 1 to `MAX_RATIO` times as large as `depth`."""
    (height, width), (rows, columns) = rgb.shape[:2], depth.shape
    check_size(columns, rows, "depth")
    check_size(width, height, "rgb")
    # One sample of slack, because downsampling by 16 rounds the size down.
    if not (
        rows <= height < MAX_RATIO * (rows + 1) and columns <= width < MAX_RATIO * (columns + 1)
    ):
        raise InputError(
            f"rgb is {width}x{height} and depth is {columns}x{rows}: the ratio must be from 1 to "
            f"{MAX_RATIO} on both axes"
        )
