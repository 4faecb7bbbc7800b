"""Make a model's input from the depth that it should restore."""

import cv2
import numpy as np

from dmsr_ros.evaluation.inputs import EvaluationInput, make_evaluation_input
from dmsr_ros.evaluation.sensor_filter import register_sensor_depth
from dmsr_ros.geometry.holes import fill_from_nearest, get_valid_mask
from dmsr_ros.geometry.rig import Rig
from dmsr_ros.pipeline import Result
from dmsr_ros.simulation.downsampling import shrink_area, shrink_bicubic, simulate_tof_depth

DESCRIPTIONS = {
    "bicubic": "bicubically",
    "area": "by area",
    "tof": "through a simulated ToF camera",
}


def downsample_depth(truth: np.ndarray, rgb: np.ndarray, ratio: float, protocol: str) -> np.ndarray:
    """Shrink `truth` by `ratio`. `protocol` is a key of `DESCRIPTIONS`."""
    size = (max(1, int(truth.shape[1] / ratio)), max(1, int(truth.shape[0] / ratio)))
    is_valid = get_valid_mask(truth)
    if not is_valid.any():
        return np.full(size[::-1], np.nan, np.float32)
    filled = fill_from_nearest(truth, is_valid)
    if protocol == "tof":
        coarse = simulate_tof_depth(filled, rgb, size, np.random.default_rng(0))
    else:
        coarse = (shrink_bicubic if protocol == "bicubic" else shrink_area)(filled, size)
    coarse[shrink_area(is_valid.astype(np.float32), size) < 0.5] = np.nan
    return coarse


def downsample_input(
    inputs: EvaluationInput, result: Result, ratio: float, protocol: str
) -> tuple[EvaluationInput, np.ndarray]:
    """Return the input of a sensor `ratio` times coarser, and the recorded depth as its truth."""
    sensor, extrinsics = inputs.rig.depth, inputs.rig.depth_to_rgb
    truth = register_sensor_depth(inputs.sensor, Rig(sensor, result.camera, extrinsics))
    size = truth.shape[::-1]
    rgb = cv2.resize(result.rgb, size, interpolation=cv2.INTER_AREA)
    coarse = downsample_depth(inputs.sensor, cv2.resize(rgb, sensor.size), ratio, protocol)
    rig = Rig(sensor.resized(*coarse.shape[::-1]), result.camera.resized(*size), extrinsics)
    coarse_rgb = None if inputs.rgb is None else rgb
    return make_evaluation_input(coarse, coarse_rgb, rig, inputs.settings), truth
