"""Seeded property tests over random cameras, rigs and image layouts."""

import cv2
import numpy as np
import pytest
from recordings import make_image
from scenes import compute_opencv_rays

from dmsr_ros import Pipeline
from dmsr_ros.geometry.camera import Camera
from dmsr_ros.geometry.depth_frame import DepthFrame
from dmsr_ros.geometry.rig import Pose, Rig
from dmsr_ros.settings import Settings
from dmsr_ros.transport.images import decode_depth, decode_rgb
from dmsr_ros.utils.image_ops import get_footprints, resize_nearest

pytestmark = pytest.mark.parametrize("seed", range(20))


def make_random_camera(rng, min_side):
    width, height = rng.integers(min_side, 2 * min_side, 2).tolist()
    fx, fy = max(width, height) * rng.uniform(0.9, 1.1, 2)
    cx, cy = (width, height) * rng.uniform(0.45, 0.55, 2)
    distortion = rng.uniform(-1, 1, 4) * (0.1, 0.02, 0.002, 0.002)
    return Camera(width, height, fx, fy, cx, cy, tuple(distortion.tolist()))


def test_rays_project_onto_their_own_pixels_at_any_distance(seed):
    rng = np.random.default_rng(seed)
    camera = make_random_camera(rng, 30)
    z = np.exp(rng.uniform(-2, 4, (1, camera.height, camera.width)))
    pixels = camera.project_points(np.concatenate([camera.rays * z, z]))
    np.testing.assert_allclose(pixels, np.indices(z.shape[1:])[::-1], atol=1e-3)


def test_registration_preserves_planes(seed):
    rng = np.random.default_rng(seed)
    pose = np.eye(4)
    pose[:3, :3] = cv2.Rodrigues(rng.uniform(-1, 1, 3) * (0.05, 0.05, np.pi))[0]
    pose[:3, 3] = rng.uniform(-0.08, 0.08, 3)
    rig = Rig(make_random_camera(rng, 40), make_random_camera(rng, 160), Pose.from_matrix(pose))
    normal, distance = np.append(rng.uniform(-0.4, 0.4, 2), 1), rng.uniform(1, 8)
    measured = (distance - normal @ pose[:3, 3]) / (
        compute_opencv_rays(rig.depth) @ pose[:3, :3].T @ normal
    )
    depth = (
        Pipeline(Settings(model="bicubic")).process(measured.astype(np.float32), None, rig).depth
    )
    known = depth > 0
    assert known.mean() > 0.3
    truth = distance / (compute_opencv_rays(rig.rgb) @ normal)
    assert np.abs(depth / truth - 1)[known].max() < 0.02


def test_only_holes_are_filled_and_only_with_measured_depth(seed):
    rng = np.random.default_rng(seed)
    depth = rng.uniform(1, 5, rng.integers(1, 30, 2)).astype(np.float32)
    valid = rng.random(depth.shape) < rng.random()
    depth[~valid] = rng.choice([0, np.nan, np.inf, -np.inf], (~valid).sum())
    frame = DepthFrame(depth)
    np.testing.assert_array_equal(frame.filled[valid], depth[valid])
    assert not frame.unknown[valid].any()
    assert frame.unknown[depth == -np.inf].all()
    for y, x in np.argwhere(~frame.unknown):
        assert frame.filled[y, x] in depth[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3]


def test_footprints_match_nearest_neighbour_resize(seed):
    rng = np.random.default_rng(seed)
    source_size, target_size = int(rng.integers(1, 40)), int(rng.integers(40, 200))
    cells = resize_nearest(np.arange(source_size, dtype=np.int32)[None], (target_size, 1))[0]
    for starts in get_footprints((source_size, source_size), (target_size, target_size)):
        np.testing.assert_array_equal(
            np.repeat(np.arange(source_size), np.diff(starts).astype(int)), cells
        )


def test_images_decode_at_any_size_and_padding(seed):
    rng = np.random.default_rng(seed)
    shape, padding = tuple(rng.integers(1, 40, 2)), int(rng.integers(9))
    rgb = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
    np.testing.assert_array_equal(
        decode_rgb(make_image(rgb[..., ::-1], "bgr8", padding=padding)), rgb
    )
    for encoding, dtype in ("16UC1", np.uint16), ("32FC1", np.float32):
        depth = rng.uniform(0, 65535, shape).astype(dtype)
        np.testing.assert_array_equal(
            decode_depth(make_image(depth, encoding, padding=padding)), depth
        )
