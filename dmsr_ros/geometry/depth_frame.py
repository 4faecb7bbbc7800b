"""`DepthFrame`: one depth image, and the per-pixel features that later stages derive from it.

A pixel of the depth sensor is called a sample, to distinguish it from the smaller output pixels.
A flying pixel is a sample that sees two surfaces at once and reports a depth between them.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache, wraps
from typing import Any, TypeVar

import cv2
import numpy as np

from dmsr_ros.geometry.dark_objects import find_shadowed_samples
from dmsr_ros.geometry.holes import fill_from_nearest, find_unfillable_holes, get_valid_mask
from dmsr_ros.geometry.noise import denoise_depth, estimate_local_noise, measure_noise
from dmsr_ros.utils.image_ops import dilate_image, erode_image, fill_masked, pad_image
from dmsr_ros.utils.jit import float32, int32, jit

SURFACE_TOLERANCE = 0.03  # maximum relative depth difference within one surface
MIN_FLYING_GAP = 0.025  # relative depth difference between a flying pixel and both its surfaces
WIDE_KERNEL_SIZE = 9  # samples: covers the widest ramp into which firmware blurs a depth edge
SURFACE, SLOPE, FLYING = 0, 1, 2  # SLOPE: a plane so steep that it resembles flying pixels

Window = tuple[slice, slice]  # rows, columns
_Feature = TypeVar("_Feature")


def find_pixel_coordinates(mask: np.ndarray) -> np.ndarray:
    """Return the (n, 2) rows and columns where `mask` is set. Faster than `np.argwhere`."""
    return np.stack(np.divmod(np.flatnonzero(mask), mask.shape[1]), 1)


@lru_cache(maxsize=8)
def get_border_mask(shape: tuple[int, int]) -> np.ndarray:
    """Return a cached mask of the outermost pixels. Callers must not modify it."""
    border = np.ones(shape, bool)
    border[1:-1, 1:-1] = False
    return border


def _shared_property(compute: Callable[["DepthFrame"], _Feature]) -> "cached_property[_Feature]":
    """Like `cached_property`, but a cropped frame slices the value of its uncropped frame."""

    @wraps(compute)
    def get_feature(frame: "DepthFrame") -> Any:
        if frame.uncropped is None:
            return compute(frame)
        uncropped, window = frame.uncropped
        feature = getattr(uncropped, compute.__name__)
        return np.ascontiguousarray(feature[window]) if isinstance(feature, np.ndarray) else feature

    return cached_property(get_feature)


class DepthFrame:
    """A depth image with lazily computed (h, w) features.

    Args:
        depth: (h, w) metres along the optical axis. NaN or 0 is no measurement, +inf is beyond
            the range, and -inf is too close or saturated. All are holes; -inf is never filled.
        amplitude: (h, w) ToF amplitude in the driver's own unit, or None. Stored as float32.
        is_unregistered: whether the colour image comes from a camera with another viewpoint.
        latest: the frame as measured, if `depth` is the output of the temporal filter.
    """

    def __init__(
        self,
        depth: np.ndarray,
        *,
        amplitude: np.ndarray | None = None,
        is_unregistered: bool = False,
        latest: "DepthFrame | None" = None,
    ) -> None:
        self.is_unregistered, self.latest = is_unregistered, latest
        self.depth = np.ascontiguousarray(depth, np.float32)
        self.amplitude = None if amplitude is None else np.ascontiguousarray(amplitude, np.float32)
        self.valid = get_valid_mask(self.depth)
        self.uncropped: tuple[DepthFrame, Window] | None = None  # set by `crop_window`

    def crop_window(self, window: Window) -> "DepthFrame":
        """Return the part inside `window`, which reuses the features of this frame."""
        cropped = DepthFrame(
            self.depth[window],
            amplitude=None if self.amplitude is None else self.amplitude[window],
            is_unregistered=self.is_unregistered,
            latest=self.latest and self.latest.crop_window(window),
        )
        cropped.uncropped = self, window
        return cropped

    @property
    def unfiltered(self) -> np.ndarray:
        """`filled` before the temporal filter."""
        return (self.latest or self).filled

    @cached_property
    def inverse(self) -> np.ndarray:
        """Inverse depth in 1/m, which is linear in pixel coordinates on a plane. NaN in holes."""
        return 1 / fill_masked(self.depth, self.valid, float32(np.nan))

    @_shared_property
    def filled(self) -> np.ndarray:
        """Depth with nearest-neighbour filling of every hole. 1 m if no sample is valid."""
        if not self.valid.any():
            return np.ones_like(self.depth)
        return fill_from_nearest(self.depth, self.valid)

    @cached_property
    def unknown(self) -> np.ndarray:
        """Samples that may hide a black object, and so must be NaN in the dense outputs."""
        if not self.valid.any():
            return ~self.valid
        holes = find_unfillable_holes(self.depth, self.valid)
        return holes | find_shadowed_samples((self.latest or self).inverse, self.amplitude, holes)

    @_shared_property
    def nearest(self) -> np.ndarray:
        """3x3 minimum of `filled`."""
        return erode_image(self.filled, 3)

    @_shared_property
    def farthest(self) -> np.ndarray:
        """3x3 maximum of `filled`."""
        return dilate_image(self.filled, 3)

    @_shared_property
    def nearest_wide(self) -> np.ndarray:
        """9x9 minimum of `filled`."""
        return erode_image(self.filled, WIDE_KERNEL_SIZE)

    @cached_property
    def farthest_wide(self) -> np.ndarray:
        """9x9 maximum of `filled`."""
        return dilate_image(self.filled, WIDE_KERNEL_SIZE)

    @_shared_property
    def foreground_mask(self) -> np.ndarray:
        """Valid samples that are more than `SURFACE_TOLERANCE` in front of a neighbour."""
        return self.valid & (self.farthest > float32(1 + SURFACE_TOLERANCE) * self.filled)

    @cached_property
    def edge_mask(self) -> np.ndarray:
        """Samples at a depth edge or on a steep slope."""
        return self.get_step_mask(2 * SURFACE_TOLERANCE)

    def get_step_mask(self, relative_step: float) -> np.ndarray:
        """Return where the 3x3 maximum exceeds the 3x3 minimum by more than `relative_step`."""
        return self.farthest > float32(1 + relative_step) * self.nearest

    @_shared_property
    def noise(self) -> tuple[float, float]:
        """Relative standard deviation of the whole frame, at lags of one and two samples."""
        return measure_noise(self.filled, self.valid)

    @cached_property
    def local_noise(self) -> np.ndarray:
        """Relative standard deviation around each sample."""
        return estimate_local_noise(self.filled)

    @cached_property
    def denoised(self) -> np.ndarray:
        """Depth after an edge-preserving 3x3 mean. NaN in holes."""
        return denoise_depth(self.inverse)

    @cached_property
    def plane_residual(self) -> np.ndarray:
        """Relative distance in front of the plane through the 5x5 neighbourhood."""
        depth = cv2.copyTo(self.denoised, self.valid.view(np.uint8), self.filled.copy())
        box = np.full(5, 0.2, np.float32)  # the mean of inverse depth lies on the plane
        mean = cv2.sepFilter2D(1 / depth, -1, box, box, borderType=cv2.BORDER_REPLICATE)
        return np.asarray(1 - mean * depth)

    @_shared_property
    def classes(self) -> np.ndarray:
        """uint8 `SURFACE`, `SLOPE` or `FLYING`. Holes are `SURFACE`."""
        return _classify_samples(pad_image(1 / self.filled, 2, 2, 2, 2), self.valid)

    @cached_property
    def mixed_mask(self) -> np.ndarray:
        """Samples with a `SLOPE` or `FLYING` sample in their 3x3 neighbourhood."""
        return dilate_image(self.classes, 3) != SURFACE

    @_shared_property
    def max_class_wide(self) -> np.ndarray:
        """9x9 maximum of `classes`. It stays `SURFACE` for sensors that never mix surfaces."""
        return dilate_image(self.classes, WIDE_KERNEL_SIZE)

    @cached_property
    def flying_mask_wide(self) -> np.ndarray:
        """Samples with a `SLOPE` or `FLYING` sample in their 9x9 neighbourhood."""
        return self.max_class_wide != SURFACE

    @_shared_property
    def confirmed(self) -> np.ndarray:
        """Valid samples on a slope, or with a neighbour on their surface. Neither is flying."""
        depth = fill_masked(self.depth, self.valid & (self.classes != FLYING), float32(0))
        padded = cv2.copyMakeBorder(depth, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
        return _find_supported_samples(padded) | (self.classes == SLOPE)

    @cached_property
    def confirmed_depth(self) -> np.ndarray:
        """Depth of the `confirmed` samples, and +inf elsewhere."""
        return fill_masked(self.depth, self.confirmed, float32(np.inf))


@jit
def _classify_centre(
    first: float, before: float, centre: float, after: float, last: float
) -> float:
    """Return the class of the middle one of five consecutive inverse depths."""
    has_nearer = float32(1 - MIN_FLYING_GAP) * max(before, after) > centre
    has_farther = float32(1 + MIN_FLYING_GAP) * min(before, after) < centre
    # On a plane, each difference is half of the central one. At a depth edge the outer ones vanish.
    scale, half = float32(1) / (after - before), float32(0.5)
    leading, inner, trailing = (
        scale * (before - first),
        scale * (centre - before),
        scale * (last - after),
    )
    is_linear = abs(inner - half) + min(abs(leading - half), abs(trailing - half)) < float32(0.15)
    is_slope = is_linear | (min(leading, trailing) > float32(0.2))
    kind = float32(SLOPE) if is_slope else float32(FLYING)  # an integer would take 64 bits
    return kind if has_nearer & has_farther else float32(SURFACE)


@jit
def _classify_samples(inverse: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Take the higher of the horizontal and the vertical class. `inverse` is padded by 2."""
    classes = np.empty(valid.shape, np.uint8)
    for y in range(classes.shape[0]):
        a, b, row, d, e = inverse[y], inverse[y + 1], inverse[y + 2], inverse[y + 3], inverse[y + 4]
        for x in range(classes.shape[1]):
            horizontal = _classify_centre(row[x], row[x + 1], row[x + 2], row[x + 3], row[x + 4])
            vertical = _classify_centre(a[x + 2], b[x + 2], row[x + 2], d[x + 2], e[x + 2])
            classes[y, x] = int32(max(horizontal, vertical) * float32(valid[y, x]))
    return classes


@jit
def _find_supported_samples(depth: np.ndarray) -> np.ndarray:
    """Mark samples with an 8-neighbour within `SURFACE_TOLERANCE`. `depth` is padded by 1."""
    supported = np.empty((depth.shape[0] - 2, depth.shape[1] - 2), np.bool_)
    for y in range(supported.shape[0]):
        for x in range(supported.shape[1]):
            centre, count = depth[y + 1, x + 1], float32(0)
            for dy in range(3):
                for dx in range(3):
                    difference = abs(depth[y + dy, x + dx] - centre)
                    count += float32(difference < float32(SURFACE_TOLERANCE) * centre)
            supported[y, x] = count > 1  # the centre counts itself
    return supported
