"""The metrics that matter to a robot, computed identically for every method.

Most need no ground truth. They use only the raw images, and never the pipeline's confidence.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from dmsr_ros.evaluation.observation import Observation, fit_plane, is_on_plane
from dmsr_ros.evaluation.sensor_filter import FILTERED, register_sensor_depth
from dmsr_ros.geometry.depth_frame import SURFACE_TOLERANCE
from dmsr_ros.geometry.depth_metrics import compute_depth_errors
from dmsr_ros.geometry.projection import project_depth, unproject_depth
from dmsr_ros.utils.image_ops import erode_image, resize_nearest

FLICKER_FRACTION = 0.05  # of depth
MIN_PIXEL_COUNT = 100
MAX_MOVING_FRACTION = 0.01  # of the samples, in a static frame
Values = dict[str, float]  # by method
Measurements = dict[str, Values]  # by those keys of `MEASURES` that the frame determines


class Measure(NamedTuple):
    title: str
    unit: str
    meaning: str
    negligible: float  # difference, in `unit`
    higher_is_better: bool = False


OBSTACLE_MEASURES = {  # the keys are those of metrics.json
    "hanging_cells": Measure(
        "False obstacles",
        "cells a frame",
        "Estimated: costmap cells marked by a point over 5 cm and 3% from every obstacle.",
        0.2,
    ),
    "things_lost": Measure(
        "Measured obstacles lost",
        "%",
        "Estimated: samples on an obstacle that have no point within 5 cm and 3%.",
        0.1,
    ),
}
MEASURES = OBSTACLE_MEASURES | {
    "hanging_pixels": Measure(
        "False pixels", "%", "Estimated: pixels over 5 cm and 3% from every surface.", 0.01
    ),
    "roughness": Measure(
        "Roughness of floor and walls", "mm", "Median distance from the four largest planes.", 0.1
    ),
    "flicker": Measure(
        "Flicker", "%", "Pixels that appear, vanish or jump by 5% while nothing moves.", 0.05
    ),
    "disagreement": Measure(
        "Change between frames", "mm", "Median change of depth, after motion compensation.", 0.1
    ),
    "coverage": Measure("Coverage", "%", "Pixels of the image that have a depth.", 1, True),
    # These need ground truth.
    "wrong": Measure(
        "Wrong or missing pixels", "%", "Measured pixels that are missing or over 3% off.", 0.1
    ),
    "ghost_pixels": Measure(
        "Flying pixels", "%", "Pixels over 3% from every true depth within two pixels.", 0.005
    ),
    "mean_error": Measure(
        "Mean error", "cm", "Where a method has no depth, the sensor's own is scored.", 0.01
    ),
    "rms_error": Measure("RMS error", "cm", "The same pixels. Large errors dominate it.", 0.01),
}


def measure_obstacles(frame: Observation) -> Measurements:
    """Compare obstacle points. Methods that published the same ones share one measurement."""

    @cache
    def measure_loss(method: str) -> float:
        return float(100 * frame.compute_lost_weights(method).sum() / frame.obstacle_weights.sum())

    results = {"hanging_cells": _map_methods(frame, frame.estimate_false_cells)}
    if frame.obstacle_weights.sum() >= 1:
        results["things_lost"] = {m: measure_loss(x) for m, x in frame.obstacle_sources.items()}
    return results


def measure_images(frame: Observation) -> Measurements:
    results = {
        "hanging_pixels": {
            m: compute_percentage(frame.find_false_pixels(m)) for m in frame.outputs
        },
        "coverage": {m: compute_percentage(np.isfinite(x.depth)) for m, x in frame.outputs.items()},
        "roughness": _measure_roughness(frame),
    }
    return {key: values for key, values in results.items() if values}


def measure_changes(
    previous: Observation, frame: Observation, motion: np.ndarray | None
) -> Measurements:
    """`motion` is 4x4, from the previous depth frame's points to this one's, if known."""

    def measure_flicker(method: str) -> float:
        old, new = previous.outputs[method].depth, frame.outputs[method].depth
        has_jumped = np.abs(new / old - 1) > FLICKER_FRACTION
        return compute_percentage((np.isnan(old) != np.isnan(new)) | has_jumped)

    results: Measurements = {}
    if previous.rig != frame.rig:
        return results
    if _is_static(previous.sensor, frame.sensor):
        results["flicker"] = _map_methods(frame, measure_flicker)
        motion = np.eye(4) if motion is None else motion
    if motion is not None and (values := _measure_depth_change(previous, frame, motion)):
        results["disagreement"] = values
    return results


def measure_errors(frame: Observation) -> Measurements:
    """Return the errors against the ground truth, or nothing without one."""
    if (truth := frame.truth) is None:
        return {}
    measured = resize_nearest(register_sensor_depth(frame.sensor, frame.rig), frame.rig.rgb.size)
    results: Measurements = {"wrong": {}, "ghost_pixels": {}, "mean_error": {}, "rms_error": {}}
    for method, (depth, _) in frame.outputs.items():
        errors = compute_depth_errors(depth, measured, truth)
        results["wrong"][method] = measure_wrong_pixels(depth, measured, truth)
        results["ghost_pixels"][method] = errors["ghosts"] / 10
        results["mean_error"][method], results["rms_error"][method] = errors["mad"], errors["rmse"]
    return results


def measure_wrong_pixels(depth: np.ndarray, measured: np.ndarray, truth: np.ndarray) -> float:
    """Return the percentage missing or over 3% off, where `measured` and `truth` are valid."""
    is_scored = np.isfinite(resize_nearest(measured, truth.shape[::-1])) & np.isfinite(truth)
    return compute_percentage(~(np.abs(depth / truth - 1) < SURFACE_TOLERANCE)[is_scored])


def compute_percentage(mask: np.ndarray) -> float:
    return 100 * int(np.count_nonzero(mask)) / max(mask.size, 1)


def _map_methods(frame: Observation, measure: Callable[[str], float]) -> Values:
    return {method: float(measure(method)) for method in frame.outputs}


def _measure_roughness(frame: Observation) -> Values:
    """Use the same pixels for every method, but fit each its own plane, which ignores bias."""
    clouds = {
        method: np.moveaxis(unproject_depth(frame.rig.rgb.rays, depth, np.eye(3, 4)), 0, 2)
        for method, (depth, _) in frame.outputs.items()
    }
    is_available = np.isfinite([cloud[..., 0] for cloud in clouds.values()]).all(0)
    residuals: dict[str, list[np.ndarray]] = {method: [] for method in clouds}
    for plane in frame.planes:
        # Erosion removes the strips where the plane only intersects other objects.
        inliers = erode_image(is_on_plane(plane, clouds[FILTERED]).view(np.uint8), 5) > 0
        inliers, is_available = inliers & is_available, is_available & ~inliers
        for method, cloud in clouds.items() if inliers.sum() >= MIN_PIXEL_COUNT else ():
            fitted = fit_plane(points := cloud[inliers])
            residuals[method].append(np.abs(points @ fitted - 1) / np.linalg.norm(fitted))
    return {m: 1000 * float(np.median(np.concatenate(x))) for m, x in residuals.items() if x}


def _is_static(previous: np.ndarray, depth: np.ndarray) -> bool:
    """Decide from the depth alone, since objects may move while the camera does not."""
    is_valid = np.isfinite(previous) & np.isfinite(depth)
    change = np.where(is_valid, np.log(depth / previous), np.float32(0))
    # Noise changes sign from pixel to pixel, and motion does not.
    has_moved = np.abs(cv2.medianBlur(change, 5)) > SURFACE_TOLERANCE / 2
    return bool(is_valid.any() and has_moved[is_valid].mean() < MAX_MOVING_FRACTION)


def _measure_depth_change(previous: Observation, frame: Observation, motion: np.ndarray) -> Values:
    extrinsics, camera = frame.rig.depth_to_rgb.matrix, frame.rig.rgb
    transform, changes = (extrinsics @ motion @ np.linalg.inv(extrinsics))[:3], {}
    for method, (depth, _) in frame.outputs.items():
        u, v, expected = project_depth(camera, previous.outputs[method].depth, transform, camera)
        actual = cv2.remap(depth, u, v, cv2.INTER_LINEAR, borderValue=np.nan)
        changes[method] = np.abs(actual - expected)
    is_common = np.isfinite(list(changes.values())).all(0)
    if is_common.sum() < MIN_PIXEL_COUNT:
        return {}
    return {m: 1000 * float(np.median(change[is_common])) for m, change in changes.items()}
