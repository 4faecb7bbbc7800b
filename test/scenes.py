"""Scenes with known answers. Geometry comes from OpenCV, independently of the product's."""

import cv2
import numpy as np

from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.rig import Pose, Rig

CARD_DEPTH_M, WALL_DEPTH_M = 0.8, 2.5


def add_noise(depth, seed=0, noise=0.004):
    gain = 1 + noise * np.random.default_rng(seed).standard_normal(depth.shape)
    return (depth * gain).astype(np.float32)


def downsample_area(depth, ratio):
    size = (round(depth.shape[1] / ratio), round(depth.shape[0] / ratio))
    return cv2.resize(depth.astype(np.float32), size, interpolation=cv2.INTER_AREA)


def make_grey_image(height, width, level=128):
    return np.full((height, width, 3), level, np.uint8)


def make_box_scene(height=96, width=128, seed=0, count=4):
    """Depth and colour of coloured rectangles before a slanted wall."""
    rng = np.random.default_rng(seed)
    depth = np.tile(np.linspace(3, 3.5, width, dtype=np.float32), (height, 1))
    rgb = make_grey_image(height, width, 40)
    for distance in np.linspace(2.4, 1, count):
        centre, sides = rng.uniform(0.2, 0.8, 2), rng.uniform(0.15, 0.35, 2)
        box = ((centre * (width, height)).tolist(), (sides * width).tolist(), rng.uniform(0, 90))
        corners = cv2.boxPoints(box).astype(np.int32)
        cv2.fillConvexPoly(depth, corners, distance)
        cv2.fillConvexPoly(rgb, corners, rng.integers(90, 256, 3).tolist())
    return depth, rgb


def make_registered_rig(height=96, width=128, ratio=4):
    colour = Camera(width, height, 0.8 * width, 0.82 * width, width / 2 - 2, height / 2 + 1)
    return Rig(colour.resized(width // ratio, height // ratio), colour, Pose())


def make_side_by_side_rig(roll=0.0):
    """A 224x172 ToF camera 6 cm beside a VGA one, both distorted."""
    depth = Camera(224, 172, 150, 150, 112.3, 85.1, (-0.12, 0.03, 0.001, -0.0005, 0))
    colour = Camera(640, 480, 570, 570, 317.5, 242.0, (0.08, -0.15, -0.001, 0.001, 0.03))
    pose = np.eye(4)
    tilt = cv2.Rodrigues(np.array([0.01, -0.02, 0]))[0]
    pose[:3, :3] = tilt @ cv2.Rodrigues(np.radians([0, 0, roll]))[0]
    pose[:3, 3] = 0.06, 0.004, -0.005
    return Rig(depth, colour, Pose.from_matrix(pose))


def compute_opencv_rays(camera):
    pixels = np.indices((camera.height, camera.width), float)[::-1].reshape(2, -1).T.copy()
    flat = cv2.undistortPoints(pixels[:, None], camera.matrix, np.array(camera.distortion))
    return np.dstack([flat.reshape(camera.height, -1, 2), np.ones(camera.size[::-1])])


def trace_card(camera, pose=None, samples=1):
    """Depth of a card before a wall, seen from `pose`. Several samples give mixed pixels."""
    matrix = (pose or Pose()).matrix
    fine = camera.resized(camera.width * samples, camera.height * samples)
    directions, origin = compute_opencv_rays(fine) @ matrix[:3, :3].T, matrix[:3, 3]
    to_card, to_wall = ((z - origin[2]) / directions[..., 2] for z in (CARD_DEPTH_M, WALL_DEPTH_M))
    hit = origin + directions * to_card[..., None]
    on_card = (np.abs(hit[..., 0] - 0.02) < 0.15) & (np.abs(hit[..., 1]) < 0.12)
    return downsample_area(np.where(on_card, to_card, to_wall), samples)


def make_card_frame(rig, samples=3):
    """Raw millimetres, colour, and the true depth in the colour view."""
    truth = trace_card(rig.rgb)
    rgb = np.where((truth < 1)[..., None], [200, 60, 40], [90, 110, 130]).astype(np.uint8)
    depth = add_noise(trace_card(rig.depth, rig.depth_to_rgb, samples), noise=0.002)
    return np.rint(1000 * depth).astype(np.uint16), rgb, truth


def assert_card_recovered(depth, truth):
    known, error = np.isfinite(depth), np.abs(depth - truth)
    assert known.mean() >= 0.93
    assert np.median(error[known]) <= 0.003
    assert (error[truth < 1] <= 0.02).mean() >= 0.98
    assert (error[known] > 0.05).mean() <= 0.002
