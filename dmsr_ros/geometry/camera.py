"""Camera intrinsics."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from dmsr_ros.geometry.lens import LensModel, find_max_radius, project_points, undistort_pixels
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.jit import float32
from dmsr_ros.utils.limits import check_size

# As ROS, Kalibr and the RealSense SDK name them, without case and punctuation.
_FISHEYE_MODELS = ("equidistant", "equi", "fisheye", "kannalabrandt", "kannalabrandt4")
_POLYNOMIAL_MODELS = (
    *("plumbbob", "rationalpolynomial", "radtan", "radialtangential", ""),
    *("brownconrady", "modifiedbrownconrady", "inversebrownconrady"),
)


@dataclass(frozen=True)
class Camera:
    """The intrinsics of one image size, in pixels. Raises `InputError` for invalid values.

    Pixel (0, 0) is the centre of the top left pixel, and axes are optical: x right, y down, z
    forward. `distortion` is in OpenCV's order: up to 12 values, or 4 for a `fisheye` (equidistant).
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "distortion", tuple(map(float, self.distortion)))  # hashable
        check_size(self.width, self.height, "the calibrated image")
        if not all(map(math.isfinite, (self.fx, self.fy, self.cx, self.cy, *self.distortion))):
            raise InputError("the calibration holds a value that is not finite")
        if min(self.fx, self.fy) <= 0:
            raise InputError("the camera is not calibrated: its focal length is not positive")
        if any(self.distortion[4 if self.fisheye else 12 :]):
            raise InputError(f"{len(self.distortion)} distortion coefficients are too many")

    @classmethod
    def from_matrix(
        cls, size: tuple[int, int], matrix: ArrayLike, model: str = "", distortion: ArrayLike = ()
    ) -> "Camera":
        """From (width, height), K (3x3) or P (3x4), and ROS's distortion model name and D."""
        values, coefficients = np.ravel(matrix).astype(float).tolist(), tuple(np.ravel(distortion))
        if len(values) not in (9, 12):
            raise InputError(f"a camera matrix has 9 or 12 values, not {len(values)}")
        if len(values) == 9 and all(values[6:8]) and not (values[2] or values[5]):
            values = values[0::3] + values[1::3] + values[2::3]  # column-major
        name = "".join(filter(str.isalnum, model.lower()))
        fisheye = name in _FISHEYE_MODELS
        if not fisheye and name not in _POLYNOMIAL_MODELS and any(coefficients):
            raise InputError(
                f"distortion model {model!r} is unknown: use plumb_bob, rational_polynomial or "
                "equidistant"
            )
        row = len(values) // 3
        fx, fy, cx, cy = values[0], values[row + 1], values[2], values[row + 2]
        return cls(*size, fx, fy, cx, cy, coefficients, fisheye)

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def matrix(self) -> np.ndarray:
        """K, 3x3."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]], float)

    @property
    def ros_distortion(self) -> tuple[str, list[float]]:
        """CameraInfo's `distortion_model` and `d`."""
        values = self._coefficients.tolist()
        if self.fisheye:
            return "equidistant", values[:4]
        if any(values[5:]):
            return "rational_polynomial", values if any(values[8:]) else values[:8]
        return "plumb_bob", values[:5]

    def crop_view(self, left: int, top: int, width: int, height: int) -> "Camera":
        """Return the camera of a rectangle of this image."""
        return replace(self, width=width, height=height, cx=self.cx - left, cy=self.cy - top)

    def resized(self, width: int, height: int) -> "Camera":
        """Return the same view at another size, with pixel centres as in `cv2.resize`."""
        if (width, height) == self.size:
            return self
        x, y = width / self.width, height / self.height
        cx, cy = (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5
        return replace(
            self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=cx, cy=cy
        )

    def check_image_size(self, image: np.ndarray, name: str) -> None:
        """Raise `InputError`, naming the image, unless it has this camera's size."""
        height, width = image.shape[:2]
        if (width, height) != self.size:
            raise InputError(
                f"the {name} image is {width}x{height} but its calibration is for "
                f"{self.width}x{self.height}: supply the calibration of this resolution"
            )

    @property
    def rays(self) -> np.ndarray:
        """float32 (2, height, width): each pixel's x and y at z = 1. Cached: do not modify it."""
        return _compute_rays(self)

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Return the pixels (2, ...) of points (3, ...); NaN outside the lens model's domain."""
        flat = np.array(points.reshape(3, -1), np.float32, order="C")
        project_points(flat[0], flat[1], flat[2], self.lens)
        return flat[:2].reshape(2, *points.shape[1:])

    @cached_property
    def lens(self) -> LensModel:
        """This camera as an argument of compiled kernels."""
        pinhole = tuple(np.array([self.fx, self.fy, self.cx, self.cy], np.float32))
        coefficients = tuple(self._coefficients.astype(np.float32))
        limit = float32(_find_max_radius(self) ** 2)
        return LensModel(pinhole, coefficients, any(self.distortion), self.fisheye, limit)

    @cached_property
    def _coefficients(self) -> np.ndarray:
        return np.array([*self.distortion, *[0] * 12][:12], float)


@lru_cache(maxsize=64)
def _find_max_radius(camera: Camera) -> float:
    return find_max_radius(camera._coefficients, camera.fisheye)


@lru_cache(maxsize=6)
def _compute_rays(camera: Camera) -> np.ndarray:
    us = (np.arange(camera.width) - camera.cx) / camera.fx
    vs = (np.arange(camera.height) - camera.cy) / camera.fy
    return undistort_pixels(us, vs, camera._coefficients, camera.fisheye, _find_max_radius(camera))
