"""Middlebury 2014's Motorcycle (Scharstein et al.), which scikit-image includes."""

from typing import NamedTuple

import numpy as np
from skimage.data import stereo_motorcycle

from dmsr_ros.files.images import convert_to_millimetres
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.holes import fill_from_nearest, get_valid_mask
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.simulation.downsampling import simulate_tof_depth

CAMERA = Camera(741, 500, 994.978, 994.978, 311.193, 254.877)
BASELINE_M, DISPARITY_OFFSET = 0.193001, 31.086
LEFT, TOP = 60, 10


class MotorcycleScene(NamedTuple):
    truth: np.ndarray
    low: np.ndarray
    depth_mm: np.ndarray
    rgb: np.ndarray
    rig: Rig


def load_motorcycle_scene():
    """Return VGA colour and ground truth, and simulated 160x120 depth."""
    rgb, _, disparity = stereo_motorcycle()
    window = np.s_[TOP : TOP + 480, LEFT : LEFT + 640]
    rgb = np.ascontiguousarray(rgb[window])
    truth = (CAMERA.fx * BASELINE_M / (disparity[window] + DISPARITY_OFFSET)).astype(np.float32)
    valid, rng = get_valid_mask(truth), np.random.default_rng(0)
    low = simulate_tof_depth(fill_from_nearest(truth, valid), rgb, (160, 120), rng)
    camera = CAMERA.crop_view(LEFT, TOP, 640, 480)
    truth[~valid] = np.nan
    rig = Rig(camera.resized(160, 120), camera, Pose())
    return MotorcycleScene(truth, low, convert_to_millimetres(low), rgb, rig)
