"""Convert a driver's depth image to metres along the optical axis, and mark invalid samples."""

from functools import lru_cache

import numpy as np

from dmsr_ros.files.images import convert_to_metres
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.phase_wrap import find_wrapped_samples
from dmsr_ros.settings import Settings
from dmsr_ros.utils.errors import InputError
from dmsr_ros.utils.image_ops import dilate_image
from dmsr_ros.utils.jit import float32, jit
from dmsr_ros.utils.profiling import profile_stage


@profile_stage("clean")
def preprocess_depth(
    raw: np.ndarray,
    camera: Camera,
    settings: Settings,
    confidence: np.ndarray | None = None,
    amplitude: np.ndarray | None = None,
) -> np.ndarray:
    """Return float32 (h, w) metres: NaN if unmeasured, +inf if too far, -inf if too close.

    `raw`, `confidence` and `amplitude` are (h, w) images of `camera`, as the driver sent them.
    Raises `InputError` if one has the wrong shape or type, or a required `confidence` is None.
    """
    check_image(raw, camera, "depth")
    if amplitude is not None:
        check_image(amplitude, camera, "amplitude")
    if raw.itemsize == 1 and not settings.depth_scale:
        raise InputError(
            "8-bit depth has no standard unit: set depth_scale, or use the 16-bit topic"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        depth = np.ascontiguousarray(convert_to_metres(raw, settings.depth_scale))
    missing_mask = np.less_equal(raw, 0, order="C")
    if settings.uses_confidence:
        missing_mask |= _find_low_confidence(confidence, camera, settings)
    limits = settings.depth_offset, settings.min_depth, settings.max_depth or np.inf
    _apply_range_limits(depth.ravel(), missing_mask.ravel(), *map(float32, limits))
    if raw.dtype.kind != "f":
        depth[raw == np.iinfo(raw.dtype).max] = -np.inf  # saturated
    if settings.depth_is_radial:
        depth *= _get_radial_to_axial_scale(camera)
    depth[_get_undefined_ray_indices(camera)] = np.nan
    if amplitude is not None:
        depth[find_wrapped_samples(depth, amplitude, camera.rays)] = np.inf
    return depth


def check_image(image: np.ndarray, camera: Camera, name: str) -> None:
    """Raise `InputError` unless `image` is one numeric channel of the size of `camera`."""
    if image.ndim != 2 or image.dtype.kind not in "uif":
        raise InputError(f"{name} must be one channel of numbers, not {image.dtype} {image.shape}")
    camera.check_image_size(image, name)


@jit
def _apply_range_limits(
    depth: np.ndarray, missing_mask: np.ndarray, offset: float, min_depth: float, max_depth: float
) -> None:
    """Add `offset` and mark missing and out-of-range samples, in place on flat arrays."""
    infinity = float32(np.inf)
    for index in range(len(depth)):
        z = depth[index] + offset
        if missing_mask[index] & (z > -infinity):
            z = float32(np.nan)
        elif z > max_depth:
            z = infinity
        depth[index] = -infinity if (z <= 0) | (z < min_depth) else z


def _find_low_confidence(
    confidence: np.ndarray | None, camera: Camera, settings: Settings
) -> np.ndarray:
    if confidence is None:
        raise InputError(
            "min_confidence or confidence_mask is set, but depth has no confidence image"
        )
    if confidence.ndim != 2:
        raise InputError("the confidence image must have one channel")
    camera.check_image_size(confidence, "confidence")
    mask = ~(confidence >= settings.min_confidence)
    if settings.confidence_mask:
        mask |= confidence.astype(np.uint32) & np.uint32(settings.confidence_mask) != 0
    return mask


@lru_cache(maxsize=2)
def _get_undefined_ray_indices(camera: Camera) -> tuple[np.ndarray, ...]:
    """Return the corner pixels where the distortion model is not invertible, with a margin."""
    return np.nonzero(dilate_image(np.isnan(camera.rays[0]), 5))


@lru_cache(maxsize=2)
def _get_radial_to_axial_scale(camera: Camera) -> np.ndarray:
    return np.asarray(1 / np.sqrt(1 + (camera.rays**2).sum(0)))
