"""Temporal filter: a motion-compensated running average of inverse depth, with a noise gate.

A sample that fails the gate restarts its average, so objects appear and vanish without delay.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE, DepthFrame, find_pixel_coordinates
from dmsr_ros.geometry.icp import IDENTITY, estimate_ego_motion, scale_motion
from dmsr_ros.geometry.projection import project_depth
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.pipeline.views import Views
from dmsr_ros.utils.image_ops import dilate_image, fill_masked
from dmsr_ros.utils.jit import float32, jit, uint32
from dmsr_ros.utils.profiling import profile_stage
from dmsr_ros.utils.threads import run_parallel_rows

MAX_FRAME_GAP_S = 0.3  # a longer gap between stamps resets the filter
MAX_COUNT_STATIONARY, MAX_COUNT_MOVING = 16, 8  # frames averaged. Each warp blurs the average
GATE_SIGMAS = 4.5  # on the innovation of a sample, and on its 3x3 mean
MAX_RELATIVE_STEP = 0.1  # between neighbouring samples that are treated as one surface
MAX_DROPOUT_FRAMES, DROPOUT_RADIUS = 8, 2  # for how long, and how many samples from a measurement
MAX_RUN_SURPRISAL = 12.0  # nats. A less likely run of holes is a black object, not dropouts
MAX_EXTRAPOLATION_FRAMES = 8  # beyond that, the error of the motion outweighs its use


class RunningAverage(NamedTuple):
    """Per-sample state of the filter, as (h, w) float32 images."""

    inverse: np.ndarray  # mean inverse depth in 1/m, or NaN
    counts: np.ndarray  # frames in the mean


class DropoutHistory(NamedTuple):
    """Per-sample record of missing measurements since the camera last moved."""

    ages: np.ndarray  # frames since the last measurement
    is_intermittent: np.ndarray  # whether it has dropped out and returned at the same depth
    rates: np.ndarray  # running average of the hole mask


@dataclass(frozen=True)
class FilteredFrame:
    """One depth frame before and after the temporal filter, with the state for the next."""

    rig: Rig
    stamp: float | None  # seconds
    pose: Pose | None  # from the depth camera to a fixed frame
    measured: DepthFrame
    filtered: DepthFrame
    average: RunningAverage | None = None
    dropouts: DropoutHistory | None = None
    stream: object = field(default_factory=object)  # identity that changes at each reset
    count: int = 1  # frames since the last reset
    stationary_count: int = 0  # frames since the camera last moved
    interval: float = 0.0  # seconds since the previous frame
    motion: np.ndarray | None = None  # 4x4, to the previous frame's points. None at a standstill
    change: np.ndarray | None = None  # 4x4 acceleration: the change of `motion` per interval

    def is_stationary_since(self, previous: "FilteredFrame") -> bool:
        """Return whether the camera has not moved since `previous`, of the same stream."""
        return self.stationary_count >= self.count - previous.count

    def crop_to_views(self, views: Views) -> "FilteredFrame":
        """Return the part of the frame that the colour camera can see."""
        if views.window is None:
            return self
        cropped = self.filtered.crop_window(views.window)
        average = self.average and RunningAverage(*map(views.crop_image, self.average))
        return replace(self, measured=cropped.latest or cropped, filtered=cropped, average=average)

    def extrapolate_motion(self, stamp: float | None) -> np.ndarray | None:
        """Return the 4x4 motion from this frame's points to those at `stamp`, if it is known."""
        if self.motion is None or stamp is None or self.stamp is None:
            return None
        intervals = (stamp - self.stamp) / self.interval
        if abs(intervals) >= MAX_EXTRAPOLATION_FRAMES:
            return None
        motion = scale_motion(self.motion, -intervals)
        if self.change is None or abs(intervals) > 1:  # the acceleration is too noisy for more
            return motion
        return motion @ scale_motion(self.change, -intervals * (1 + intervals) / 2)


@profile_stage("steady")
def apply_temporal_filter(
    measured: DepthFrame,
    rig: Rig,
    stamp: float | None,
    pose: Pose | None,
    previous: FilteredFrame | None,
) -> FilteredFrame:
    """Average `measured` with the stream that ends in `previous`, which is not modified.

    `stamp` is in seconds, and `pose` is the depth camera's odometry. The filter resets if `rig`
    changes, or `stamp` is missing or does not advance by less than `MAX_FRAME_GAP_S`.
    """
    frame = FilteredFrame(rig, stamp, pose, measured, measured)
    if previous is None or stamp is None or previous.stamp is None or previous.rig != rig:
        return frame
    interval = stamp - previous.stamp
    if not 0 < interval < MAX_FRAME_GAP_S:
        return frame
    prior = previous.average or RunningAverage(
        previous.measured.inverse, np.ones_like(measured.depth)
    )
    # A thin object inflates the noise estimate, but not before it arrives or after it leaves.
    noise = np.minimum(measured.local_noise, previous.measured.local_noise)
    odometry = np.linalg.inv(previous.pose.matrix) @ pose.matrix if pose and previous.pose else None
    predicted = previous.extrapolate_motion(2 * previous.stamp - stamp)
    predicted = IDENTITY if predicted is None else predicted
    motion = estimate_ego_motion(
        measured.inverse, noise, prior.inverse, rig.depth, odometry, predicted
    )
    if motion is not None:
        prior = _warp_average(prior, measured, motion, rig.depth)
    max_count = MAX_COUNT_STATIONARY if motion is None else MAX_COUNT_MOVING
    average = _update_average(prior, measured.inverse, noise, max_count)
    depth = cv2.copyTo(1 / average.inverse, measured.valid.view(np.uint8), measured.depth.copy())
    dropouts = None
    if motion is None and not measured.valid.all():
        dropouts = _hold_dropouts(depth, average, prior, previous)
    filtered = DepthFrame(
        depth,
        amplitude=measured.amplitude,
        is_unregistered=measured.is_unregistered,
        latest=measured,
    )
    return replace(
        frame,
        filtered=filtered,
        average=average,
        dropouts=dropouts,
        stream=previous.stream,
        count=previous.count + 1,
        stationary_count=previous.stationary_count + 1 if motion is None else 0,
        interval=interval,
        motion=motion,
        change=_estimate_acceleration(motion, interval, previous),
    )


def _estimate_acceleration(
    motion: np.ndarray | None, interval: float, previous: FilteredFrame
) -> np.ndarray | None:
    """Finite difference of two motions. Constant velocity is pixels off when a robot weaves."""
    if motion is None or previous.motion is None:
        return None
    difference = motion @ scale_motion(previous.motion, -interval / previous.interval)
    return scale_motion(difference, 2 * interval / (interval + previous.interval))


def _warp_average(
    prior: RunningAverage, measured: DepthFrame, motion: np.ndarray, camera: Camera
) -> RunningAverage:
    """Backward-warp `prior` into the view of `measured`."""
    projected = project_depth(camera, measured.depth, motion[:3], camera)
    warped = RunningAverage(np.full_like(prior.inverse, np.nan), np.ones_like(prior.counts))
    arguments = *prior, projected, measured.inverse, *warped
    run_parallel_rows(_warp_rows, len(measured.depth), 2 * measured.depth.size, *arguments)
    return warped


@jit
def _warp_rows(
    start: int,
    end: int,
    prior: np.ndarray,
    counts: np.ndarray,
    projected: np.ndarray,
    inverse: np.ndarray,
    warped: np.ndarray,
    warped_counts: np.ndarray,
) -> None:
    """Bilinear lookup, except across a depth edge. `projected` is u, v, z in the prior's view."""
    height, width = prior.shape
    for y in range(start, end):
        for x in range(width):
            u, v = projected[0, y, x], projected[1, y, x]
            if not (0 <= u < width - 1 and 0 <= v < height - 1):
                continue
            row, column = uint32(v), uint32(u)
            a, b = prior[row, column], prior[row, column + 1]
            c, d = prior[row + 1, column], prior[row + 1, column + 1]
            if max(a, b, c, d) < float32(1 + MAX_RELATIVE_STEP) * min(a, b, c, d):
                dx, dy = u - float32(column), v - float32(row)
                upper, lower = a + dx * (b - a), c + dx * (d - c)
                warped[y, x] = (upper + dy * (lower - upper)) * projected[2, y, x] * inverse[y, x]
                warped_counts[y, x] = counts[uint32(v + float32(0.5)), uint32(u + float32(0.5))]


def _update_average(
    prior: RunningAverage, inverse: np.ndarray, noise: np.ndarray, max_count: int
) -> RunningAverage:
    innovations, is_inlier = _gate_innovations(*map(np.ravel, (inverse, noise, *prior)))
    # A low object on a floor passes each sample's gate, but not the gate on their mean.
    mean_innovations = cv2.blur(innovations.reshape(inverse.shape), (3, 3))
    average = RunningAverage(inverse.copy(), prior.counts * is_inlier.reshape(inverse.shape))
    _blend_prior(max_count, *map(np.ravel, (*average, prior.inverse, mean_innovations)))
    return average


@jit
def _gate_innovations(
    inverse: np.ndarray, noise: np.ndarray, prior: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sample's change in sigmas (0 for outliers), and the mask of inliers."""
    innovations, is_inlier = np.empty_like(inverse), np.empty(len(inverse), np.bool_)
    one = float32(1)
    for i in range(len(inverse)):
        innovation = (prior[i] / inverse[i] - one) / (noise[i] * np.sqrt(one + one / counts[i]))
        is_inlier[i] = abs(innovation) < float32(GATE_SIGMAS)
        innovations[i] = innovation if is_inlier[i] else float32(0)
    return innovations, is_inlier


@jit
def _blend_prior(
    max_count: int, inverse: np.ndarray, counts: np.ndarray, prior: np.ndarray, means: np.ndarray
) -> None:
    """Update `inverse` and `counts` in place. `means` are 3x3 means of the innovations."""
    one = float32(1)
    for i in range(len(inverse)):
        is_inlier = abs(means[i]) < float32(GATE_SIGMAS / 3)
        count = min(counts[i] + one, float32(max_count)) if is_inlier else one
        # The clamp keeps the prior from moving even a very noisy sample to another surface.
        limit = float32(SURFACE_TOLERANCE) * inverse[i]
        correction = min(max(prior[i] - inverse[i], -limit), limit) * (one - one / count)
        inverse[i] += correction if count > one else float32(0)
        counts[i] = count


def _hold_dropouts(
    depth: np.ndarray, average: RunningAverage, prior: RunningAverage, previous: FilteredFrame
) -> DropoutHistory:
    """Fill the dropouts of a dark or distant surface from `prior`, in `depth` and `average`."""
    history = previous.dropouts or DropoutHistory(
        np.zeros(depth.shape, np.uint8),
        np.zeros(depth.shape, bool),
        np.isnan(previous.measured.depth).astype(np.float32),
    )
    is_unchanged = average.counts > 1
    holes, rates = np.isnan(depth), cv2.max(history.rates, cv2.blur(history.rates, (5, 5)))
    is_missing = holes & (history.ages < MAX_DROPOUT_FRAMES) & (prior.inverse > 0)
    _clear_improbable_runs(is_missing, rates, find_pixel_coordinates(is_missing))
    # Only a surface that has returned before is held: an object that left never does.
    has_returned = is_unchanged & (history.ages > 0)
    is_intermittent = has_returned | ((is_unchanged | is_missing) & history.is_intermittent)
    candidates = is_missing & dilate_image(is_intermittent, 2 * DROPOUT_RADIUS + 1)
    support = fill_masked(average.inverse, is_unchanged, 0.0)
    _restore_supported_depth(depth, prior.inverse, support, find_pixel_coordinates(candidates))
    for image, prior_image in zip(average, prior, strict=True):
        cv2.copyTo(prior_image, is_missing.view(np.uint8), image)
    weight = 1 / min(previous.stationary_count + 2, MAX_COUNT_STATIONARY)
    rates = cv2.accumulateWeighted(holes.view(np.uint8), history.rates.copy(), weight)
    return DropoutHistory((history.ages + 1) * is_missing, is_intermittent, rates)


@jit
def _clear_improbable_runs(mask: np.ndarray, rates: np.ndarray, coordinates: np.ndarray) -> None:
    """Clear from `mask` its straight runs, in four directions, that `rates` do not explain."""
    (height, width), original = mask.shape, mask.copy()
    for y, x in coordinates:
        for dy, dx in (0, 1), (1, 0), (1, 1), (1, -1):
            if y >= dy and 0 <= x - dx < width and original[y - dy, x - dx]:
                continue  # not the start of a run
            v, u, surprisal = y, x, 0.0
            while v < height and 0 <= u < width and original[v, u]:
                v, u, surprisal = v + dy, u + dx, surprisal - math.log(max(rates[v, u], 0.02))
            while surprisal > MAX_RUN_SURPRISAL and (v != y or u != x):
                v, u = v - dy, u - dx
                mask[v, u] = False


@jit
def _restore_supported_depth(
    depth: np.ndarray, prior: np.ndarray, support: np.ndarray, coordinates: np.ndarray
) -> None:
    """Restore `prior` at `coordinates` if `support` has the same surface in `DROPOUT_RADIUS`."""
    height, width = depth.shape
    for y, x in coordinates:
        for v in range(max(y - DROPOUT_RADIUS, 0), min(y + DROPOUT_RADIUS + 1, height)):
            for u in range(max(x - DROPOUT_RADIUS, 0), min(x + DROPOUT_RADIUS + 1, width)):
                if abs(support[v, u] - prior[y, x]) < MAX_RELATIVE_STEP * prior[y, x]:
                    depth[y, x] = 1 / prior[y, x]
