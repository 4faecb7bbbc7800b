"""Detect sensor faults that a robot would otherwise read as free space.

Each detector returns a message for the user, or "" if there is no fault.
"""

import numpy as np

from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.settings import Settings
from dmsr_ros.utils.image_ops import dilate_image

MIN_MEASURED_FRACTION = 0.01  # of the samples; below it the sensor is blind
MAX_TOO_CLOSE_FRACTION = 0.5  # above it the sensor is blind
MIN_COVERAGE_FRACTION, WARN_TOO_CLOSE_FRACTION = 0.2, 0.25  # beyond these, diagnostics warn
FREEZE_TIMEOUT_S = 0.25  # drivers that pace depth by a faster colour stream repeat for less
MIN_NOISE_M = 0.0012  # rounding to millimetres alone gives extrema of up to 0.001
MIN_EXTREMUM_FRACTION = 0.065  # between a cluttered noise-free room and a quantized Kinect
FROZEN_MESSAGE = "the depth image is frozen: the driver repeats one noisy image with new stamps"


def detect_blockage(frame: DepthFrame) -> str:
    """Report a covered or saturated sensor, whose empty cloud would not mean free space."""
    too_close_fraction = np.count_nonzero(frame.depth == -np.inf) / frame.depth.size
    if too_close_fraction > MAX_TOO_CLOSE_FRACTION:
        return (
            f"the depth camera is blind: {too_close_fraction:.0%} of its pixels are saturated "
            "or too close"
        )
    # +inf is a measurement of free space. The 2x2 erosion removes isolated noise.
    measured_mask = ~dilate_image(~(frame.depth > 0), 2)
    if np.count_nonzero(measured_mask) < MIN_MEASURED_FRACTION * measured_mask.size:
        return "the depth camera is blind: it measures almost nothing, so its lens may be covered"
    return ""


def detect_low_coverage(frame: DepthFrame, settings: Settings) -> str:
    """Report a frame that shows little of the scene, with the setting that may be the cause."""
    too_close_fraction = np.count_nonzero(frame.depth == -np.inf) / frame.depth.size
    if too_close_fraction > WARN_TOO_CLOSE_FRACTION:
        limit = f" (min_depth is {settings.min_depth:g} m)" if settings.min_depth else ""
        return f"{too_close_fraction:.0%} of the depth pixels are saturated or too close{limit}"
    valid_fraction = np.count_nonzero(frame.valid) / frame.depth.size
    if valid_fraction >= MIN_COVERAGE_FRACTION:
        return ""
    too_far_fraction = np.count_nonzero(frame.depth == np.inf) / frame.depth.size
    if valid_fraction + too_far_fraction < MIN_COVERAGE_FRACTION:
        cause = "the scene may be out of range, black or sunlit, or the lens partly covered"
        if settings.uses_confidence:
            cause = f"check min_confidence and confidence_mask, or {cause}"
    elif settings.max_depth:
        cause = f"{too_far_fraction:.1%} are beyond max_depth, {settings.max_depth:g} m"
    else:
        return ""  # the sensor measures free space
    return f"only {valid_fraction:.1%} of the depth pixels are valid: {cause}"


class FreezeDetector:
    """Detects a driver that republishes its last image with new stamps."""

    def __init__(self) -> None:
        self._bits, self._first_stamp = np.empty(0, np.uint32), 0.0
        self._is_noisy: bool | None = None

    def check_frame(self, frame: DepthFrame, stamp: float | None) -> str:
        """Report a noisy `frame` that is unchanged for `FREEZE_TIMEOUT_S`. `stamp` is in s."""
        if stamp is None:
            return ""
        bits = frame.depth.view(np.uint32)  # NaN then equals NaN
        if stamp < self._first_stamp or not np.array_equal(bits, self._bits):
            self._bits, self._first_stamp, self._is_noisy = bits, stamp, None
        if stamp - self._first_stamp < FREEZE_TIMEOUT_S:
            return ""
        if self._is_noisy is None:
            self._is_noisy = _has_sensor_noise(frame)
        return FROZEN_MESSAGE if self._is_noisy else ""


def _has_sensor_noise(frame: DepthFrame) -> bool:
    """Return whether local extrema are frequent. Noise-free planes have none, even if rounded."""
    lag, extremum_count = 1 + min(frame.depth.shape) // 128, 0
    depth = np.where(frame.valid, frame.depth, np.nan)
    for image in depth, depth.T:
        differences = image[lag:] - image[:-lag]
        differences[np.abs(differences) > 0.1 * image[lag:]] = np.nan  # depth edges
        rise, fall = differences[:-lag], -differences[lag:]
        extremum_count += int(np.count_nonzero(rise * fall > MIN_NOISE_M**2))
    # The second term is a margin for images so small that single objects matter.
    valid_count = np.count_nonzero(frame.valid)
    return bool(extremum_count > MIN_EXTREMUM_FRACTION * valid_count + 3.5 * valid_count**0.5)
